// Stands in for CUDA, so that the very kernel sources compile for the host. See emulator.cpp.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one at a time, so a static can be a block's shared memory. Nothing else in the module
// is thread-local, which lets the emulator find all of it, to poison it.
#define __shared__ static thread_local

struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim;

namespace emulator {

void launch(int blocks, int threads, const std::function<void()>& kernel);
// Fills a fresh array with NaNs, and makes the padding after it a fault under AddressSanitizer.
void poison_array(void* array, size_t bytes, size_t padded);
// Waits for the whole warp or block, and returns what each thread offered, then their ballot.
// `line` tells call sites apart.
const uint32_t* meet_warp(unsigned mask, uint32_t offer, int line);
bool meet_block(bool offer, int line);

struct Counts {
  long launches, library_calls, copies, waits;
  long sorted_pairs;
  long events[6];  // by gpu/launch.cuh's Event
};
extern Counts counts;

// Ways to make the kernels wrong on purpose.
struct Sabotage {
  long launch_without_a_block;  // by `counts.launches`, from 1
  bool atomics_overwrite;
};
extern Sabotage sabotage;

}  // namespace emulator

#define AAG_SITE int line = __builtin_LINE()
inline void __syncthreads(AAG_SITE) { emulator::meet_block(false, line); }
inline int __syncthreads_or(bool vote, AAG_SITE) { return emulator::meet_block(vote, line); }
inline void __syncwarp(unsigned mask = ~0u, AAG_SITE) { emulator::meet_warp(mask, 0, line); }
inline unsigned __ballot_sync(unsigned mask, bool vote, AAG_SITE) {
  return emulator::meet_warp(mask, vote, line)[32];
}
inline bool __any_sync(unsigned mask, bool vote, AAG_SITE) {
  return __ballot_sync(mask, vote, line);
}

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, AAG_SITE) {
  const uint32_t* offers = emulator::meet_warp(mask, same_bits<uint32_t>(value), line);
  return same_bits<T>(offers[(threadIdx.x % 32) ^ bits]);
}
template <class T>
T __shfl_sync(unsigned mask, T value, int from, AAG_SITE) {
  return same_bits<T>(emulator::meet_warp(mask, same_bits<uint32_t>(value), line)[from % 32]);
}
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
template <class T>
T atomicAdd(T* to, T value) {
  const bool overwrites = std::is_floating_point_v<T> && emulator::sabotage.atomics_overwrite;
  return std::exchange(*to, overwrites ? value : *to + value);
}

enum cudaError_t { cudaSuccess };
enum { cudaMemcpyDeviceToHost, cudaEventDisableTiming };
using cudaStream_t = void*;
using cudaEvent_t = void*;
struct cudaFuncAttributes {};

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}
template <class T>
cudaError_t cudaMallocHost(T** to, size_t bytes) {
  return *to = static_cast<T*>(std::malloc(bytes)), cudaSuccess;
}
inline cudaError_t cudaFreeHost(void* memory) { return std::free(memory), cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
  return ++emulator::counts.copies, std::memset(to, byte, bytes), cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, cudaStream_t) {
  return ++emulator::counts.copies, std::memcpy(to, from, bytes), cudaSuccess;
}
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) {
  return *event = event, cudaSuccess;
}
inline cudaError_t cudaEventDestroy(cudaEvent_t) { return cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaEventSynchronize(cudaEvent_t) {
  return ++emulator::counts.waits, cudaSuccess;
}
