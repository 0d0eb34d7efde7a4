// Front-to-back blending of one pixel's fragments, and its derivative in the same order.
#pragma once

#include "math/linear.h"

namespace aag {

constexpr float kMinAlpha = 1.f / 255, kLog2MinAlpha = -7.99435344f;
constexpr float kMaxAlpha = 0.99f;
constexpr float kMinTransmittance = 1e-4f;

// The alpha that blends, from the one that a method gives. NaN gives 0.
AAG_FN Real effective(Real alpha) { return select(alpha >= kMinAlpha, min(alpha, kMaxAlpha), 0.f); }

// A fragment's share of the pixel, given the transmittance in front of it. Transmittance only
// falls, so the first fragment to be refused shuts out all behind it, with no flag to carry.
AAG_FN Real blend_weight(Real alpha, Real in_front) {
  const Real weight = alpha * in_front;
  return select(in_front - weight >= kMinTransmittance, weight, 0.f);
}

// Puts a fragment behind those so far, and returns its weight.
AAG_FN Real pass_through(Real alpha, Real& transmittance) {
  const Real weight = blend_weight(alpha, transmittance);
  transmittance -= alpha * transmittance;
  return weight;
}

struct PixelValue {
  Vec3 rgb = all3(0.f);
  Real alpha = 0.f, depth = 0.f;

  AAG_FN void add(Real weight, const float* colour, Real fragment_depth) {
    rgb = rgb + vec3(colour) * weight;
    alpha += weight;
    depth += weight * fragment_depth;
  }

  AAG_FN PixelValue finished(const View& view) const {
    return {rgb + vec3(view.background) * (1.f - alpha), alpha, depth / max(alpha, kTiny)};
  }
};

// To first order the loss is the sum of weight x worth over the fragments, plus a constant.
// kFull: alpha and depth have gradients too.
template <bool kFull>
struct PixelGradient {
  Vec3 d_rgb;
  Real d_depth, offset;
  Real total;  // that sum

  PixelGradient() = default;
  AAG_FN PixelGradient(const PixelValue& value, const PixelValue& d, const View& view)
      : d_rgb(d.rgb), d_depth(0.f), offset(-dot(d.rgb, vec3(view.background))) {
    total = dot(d.rgb, value.rgb - vec3(view.background));
    if constexpr (kFull) {
      d_depth = select(value.alpha > 0.f, d.depth / value.alpha, 0.f);
      offset += d.alpha - d_depth * value.depth;
      total += d.alpha * value.alpha;
    }
  }

  AAG_FN Real worth(const float* colour, Real depth) const {
    const Real of_colour = offset + d_rgb.x * colour[0] + d_rgb.y * colour[1] + d_rgb.z * colour[2];
    return kFull ? of_colour + d_depth * depth : of_colour;
  }
};

// All that the backward pass needs to know of a fragment's place in its pixel.
struct FragmentGradient {
  Real weight, log_alpha;  // the second is the gradient of ln(alpha)
};

// From weight x worth of the fragment and of all those behind it. Where the pixel is closed,
// `behind` holds nothing but rounding.
AAG_FN FragmentGradient fragment_gradient(Real alpha, Real weight, Real own, Real behind) {
  const Real odds = alpha * rough_reciprocal(1.f - alpha);
  return {weight, select(weight > 0.f && alpha < kMaxAlpha, own - behind * odds, 0.f)};
}

// A pixel's fragments, met again from front to back.
struct Unblending {
  Real transmittance;
  Real behind;  // weight x worth of those still to come; it starts as PixelGradient::total

  // Takes the alpha that the method gives.
  AAG_FN FragmentGradient next(Real alpha, Real worth) { return after(effective(alpha), worth); }

  AAG_FN FragmentGradient after(Real alpha, Real worth) {
    const Real weight = pass_through(alpha, transmittance), own = weight * worth;
    behind -= own;
    return fragment_gradient(alpha, weight, own, behind);
  }
};

}  // namespace aag
