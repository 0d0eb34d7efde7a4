// AAA-Gaussians: each ray takes the Gaussian's largest value along it, and its depth there.
//
// A splat holds the map from camera space to a frame in which the Gaussian is round and its
// centre is at (0, 0, 1). A ray maps to some `a`, and the response depends only on the angle
// between `a` and the z axis, so nothing cancels for small, distant Gaussians.
#pragma once

#include "math/splat.h"

namespace aag {

struct Aaa {
  static constexpr const char* kName = "aaa";
  static constexpr bool kSortsPixels = true;
  static constexpr bool kHasHull = false;
  static constexpr int kKinds = 1;
  static constexpr float kScale = 0.5f * kLog2E;

  template <class T>
  struct Splat {
    T colour[3], log2_opacity;
    T map[3][3];
    T falloff;    // alpha = 2^(log2_opacity - falloff sin^2(angle))
    T anchor[2];  // a point of the screen's plane that lies inside the splat
  };

  template <class T>
  AAG_FN static Mat3 map_of(const Splat<T>& s) {
    const auto& m = s.map;
    return {{m[0][0], m[0][1], m[0][2]}, {m[1][0], m[1][1], m[1][2]}, {m[2][0], m[2][1], m[2][2]}};
  }

  struct Pixel {  // the ray
    Real x, y;
    static constexpr float z = 1;
    float near;
  };

  AAG_FN static Pixel pixel(const View& view, Real x, Real y) {
    return {(x - view.cx) * (1 / view.fx), (y - view.cy) * (1 / view.fy), view.near};
  }

  struct Frame {
    Mat3 turn;  // from the Gaussian's own axes
    Mat3 map;
    Real distance;  // from the camera to the centre, in standard deviations

    AAG_FN Frame(const Shape& s, const View& view) {
      const Vec3 per_sigma = all3(1.f) / s.sigma, centre = (s.direction * s.rotation) * per_sigma;
      const Real norm = length(centre);
      distance = norm * s.distance;
      // Two axes across `n`, without a branch (Duff et al. 2017).
      const Vec3 n = centre * (1.f / norm);
      const Real sign = select(n.z >= 0.f, 1.f, -1.f), a = -1.f / (sign + n.z), b = n.x * n.y * a;
      turn = {
          {1.f + sign * n.x * n.x * a, sign * b, -sign * n.x}, {b, sign + n.y * n.y * a, -n.y}, n};
      map = scale_columns(turn, per_sigma * (1.f / distance)) * transposed(s.rotation) *
            mat3(view.inverse);
    }
  };

  // The squared radius, in standard deviations, of the ellipsoid that gives fragments.
  AAG_FN static Real cut_off(Real log2_opacity, float margin = kCullMargin) {
    return (log2_opacity + (margin - kLog2MinAlpha)) * (1 / kScale);
  }

  // All but the anchor and the bounds.
  template <class Self>
  AAG_FN static Prepared<Self> prepare_map(const Shape& s, const View& view) {
    const Frame frame(s, view);
    const Mat3& m = frame.map;
    const Real log2_opacity = log2(s.opacity), squared = square(frame.distance);
    return {{{},
             log2_opacity,
             {{m.x.x, m.x.y, m.x.z}, {m.y.x, m.y.y, m.y.z}, {m.z.x, m.z.y, m.z.z}},
             squared * kScale,
             {}},
            {},
            s.finite && s.opacity >= kMinAlpha && squared > cut_off(log2_opacity, 0.f)};
  }

