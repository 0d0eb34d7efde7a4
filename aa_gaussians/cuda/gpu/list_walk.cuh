// Meets a tile's fragments in the order of its list.
//
// The block fetches splats into shared memory. Each warp then tests 32 at once against its patch,
// a splat to a lane, and evaluates only those that pass, a pixel to a lane.
#pragma once

#include "gpu/pixels.cuh"

namespace aag {

template <class Method>
struct ListWalk {
  struct Storage {
    Packed<Method> splats[kTilePixels];
    uint32_t gaussians[kTilePixels];
  };

  const Frame& frame;
  const ThreadPixel& pixel;
  Storage& batch;

  // The whole warp calls visit(gaussian, splat, fragment), which lowers `transmittance`.
  template <class Visit>
  AAG_FN void for_each_fragment(const float& transmittance, Visit visit) const {
    const typename Method::Pixel at = pixel.centre<Method>(frame.view);
    const uint2 range = frame.ranges[pixel.tile];
    const auto open = [&] { return transmittance >= kMinTransmittance; };
    for (uint32_t first = range.x; first < range.y && __syncthreads_or(open());
         first += kTilePixels) {
      const uint32_t count = range.y - first < kTilePixels ? range.y - first : kTilePixels;
      if (threadIdx.x < count) {
        const uint32_t gaussian = batch.gaussians[threadIdx.x] = frame.entries[first + threadIdx.x];
        batch.splats[threadIdx.x] = splats_of<Method>(frame)[gaussian];
      }
      __syncthreads();
      for (uint32_t base = 0; base < count && __any_sync(kWholeWarp, open()); base += kWarp) {
        bool hit = base + lane() < count;
        if (hit && frame.view.culling) {
          const Packed<Method> packed = batch.splats[base + lane()];
          hit = Method::reach(packed.splat, frame.view, pixel.patch()).hit;
        }
        for (unsigned hits = __ballot_sync(kWholeWarp, hit); hits; hits &= hits - 1) {
          const uint32_t i = base + __ffs(hits) - 1;
          const Packed<Method> packed = batch.splats[i];
          visit(batch.gaussians[i], packed.splat, Method::evaluate(packed.splat, at));
        }
      }
    }
  }

  // The whole warp calls this during a visit, to add the first `count` of each thread's terms to
  // its Gaussian's row. All have the same one, so it costs one atomic instruction.
  template <int kCount>
  AAG_FN void add(float* terms, int count, uint32_t gaussian, float* rows, int stride) const {
    const float sum = warp_sums<kCount>(terms);
    if (lane() < count) atomicAdd(rows + size_t(gaussian) * stride + lane(), sum);
  }
};

}  // namespace aag
