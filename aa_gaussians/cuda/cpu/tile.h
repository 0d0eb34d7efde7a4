// One tile's entries: sorted by depth, then dealt to the blocks that they reach.
#pragma once

#include "cpu/frame.h"

namespace aag {

// Sorts stably by key, and leaves each entry's former place in its key.
inline void sort_entries(Entry* entries, uint32_t count, Worker& worker) {
  // The place rides in the low half, where it also breaks ties.
  uint64_t* items = reinterpret_cast<uint64_t*>(worker.sorting[0].reserve(count + 1));
  uint64_t* spare = reinterpret_cast<uint64_t*>(worker.sorting[1].reserve(count + 1));
  uint32_t low = UINT32_MAX, high = 0;
  for (uint32_t i = 0; i < count; ++i) {
    low = std::min(low, entries[i].key), high = std::max(high, entries[i].key);
  }
  for (uint32_t i = 0; i < count; ++i) items[i] = uint64_t(entries[i].key - low) << 32 | i;

  // Radix passes over the leading bits of the depths' range leave little for insertion to do.
  const auto radix_sort = [&](auto pass_count) AAG_INLINE {
    constexpr int kPasses = pass_count();
    const int shift = 32 + std::max(32 - __builtin_clz((high - low) | 1) - 8 * kPasses, 0);
    uint32_t starts[kPasses][256] = {};
    for (uint32_t i = 0; i < count; ++i) {
      const uint32_t digits = items[i] >> shift;
      AAG_UNROLL for (int pass = 0; pass < kPasses;
                      ++pass)++ starts[pass][digits >> 8 * pass & 255];
    }
    uint32_t totals[kPasses] = {};
    for (int digit = 0; digit < 256; ++digit) {
      AAG_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
        totals[pass] += std::exchange(starts[pass][digit], totals[pass]);
      }
    }
    for (int pass = 0; pass < kPasses; ++pass) {
      for (uint32_t i = 0; i < count; ++i) {
        spare[starts[pass][items[i] >> (shift + 8 * pass) & 255]++] = items[i];
      }
      std::swap(items, spare);
    }
  };
  if (count > 1024) radix_sort(Constant<3>());
  else if (count > 16) radix_sort(Constant<2>());

  // Tight clusters with a far outlier would make insertion quadratic.
  int64_t budget = 16 * int64_t(count);
  for (uint32_t i = 1; i < count && budget >= 0; ++i) {
    const uint64_t item = items[i];
    if (items[i - 1] < item) continue;
    uint32_t j = i;
    for (; j > 0 && items[j - 1] > item; --j) items[j] = items[j - 1];
    items[j] = item;
    budget -= i - j;
  }
  if (budget < 0) std::sort(items, items + count);

  Entry* sorted = reinterpret_cast<Entry*>(spare);
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t place = uint32_t(items[i]);
    sorted[i] = {place, entries[place].slot};
  }
  std::copy_n(sorted, count, entries);
}

// Deals entries only as blocks ask for more, so those behind opaque surfaces are never read.
template <class Method>
class TileLists {
 public:
  TileLists(const Frame& frame, int tile, Worker& worker)
      : frame_(frame),
        entries_(frame.entries.data() + frame.begin(tile)),
        count_(frame.size(tile)),
        // An odd number of cache lines, so that the lists do not compete for one cache set.
        stride_(((divide_up(count_, kLanes) + 1) | 1) * size_t(kLanes)),
        left_(tile % frame.tiles_across * kTile),
        top_(tile / frame.tiles_across * kTile),
        splats_(worker.splats.reserve(stride_)),
        lists_(worker.lists.reserve(kBlocks * stride_)),
        depths_(worker.depths.reserve(Method::kSortsPixels ? kBlocks * stride_ : 0)) {}

  uint32_t dealt() const { return dealt_; }
  uint32_t size(int block) const { return sizes_[block]; }
  // Ranks in the tile's order, which index `splats` and `depths`.
  uint32_t* list(int block) const { return lists_ + block * stride_; }
  const Row* splats() const { return splats_; }
  const float* depths(int block) const { return depths_ + block * stride_; }

  // Deals until the block's list is that long. False if the entries run out first.
  AAG_FN bool fill(int block, uint32_t wanted) {
    while (sizes_[block] < wanted) {
      if (dealt_ == count_) return false;
      deal(block / kBlocksAcross);
    }
    return true;
  }

 private:
  static constexpr uint32_t kBatch = 64;

  // Blocks are blended in order, so rows before `first_row` need no more.
  __attribute__((noinline)) void deal(int first_row) {
    const View view = frame_.view;
    const Row* all = frame_.splats.data();
    const uint32_t end = std::min(dealt_ + kBatch, count_), last = count_ - 1;
    for (uint32_t first = dealt_; first < end; first += kLanes) {
      for (uint32_t i = first; i < first + kLanes; ++i) {
        __builtin_prefetch(all + entries_[std::min(i + 2 * kLanes, last)].slot);
        splats_[i] = all[entries_[std::min(i, last)].slot];
      }
      const auto splats = splats_across<Method>(
          [&](int lane) AAG_INLINE -> const Row& { return splats_[first + lane]; });
      const unsigned present = (1u << std::min<uint32_t>(end - first, kLanes)) - 1;
      const unsigned forced = view.culling ? 0 : present;
      for (int row = first_row; row < kBlocksAcross; ++row) {
        AAG_UNROLL for (int column = 0; column < kBlocksAcross; ++column) {
          const int block = row * kBlocksAcross + column;
          const Rect rect = centres(left_ + column * kBlock, top_ + row * kBlock, kBlock, kBlock);
          const Reach reach = Method::reach(splats, view, rect);
          if constexpr (Method::kSortsPixels) {
            depth_key<true>(reach, 0.f).store(depths_ + block * stride_ + first);
          }
          sizes_[block] += list_lanes((lanes_of(reach.hit) & present) | forced, first,
                                      list(block) + sizes_[block]);
        }
      }
    }
    dealt_ = end;
  }

  const Frame& frame_;
  const Entry* entries_;
  const uint32_t count_;
  const size_t stride_;
  const float left_, top_;
  Row* splats_;
  uint32_t* lists_;
  float* depths_;
  uint32_t dealt_ = 0, sizes_[kBlocks] = {};
};

}  // namespace aag