  // The range of x/z between the ellipsoid's two tangent planes through the y axis. These are
  // the paper's angular bounds, with the angles' wrapping decided by signs in place of arctangents.
  AAG_FN static Vec2 slope_range(Real x, Real z, Vec3 x_axes, Vec3 z_axes, Real tau) {
    const Real xz = dot(x_axes, z_axes), zz = dot(z_axes, z_axes);
    const Real s11 = tau * dot(x_axes, x_axes) - x * x, s13 = tau * xz - x * z,
               s33 = tau * zz - z * z;
    const Vec3 across = x_axes * z - z_axes * x, normal = cross(x_axes, z_axes);
    const Real discriminant = tau * (dot(across, across) - tau * dot(normal, normal));
    const Real q = s13 + select(s13 >= 0.f, 1.f, -1.f) * sqrt(discriminant);
    const Real first = q / s33, second = s11 / q;
    const Real low = min(first, second), high = max(first, second);
    // An ellipsoid that crosses z = 0 runs off the screen on the side where it crosses.
    const Mask crosses = s33 >= 0.f, rightward = x * zz > z * xz, bounded = discriminant > 0.f;
    return {select(bounded, select(crosses, select(rightward, high, -kHuge), low), -kHuge),
            select(bounded, select(crosses, select(rightward, kHuge, low), high), kHuge)};
  }

  template <class Self = Aaa>
  AAG_FN static Prepared<Self> prepare(const Shape& s, const View& view) {
    Prepared<Self> p = prepare_map<Self>(s, view);
    const Real tau = cut_off(p.splat.log2_opacity), zz = dot(s.axes.z, s.axes.z);
    const Real farthest = s.centre.z + sqrt(tau * zz);
    // The centre, unless that is behind or barely in front; then a deeper point inside.
    const Real deeper = max(0.5f * farthest - s.centre.z, 0.f);
    const Vec3 inside = s.centre + (s.axes * s.axes.z) * (deeper / zz);
    p.splat.anchor[0] = inside.x / inside.z * view.fx + view.cx;
    p.splat.anchor[1] = inside.y / inside.z * view.fy + view.cy;

    const Vec2 x = slope_range(s.centre.x, s.centre.z, s.axes.x, s.axes.z, tau);
    const Vec2 y = slope_range(s.centre.y, s.centre.z, s.axes.y, s.axes.z, tau);
    p.bounds = {x.x * view.fx + view.cx, y.x * view.fy + view.cy, x.y * view.fx + view.cx,
                y.y * view.fy + view.cy};
    p.visible = p.visible && farthest > view.near;
    if (view.culling) {
      p.visible = p.visible && reach(p.splat, view, centres(0.f, 0.f, view.width, view.height)).hit;
    }
    return p;
  }

  // The point a + step t, for t from low to high, at the smallest angle to the z axis.
  AAG_FN static Vec3 closest_on(Vec3 a, Vec3 step, Real low, Real high) {
    const Real mixed = a.x * step.x + a.y * step.y;
    const Real slope = step.z * (a.x * a.x + a.y * a.y) - a.z * mixed;
    const Real curvature = a.z * (step.x * step.x + step.y * step.y) - step.z * mixed;
    const Real t = select(curvature > 0.f, slope / curvature, select(step.z > 0.f, high, low));
    return a + step * clamp(t, low, high);
  }

  // Exact frustum culling. The splat is convex on the screen's plane and holds the anchor, so if
  // it meets the rectangle, it does so on the row or the column of the point nearest the anchor.
  AAG_FN static Reach reach(const Splat<Real>& s, const View& view, const Rect& r) {
    const Real x = clamp(s.anchor[0], r.left, r.right), y = clamp(s.anchor[1], r.top, r.bottom);
    const Mat3 columns = transposed(map_of(s));
    const Vec3 per_x = columns.x * Real(1 / view.fx), per_y = columns.y * Real(1 / view.fy);
    const Vec3 corner = columns.z + per_x * (x - view.cx) + per_y * (y - view.cy);
    const Vec3 a = closest_on(corner, per_x, r.left - x, r.right - x);
    const Vec3 b = closest_on(corner, per_y, r.top - y, r.bottom - y);
    const Real a_across = a.x * a.x + a.y * a.y, b_across = b.x * b.x + b.y * b.y;
    const Mask first = a.z * abs(a.z) * b_across > b.z * abs(b.z) * a_across;
    const Real across = select(first, a_across, b_across), along = select(first, a.z, b.z);
    const Real squared = across + along * along;
    return {along > 0.f && across * s.falloff <= squared * (cut_off(s.log2_opacity) * kScale),
            along / squared};
  }

