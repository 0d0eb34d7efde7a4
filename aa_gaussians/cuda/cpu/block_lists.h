// Deals a tile's entries to its blocks of 4 x 4 pixels, where a queue sorts them again by their
// depth there. That happens only as blocks ask for more, so entries behind opaque surfaces are
// never read.
#pragma once

#include "cpu/sorting_network.h"
#include "cpu/tile.h"

namespace aag {

constexpr int kBlock = kCellWidth, kBlocks = kCellsAcross * kCellsAcross;
constexpr int kCellsPerBlock = kBlock / kCellHeight;

AAG_FN int cell_of(int block, int row) {
  return (block / kCellsAcross * kCellsPerBlock + row) * kCellsAcross + block % kCellsAcross;
}

// Takes a list in by halves, and gives out its nearer half each time. A key is a depth whose low
// bits say where its rank is kept, so only keys are sorted.
class DepthQueue {
 public:
  static constexpr uint32_t kSize = 64, kHalf = kSize / 2;

  // Sorts the start of a list of `count` in place, and returns how much of it is settled. Unless
  // `fresh`, the list's first half has been taken in already.
  AAG_APART uint32_t advance(uint32_t* ranks, const uint32_t* depths, uint32_t count, bool fresh) {
    Real *nearer = keys_, *farther = keys_ + kVectors;
    if (fresh) {
      for (uint32_t v = 0; v < 2 * kVectors; ++v) keys_[v] = as_real(lane_index() + v * kLanes);
      take_in(farther, ranks, depths, count);
      if (count <= kHalf) return give_out(farther, ranks, count);
    }
    take_in(nearer, ranks + kHalf, depths + kHalf, count - kHalf);
    merge_halves<kSize>(keys_);
    return give_out(nearer, ranks, count > kSize ? kHalf : count);
  }

 private:
  static constexpr uint32_t kVectors = kHalf / kLanes;

  // The new keys take over the places of those in `half`.
  AAG_FN void take_in(Real* half, const uint32_t* ranks, const uint32_t* depths, uint32_t count) {
    uint32_t places[kHalf];
    AAG_UNROLL for (uint32_t v = 0; v < kVectors; ++v) {
      const Bits place = as_bits(half[v]) & Bits(kSize - 1);
      const Real depth = select(to_real(lane_index() + v * kLanes) < float(count),
                                as_real(Bits::load(depths + v * kLanes)), 1.1f * kHuge);
      half[v] = as_real((as_bits(depth) & Bits(~(kSize - 1))) | place);
      place.store(places + v * kLanes);
    }
    sort_values<kHalf>(half);
    for (uint32_t i = 0; i < kHalf; ++i) ranks_[places[i]] = ranks[i];
  }

  AAG_FN uint32_t give_out(const Real* keys, uint32_t* ranks, uint32_t count) const {
    const uint32_t* bits = reinterpret_cast<const uint32_t*>(keys);
    for (uint32_t i = 0; i < count; ++i) ranks[i] = ranks_[bits[i] % kSize];
    return count;
  }

  Real keys_[2 * kVectors];
  uint32_t ranks_[kSize];
};

template <class Method>
class BlockLists {
 public:
  BlockLists(const Tile& tile, Worker& worker)
      : tile_(tile),
        // An odd number of cache lines, so that the lists do not compete for one cache set.
        stride_(((divide_up(tile.size, kRowFloats) + 1) | 1) * size_t(kRowFloats)),
        splats_(worker.splats.reserve(stride_)),
        lists_(worker.lists.reserve(kBlocks * stride_ + kQueue)),
        depths_(worker.depths.reserve(kBlocks * stride_ + kQueue)) {}

  uint32_t dealt() const { return dealt_; }
  uint32_t* list(int block) const { return lists_ + block * stride_; }  // of ranks
  const Row* splats() const { return splats_; }                         // by rank

  // How much of the block's list is in its final order: more than `used`, unless that is all.
  AAG_FN uint32_t settled_beyond(int block, uint32_t used) {
    uint32_t& settled = settled_[block];
    if (settled > used) return settled;
    while (sizes_[block] <= settled + kQueue && dealt_ < tile_.size) deal(block / kCellsAcross);
    const uint32_t waiting = sizes_[block] - settled;
    if (waiting == 0) return settled;
    const size_t at = block * stride_ + settled;
    return settled += queue_.advance(lists_ + at, depths_ + at, waiting, settled == 0);
  }

 private:
  static constexpr uint32_t kBatch = 64, kQueue = DepthQueue::kSize;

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
          const unsigned hits = (lanes_of(reach.hit) & present) | forced;
          const size_t end = block * stride_ + sizes_[block];
          keep_lanes(hits, as_bits(depth_key<true>(reach, 0.f)), depths_ + end);
          sizes_[block] += list_lanes(hits, first, lists_ + end);
        }
      }
    }
    dealt_ = end;
  }

  const Tile& tile_;
  const size_t stride_;
  Row* splats_;
  uint32_t *lists_, *depths_;  // the second has the bits of floats
  DepthQueue queue_;           // of the block that is being blended
  uint32_t dealt_ = 0, sizes_[kBlocks] = {}, settled_[kBlocks] = {};
};

}  // namespace aag
