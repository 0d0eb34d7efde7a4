// A thread's pixel. A block is a tile, and each of its warps a patch of 8 x 4 pixels.
#pragma once

#include "gpu/frame.cuh"

namespace aag {

constexpr int kTilePixels = kTile * kTile, kWarpsPerTile = kTilePixels / kWarp;
constexpr int kPatchWidth = 8, kPatchHeight = 4;

struct ThreadPixel {
  int index, tile, patch_left, patch_top, x, y;
  bool inside;

  // `patch` counts warps over the whole image.
  AAG_FN ThreadPixel(const Frame& frame, int patch) : index(patch), tile(patch / kWarpsPerTile) {
    constexpr int kAcross = kTile / kPatchWidth;
    patch %= kWarpsPerTile;
    patch_left = tile % frame.tiles_across * kTile + patch % kAcross * kPatchWidth;
    patch_top = tile / frame.tiles_across * kTile + patch / kAcross * kPatchHeight;
    x = patch_left + lane() % kPatchWidth, y = patch_top + lane() / kPatchWidth;
    inside = x < frame.view.width && y < frame.view.height;
  }
  AAG_FN explicit ThreadPixel(const Frame& frame)
      : ThreadPixel(frame, blockIdx.x * (blockDim.x / kWarp) + threadIdx.x / kWarp) {}

  AAG_FN Rect patch() const { return centres(patch_left, patch_top, kPatchWidth, kPatchHeight); }
  // Threads beyond the image start opaque, so they never keep a warp at work.
  AAG_FN float transmittance() const { return inside ? 1.f : 0.f; }

  AAG_FN PixelValue load(const Image& image, const View& view) const {
    PixelValue value;
    if (!inside) return value;
    const size_t i = size_t(y) * view.width + x;
    value.rgb = vec3(image.rgb + 3 * i);
    if (image.alpha) value.alpha = image.alpha[i], value.depth = image.depth[i];
    return value;
  }
};

// Every thread of a tile's block calls this. `scratch` is shared, and no longer in use.
AAG_FN void store_tile(const Frame& frame, const ThreadPixel& pixel, PixelValue value,
                       float (*scratch)[5]) {
  const int shrink = frame.output.shrink;
  if (shrink > 1) {
    const int place = pixel.y % kTile * kTile + pixel.x % kTile;
    float* channels = reinterpret_cast<float*>(&value);
    __syncthreads();
    for (int step = 1; step < shrink; step *= 2) {
      AAG_UNROLL for (int c = 0; c < 5; ++c) scratch[place][c] = channels[c];
      __syncthreads();
      AAG_UNROLL for (int c = 0; c < 5; ++c) {
        channels[c] =
            0.25f * (channels[c] + scratch[place ^ step][c] + scratch[place ^ (kTile * step)][c] +
                     scratch[place ^ ((kTile + 1) * step)][c]);
      }
      __syncthreads();
    }
  }
  if (!pixel.inside || (pixel.x | pixel.y) & (shrink - 1)) return;
  const Image& image = frame.output.image;
  const size_t i = size_t(pixel.y / shrink) * (frame.view.width / shrink) + pixel.x / shrink;
  value = value.finished(frame.view);
  image.rgb[3 * i] = value.rgb.x, image.rgb[3 * i + 1] = value.rgb.y,
                image.rgb[3 * i + 2] = value.rgb.z;
  if (image.alpha) image.alpha[i] = value.alpha, image.depth[i] = value.depth;
}

// The whole warp calls this for one splat: it costs one atomic instruction, on one cache line.
template <class Method, bool kFull>
AAG_FN void add_fragment_terms(const Frame& frame, uint32_t gaussian, const SplatOf<Method>& splat,
                               const typename Method::Fragment& fragment,
                               const PixelGradient<kFull>& gradient, FragmentGradient d) {
  constexpr int kCount = kSumCount<Method, kFull>;
  float terms[kCount];
  fragment_terms<Method>(splat, fragment, gradient, d, terms);
  const float sum = warp_sums<kCount>(terms);
  if (lane() < kCount) atomicAdd(frame.sums + size_t(gaussian) * kMaxSums + lane(), sum);
}

}  // namespace aag