  struct Fragment {
    Real alpha, depth;
    Vec3 a;
    Real per_squared, sine_squared;
  };

  template <class Ray>
  AAG_FN static Fragment evaluate(const Splat<float>& s, Ray ray) {
    const Vec3 a = {ray.z * s.map[0][2] + ray.x * s.map[0][0] + ray.y * s.map[0][1],
                    ray.z * s.map[1][2] + ray.x * s.map[1][0] + ray.y * s.map[1][1],
                    ray.z * s.map[2][2] + ray.x * s.map[2][0] + ray.y * s.map[2][1]};
    const Real across = a.x * a.x + a.y * a.y, per_squared = 1.f / (across + (a.z * a.z + kTiny));
    const Real depth = a.z * per_squared, sine_squared = across * per_squared;
    return {select(depth > ray.near, exp2_of_small(s.log2_opacity - sine_squared * s.falloff), 0.f),
            depth, a, per_squared, sine_squared};
  }

  template <class Ray>
  AAG_FN static Real order(const Splat<float>&, Ray, const Fragment& f) {
    return f.depth;
  }
  AAG_FN static Real depth_at(const Splat<float>&, Real order) { return order; }

  // The moments, up to the second, of the offset from the centre to the ray's best point. That
  // point is a maximum, so its own movement has no first-order effect on alpha.
  static constexpr int kSums = 10;

  template <bool kFull>
  AAG_FN static Vec2 differentiate(const Splat<float>& s, const Fragment& f, Real d, Real d_depth,
                                   Real* terms) {
    const Vec3 offset = {f.depth * f.a.x, f.depth * f.a.y, -f.sine_squared};
    Vec3 first = offset * d, row = first;
    Vec3 shift = all3(0.f);
    if constexpr (kFull) {
      shift = f.a * (d_depth * f.per_squared * (kScale / s.falloff));
      row = first = first + shift;
    }
    const auto second = [&](Real row_i, Real offset_i, Real offset_j, Real shift_j) AAG_INLINE {
      return kFull ? row_i * offset_j + offset_i * shift_j : row_i * offset_j;
    };
    terms[0] = d, terms[1] = first.x, terms[2] = first.y, terms[3] = first.z;
    terms[4] = second(row.x, offset.x, offset.x, shift.x);
    terms[5] = second(row.x, offset.x, offset.y, shift.y);
    terms[6] = second(row.x, offset.x, offset.z, shift.z);
    terms[7] = second(row.y, offset.y, offset.y, shift.y);
    terms[8] = second(row.y, offset.y, offset.z, shift.z);
    terms[9] = second(row.z, offset.z, offset.z, shift.z);
    const Vec3 pull = first * map_of(s);
    const Real scale = f.depth * s.falloff;
    return {pull.x * scale, pull.y * scale};
  }

  AAG_FN static Vec2 pull_unit(const View& view) {
    return {1 / (kScale * view.fx), 1 / (kScale * view.fy)};
  }

  AAG_FN static ShapeGradient prepare_backward(const Shape& s, const View& view, const Real* sums,
                                               Real) {
    const Frame frame(s, view);
    const Real squared = square(frame.distance);
    const Vec3 d_centre = (Vec3{sums[1], sums[2], sums[3]} * squared) * frame.map;
    const Mat3 second = {
        {sums[4], sums[5], sums[6]}, {sums[5], sums[7], sums[8]}, {sums[6], sums[8], sums[9]}};
    const Mat3 d_axes = scale_columns(transposed(frame.map), all3(frame.distance)) *
                        scale_columns(second, all3(squared)) * frame.turn;
    return {d_centre,
            d_axes,
            sums[0],
            {d_centre.x * s.centre.z * (1 / view.fx), d_centre.y * s.centre.z * (1 / view.fy)}};
  }
};

}  // namespace aag
