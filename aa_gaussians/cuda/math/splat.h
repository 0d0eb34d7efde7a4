// The two ends of the pipeline for any method (see methods/all.h): a Gaussian becomes a splat,
// and the sums over its fragments become its gradient.
#pragma once

#include "math/blend.h"
#include "math/sh.h"
#include "math/shape.h"

namespace aag {

constexpr uint64_t kMaxEntries = 1u << 28;
constexpr const char* kTooManyEntries =
    "the Gaussians overlap over 2^28 tiles in all: render a smaller image, or fewer of them";

// Bounds and culling keep this much more, in log2 of alpha, so that rounding drops nothing.
constexpr float kCullMargin = 0.02f;

template <class Method>
using SplatOf = typename Method::template Splat<float>;
template <class Method>
using SplatLanes = typename Method::template Splat<Real>;
template <class Method>
constexpr int kSplatFloats = sizeof(SplatOf<Method>) / sizeof(float);
constexpr int kMaxSplatFloats = 16;  // a cache line

// Whether a splat can give a fragment in a rectangle, and its depth where it is strongest there.
struct Reach {
  Mask hit;
  Real depth;
};

// What a tile or a block sorts by. It is positive, so its bits sort as it does.
template <bool kSortsPixels>
AAG_FN Real depth_key(const Reach& reach, Real centre_depth) {
  return clamp(kSortsPixels ? reach.depth : centre_depth, kTiny, kHuge);
}

template <class Method>
struct Prepared {
  SplatLanes<Method> splat;
  Rect bounds;
  Mask visible;
};

// The pixel centres of a box of pixels.
AAG_FN Rect centres(Real x, Real y, float width, float height) {
  return {x + 0.5f, y + 0.5f, x + (width - 0.5f), y + (height - 0.5f)};
}

// The first and last tiles with a pixel centre inside the bounds; `visible` is cleared if none.
AAG_FN Rect tiles_within(const Rect& bounds, const View& view, Mask& visible) {
  const float width = view.width, height = view.height;
  const Real left = -floor(0.5f - clamp(bounds.left, 0.f, width + 1));
  const Real top = -floor(0.5f - clamp(bounds.top, 0.f, height + 1));
  const Real right = floor(clamp(bounds.right, -1.f, width) - 0.5f);
  const Real bottom = floor(clamp(bounds.bottom, -1.f, height) - 0.5f);
  visible = visible && left <= right && top <= bottom;
  constexpr float kScale = 1.f / kTile;
  return {floor(left * kScale), floor(top * kScale), floor(right * kScale), floor(bottom * kScale)};
}

// Gives a splat its colour, and hides it if any of its values is not finite.
template <class Method>
AAG_FN void paint(Prepared<Method>& prepared, Vec3 colour) {
  Real* values = reinterpret_cast<Real*>(&prepared.splat);
  Real total = sum(colour);
  AAG_UNROLL for (int i = 3; i < kSplatFloats<Method>; ++i) total += values[i];
  prepared.visible = prepared.visible && is_finite(total);
  values[0] = max(colour.x, 0.f), values[1] = max(colour.y, 0.f), values[2] = max(colour.z, 0.f);
}

// A splat's sums over its fragments: colour, the method's own, the absolute screen gradient
// that densification wants, and if kFull, depth.
constexpr int kMaxSums = 16;
template <class Method, bool kFull>
constexpr int kSumCount = 3 + Method::kSums + 2 + kFull;

template <class Method, bool kFull>
AAG_FN void fragment_terms(const SplatOf<Method>& splat, const typename Method::Fragment& fragment,
                           const PixelGradient<kFull>& pixel, FragmentGradient d, Real* terms) {
  const Real weight = d.weight;
  terms[0] = pixel.d_rgb.x * weight;
  terms[1] = pixel.d_rgb.y * weight;
  terms[2] = pixel.d_rgb.z * weight;
  const Real d_depth = pixel.d_depth * weight;
  const Vec2 pull =
      Method::template differentiate<kFull>(splat, fragment, d.log_alpha, d_depth, terms + 3);
  Real* last = terms + 3 + Method::kSums;
  last[0] = abs(pull.x), last[1] = abs(pull.y);
  if constexpr (kFull) last[2] = d_depth;
}

struct Gradient {
  Gaussian gaussian;
  ViewGradient view;
  Real statistics[kStatistics], screen[kScreenGradients];
};

// Also replaces `sh` by its gradient.
template <class Method>
AAG_FN Gradient gaussian_backward(const Shape& shape, const Scene& scene, const View& view,
                                  const Real* sums, bool full, Real* sh) {
  Gradient result;
  const Real* last = sums + 3 + Method::kSums;
  const ShapeGradient d = Method::prepare_backward(shape, view, sums + 3, full ? last[2] : 0.f);
  const Vec3 d_direction =
      sh_backward(sh, scene.sh_count, shape.direction, {sums[0], sums[1], sums[2]});
  result.gaussian = shape_backward(shape, view, d, d_direction, result.view);
  if (scene.raw) result.gaussian = activation_backward(shape.gaussian, result.gaussian);

  // Densification thresholds are in units of half the image.
  const auto norm = [&](Real x, Real y) AAG_INLINE {
    return 0.5f * sqrt(square(x * float(view.width)) + square(y * float(view.height)));
  };
  const Vec2 unit = Method::pull_unit(view);
  Real* screen = result.screen;
  screen[0] = d.screen.x, screen[1] = d.screen.y;
  screen[2] = last[0] * unit.x, screen[3] = last[1] * unit.y;
  result.statistics[0] = norm(screen[0], screen[1]);
  result.statistics[1] = norm(screen[2], screen[3]);
  result.statistics[2] = 1.f;
  return result;
}

// Zeroes what belongs to hidden Gaussians and what overflowed, so that it spreads no further.
AAG_FN Real contained(Real value, Mask visible) {
  return select(visible && is_finite(value), value, 0.f);
}

template <class Struct>
AAG_FN void contain(Struct& values, Mask visible) {
  Real* value = reinterpret_cast<Real*>(&values);
  AAG_UNROLL for (int i = 0; i < int(sizeof(Struct) / sizeof(Real)); ++i) {
    value[i] = contained(value[i], visible);
  }
}

}  // namespace aag
