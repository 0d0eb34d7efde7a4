// A thread's pixel. A block is a tile, and each of its warps a patch of 8 x 4 pixels.
#pragma once

#include "gpu/frame.cuh"

namespace aag {

constexpr int kTilePixels = kTile * kTile, kWarpsPerTile = kTilePixels / kWarp;
constexpr int kPatchWidth = 8, kPatchHeight = 4;

struct ThreadPixel {
  int index;  // the patch's, over the whole image
  int tile, patch_left, patch_top, x, y;
  bool inside;

  AAG_FN explicit ThreadPixel(const Frame& frame) : tile(blockIdx.x) {
    constexpr int kAcross = kTile / kPatchWidth;
    const int patch = threadIdx.x / kWarp;
    index = tile * kWarpsPerTile + patch;
    patch_left = tile % frame.tiles_across * kTile + patch % kAcross * kPatchWidth;
    patch_top = tile / frame.tiles_across * kTile + patch / kAcross * kPatchHeight;
    x = patch_left + lane() % kPatchWidth, y = patch_top + lane() / kPatchWidth;
    inside = x < frame.view.width && y < frame.view.height;
  }

  template <class Method>
  AAG_FN typename Method::Pixel centre(const View& view) const {
    return Method::pixel(view, x + 0.5f, y + 0.5f);
  }
  AAG_FN size_t place(const View& view) const { return size_t(y) * view.width + x; }
  AAG_FN Rect patch() const { return centres(patch_left, patch_top, kPatchWidth, kPatchHeight); }
  // Threads beyond the image start opaque, so they never keep a warp at work.
  AAG_FN float transmittance() const { return inside ? 1.f : 0.f; }

  AAG_FN PixelValue load(const Image& image, const View& view) const {
    PixelValue value;
    if (!inside) return value;
    const size_t i = place(view);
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

}  // namespace aag
