// Mip-Splatting: a 2D Gaussian, widened on the screen and dimmed to keep its integral.
// Without the dimming (View::compensate) it is classic 3DGS.
#pragma once

#include "methods/planar.h"

namespace aag {

struct Mip : PlanarMethod {
  static constexpr const char* kName = "mip";
  // The ellipse is scaled so that alpha = 2^(log2_opacity - u^2 - v^2).
  static constexpr float kScale = 0.5f * kLog2E;

  template <class T>
  struct Splat {
    T colour[3], depth;
    T x, y, log2_opacity;
    Ellipse<T> ellipse;
    T depth_slope[2];  // only AaaFlat reads it; here it fills the record to three 16-byte loads
  };

  template <class Self = Mip>
  AAG_FN static Prepared<Self> prepare(const Shape& s, const View& view) {
    const Footprint f = footprint_of(s, view);
    const Widened w(f, view.screen_variance);
    const Real opacity =
        view.compensate ? s.opacity * sqrt(f.determinant / w.determinant) : s.opacity;
    const Real log2_opacity = log2(opacity);
    return {{{}, s.centre.z, f.mean.x, f.mean.y, log2_opacity, w.ellipse(kScale), {0.f, 0.f}},
            w.bounds(f.mean, (log2_opacity + (kCullMargin - kLog2MinAlpha)) * (1 / kScale)),
            f.in_front && opacity >= kMinAlpha && is_finite(w.determinant)};
  }

  AAG_FN static Reach reach(const Splat<Real>& s, const View&, const Rect& rect) {
    const Nearest n = nearest_in(rect, s.x, s.y, s.ellipse);
    return {n.value <= s.log2_opacity + (kCullMargin - kLog2MinAlpha),
            s.depth + s.depth_slope[0] * n.offset.x + s.depth_slope[1] * n.offset.y};
  }

  static constexpr bool kHasHull = true;
  AAG_FN static Hull hull(const Splat<Real>& s) {
    return {s.x, s.y, s.ellipse, s.log2_opacity + (kCullMargin - kLog2MinAlpha)};
  }

  struct Fragment {
    Real alpha, depth, u, v;
  };

  AAG_FN static Fragment evaluate(const Splat<float>& s, Pixel p) {
    const Real dx = p.x - s.x, dy = p.y - s.y;
    const Real u = dx * s.ellipse.ux + dy * s.ellipse.uy, v = dy * s.ellipse.vy;
    return {exp2_of_small(s.log2_opacity - v * v - u * u), s.depth, u, v};
  }

  // The moments of the gradient of ln(alpha), up to the second.
  static constexpr int kSums = 6;

  template <bool kFull>
  AAG_FN static Vec2 differentiate(const Splat<float>& s, const Fragment& f, Real d, Real,
                                   Real* terms) {
    const Real du = d * f.u, dv = d * f.v;
    terms[0] = d, terms[1] = du, terms[2] = dv;
    terms[3] = du * f.u, terms[4] = du * f.v, terms[5] = dv * f.v;
    return {du * s.ellipse.ux, du * s.ellipse.uy + dv * s.ellipse.vy};
  }

  AAG_FN static Vec2 pull_unit(const View&) { return {1 / kScale, 1 / kScale}; }

  AAG_FN static ShapeGradient prepare_backward(const Shape& s, const View& view, const Real* sums,
                                               Real d_depth) {
    const Footprint f = footprint_of(s, view);
    const Ellipse<Real> e = Widened(f, view.screen_variance).ellipse(1.f);
    const Real root = sqrt(Real(1 / kScale)), dimming = view.compensate ? sums[0] : 0.f;
    FootprintGradient d = unwhiten(f, {e.ux, e.uy}, {0.f, e.vy}, {sums[1] * root, sums[2] * root},
                                   sums[3] * (1 / kScale) - dimming, sums[4] * (1 / kScale),
                                   sums[5] * (1 / kScale) - dimming);
    if (view.compensate) {
      const Vec3 d_normal = f.normal * (dimming / f.determinant);
      d.x = d.x + cross(f.y, d_normal);
      d.y = d.y + cross(d_normal, f.x);
    }
    return footprint_backward(s, f, view, d, sums[0], d_depth);
  }
};

}  // namespace aag
