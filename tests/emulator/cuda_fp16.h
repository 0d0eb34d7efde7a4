// Stands in for CUDA's half precision, as far as reading it.
#pragma once

#include "cuda_runtime.h"

struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }

inline float __half2float(__half value) {
  const uint32_t sign = uint32_t(value.bits & 0x8000) << 16, rest = (value.bits & 0x7fff) << 13;
  if (rest >= 0x7c00 << 13) return __uint_as_float(sign | rest | 0x7f800000);
  return __uint_as_float(sign | rest) * 0x1p112f;
}
