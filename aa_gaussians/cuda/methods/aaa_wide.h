// AAA-Gaussians through fisheye and equirectangular cameras. Rays have unit length, so depth is
// distance. Only the rays, bounds and culling differ from a pinhole's.
#pragma once

#include "methods/aaa.h"

namespace aag {

AAG_FN Real sine(Real angle) {
  angle -= floor(angle * (0.5f / kPi) + 0.5f) * (2 * kPi);
  const Real x = max(min(angle, kPi - angle), -kPi - angle), xx = x * x;
  Real series = 1.f;
  AAG_UNROLL for (int n = 12; n > 0; n -= 2) series = 1.f - xx * series * (1.f / (n * (n + 1)));
  return x * series;
}

AAG_FN Real cosine(Real angle) { return sine(kPi / 2 - abs(angle)); }

// atan2, to 1e-5.
AAG_FN Real angle_of(Real y, Real x) {
  const Real t = min(abs(x), abs(y)) / max(max(abs(x), abs(y)), kTiny);
  const Real half = t / (1.f + sqrt(1.f + t * t));
  Real series = 0.f;
  AAG_UNROLL for (int n = 9; n > 0; n -= 2) series = 1.f / n - half * half * series;
  Real angle = 2.f * half * series;
  angle = select(abs(y) > abs(x), kPi / 2 - angle, angle);
  angle = select(x < 0.f, kPi - angle, angle);
  return select(y < 0.f, -angle, angle);
}

struct AaaWide : Aaa {
  static constexpr const char* kName = "aaa_wide";
  static constexpr float kAngleMargin = 1e-4f;  // covers angle_of's error

  AAG_FN static Vec3 ray(const View& view, Real x, Real y, Mask& exists) {
    const Real u = (x - view.cx) * (1 / view.fx), v = (y - view.cy) * (1 / view.fy);
    if (view.projection == Projection::kEquirectangular) {
      exists = abs(u) <= kPi && abs(v) <= kPi / 2;
      return {cosine(v) * sine(u), sine(v), cosine(v) * cosine(u)};
    }
    const Real angle = sqrt(u * u + v * v + kTiny), sinc = sine(angle) / angle;
    exists = angle <= kPi;
    return {u * sinc, v * sinc, cosine(angle)};
  }

  struct Pixel : Vec3 {
    float near;
  };

  // Pixels beyond the whole sphere get the zero ray, which meets nothing.
  AAG_FN static Pixel pixel(const View& view, Real x, Real y) {
    Mask exists;
    const Vec3 direction = ray(view, x, y, exists);
    return {direction * select(exists, 1.f, 0.f), view.near};
  }

  // Bounds the cone around the Gaussian's bounding sphere.
  AAG_FN static Prepared<AaaWide> prepare(const Shape& s, const View& view) {
    Prepared<AaaWide> p = prepare_map<AaaWide>(s, view);
    const Vec3 c = s.centre;
    const Vec3 axes = s.axes.x * s.axes.x + s.axes.y * s.axes.y + s.axes.z * s.axes.z;
    const Real radius_squared = cut_off(p.splat.log2_opacity) * largest(axes);
    const auto half_angle = [&](Real distance_squared) AAG_INLINE {
      const Real tangent = sqrt(distance_squared - radius_squared);
      return select(tangent > 0.f, angle_of(sqrt(radius_squared), tangent) + kAngleMargin, 4 * kPi);
    };
    const Real cone = half_angle(dot(c, c));
    Vec2 centre, extent;
    if (view.projection == Projection::kEquirectangular) {
      const Real level = c.x * c.x + c.z * c.z, longitude = half_angle(level);
      centre = {angle_of(c.x, c.z), angle_of(c.y, sqrt(level))};
      extent = {select(abs(centre.x) + longitude < kPi, longitude, 4 * kPi), cone};
    } else {
      const Real off_axis = sqrt(c.x * c.x + c.y * c.y + kTiny), angle = angle_of(off_axis, c.z);
      const Real outermost = angle + cone;  // where the image is stretched most
      const Real stretched = select(outermost < 3.f, cone * outermost / sine(outermost), 4 * kPi);
      centre = {c.x * angle / off_axis, c.y * angle / off_axis};
      extent = {stretched, stretched};
    }
    const Real x = p.splat.anchor[0] = centre.x * view.fx + view.cx;
    const Real y = p.splat.anchor[1] = centre.y * view.fy + view.cy;
    p.bounds = {x - extent.x * view.fx, y - extent.y * view.fy, x + extent.x * view.fx,
                y + extent.y * view.fy};
    return p;
  }

  // Looks for a plane that touches the splat's cone and has all of the rectangle's rays on its
  // other side. Neighbouring rays are never more than 1 / focal length apart.
  AAG_FN static Reach reach(const Splat<Real>& s, const View& view, const Rect& r) {
    Mask exists;
    const Mat3 map = map_of(s);
    const Vec3 a = map * ray(view, 0.5f * (r.left + r.right), 0.5f * (r.top + r.bottom), exists);
    const Real spread = 0.5f * sqrt(square((r.right - r.left) * (1 / view.fx)) +
                                    square((r.bottom - r.top) * (1 / view.fy)));
    const Real limit = cut_off(s.log2_opacity) * kScale;
    const Real tangent = sqrt(limit / max(s.falloff - limit, limit * 1e-6f));
    const Real per_across = 1.f / sqrt(a.x * a.x + a.y * a.y + kTiny);
    const Vec3 normal = {a.x * per_across, a.y * per_across, -tangent};
    const Vec3 best = map * ray(view, clamp(s.anchor[0], r.left, r.right),
                                clamp(s.anchor[1], r.top, r.bottom), exists);
    return {dot(normal, a) <= spread * length(normal * map), best.z / dot(best, best)};
  }
};

}  // namespace aag
