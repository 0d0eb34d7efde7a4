// A cell of pixels, one in each lane, and its place in an image.
#pragma once

#include "cpu/frame.h"

namespace aag {

AAG_FN int first_cell(CellSet cells) { return __builtin_ctzll(cells); }
AAG_FN int count_cells(CellSet cells) { return __builtin_popcountll(cells); }

struct Cell {
  int left, top, width, height;  // the size is smaller at the image's edges, and may be negative
  size_t pitch;

  AAG_FN Cell(const View& view, int tile_left, int tile_top, unsigned index)
      : left(tile_left + index % kCellsAcross * kCellWidth),
        top(tile_top + index / kCellsAcross * kCellHeight),
        width(std::min(view.width - left, kCellWidth)),
        height(std::min(view.height - top, kCellHeight)),
        pitch(view.width) {}

  AAG_FN static Real column() { return to_real(lane_index() & Bits(kCellWidth - 1)); }
  AAG_FN static Real row() { return to_real(lane_index() >> 2); }
  AAG_FN bool outside() const { return width <= 0 || height <= 0; }

  template <class Method>
  AAG_FN typename Method::Pixel pixels(const View& view) const {
    return Method::pixel(view, column() + (left + 0.5f), row() + (top + 0.5f));
  }

  // Lanes beyond the image start opaque, so they never keep a cell at work.
  AAG_FN Real transmittance() const {
    return select(column() < float(width) && row() < float(height), 1.f, 0.f);
  }

  // Calls visit(index in the image, lane) for each pixel.
  template <class Visit>
  AAG_FN void for_each_pixel(Visit visit) const {
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < width; ++x) visit((top + y) * pitch + left + x, y * kCellWidth + x);
    }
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

 private:
  // Calls copy(index in the image, index among the lanes' rows, count) for each row of pixels.
  template <int kChannels, class Copy>
  AAG_FN void for_each_row(Copy copy) const {
    for (int y = 0; y < height && width > 0; ++y) {
      const size_t index = ((top + y) * pitch + left) * kChannels;
      if (width == kCellWidth) copy(index, y * kCellWidth * kChannels, kCellWidth * kChannels);
      else copy(index, y * kCellWidth * kChannels, width * kChannels);
    }
  }

  template <int kChannels>
  AAG_FN void store(const Real* channels, float* image) const {
    float rows[kLanes * kChannels];
    store_columns<kChannels>(channels, rows);
    for_each_row<kChannels>([&](size_t index, int lane, int count) AAG_INLINE {
      std::memcpy(image + index, rows + lane, count * sizeof(float));
    });
  }

  template <int kChannels>
  AAG_FN void load(const float* image, Real* channels) const {
    float rows[kLanes * kChannels + kLanes] = {};
    for_each_row<kChannels>([&](size_t index, int lane, int count) AAG_INLINE {
      std::memcpy(rows + lane, image + index, count * sizeof(float));
    });
    load_rows<kChannels>(rows, 0, 2 * kLanes, channels);
  }
};

}  // namespace aag
