// Stands in for CUB's running total.
#pragma once

#include "cuda_runtime.h"

namespace cub {

struct DeviceScan {
  template <class Input, class T>
  static cudaError_t InclusiveSum(void* scratch, size_t& bytes, Input input, T* output, int count,
                                  cudaStream_t) {
    if (!scratch) return bytes = 64, cudaSuccess;
    ++emulator::counts.library_calls;
    std::memset(scratch, 0xff, bytes);
    T total = 0;
    for (int i = 0; i < count; ++i) output[i] = total += input[i];
    return cudaSuccess;
  }
};

}  // namespace cub
