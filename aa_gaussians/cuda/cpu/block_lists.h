// Deals a tile's entries to its blocks of 4 x 4 pixels, where a queue sorts them again by their
// depth there. That happens only as blocks ask for more, so entries behind opaque surfaces are
// never read.
#pragma once

#include "cpu/tile.h"

namespace aag {

constexpr int kBlock = kCellWidth, kBlocks = kCellsAcross * kCellsAcross;
constexpr int kCellsPerBlock = kBlock / kCellHeight;

AAG_FN int cell_of(int block, int row) {
  return (block / kCellsAcross * kCellsPerBlock + row) * kCellsAcross + block % kCellsAcross;
}

constexpr uint32_t kQueue = 64;

// Each entry's place is the number of smaller keys. Their low bits make the keys distinct.
inline void sort_queue(uint32_t* ranks, uint32_t count, const float* depths) {
  alignas(64) float keys[kQueue];
  uint32_t unsorted[kQueue];
  std::fill_n(keys, kQueue, INFINITY);
  for (uint32_t i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, depths + (unsorted[i] = ranks[i]), sizeof bits);
    bits = (bits & ~(kQueue - 1)) | i;
    std::memcpy(keys + i, &bits, sizeof bits);
  }
  constexpr int kVectors = kQueue / kLanes;
  Real own[kVectors], smaller[kVectors];
  AAG_UNROLL for (int v = 0; v < kVectors; ++v) {
    own[v] = Real::load(keys + v * kLanes), smaller[v] = 0.f;
  }
  for (uint32_t i = 0; i < count; ++i) {
    AAG_UNROLL for (int v = 0; v < kVectors; ++v) {
      smaller[v] = add_where(own[v] > keys[i], smaller[v], 1.f);
    }
  }
  uint32_t places[kQueue];
  AAG_UNROLL for (int v = 0; v < kVectors; ++v) to_integer(smaller[v]).store(places + v * kLanes);
  for (uint32_t i = 0; i < count; ++i) ranks[places[i]] = unsorted[i];
}

template <class Method>
class BlockLists {
 public:
  BlockLists(const Tile& tile, Worker& worker)
      : tile_(tile),
        // An odd number of cache lines, so that the lists do not compete for one cache set.
        stride_(((divide_up(tile.size, kRowFloats) + 1) | 1) * size_t(kRowFloats)),
        splats_(worker.splats.reserve(stride_)),
        lists_(worker.lists.reserve(kBlocks * stride_)),
        depths_(worker.depths.reserve(kBlocks * stride_)) {}

  uint32_t dealt() const { return dealt_; }
  uint32_t* list(int block) const { return lists_ + block * stride_; }  // of ranks
  const Row* splats() const { return splats_; }                         // by rank

  // How much of the block's list is in its final order: more than `used`, unless that is all.
  AAG_FN uint32_t settled_beyond(int block, uint32_t used) {
    uint32_t& settled = settled_[block];
    if (settled > used) return settled;
    while (sizes_[block] <= settled + kQueue && dealt_ < tile_.size) deal(block / kCellsAcross);
    const uint32_t waiting = sizes_[block] - settled;
    if (waiting)
      sort_queue(list(block) + settled, std::min(waiting, kQueue), depths_ + block * stride_);
    return settled += waiting > kQueue ? kQueue / 2 : waiting;
  }

 private:
  static constexpr uint32_t kBatch = 64;

  // Blocks are blended in order, so rows before `first_row` need no more.
  AAG_APART void deal(int first_row) {
    const View view = tile_.frame.view;
    const uint32_t end = std::min(dealt_ + kBatch, tile_.size);
    for (uint32_t first = dealt_; first < end; first += kLanes) {
      for (uint32_t i = first; i < first + kLanes; ++i) {
        __builtin_prefetch(&tile_.splat(i + 32));
        splats_[i] = tile_.splat(i);
      }
      const auto splats = splats_across<Method>(
          [&](int lane) AAG_INLINE -> const Row& { return splats_[first + lane]; });
      const unsigned present = first_lanes(end - first), forced = view.culling ? 0 : present;
      for (int row = first_row; row < kCellsAcross; ++row) {
        AAG_UNROLL for (int column = 0; column < kCellsAcross; ++column) {
          const int block = row * kCellsAcross + column;
          const Rect rect =
              centres(tile_.left + column * kBlock, tile_.top + row * kBlock, kBlock, kBlock);
          const Reach reach = Method::reach(splats, view, rect);
          depth_key<true>(reach, 0.f).store(depths_ + block * stride_ + first);
          sizes_[block] += list_lanes((lanes_of(reach.hit) & present) | forced, first,
                                      list(block) + sizes_[block]);
        }
      }
    }
    dealt_ = end;
  }

  const Tile& tile_;
  const size_t stride_;
  Row* splats_;
  uint32_t* lists_;
  float* depths_;
  uint32_t dealt_ = 0, sizes_[kBlocks] = {}, settled_[kBlocks] = {};
};

}  // namespace aag
