// Blends a tile in the order of its list, forward and backward.
//
// The block fetches splats into shared memory. Each warp then tests 32 at once against its patch,
// a splat to a lane, and evaluates only those that pass, a pixel to a lane.
#pragma once

#include "gpu/pixels.cuh"

namespace aag {

template <class Method>
struct Batch {
  Packed<Method> splats[kTilePixels];
  uint32_t gaussians[kTilePixels];
};

// The whole warp calls visit(gaussian, splat, fragment), which lowers `transmittance`.
template <class Method, class Visit>
AAG_FN void for_each_fragment(const Frame& frame, const ThreadPixel& pixel, Batch<Method>& batch,
                              const float& transmittance, Visit visit) {
  const typename Method::Pixel at = Method::pixel(frame.view, pixel.x + 0.5f, pixel.y + 0.5f);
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

template <class Method>
__global__ void __launch_bounds__(kTilePixels) blend(const Frame frame) {
  __shared__ Batch<Method> batch;
  const ThreadPixel pixel(frame);
  PixelValue value;
  float transmittance = pixel.transmittance();
  for_each_fragment(frame, pixel, batch, transmittance,
                    [&](uint32_t, const auto& splat, const auto& fragment) {
                      const float weight = pass_through(effective(fragment.alpha), transmittance);
                      value.add(weight, splat.colour, fragment.depth);
                    });
  store_tile(frame, pixel, value, reinterpret_cast<float (*)[5]>(&batch));
}

template <class Method, bool kFull>
__global__ void __launch_bounds__(kTilePixels)
    blend_backward(const Frame frame, const Image image, const Image d_image) {
  __shared__ Batch<Method> batch;
  const ThreadPixel pixel(frame);
  const PixelGradient<kFull> gradient(pixel.load(image, frame.view),
                                      pixel.load(d_image, frame.view), frame.view);
  Unblending unblending = {pixel.transmittance(), gradient.total};
  for_each_fragment(frame, pixel, batch, unblending.transmittance,
                    [&](uint32_t gaussian, const auto& splat, const auto& fragment) {
                      const FragmentGradient d = unblending.next(
                          fragment.alpha, gradient.worth(splat.colour, fragment.depth));
                      if (!__any_sync(kWholeWarp, d.weight > 0)) return;
                      add_fragment_terms<Method>(frame, gaussian, splat, fragment, gradient, d);
                    });
}

}  // namespace aag
