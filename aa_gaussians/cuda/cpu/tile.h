// One tile of a frame: its sorted entries, its cells, and its pixels in an image.
#pragma once

#include "cpu/cell.h"

namespace aag {

struct Tile {
  const Frame& frame;
  const int left, top;
  const Entry* const entries;
  CellSet* const cells;  // for each entry
  const uint32_t size;

  Tile(const Frame& whole, int index)
      : frame(whole),
        left(index % frame.tiles_across * kTile),
        top(index / frame.tiles_across * kTile),
        entries(frame.entries.data() + frame.begin(index)),
        cells(frame.cells.data() + frame.begin(index)),
        size(frame.size(index)) {}

  AAG_FN Cell cell(int index) const { return {frame.view, left, top, unsigned(index)}; }
  void prefetch_splats(uint32_t first, uint32_t end) const {
    for (uint32_t rank = first; rank < end; ++rank)
      __builtin_prefetch(&frame.splats[entries[rank].slot], 0, 2);
  }

  void prefetch(const Image& image) const {
    const View& view = frame.view;
    for (int y = top; y < std::min(top + kTile, view.height); ++y) {
      const size_t pixel = size_t(y) * view.width + left;
      for (int i = 0; i <= 3 * kTile; i += kRowFloats)
        __builtin_prefetch(image.rgb + 3 * pixel + i, 0, 2);
      if (image.alpha)
        __builtin_prefetch(image.alpha + pixel, 0, 2),
            __builtin_prefetch(image.depth + pixel, 0, 2);
    }
  }

  // The last entry stands in for those past it.
  AAG_FN const Row& splat(uint32_t rank) const {
    return frame.splats[entries[std::min(rank, size - 1)].slot];
  }
};

// Numbers a tile's fragments, one for each cell of each entry, in the order of the entries.
class FragmentIndex {
 public:
  FragmentIndex(const Tile& tile, uint32_t reached, Worker& worker)
      : cells_(tile.cells), first_(worker.first_fragments.reserve(reached)) {
    for (uint32_t rank = 0; rank < reached; ++rank) {
      first_[rank] = size_;
      size_ += count_cells(cells_[rank]);
    }
  }

  uint32_t size() const { return size_; }
  AAG_FN uint32_t operator()(uint32_t rank, int cell) const {
    return first_[rank] + count_cells(cells_[rank] & ((CellSet(1) << cell) - 1));
  }

 private:
  const CellSet* cells_;
  uint32_t* first_;
  uint32_t size_ = 0;
};

// Writes the mean of each square of Output::shrink pixels.
inline void store_shrunk(const Tile& tile, const PixelValue* values) {
  constexpr int kChannels = sizeof(PixelValue) / sizeof(Real);
  const View& view = tile.frame.view;
  const Image& image = tile.frame.output.image;
  const int shrink = tile.frame.output.shrink;
  // Each plane is [kTile, kTile], and is halved in place.
  float planes[kChannels][kTile * kTile];
  for (int cell = 0; cell < kCells; ++cell) {
    const int corner = cell / kCellsAcross * kCellHeight * kTile + cell % kCellsAcross * kCellWidth;
    const float* lanes = reinterpret_cast<const float*>(values + cell);
    AAG_UNROLL for (int c = 0; c < kChannels; ++c) {
      AAG_UNROLL for (int y = 0; y < kCellHeight; ++y) {
        std::memcpy(planes[c] + corner + y * kTile, lanes + c * kLanes + y * kCellWidth,
                    kCellWidth * sizeof(float));
      }
    }
  }
  for (int rows = kTile / 2; rows >= kTile / shrink; rows /= 2) {
    for (float* plane : planes) {
      for (int y = 0; y < rows; ++y) {
        float pair[kTile];
        for (int x = 0; x < kTile; ++x)
          pair[x] = plane[2 * y * kTile + x] + plane[(2 * y + 1) * kTile + x];
        for (int x = 0; x < kTile / 2; ++x)
          plane[y * kTile + x] = 0.25f * (pair[2 * x] + pair[2 * x + 1]);
      }
    }
  }
  const int left = tile.left / shrink, top = tile.top / shrink, width = view.width / shrink;
  const int across = std::min(kTile / shrink, width - left);
  for (int y = 0; y < std::min(kTile / shrink, view.height / shrink - top); ++y) {
    for (int x = 0; x < across; ++x) {
      const int at = y * kTile + x;
      const size_t pixel = size_t(top + y) * width + left + x;
      const float alpha = planes[3][at];
      for (int c = 0; c < 3; ++c) {
        image.rgb[3 * pixel + c] = planes[c][at] + view.background[c] * (1 - alpha);
      }
      if (!image.alpha) continue;
      image.alpha[pixel] = alpha, image.depth[pixel] = planes[4][at] / (alpha + kTiny);
    }
  }
}

inline void store_tile(const Tile& tile, const PixelValue* values) {
  const Frame& frame = tile.frame;
  if (frame.output.shrink > 1) return store_shrunk(tile, values);
  for (int cell = 0; cell < kCells; ++cell) {
    tile.cell(cell).store(values[cell].finished(frame.view), frame.output.image);
  }
}

}  // namespace aag
