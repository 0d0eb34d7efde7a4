// Analytic-Splatting: the integral of the 2D Gaussian over a pixel-sized window that is turned
// to its axes, through a logistic stand-in for the normal CDF.
#pragma once

#include "methods/planar.h"

namespace aag {

struct Analytic : PlanarMethod {
  // In standard deviations. A narrower window would cancel in float32, and the mean over this
  // one differs from the mean over any narrower one by under 5e-5 of the peak.
  static constexpr float kMinHalfWindow = 1.f / 64;
  // Where the eigenvalues are closer than this, relatively, the axes are arbitrary, and the
  // unbounded gradient of their direction is left out.
  static constexpr float kMinGap = 1e-3f;
  static constexpr float kBoxVariance = 1.f / 12;

  template <class T>
  struct Splat {
    T colour[3], depth;
    T x, y, amplitude;
    T axis[2][2];  // eigenvectors over their standard deviations
    T half_window[2];
    Ellipse<T> hull;  // at most 1 wherever there is a fragment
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
    const Real h0 = max(0.5f / sqrt(e.major), kMinHalfWindow);
    const Real h1 = max(0.5f / sqrt(e.minor), kMinHalfWindow);
    const Widened w(f, kBoxVariance);
    const Real peak = s.opacity * sqrt(f.determinant / w.determinant);
    const Real headroom =
        log2(peak) + log2_excess(e.major) + log2_excess(e.minor) + (kCullMargin - kLog2MinAlpha);
    const Real limit = headroom * (2 / kLog2E);
    return {{{}, s.centre.z, f.mean.x, f.mean.y, s.opacity * (kPi / 2) / (h0 * h1),
             {{e.u.x, e.u.y}, {e.v.x, e.v.y}}, {h0, h1}, w.ellipse(1.f / limit)},
            w.bounds(f.mean, limit),
            f.in_front && peak > kTiny && limit > 0.f && is_finite(w.determinant)};
  }

  AAG_FN static Reach reach(const Splat<Real>& s, const View&, const Rect& rect) {
    return {nearest_in(rect, s.x, s.y, s.hull).value <= 1.f, s.depth};
  }

  // S(outer) - S(inner), for S(x) = 1 / (1 + odds(x)), is rise / run.
  struct Window {
    Real x, outer, inner, outer_odds, inner_odds, rise, run;

    AAG_FN static Real odds(Real x) { return exp2(x * (x * x * (-0.07f * kLog2E) - 1.6f * kLog2E)); }

    AAG_FN Window(Real position, float half) : x(position) {
      // S(-5) is 5e-8, and its odds are far from overflow.
      outer = abs(x) + half, inner = max(abs(x) - half, -5.f);
      outer_odds = odds(outer), inner_odds = odds(inner);
      rise = inner_odds - outer_odds;
      run = (1.f + outer_odds) * (1.f + inner_odds);
    }

    // `d` is the gradient of ln(alpha). Gives those of the mean and of ln(sigma) on this axis.
    AAG_FN void backward(float half, Real d, Real& d_mean, Real& d_log_sigma) const {
      const Real scale = d * rough_reciprocal(max(rise * run, kTiny));
      const Real at_outer = (1.6f + 0.21f * outer * outer) * outer_odds * square(1.f + inner_odds);
      const Real at_inner = (1.6f + 0.21f * inner * inner) * inner_odds * square(1.f + outer_odds);
      const Real outward = (at_inner - at_outer) * scale;
      d_mean = as_real(as_bits(outward) ^ (as_bits(x) & Bits(0x80000000)));
      d_log_sigma = d + d_mean * x - (at_inner + at_outer) * scale * half;
    }
  };

  struct Fragment {
    Real alpha, depth;
    Window u, v;
  };

  AAG_FN static Fragment evaluate(const Splat<float>& s, Pixel p) {
    const Real dx = p.x - s.x, dy = p.y - s.y;
    const Window u(dx * s.axis[0][0] + dy * s.axis[0][1], s.half_window[0]);
    const Window v(dx * s.axis[1][0] + dy * s.axis[1][1], s.half_window[1]);
    return {u.rise * v.rise * s.amplitude / (u.run * v.run), s.depth, u, v};
  }

  static constexpr int kSums = 7;

  template <bool kFull>
  AAG_FN static Vec2 differentiate(const Splat<float>& s, const Fragment& f, Real d, Real,
                                   Real* terms) {
    terms[0] = d;
    f.u.backward(s.half_window[0], d, terms[1], terms[3]);
    f.v.backward(s.half_window[1], d, terms[2], terms[4]);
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
