// Launching kernels, and failing loudly when CUDA does.
#pragma once

#include <stdexcept>
#include <string>

#include "math/linear.h"

namespace aag {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

inline cudaStream_t stream_of(Context context) {
  return reinterpret_cast<cudaStream_t>(context.stream);
}

// Makes the context's device current, and gives the caller its own back afterwards.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

template <class... Parameters, class... Arguments>
void launch(Context context, void (*kernel)(Parameters...), int blocks, int threads,
            Arguments... arguments) {
  if (blocks == 0) return;
#ifdef AAG_EMULATED
  emulator::launch(blocks, threads, [&] { kernel(arguments...); });
#else
  // clang-format off
  kernel<<<blocks, threads, 0, stream_of(context)>>>(arguments...);
  // clang-format on
#endif
  check(cudaGetLastError());
}

template <class T>
void clear(Context context, T* values, size_t count) {
  if (count) check(cudaMemsetAsync(values, 0, count * sizeof(T), stream_of(context)));
}

AAG_FN int lane() { return threadIdx.x % kWarp; }

// How many of `lanes` come before this one.
AAG_FN int rank_in(unsigned lanes) { return __popc(lanes & ((1u << lane()) - 1)); }

// What the emulator counts, once for each warp. A GPU counts nothing.
enum class Event {
  kProjectedWarp,
  kUpdatedWarp,
  kQueueSort,
  kSortedPatch,
  kResortedPatch,
  kRecordedPage
};

AAG_FN void tally([[maybe_unused]] Event event) {
#ifdef AAG_EMULATED
  emulator::counts.events[int(event)] += lane() == 0;
#endif
}

template <class T>
AAG_FN T warp_sum(T value) {
  AAG_UNROLL for (int bit = kWarp / 2; bit > 0; bit /= 2) {
    value += __shfl_xor_sync(kWholeWarp, value, bit);
  }
  return value;
}

// Returns, in lanes i and i + 16, the warp's sum of values[i]. Each round halves the values that a
// lane carries, so eleven sums take thirteen shuffles in place of fifty-five.
template <int kCount, int kBit = 1>
AAG_FN float warp_sums(float* values) {
  const bool upper = lane() & kBit;
  AAG_UNROLL for (int i = 0; i < kCount; i += 2) {
    const float a = values[i], b = values[i + 1 < kCount ? i + 1 : i];
    values[i / 2] = (upper ? b : a) + __shfl_xor_sync(kWholeWarp, upper ? a : b, kBit);
  }
  if constexpr (2 * kBit < kWarp) return warp_sums<(kCount + 1) / 2, 2 * kBit>(values);
  else return values[0];
}

}  // namespace aag
