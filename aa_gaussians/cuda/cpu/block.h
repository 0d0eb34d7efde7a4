// A block of 4 x 4 pixels, one in each lane, and its place in an image.
#pragma once

#include "cpu/frame.h"

namespace aag {

struct Block {
  int left, top, width, height;  // the size is less than kBlock at the image's edges
  size_t pitch;

  AAG_FN Block(const Frame& frame, int tile, int block)
      : left(tile % frame.tiles_across * kTile + block % kBlocksAcross * kBlock),
        top(tile / frame.tiles_across * kTile + block / kBlocksAcross * kBlock),
        width(std::min(frame.view.width - left, kBlock)),
        height(std::min(frame.view.height - top, kBlock)),
        pitch(frame.view.width) {}

  AAG_FN static Real column() { return to_real(lane_index() & Bits(kBlock - 1)); }
  AAG_FN static Real row() { return to_real(lane_index() >> 2); }
  AAG_FN bool outside() const { return width <= 0 || height <= 0; }

  template <class Method>
  AAG_FN typename Method::Pixel pixels(const View& view) const {
    return Method::pixel(view, column() + (left + 0.5f), row() + (top + 0.5f));
  }

  // Lanes beyond the image start opaque, so they never keep a block at work.
  AAG_FN Real transmittance() const {
    return select(column() < float(width) && row() < float(height), 1.f, 0.f);
  }

  // Calls visit(index in the image, lane) for each pixel.
  template <class Visit>
  AAG_FN void for_each_pixel(Visit visit) const {
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < width; ++x) visit((top + y) * pitch + left + x, y * kBlock + x);
    }
  }

  // Calls copy(index in the image, index among the lanes' rows, count) for each row of pixels.
  template <int kChannels, class Copy>
  AAG_FN void for_each_row(Copy copy) const {
    for (int y = 0; y < height; ++y) {
      const size_t index = ((top + y) * pitch + left) * kChannels;
      if (width == kBlock) copy(index, y * kBlock * kChannels, kBlock * kChannels);
      else copy(index, y * kBlock * kChannels, width * kChannels);
    }
  }

  template <int kChannels>
  AAG_FN void store(const Real* channels, float* image) const {
    float rows[kLanes * kChannels + kWidth];
    if constexpr (kChannels == 1) channels->store(rows);
    else store_columns<kChannels>(channels, rows);
    for_each_row<kChannels>([&](size_t index, int lane, int count) AAG_INLINE {
      std::memcpy(image + index, rows + lane, count * sizeof(float));
    });
  }

  template <int kChannels>
  AAG_FN void load(const float* image, Real* channels) const {
    float rows[kLanes * kChannels + kWidth] = {};
    for_each_row<kChannels>([&](size_t index, int lane, int count) AAG_INLINE {
      std::memcpy(rows + lane, image + index, count * sizeof(float));
    });
    load_rows<kChannels>(rows, 0, 2 * kLanes, channels);
  }

  AAG_FN void store(const PixelValue& value, const Image& image) const {
    store<3>(&value.rgb.x, image.rgb);
    if (image.alpha) store<1>(&value.alpha, image.alpha), store<1>(&value.depth, image.depth);
  }

  AAG_FN PixelValue load(const Image& image) const {
    PixelValue value;
    load<3>(image.rgb, &value.rgb.x);
    if (image.alpha) load<1>(image.alpha, &value.alpha), load<1>(image.depth, &value.depth);
    return value;
  }
};

// Averages a tile's blocks into an image that is Output::shrink times smaller.
class Shrinker {
 public:
  Shrinker(const Frame& frame, int tile)
      : frame_(frame),
        shift_(__builtin_ctz(frame.output.shrink)),
        side_(kTile >> shift_),
        left_(tile % frame.tiles_across * side_),
        top_(tile / frame.tiles_across * side_) {
    std::fill_n(&sums_[0][0], side_ * side_ * kChannels, 0.f);
  }

  void add(int block, const PixelValue& value) {
    alignas(64) float rows[kLanes * kChannels + kWidth];
    store_columns<5, kChannels>(&value.rgb.x, rows);
    const int left = block % kBlocksAcross * kBlock, top = block / kBlocksAcross * kBlock;
    for (int lane = 0; lane < kLanes; ++lane) {
      float* sum =
          sums_[((top + lane / kBlock) >> shift_) * side_ + ((left + lane % kBlock) >> shift_)];
      for (int c = 0; c < kChannels; ++c) sum[c] += rows[lane * kChannels + c];
    }
  }

  void store() const {
    const int width = frame_.view.width >> shift_, height = frame_.view.height >> shift_;
    const float share = 1.f / (1 << 2 * shift_);
    const Image& image = frame_.output.image;
    for (int y = 0; y < std::min(side_, height - top_); ++y) {
      for (int x = 0; x < std::min(side_, width - left_); ++x) {
        const float* sum = sums_[y * side_ + x];
        const size_t pixel = size_t(top_ + y) * width + left_ + x;
        const float alpha = sum[3] * share;
        for (int c = 0; c < 3; ++c) {
          image.rgb[3 * pixel + c] = sum[c] * share + frame_.view.background[c] * (1 - alpha);
        }
        if (image.alpha) image.alpha[pixel] = alpha, image.depth[pixel] = sum[4] / (sum[3] + kTiny);
      }
    }
  }

 private:
  static constexpr int kChannels = 8;  // a PixelValue's five, and padding
  const Frame& frame_;
  const int shift_, side_, left_, top_;
  alignas(64) float sums_[kTile * kTile / 4][kChannels];
};

}  // namespace aag
