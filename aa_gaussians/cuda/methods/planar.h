// What the methods that splat to 2D share: the EWA projection, and ellipses on the screen.
#pragma once

#include "math/frustum.h"
#include "math/splat.h"

namespace aag {

// A Gaussian on the screen. Its covariance is B B^T, where B has the rows `x` and `y`.
struct Footprint {
  Vec2 mean;
  Vec2 slope, clamped;  // x/z and y/z
  Vec3 x, y;
  Real xx, xy, yy;
  Vec3 normal;
  Real determinant;  // as |x cross y|^2, which does not cancel for needles
  Mask in_front;
};

AAG_FN Footprint footprint_of(const Shape& s, const View& view) {
  const auto within_margin = [](Real slope, float size, float centre, float focal) AAG_INLINE {
    return clamp(slope, (-kJacobianMargin * size - centre) / focal,
                 ((1 + kJacobianMargin) * size - centre) / focal);
  };
  Footprint f;
  const Real inverse_z = 1.f / s.centre.z;
  f.slope = {s.centre.x * inverse_z, s.centre.y * inverse_z};
  f.mean = {f.slope.x * view.fx + view.cx, f.slope.y * view.fy + view.cy};
  f.clamped = {within_margin(f.slope.x, view.width, view.cx, view.fx),
               within_margin(f.slope.y, view.height, view.cy, view.fy)};
  f.x = (s.axes.x - s.axes.z * f.clamped.x) * (inverse_z * view.fx);
  f.y = (s.axes.y - s.axes.z * f.clamped.y) * (inverse_z * view.fy);
  f.xx = dot(f.x, f.x), f.xy = dot(f.x, f.y), f.yy = dot(f.y, f.y);
  f.normal = cross(f.x, f.y);
  f.determinant = dot(f.normal, f.normal);
  f.in_front = s.finite && s.centre.z > view.near;
  return f;
}

struct FootprintGradient {
  Vec2 mean;
  Vec3 x, y;
};

// Gradients are summed in a frame where the splat is round, so that needles lose no precision.
// `u` and `v` are that frame's rows, `first` the gradient of the mean in it, and uu, uv and vv
// that of a stretch of it.
AAG_FN FootprintGradient unwhiten(const Footprint& f, Vec2 u, Vec2 v, Vec2 first, Real uu, Real uv,
                                  Real vv) {
  const Vec3 along_u = f.x * u.x + f.y * u.y, along_v = f.x * v.x + f.y * v.y;
  const Vec3 d_u = along_u * uu + along_v * uv, d_v = along_u * uv + along_v * vv;
  return {{u.x * first.x + v.x * first.y, u.y * first.x + v.y * first.y},
          d_u * u.x + d_v * v.x,
          d_u * u.y + d_v * v.y};
}

AAG_FN ShapeGradient footprint_backward(const Shape& s, const Footprint& f, const View& view,
                                        const FootprintGradient& d, Real d_log_opacity,
                                        Real d_depth) {
  const Real inverse_z = 1.f / s.centre.z;
  const Vec3 d_x = d.x * (inverse_z * view.fx), d_y = d.y * (inverse_z * view.fy);
  const Vec2 d_slope = {
      d.mean.x * view.fx - select(f.slope.x == f.clamped.x, dot(d_x, s.axes.z), 0.f),
      d.mean.y * view.fy - select(f.slope.y == f.clamped.y, dot(d_y, s.axes.z), 0.f)};
  const Real d_log_z =
      -(d_slope.x * f.slope.x + d_slope.y * f.slope.y + dot(d.x, f.x) + dot(d.y, f.y));
  return {{d_slope.x * inverse_z, d_slope.y * inverse_z, d_log_z * inverse_z + d_depth},
          {d_x, d_y, d_x * -f.clamped.x - d_y * f.clamped.y},
          d_log_opacity,
          d.mean};
}

// The quadratic form u^2 + v^2, with u = ux dx + uy dy and v = vy dy.
template <class T>
struct Ellipse {
  T ux, uy, vy;
};

// A footprint widened by `variance`.
struct Widened {
  Real xx, xy, yy, determinant;

  AAG_FN Widened(const Footprint& f, float variance)
      : xx(f.xx + variance),
        xy(f.xy),
        yy(f.yy + variance),
        determinant(f.determinant + (f.xx + f.yy + variance) * variance) {}

  // `scale` times the squared Mahalanobis distance.
  AAG_FN Ellipse<Real> ellipse(Real scale) const {
    const Real ux = sqrt(scale * yy / determinant);
    return {ux, -ux * xy / yy, sqrt(scale / yy)};
  }

  AAG_FN Rect bounds(Vec2 mean, Real squared_distance) const {
    const Real x = sqrt(squared_distance * xx), y = sqrt(squared_distance * yy);
    return {mean.x - x, mean.y - y, mean.x + x, mean.y + y};
  }
};

// The least value of the form in a rectangle, and the offset at which it is taken. That lies on
// one of the two lines through the rectangle's point nearest to the centre.
struct Nearest {
  Real value;
  Vec2 offset;
};

AAG_FN Nearest nearest_in(const Rect& r, Real x, Real y, const Ellipse<Real>& e) {
  const Real left = r.left - x, right = r.right - x, top = r.top - y, bottom = r.bottom - y;
  const Real dx = clamp(0.f, left, right), dy = clamp(0.f, top, bottom);
  const Real best_x = clamp(dy * (-e.uy / e.ux), left, right);
  const Real best_y = clamp(dx * (-e.ux * e.uy / (e.uy * e.uy + e.vy * e.vy)), top, bottom);
  const Real on_row = square(e.ux * best_x + e.uy * dy) + square(e.vy * dy);
  const Real on_column = square(e.ux * dx + e.uy * best_y) + square(e.vy * best_y);
  const Mask row = on_row < on_column;
  return {min(on_row, on_column), {select(row, best_x, dx), select(row, dy, best_y)}};
}

// Holds all of a splat's fragments: where its form, centred on (x, y), is at most `limit`.
struct Hull {
  Real x, y;
  Ellipse<Real> form;
  Real limit;
};

// The range of x that a hull covers between two heights, which settles a whole row of rectangles.
class HullSpans {
 public:
  AAG_FN explicit HullSpans(const Hull& hull) : hull_(hull), per_ux_(1.f / hull.form.ux) {
    const Ellipse<Real>& e = hull.form;
    rightmost_ = -e.uy * sqrt(hull.limit / (e.uy * e.uy + e.vy * e.vy)) / e.vy;
  }

  // From x to y of the result. Both are NaN where the hull misses those heights.
  AAG_FN Vec2 between(float top, float bottom) const {
    const auto edge = [&](Real best, float side) AAG_INLINE {
      const Real dy = clamp(best, top - hull_.y, bottom - hull_.y);
      const Real half = sqrt(hull_.limit - square(hull_.form.vy * dy));
      return hull_.x + (half * side - hull_.form.uy * dy) * per_ux_;
    };
    return {edge(-rightmost_, -1.f), edge(rightmost_, 1.f)};
  }

 private:
  Hull hull_;
  Real per_ux_, rightmost_;  // the second is the dy at which the hull reaches furthest right
};

struct PlanarMethod {
  static constexpr bool kHasHull = false;
  static constexpr bool kSortsPixels = false;
  static constexpr int kKinds = 1;
  using Pixel = Vec2;
  AAG_FN static Pixel pixel(const View&, Real x, Real y) { return {x, y}; }
  AAG_FN static Vec2 pull_unit(const View&) { return {1.f, 1.f}; }
};

}  // namespace aag
