// Sorts one tile's entries by depth.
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

}  // namespace aag
