// Stands in for CUB's stable sort on a range of key bits.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cuda_runtime.h"

namespace cub {

template <class T>
struct DoubleBuffer {
  T* d_buffers[2] = {};
  int selector = 0;
  T* Current() { return d_buffers[selector]; }
};

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* scratch, size_t& bytes, DoubleBuffer<Key>& keys,
                               DoubleBuffer<Value>& values, int count, int begin_bit, int end_bit,
                               cudaStream_t) {
    if (!scratch) return bytes = 64 + count, cudaSuccess;
    ++emulator::counts.library_calls, emulator::counts.sorted_pairs += count;
    std::memset(scratch, 0xff, bytes);
    Key* old_keys = keys.Current();
    Value* old_values = values.Current();
    const auto digits = [&](int i) {
      return Key(old_keys[i] << (8 * sizeof(Key) - end_bit)) >>
             (8 * sizeof(Key) - end_bit + begin_bit);
    };
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(),
                     [&](int a, int b) { return digits(a) < digits(b); });
    keys.selector ^= 1, values.selector ^= 1;
    for (int i = 0; i < count; ++i) {
      keys.Current()[i] = old_keys[order[i]], values.Current()[i] = old_values[order[i]];
    }
    // CUB leaves the other halves undefined.
    std::fill_n(old_keys, count, ~Key()), std::fill_n(old_values, count, ~Value());
    return cudaSuccess;
  }
};

}  // namespace cub
