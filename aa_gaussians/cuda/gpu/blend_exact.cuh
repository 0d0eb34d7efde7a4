// The exact order of each pixel, whatever the scene, at the price of many passes over the tile's
// list: each finds the nearest few fragments behind those already blended.
#pragma once

#include "gpu/pixels.cuh"

namespace aag {

// The whole warp calls blend(gaussian), as in `for_each_in_queued_order`.
template <class Method, class Blend>
AAG_FN void for_each_in_exact_order(const Frame& frame, const ThreadPixel& pixel,
                                    const float& transmittance, Blend blend) {
  constexpr int kPerPass = 16;
  constexpr uint64_t kNone = UINT64_MAX;
  const typename Method::Pixel at = pixel.centre<Method>(frame.view);
  const uint2 range = frame.ranges[pixel.tile];
  const Packed<Method>* splats = splats_of<Method>(frame);
  for (uint64_t done = 0; __any_sync(kWholeWarp, done != kNone);) {
    uint64_t nearest[kPerPass];  // (depth, Gaussian), in order
    AAG_UNROLL for (uint64_t& key : nearest) key = kNone;
    for (uint32_t first = range.x; first < range.y; first += kWarp) {
      bool hit = first + lane() < range.y;
      if (hit && frame.view.culling) {
        const Packed<Method> packed = splats[frame.entries[first + lane()]];
        hit = Method::reach(packed.splat, frame.view, pixel.patch()).hit;
      }
      for (unsigned hits = __ballot_sync(kWholeWarp, hit); hits; hits &= hits - 1) {
        const uint32_t gaussian = frame.entries[first + __ffs(hits) - 1];
        const Packed<Method> packed = splats[gaussian];
        const auto fragment = Method::evaluate(packed.splat, at);
        uint64_t key =
            uint64_t(as_bits(Method::order(packed.splat, at, fragment))) << 32 | gaussian;
        if (!(fragment.alpha >= kMinAlpha) || key <= done || key > nearest[kPerPass - 1]) continue;
        AAG_UNROLL for (uint64_t& held : nearest) {
          const uint64_t farther = held > key ? held : key;
          held = held > key ? key : held;
          key = farther;
        }
      }
    }
    done = nearest[kPerPass - 1];
    const auto pending = [&] { return nearest[0] != kNone && transmittance >= kMinTransmittance; };
    while (__any_sync(kWholeWarp, pending())) {
      blend(pending() ? uint32_t(nearest[0]) : kNoGaussian);
      // Shifting keeps every index constant, and so the keys in registers.
      AAG_UNROLL for (int i = 0; i < kPerPass; ++i) nearest[i] =
          i + 1 < kPerPass ? nearest[i + 1] : kNone;
    }
    if (transmittance < kMinTransmittance) done = kNone;
  }
}

}  // namespace aag
