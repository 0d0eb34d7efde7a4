// The optimizer: regularisers, MCMC's position noise, and Adam.
#pragma once

#include "math/shape.h"

namespace aag {

constexpr float kEpsilon = 1e-15f;

// Counter-based, so that results depend on neither the order of work nor the device.
AAG_FN Bits scrambled(Bits x) {
  x = (x ^ (x >> 16)) * Bits(0x7feb352d);
  x = (x ^ (x >> 15)) * Bits(0x846ca68b);
  return x ^ (x >> 16);
}

// Unit variance and close to normal: the sum of four random bytes.
AAG_FN Real normal_noise(Bits counter) {
  const Bits bytes = scrambled(counter), mask = 0x00ff00ff;
  const Bits pairs = (bytes & mask) + ((bytes >> 8) & mask);
  return (to_real((pairs & Bits(0xffff)) + (pairs >> 16)) - 510.f) * (1 / 147.8f);
}

AAG_FN bool perturbs(const Update& u) {
  return u.opacity_decay != 0 || u.scale_decay != 0 || u.ratio_decay != 0 || u.noise != 0;
}

AAG_FN bool skips_unseen(const Update& u) { return u.sparse && !perturbs(u); }

// Adds the regularisers' gradients to `d`, the gradient of the raw parameters.
AAG_FN void regularise(const Gaussian& g, const Update& u, Gaussian& d) {
  d.opacity += g.opacity * (1.f - g.opacity) * u.opacity_decay;
  d.scale = d.scale + g.scale * Real(u.scale_decay);
  if (u.ratio_decay == 0) return;
  const Real longest = largest(g.scale), shortest = min(g.scale.x, min(g.scale.y, g.scale.z));
  const Real ratio = longest / shortest;
  const Real push = select(ratio > u.max_ratio && is_finite(ratio), ratio * u.ratio_decay, 0.f);
  const auto share = [&](Real scale) AAG_INLINE {
    return select(scale == longest, push, select(scale == shortest, -push, 0.f));
  };
  d.scale = d.scale + Vec3{share(g.scale.x), share(g.scale.y), share(g.scale.z)};
}

// The mean after noise shaped by the covariance, which only nearly transparent Gaussians feel.
AAG_FN Vec3 jittered_mean(const Gaussian& g, const Update& u, Bits index) {
  const Bits counter = index * Bits(3) + Bits(u.seed);
  const Vec3 noise = {normal_noise(counter), normal_noise(counter + Bits(1)),
                      normal_noise(counter + Bits(2))};
  const Mat3 rotation = rotation_of(g.quat);
  const Real strength = sigmoid(100.f * (0.005f - g.opacity)) * u.noise;
  const Vec3 jitter = rotation * ((noise * rotation) * g.scale * g.scale) * strength;
  const Mask sane = is_finite(sum(jitter));
  return g.mean + Vec3{select(sane, jitter.x, 0.f), select(sane, jitter.y, 0.f),
                       select(sane, jitter.z, 0.f)};
}

// The factor on a mean's rate. A step that suits a large Gaussian would throw a small one about.
AAG_FN Real means_pace(Vec3 log_scale, const Update& u) {
  if (u.size_power == 0) return 1.f;
  return exp2(clamp((largest(log_scale) - u.log_size) * u.size_power, -2.f, 2.5f) * kLog2E);
}

// Both moments share a word, as bfloat16. The second changes by less than its last bit in a
// step, so it is rounded at random, which keeps it unbiased. `index` is the value's place.
AAG_FN void adam(Real& value, Bits& moments, Real gradient, Real rate, const Update& u,
                 Bits index) {
  const Bits high = 0xffff0000;
  gradient = select(abs(gradient) < 1e18f, gradient, 0.f);
  const Real first = as_real(moments & high) * u.beta1 + gradient * (1 - u.beta1);
  const Real second = as_real(moments << 16) * u.beta2 + gradient * gradient * (1 - u.beta2);
  value -= rate * first * rough_reciprocal(sqrt(second * u.second_correction) + kEpsilon);
  const Bits dither = (index * Bits(0x9e3779b1) + Bits(u.seed)) >> 16;
  moments = ((as_bits(first) + Bits(0x8000)) & high) | ((as_bits(second) + dither) >> 16);
}

}  // namespace aag
