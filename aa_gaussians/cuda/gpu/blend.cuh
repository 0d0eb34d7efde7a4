// Blends a tile in the order of its list, and runs any method's blending backward.
#pragma once

#include <type_traits>

#include "gpu/features.cuh"
#include "gpu/list_walk.cuh"
#include "gpu/record.cuh"

namespace aag {

// How the passes after the first meet its fragments again.
template <class Method>
using WalkOf = std::conditional_t<Method::kSortsPixels, RecordWalk<Method>, ListWalk<Method>>;

template <class Method>
__global__ void __launch_bounds__(kTilePixels) blend(const Frame frame) {
  __shared__ typename ListWalk<Method>::Storage storage;
  const ThreadPixel pixel(frame);
  PixelValue value;
  float transmittance = pixel.transmittance();
  ListWalk<Method>{frame, pixel, storage}.for_each_fragment(
      transmittance, [&](uint32_t, const auto& splat, const auto& fragment) {
        const float weight = pass_through(effective(fragment.alpha), transmittance);
        value.add(weight, splat.colour, fragment.depth);
      });
  store_tile(frame, pixel, value, reinterpret_cast<float (*)[5]>(&storage));
}

// Adds to the frame's sums, and to `d_features.values`.
template <class Method, bool kFull>
__global__ void __launch_bounds__(kTilePixels)
    blend_backward(const Frame frame, const Image image, const Image d_image,
                   const Features features, const Features d_features) {
  __shared__ typename WalkOf<Method>::Storage storage;
  const ThreadPixel pixel(frame);
  const WalkOf<Method> walk = {frame, pixel, storage};
  const PixelGradient<kFull> gradient(pixel.load(image, frame.view),
                                      pixel.load(d_image, frame.view), frame.view);
  const FeatureGradient of_features = {features, d_features, pixel.place(frame.view)};
  Unblending unblending = {pixel.transmittance(), gradient.total};
  if (kFull && pixel.inside) unblending.behind += of_features.total();
  walk.for_each_fragment(
      unblending.transmittance, [&](uint32_t gaussian, const auto& splat, const auto& fragment) {
        const float weight = blend_weight(effective(fragment.alpha), unblending.transmittance);
        const bool shows = __any_sync(kWholeWarp, weight > 0);
        float worth = gradient.worth(splat.colour, fragment.depth);
        if (kFull && shows) worth += of_features.add(walk, gaussian, weight);
        const FragmentGradient d = unblending.next(fragment.alpha, worth);
        if (!shows) return;
        constexpr int kCount = kSumCount<Method, kFull>;
        float terms[kCount];
        fragment_terms<Method>(splat, fragment, gradient, d, terms);
        walk.template add<kCount>(terms, kCount, gaussian, frame.sums, kMaxSums);
      });
}

}  // namespace aag
