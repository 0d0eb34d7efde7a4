// Sorts a few vectors of floats as one list, in registers and without a branch (bitonic).
#pragma once

#include "cpu/shuffle.h"

namespace aag {

template <int kFlip>
struct Flipped {
  static constexpr int at(int i) { return i ^ kFlip; }
};

template <int kFlip>
struct LesserFirst {
  static constexpr int at(int i) { return i < (i ^ kFlip) ? i : kLanes + i; }
};

// Puts each value i of kCount in order with value i ^ kFlip.
template <int kCount, int kFlip>
AAG_FN void order_pairs(Real* values) {
  const auto flipped = [](Real a) AAG_INLINE { return shuffled<Flipped<kFlip % kLanes>>(a, a); };
  AAG_UNROLL for (int v = 0; v < kCount / kLanes; ++v) {
    const int partner = v ^ kFlip / kLanes;
    if (partner < v) continue;
    const Real other = flipped(values[partner]);
    const Real low = min(values[v], other), high = max(values[v], other);
    if constexpr (kFlip < kLanes) values[v] = shuffled<LesserFirst<kFlip>>(low, high);
    else values[v] = low, values[partner] = flipped(high);
  }
}

// Sorts each run of kRun values, whose halves are sorted already.
template <int kCount, int kRun = kCount, int kFlip = kRun - 1>
AAG_FN void merge_halves(Real* values) {
  order_pairs<kCount, kFlip>(values);
  constexpr int kNext = kFlip == kRun - 1 ? kRun / 4 : kFlip / 2;
  if constexpr (kNext > 0) merge_halves<kCount, kRun, kNext>(values);
}

template <int kCount, int kRun = kCount>
AAG_FN void sort_values(Real* values) {
  if constexpr (kRun > 2) sort_values<kCount, kRun / 2>(values);
  merge_halves<kCount, kRun>(values);
}

}  // namespace aag
