// Feature channels. They are blended with the weights that colour's pass leaves for each block, so
// nothing here depends on the method.
#pragma once

#include "cpu/block.h"

namespace aag {

// One block's fragments, and the features of their Gaussians.
class BlockFeatures {
 public:
  // `entries` are the tile's, sorted, and `ranks` index them.
  BlockFeatures(const Frame& frame, const Block& block, const Entry* entries, const uint32_t* ranks,
                uint32_t count, const Features& features)
      : frame_(frame),
        block_(block),
        entries_(entries),
        ranks_(ranks),
        count_(count),
        features_(features) {}

  void blend(const Real* weights) const {
    int first = 0;
    for (; first + kAtOnce <= features_.channels; first += kAtOnce) blend<kAtOnce>(weights, first);
    for (; first + 4 <= features_.channels; first += 4) blend<4>(weights, first);
    for (; first < features_.channels; ++first) blend<1>(weights, first);
  }

  // Loads the block's gradient into `d_pixels`, with zeros up to a whole Row of channels, and gives
  // each fragment's worth. Returns the sum of weight x worth, which the image already holds.
  Real worths(const float* d_image, Real* d_pixels, Real* worths) const {
    const int channels = features_.channels;
    std::fill_n(d_pixels, divide_up(channels, kLanes) * kLanes, 0.f);
    float totals[kLanes] = {};
    block_.for_each_pixel([&](size_t pixel, int lane) {
      const float *d = d_image + pixel * channels, *value = features_.image + pixel * channels;
      for (int c = 0; c < channels; ++c) {
        reinterpret_cast<float*>(d_pixels + c)[lane] = d[c];
        totals[lane] += d[c] * value[c];
      }
    });
    for (uint32_t i = 0; i < count_; ++i) {
      const float* values = values_of(i);
      Real sums[4] = {};  // side by side, as each must wait for its last addition
      int c = 0;
      for (; c + 4 <= channels; c += 4) {
        AAG_UNROLL for (int j = 0; j < 4; ++j) sums[j] += d_pixels[c + j] * values[c + j];
      }
      for (; c < channels; ++c) sums[0] += d_pixels[c] * values[c];
      worths[i] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    return Real::load(totals);
  }

  // Adds the features' gradients to the rows of the tile's entries.
  void add_gradients(const Real* d_pixels, const Real* weights, Row* sums) const {
    const size_t rows = divide_up(features_.channels, kLanes);
    for (uint32_t i = 0; i < count_; ++i) {
      for (size_t row = 0; row < rows; ++row) {
        Real terms[kLanes];
        AAG_UNROLL for (int c = 0; c < kLanes; ++c) {
          terms[c] = d_pixels[row * kLanes + c] * weights[i];
        }
        add_lane_sums<kLanes>(terms, sums[ranks_[i] * rows + row]);
      }
    }
  }

 private:
  static constexpr int kAtOnce = kParts == 1 ? 16 : 4;  // channels whose sums fit the registers

  AAG_FN const float* values_of(uint32_t i) const {
    return features_.values + frame_.gaussian_in(entries_[ranks_[i]].slot) * features_.channels;
  }

  template <int kCount>
  void blend(const Real* weights, int first) const {
    Real sums[kCount] = {};
    for (uint32_t i = 0; i < count_; ++i) {
      const float* values = values_of(i) + first;
      AAG_UNROLL for (int c = 0; c < kCount; ++c) sums[c] += weights[i] * values[c];
    }
    float rows[kLanes * kCount + kWidth];
    store_columns<kCount>(sums, rows);
    block_.for_each_pixel([&](size_t pixel, int lane) AAG_INLINE {
      std::memcpy(features_.image + pixel * features_.channels + first, rows + lane * kCount,
                  kCount * sizeof(float));
    });
  }

  const Frame& frame_;
  const Block& block_;
  const Entry* entries_;
  const uint32_t* ranks_;
  const uint32_t count_;
  const Features features_;
};

}  // namespace aag
