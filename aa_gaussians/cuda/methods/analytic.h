// Analytic-Splatting: the integral of the 2D Gaussian over a pixel-sized window that is turned
// to its axes, through a logistic stand-in for the normal CDF.
#pragma once

#include "methods/analytic_window.h"
#include "methods/planar.h"

namespace aag {

struct Analytic : PlanarMethod {
  static constexpr const char* kName = "analytic";
  // Where the eigenvalues are closer than this, relatively, the axes are arbitrary, and the
  // unbounded gradient of their direction is left out.
  static constexpr float kMinGap = 1e-3f;
  static constexpr float kBoxVariance = 1.f / 12;

  template <class T>
  struct Splat {
    T colour[3], depth;
    T x, y, amplitude;
    T axis[2][2];        // eigenvectors over their standard deviations
    T window[2];         // WindowShape::code for each axis
    Ellipse<T> outline;  // at most 1 wherever there is a fragment
  };

  struct Eigen {
    Real major, minor, gap;  // variances
    Vec2 u, v;

    AAG_FN explicit Eigen(const Footprint& f) {
      const Real half = 0.5f * (f.xx - f.yy), radius = sqrt(half * half + f.xy * f.xy);
      major = 0.5f * (f.xx + f.yy) + radius, minor = f.determinant / major, gap = 2.f * radius;
      // Of the two ways to write the major axis, the one that does not cancel.
      const Real tangent = f.xy / (abs(half) + radius + kTiny);
      const Real near = 1.f / sqrt(1.f + tangent * tangent), far = tangent * near;
      const Real c = select(half >= 0.f, near, far), s = select(half >= 0.f, far, near);
      const Real per_major = 1.f / sqrt(major), per_minor = 1.f / sqrt(minor);
      u = {c * per_major, s * per_major}, v = {-s * per_minor, c * per_minor};
    }
  };

  // Along one axis the window integral stays under a Gaussian with kBoxVariance added, times
  // 2^this. The excess is largest for thin splats, at the window's edge.
  AAG_FN static Real log2_excess(Real variance) {
    const Real thinness = square(kBoxVariance / (variance + kBoxVariance));
    return 0.02f + 0.48f * thinness + 1.22f * square(square(thinness));
  }

  AAG_FN static Prepared<Analytic> prepare(const Shape& s, const View& view) {
    const Footprint f = footprint_of(s, view);
    const Eigen e(f);
    const WindowShape major(e.major), minor(min(e.minor, e.major));
    const Widened w(f, kBoxVariance);
    const Real peak = s.opacity * sqrt(f.determinant / w.determinant);
    const Real headroom =
        log2(peak) + log2_excess(e.major) + log2_excess(e.minor) + (kCullMargin - kLog2MinAlpha);
    const Real limit = headroom * (2 / kLog2E);
    return {{{},
             s.centre.z,
             f.mean.x,
             f.mean.y,
             s.opacity * major.gain * minor.gain,
             {{e.u.x, e.u.y}, {e.v.x, e.v.y}},
             {major.code, minor.code},
             w.ellipse(1.f / limit)},
            w.bounds(f.mean, limit),
            f.in_front && peak > kTiny && limit > 0.f && is_finite(w.determinant)};
  }

  AAG_FN static Reach reach(const Splat<Real>& s, const View&, const Rect& rect) {
    return {nearest_in(rect, s.x, s.y, s.outline).value <= 1.f, s.depth};
  }

  static constexpr bool kHasHull = true;
  AAG_FN static Hull hull(const Splat<Real>& s) { return {s.x, s.y, s.outline, 1.f}; }

  struct Fragment {
    Real alpha, depth;
    WindowSlopes u, v;
  };

  // Nine splats in ten are wide along their major axis, and plainly wide or thin along the other.
  static constexpr int kKinds = 3;
  AAG_FN static int kind_of(const Splat<float>& s) {
    return s.window[1] < 0 ? 0 : s.window[0] < 0 && s.window[1] >= kFadeStart ? 1 : 2;
  }

  template <int kKind = kKinds - 1>
  AAG_FN static Fragment evaluate(const Splat<float>& s, Pixel p) {
    const Real dx = p.x - s.x, dy = p.y - s.y;
    const Real x = dx * s.axis[0][0] + dy * s.axis[0][1], y = dx * s.axis[1][0] + dy * s.axis[1][1];
    if (kKind == 0 || (kKind == 2 && s.window[1] < 0)) {
      const Window u = wide_window(x, s.window[0]), v = wide_window(y, s.window[1]);
      return {exp2_of_small(u.value + v.value) * s.amplitude, s.depth, u, v};
    }
    const Window v = kKind == 1 ? logistic_window(y, s.window[1]) : thin_window(y, s.window[1]);
    if (kKind == 1 || s.window[0] < 0) {
      const Window u = wide_window(x, s.window[0]);
      return {exp2_of_small(u.value) * s.amplitude * v.value, s.depth, u, v};
    }
    const Window u = thin_window(x, s.window[0]);
    return {u.value * v.value * s.amplitude, s.depth, u, v};
  }

  static constexpr int kSums = 7;

  template <bool kFull>
  AAG_FN static Vec2 differentiate(const Splat<float>& s, const Fragment& f, Real d, Real,
                                   Real* terms) {
    terms[0] = d, terms[1] = d * f.u.by_mean, terms[2] = d * f.v.by_mean;
    terms[3] = d * f.u.by_log_sigma, terms[4] = d * f.v.by_log_sigma;
    terms[5] = terms[1] * f.v.x, terms[6] = terms[2] * f.u.x;
    return {terms[1] * s.axis[0][0] + terms[2] * s.axis[1][0],
            terms[1] * s.axis[0][1] + terms[2] * s.axis[1][1]};
  }

  AAG_FN static ShapeGradient prepare_backward(const Shape& s, const View& view, const Real* sums,
                                               Real d_depth) {
    const Footprint f = footprint_of(s, view);
    const Eigen e(f);
    // A true Gaussian has only the first term. The second is the square window turning with
    // the axes.
    const Real trace = e.major + e.minor;
    const Real turning = select(e.gap > trace * kMinGap, (sums[6] - sums[5]) * trace / e.gap, 0.f);
    const Real shear = 0.5f * (sums[5] + sums[6] + turning);
    const FootprintGradient d = unwhiten(f, e.u, e.v, {sums[1], sums[2]}, sums[3], shear, sums[4]);
    return footprint_backward(s, f, view, d, sums[0], d_depth);
  }
};

}  // namespace aag
