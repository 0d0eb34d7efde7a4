// Feature channels. They are blended with the weights that colour's pass leaves for a tile, so
// nothing here depends on the method. Arrays of weights and worths are in FragmentIndex's order.
#pragma once

#include "cpu/tile.h"

namespace aag {

class TileFeatures {
 public:
  TileFeatures(const Tile& tile, uint32_t reached, const Features& features, Worker& worker)
      : tile_(tile), reached_(reached), features_(features), worker_(worker) {}

  // A cell at a time, so that the sums of many channels stay in registers.
  void blend(const Real* weights) const {
    const uint32_t stride = reached_ | 1;
    Entry* lists = worker_.sorting[0].reserve(size_t(kCells) * stride);  // (fragment, Gaussian)
    uint32_t counts[kCells] = {}, fragment = 0;
    for (uint32_t rank = 0; rank < reached_; ++rank) {
      const uint32_t gaussian = gaussian_at(rank);
      if (tile_.cells[rank]) prefetch(gaussian);
      for (CellSet cells = tile_.cells[rank]; cells; cells &= cells - 1) {
        const size_t cell = first_cell(cells);
        lists[cell * stride + counts[cell]++] = {fragment++, gaussian};
      }
    }
    for (size_t cell = 0; cell < kCells; ++cell) {
      int first = 0;
      const auto blend_by = [&](auto count) {
        for (; first + count <= features_.channels; first += count) {
          blend<count()>(tile_.cell(cell), lists + cell * stride, counts[cell], weights, first);
        }
      };
      blend_by(Constant<kAtOnce>()), blend_by(Constant<4>()), blend_by(Constant<1>());
    }
  }

  // Loads the tile's part of `d_image`, and gives each fragment's worth. `totals` get each cell's
  // sum of weight x worth, which the image already holds.
  Real* worths(const float* d_image, Real* totals) {
    const int channels = features_.channels;
    d_pixels_ = worker_.channels.reserve(kCells * padded_channels());
    std::fill_n(d_pixels_, kCells * padded_channels(), 0.f);
    for (int cell = 0; cell < kCells; ++cell) {
      float sums[kLanes] = {};
      tile_.cell(cell).for_each_pixel([&](size_t pixel, int lane) {
        const float *d = d_image + pixel * channels, *value = features_.image + pixel * channels;
        for (int c = 0; c < channels; ++c) {
          reinterpret_cast<float*>(d_pixels_of(cell) + c)[lane] = d[c];
          sums[lane] += d[c] * value[c];
        }
      });
      totals[cell] = Real::load(sums);
    }
    Real* const worths =
        worker_.weights.reserve(FragmentIndex(tile_, reached_, worker_).size() + 1);
    Real* next = worths;
    for (uint32_t rank = 0; rank < reached_; ++rank) {
      prefetch(gaussian_at(std::min(rank + 4, reached_ - 1)));
      const float* values = values_of(gaussian_at(rank));
      for (CellSet cells = tile_.cells[rank]; cells; cells &= cells - 1) {
        const Real* d = d_pixels_of(first_cell(cells));
        Real sums[4] = {};  // side by side, as each must wait for its last addition
        int c = 0;
        for (; c + 4 <= channels; c += 4) {
          AAG_UNROLL for (int j = 0; j < 4; ++j) sums[j] += d[c + j] * values[c + j];
        }
        for (; c < channels; ++c) sums[0] += d[c] * values[c];
        *next++ = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
    }
    return worths;
  }

  // After `worths`: the gradients of each entry's features, in as many rows as they fill.
  void sum_gradients(const Real* weights, Row* sums) const {
    float* to = sums->floats();
    for (uint32_t rank = 0; rank < reached_; weights += count_cells(tile_.cells[rank++])) {
      for (size_t first = 0; first < padded_channels(); first += kLanes, to += kLanes) {
        Real totals[kLanes] = {};
        const Real* weight = weights;
        for (CellSet cells = tile_.cells[rank]; cells; cells &= cells - 1, ++weight) {
          const Real* d = d_pixels_of(first_cell(cells)) + first;
          AAG_UNROLL for (int c = 0; c < kLanes; ++c) totals[c] += d[c] * *weight;
        }
        store_lane_sums<kLanes>(totals, to);
      }
    }
  }

 private:
  static constexpr int kAtOnce = kLanes == 16 ? 16 : 8;  // channels whose sums fit the registers

  size_t padded_channels() const { return divide_up(features_.channels, kRowFloats) * kRowFloats; }
  Real* d_pixels_of(int cell) const { return d_pixels_ + cell * padded_channels(); }
  uint32_t gaussian_at(uint32_t rank) const {
    return tile_.frame.gaussian_in(tile_.entries[rank].slot);
  }
  const float* values_of(size_t gaussian) const {
    return features_.values + gaussian * features_.channels;
  }
  void prefetch(uint32_t gaussian) const {
    for (int c = 0; c < features_.channels; c += kRowFloats) {
      __builtin_prefetch(values_of(gaussian) + c);
    }
  }

  template <int kCount>
  void blend(const Cell& cell, const Entry* list, uint32_t count, const Real* weights,
             int first) const {
    Real sums[kCount] = {};
    for (const Entry* end = list + count; list < end; ++list) {
      const float* values = values_of(list->slot) + first;
      AAG_UNROLL for (int c = 0; c < kCount; ++c) sums[c] += weights[list->key] * values[c];
    }
    float rows[kLanes * kCount + kLanes];
    store_columns<kCount>(sums, rows);
    cell.for_each_pixel([&](size_t pixel, int lane) AAG_INLINE {
      std::memcpy(features_.image + pixel * features_.channels + first, rows + lane * kCount,
                  kCount * sizeof(float));
    });
  }

  const Tile& tile_;
  const uint32_t reached_;
  const Features features_;
  Worker& worker_;
  Real* d_pixels_ = nullptr;  // [kCells, padded_channels]
};

}  // namespace aag
