// Feature channels, which are blended with colour's weights, a slice of them at a time.
#pragma once

#include "gpu/pixels.cuh"

namespace aag {

// Up to kSize consecutive channels of a Gaussian or a pixel, and zeros after the last.
template <int kSize>
struct Slice {
  float of[kSize] = {};

  AAG_FN void load(const float* rows, size_t row, int channels, int first) {
    const float* from = rows + row * channels + first;
    if (channels % 4 == 0 && reinterpret_cast<uintptr_t>(rows) % sizeof(float4) == 0) {
      AAG_UNROLL for (int c = 0; c < kSize; c += 4) {
        if (first + c >= channels) continue;
        const float4 four = *reinterpret_cast<const float4*>(from + c);
        of[c] = four.x, of[c + 1] = four.y, of[c + 2] = four.z, of[c + 3] = four.w;
      }
    } else {
      AAG_UNROLL for (int c = 0; c < kSize; ++c) {
        if (first + c < channels) of[c] = from[c];
      }
    }
  }
};

constexpr int kChannelsPerPass = 32;

// Blends the channels from `first` on.
template <class Walk>
__global__ void __launch_bounds__(kTilePixels) blend_features(const Frame frame, int first) {
  __shared__ typename Walk::Storage storage;
  const ThreadPixel pixel(frame);
  const Features& features = frame.output.features;
  Slice<kChannelsPerPass> sums;
  float transmittance = pixel.transmittance();
  Walk{frame, pixel, storage}.for_each_fragment(
      transmittance, [&](uint32_t gaussian, const auto&, const auto& fragment) {
        const float weight = pass_through(effective(fragment.alpha), transmittance);
        if (weight == 0) return;
        Slice<kChannelsPerPass> values;
        values.load(features.values, gaussian, features.channels, first);
        AAG_UNROLL for (int c = 0; c < kChannelsPerPass; ++c) sums.of[c] += weight * values.of[c];
      });
  if (!pixel.inside) return;
  float* to = features.image + pixel.place(frame.view) * features.channels + first;
  AAG_UNROLL for (int c = 0; c < kChannelsPerPass; ++c) {
    if (first + c < features.channels) to[c] = sums.of[c];
  }
}

// The features' part in a pixel's backward pass.
struct FeatureGradient {
  const Features &features, &d;
  size_t place;  // the pixel's

  // Their share of PixelGradient::total.
  AAG_FN float total() const {
    float sum = 0;
    const size_t first = place * features.channels;
    for (int c = 0; c < features.channels; ++c)
      sum += d.image[first + c] * features.image[first + c];
    return sum;
  }

  // The whole warp calls this. Adds a fragment's terms to the gradient of its Gaussian's features,
  // and returns their share of its worth.
  template <class Walk>
  AAG_FN float add(const Walk& walk, uint32_t gaussian, float weight) const {
    constexpr int kSize = 8;
    float worth = 0;
    for (int first = 0; first < features.channels; first += kSize) {
      Slice<kSize> values, terms;
      if (weight > 0) {
        values.load(features.values, gaussian, features.channels, first);
        terms.load(d.image, place, features.channels, first);
      }
      AAG_UNROLL for (int c = 0; c < kSize; ++c) {
        worth += terms.of[c] * values.of[c];
        terms.of[c] *= weight;
      }
      const int left = features.channels - first;
      walk.template add<kSize>(terms.of, left < kSize ? left : kSize, gaussian, d.values + first,
                               features.channels);
    }
    return worth;
  }
};

}  // namespace aag
