// The integral of a 1D Gaussian of peak 1 over a window one pixel wide, and its derivatives.
//
// The paper takes it as a difference of two logistic CDFs. For sigma over 1, a Gaussian with the
// window's variance added is both cheaper and closer to the true integral, and does not cancel,
// so the first fades into the second. Positions and half-widths are in standard deviations.
#pragma once

#include "math/linear.h"

namespace aag {

constexpr float kFadeStart = 0.5f, kFadeEnd = 0.45f;  // half-widths
constexpr float kRootTwoPi = 2.50662827f;

// What a splat keeps for one axis.
struct WindowShape {
  Real code;  // thin: the half-width. Wide, and negative: log2 of the value is code x^2.
  Real gain;  // the factor that `Window::value` leaves out

  AAG_FN explicit WindowShape(Real variance) {
    const Real half = 0.5f / sqrt(variance), kept = 1.f / (1.f + half * half * (1.f / 3));
    code = select(half < kFadeEnd, kept * (-0.5f * kLog2E), half);
    gain = select(half < kFadeEnd, sqrt(kept), (0.5f * kRootTwoPi) / half);
  }
};

struct WindowSlopes {
  Real x, by_mean, by_log_sigma;  // derivatives of the integral's logarithm at x
};

struct Window : WindowSlopes {
  Real value;
};

// Its `value` is a base-2 logarithm, so that two can share one exponential.
AAG_FN Window wide_window(Real x, Real code) {
  const Real kept = code * (-2 / kLog2E), by_mean = x * kept;
  return {{x, by_mean, by_mean * by_mean + (1.f - kept)}, x * code * x};
}

// S(x) = 1 / (1 + odds(x)).
AAG_FN Real odds(Real x) { return exp2_of_small(x * (x * x * (-0.07f * kLog2E) - 1.6f * kLog2E)); }

AAG_FN Window logistic_window(Real x, float half) {
  // S(-5) is 5e-8, and its odds are far from overflow.
  const Real outer = abs(x) + half, inner = max(abs(x) - half, -5.f);
  const Real outer_odds = odds(outer), inner_odds = odds(inner);
  const Real rise = inner_odds - outer_odds;
  const Real run = (1.f + outer_odds) * (1.f + inner_odds);
  const Real per_run = rough_reciprocal(run), per_value = rough_reciprocal(rise * run + kTiny);
  const Real at_outer = (1.6f + 0.21f * square(outer)) * outer_odds * square(1.f + inner_odds);
  const Real at_inner = (1.6f + 0.21f * square(inner)) * inner_odds * square(1.f + outer_odds);
  const Real outward = (at_inner - at_outer) * per_value;
  const Real by_mean = as_real(as_bits(outward) ^ (as_bits(x) & Bits(0x80000000)));
  return {{x, by_mean, 1.f + by_mean * x - (at_inner + at_outer) * per_value * half},
          rise * per_run};
}

AAG_FN Window thin_window(Real x, float half) {
  const Window thin = logistic_window(x, half);
  if (half >= kFadeStart) return thin;

  constexpr float kSlope = 1 / (kFadeStart - kFadeEnd);
  const float share = (half - kFadeEnd) * kSlope, kept = 1 / (1 + half * half * (1.f / 3));
  const Window wide = wide_window(x, kept * (-0.5f * kLog2E));
  const Real wide_value = exp2(wide.value) * (sqrtf(kept) * half * (2 / kRootTwoPi));
  const Real a = thin.value * share, b = wide_value * (1 - share);
  const Real per_sum = rough_reciprocal(max(a + b, kTiny));
  const Real fading = (wide_value - thin.value) * (half * kSlope);
  return {{x, (a * thin.by_mean + b * wide.by_mean) * per_sum,
           (a * thin.by_log_sigma + b * wide.by_log_sigma + fading) * per_sum},
          a + b};
}

}  // namespace aag
