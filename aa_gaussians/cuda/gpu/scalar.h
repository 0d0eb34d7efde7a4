// Real, Bits and Mask for a GPU thread: one lane each. The twin of cpu/simd.h.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#define AAG_INLINE
#define AAG_FN __device__ __forceinline__
#define AAG_UNROLL _Pragma("unroll")

namespace aag {

using Real = float;
using Bits = uint32_t;
using Mask = bool;

AAG_FN Bits as_bits(Real a) { return __float_as_uint(a); }
AAG_FN Real as_real(Bits a) { return __uint_as_float(a); }
AAG_FN Real to_real(Bits a) { return float(int32_t(a)); }
AAG_FN bool any(Mask m) { return m; }
AAG_FN Real select(Mask m, Real a, Real b) { return m ? a : b; }
AAG_FN Real abs(Real a) { return fabsf(a); }
AAG_FN Real min(Real a, Real b) { return fminf(a, b); }
AAG_FN Real max(Real a, Real b) { return fmaxf(a, b); }
AAG_FN Real sqrt(Real a) { return sqrtf(a); }
AAG_FN Real floor(Real a) { return floorf(a); }
AAG_FN Real exp2(Real a) { return exp2f(a); }
AAG_FN Real log2(Real a) { return log2f(a); }
AAG_FN Real rough_reciprocal(Real a) { return 1.f / a; }

}  // namespace aag
