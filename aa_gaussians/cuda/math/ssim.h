// The photometric loss at one value: L1, L2, and SSIM in an 11 x 11 Gaussian window with zeros
// outside the image.
#pragma once

#include "math/linear.h"

namespace aag {

constexpr int kRadius = 5, kTaps = 2 * kRadius + 1;

// The window along one axis; sigma is 1.5.
AAG_FN constexpr float tap(int i) {
  constexpr float kWeights[] = {0.00102838008f, 0.00759875814f, 0.0360007721f,
                                0.109360690f,   0.213005538f,   0.266011725f};
  return kWeights[i <= kRadius ? i : 2 * kRadius - i];
}

// For an image x and a target y, SSIM needs the window's mean of each of these.
constexpr int kMoments = 4;
AAG_FN Real moment(int which, Real x, Real y) {
  return which == 0 ? x : which == 1 ? y : which == 2 ? x * x + y * y : x * y;
}

// Returns SSIM, and gives its derivatives by the three means that depend on x.
constexpr int kSlopes = 3;
AAG_FN Real ssim(const Real* means, Real* slopes) {
  constexpr float kC1 = 0.01f * 0.01f, kC2 = 0.03f * 0.03f;
  const Real x = means[0], y = means[1], squares = x * x + y * y;
  const Real a = 2.f * x * y + kC1, b = 2.f * (means[3] - x * y) + kC2;
  const Real c = squares + kC1, d = means[2] - squares + kC2;
  const Real per_cd = 1.f / (c * d), value = a * b * per_cd;
  slopes[0] = 2.f * per_cd * (y * (b - a) + x * value * (c - d));
  slopes[1] = -value * c * per_cd;
  slopes[2] = 2.f * a * per_cd;
  return value;
}

// What turns sums over an image into means.
struct LossWeights {
  float l1, l2, ssim, inner;

  explicit LossWeights(const Loss& loss) {
    const double values = 3.0 * loss.width * loss.height;
    const int width = loss.width - 2 * kRadius, height = loss.height - 2 * kRadius;
    l1 = (1 - loss.ssim_weight) / values;
    l2 = loss.l2_weight / values;
    ssim = loss.ssim_weight / values;
    inner = width > 0 && height > 0 ? 1 / (3.0 * width * height) : 0;
  }
};

// The terms that need no window.
AAG_FN Real pointwise_loss(Real x, Real y, const LossWeights& weights) {
  return abs(x - y) * (abs(x - y) * weights.l2 + weights.l1);
}

// The loss's gradient at x, from the window's means of the slopes.
AAG_FN Real loss_gradient(Real x, Real y, const Real* slopes, const LossWeights& weights) {
  return select(x > y, weights.l1, select(x < y, -weights.l1, 0.f)) + (x - y) * (2 * weights.l2) -
         (slopes[0] + 2.f * x * slopes[1] + y * slopes[2]) * weights.ssim;
}

AAG_FN float clipped(float value) { return value > 1.f ? 1.f : value; }

AAG_FN float from_byte(int value) { return value / 255.f; }

AAG_FN float composited(int value, int alpha, float background) {
  return background + (from_byte(value) - background) * from_byte(alpha);
}

}  // namespace aag
