// One of the processor's own vectors of floats (Real), integers (Bits) or flags (Mask). A lane is
// a pixel or a Gaussian. Nothing wider is built from several, which would outrun the registers.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "the CPU back ends need x86-64 or 64-bit Arm"
#endif

#ifdef __SANITIZE_ADDRESS__  // instrumenting the flattened code takes minutes
#define AAG_INLINE
#define AAG_UNROLL
#else
#define AAG_INLINE __attribute__((always_inline))
#define AAG_UNROLL _Pragma("GCC unroll 16")
#endif
#define AAG_FN inline AAG_INLINE
#define AAG_APART __attribute__((noinline))

namespace aag {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#define AAG_X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#define AAG_X86(name) _mm256_##name
#else
constexpr int kLanes = 4;
#if defined(__SSE2__)
#define AAG_X86(name) _mm_##name
#endif
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));

template <class Scalar, class Native>
struct Vector {
  Native v;

  Vector() = default;
  AAG_FN Vector(Scalar value) : v(value - Native{}) {}
  AAG_FN Vector(Native lanes) : v(lanes) {}
  AAG_FN static Vector load(const Scalar* from) {
    Native lanes;
    std::memcpy(&lanes, from, sizeof lanes);
    return lanes;
  }
  AAG_FN void store(Scalar* to) const { std::memcpy(to, &v, sizeof v); }
  AAG_FN Scalar operator[](int lane) const { return reinterpret_cast<const Scalar*>(&v)[lane]; }
};
using Real = Vector<float, Floats>;
using Bits = Vector<uint32_t, Words>;

#define AAG_OPERATOR(Type, op)                                   \
  AAG_FN Type operator op(Type a, Type b) { return a.v op b.v; } \
  AAG_FN Type& operator op## = (Type & a, Type b) { return a = a op b; }
AAG_OPERATOR(Real, +)
AAG_OPERATOR(Real, -)
AAG_OPERATOR(Real, *)
AAG_OPERATOR(Real, /)
AAG_OPERATOR(Bits, +)
AAG_OPERATOR(Bits, -)
AAG_OPERATOR(Bits, *)
AAG_OPERATOR(Bits, &)
AAG_OPERATOR(Bits, |)
AAG_OPERATOR(Bits, ^)
AAG_FN Real operator-(Real a) { return -a.v; }
AAG_FN Bits operator<<(Bits a, int n) { return a.v << n; }
AAG_FN Bits operator>>(Bits a, int n) { return a.v >> n; }

AAG_FN Bits as_bits(Real a) { return (Words)a.v; }
AAG_FN Real as_real(Bits a) { return (Floats)a.v; }
// Conversions of values that fit a signed 32-bit integer; to_integer rounds toward zero.
AAG_FN Real to_real(Bits a) { return __builtin_convertvector((Ints)a.v, Floats); }
AAG_FN Bits to_integer(Real a) { return (Words) __builtin_convertvector(a.v, Ints); }
AAG_FN Real abs(Real a) { return as_real(as_bits(a) & Bits(0x7fffffff)); }

AAG_FN Bits lane_index() {
  static constexpr uint32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Bits::load(kIndices);
}

AAG_FN Bits bit_at(Bits place) { return 1 << place.v; }

#if defined(__AVX512F__)

struct Mask {
  __mmask16 lanes;
};
#define AAG_COMPARISON(op, predicate) \
  AAG_FN Mask operator op(Real a, Real b) { return {_mm512_cmp_ps_mask(a.v, b.v, predicate)}; }
AAG_FN Mask operator&&(Mask a, Mask b) { return {_kand_mask16(a.lanes, b.lanes)}; }
AAG_FN Mask operator||(Mask a, Mask b) { return {_kor_mask16(a.lanes, b.lanes)}; }
AAG_FN Mask operator!(Mask a) { return {_knot_mask16(a.lanes)}; }
AAG_FN unsigned lanes_of(Mask m) { return m.lanes; }
AAG_FN Real select(Mask m, Real a, Real b) { return _mm512_mask_mov_ps(b.v, m.lanes, a.v); }
AAG_FN Real multiply_where(Mask m, Real a, Real b) {
  return _mm512_mask_mul_ps(a.v, m.lanes, a.v, b.v);
}
AAG_FN Real add_where(Mask m, Real a, Real b) { return _mm512_mask_add_ps(a.v, m.lanes, a.v, b.v); }
// To 14 bits.
AAG_FN Real rough_reciprocal(Real a) { return _mm512_rcp14_ps(a.v); }

#else

using Mask = Vector<int32_t, Ints>;
#define AAG_COMPARISON(op, predicate) \
  AAG_FN Mask operator op(Real a, Real b) { return a.v op b.v; }
AAG_FN Mask operator&&(Mask a, Mask b) { return a.v & b.v; }
AAG_FN Mask operator||(Mask a, Mask b) { return a.v | b.v; }
AAG_FN Mask operator!(Mask a) { return ~a.v; }
AAG_FN Real select(Mask m, Real a, Real b) {
  return (Floats)((m.v & (Ints)a.v) | (~m.v & (Ints)b.v));
}
AAG_FN Real add_where(Mask m, Real a, Real b) { return a + select(m, b, 0.f); }
AAG_FN Real multiply_where(Mask m, Real a, Real b) { return a * select(m, b, 1.f); }
AAG_FN Real rough_reciprocal(Real a) { return 1.f / a; }
#ifdef AAG_X86
AAG_FN unsigned lanes_of(Mask m) { return AAG_X86(movemask_ps)((Floats)m.v); }
#else
AAG_FN unsigned lanes_of(Mask m) { return vaddvq_s32(m.v & Ints{1, 2, 4, 8}); }
#endif

#endif

AAG_COMPARISON(<, _CMP_LT_OQ)
AAG_COMPARISON(<=, _CMP_LE_OQ)
AAG_COMPARISON(>, _CMP_GT_OQ)
AAG_COMPARISON(>=, _CMP_GE_OQ)
AAG_COMPARISON(==, _CMP_EQ_OQ)

// As on a GPU, min and max give `b` where `a` is NaN.
#ifdef AAG_X86
AAG_FN bool any(Mask m) { return lanes_of(m) != 0; }
AAG_FN Real min(Real a, Real b) { return AAG_X86(min_ps)(a.v, b.v); }
AAG_FN Real max(Real a, Real b) { return AAG_X86(max_ps)(a.v, b.v); }
AAG_FN Real sqrt(Real a) { return AAG_X86(sqrt_ps)(a.v); }
#else
AAG_FN bool any(Mask m) { return vmaxvq_u32((uint32x4_t)m.v) != 0; }
AAG_FN Real min(Real a, Real b) { return vminnmq_f32(a.v, b.v); }
AAG_FN Real max(Real a, Real b) { return vmaxnmq_f32(a.v, b.v); }
AAG_FN Real sqrt(Real a) { return vsqrtq_f32(a.v); }
#endif

// For values that fit a signed 32-bit integer.
AAG_FN Real floor(Real a) {
#if defined(__AVX2__)
  return AAG_X86(floor_ps)(a.v);
#elif defined(__aarch64__)
  return vrndmq_f32(a.v);
#else
  const Real truncated = to_real(to_integer(a));
  return add_where(truncated > a, truncated, -1.f);
#endif
}

// 2^x to a relative error of 4e-6, for x up to 127.
AAG_FN Real exp2_of_small(Real x) {
#if defined(__AVX512F__)
  const Real f = _mm512_reduce_ps(x.v, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Real y = 1.f + f * (0.69303212f + f * (0.24137976f + f * (0.05203237f + f * 0.01355575f)));
  return _mm512_scalef_ps(y.v, x.v);
#else
  constexpr float kRounder = 12582912.f;  // adding 1.5 * 2^23 leaves an integer in the low bits
  x = max(x, -125.f);
  const Real shifted = x + kRounder, f = x - (shifted - kRounder);
  const Real y = 1.f + f * (0.69312419f + f * (0.24024099f + f * (0.05590642f + f * 0.00958285f)));
  return as_real(as_bits(y) + (as_bits(shifted) << 23));
#endif
}

AAG_FN Real exp2(Real x) { return exp2_of_small(kLanes == 16 ? x : min(max(x, -125.f), 127.f)); }

// For positive, normal x.
AAG_FN Real log2(Real x) {
  constexpr uint32_t kRootHalf = 0x3f3504f3;
  const Bits exponent = (as_bits(x) - Bits(kRootHalf)) & Bits(0xff800000);
  const Real mantissa = as_real(as_bits(x) - exponent);
  const Real s = (mantissa - 1.f) / (mantissa + 1.f), s2 = s * s;
  return to_real(exponent) * 0x1p-23f +
         s * (2.88539008f + s2 * (0.96179669f + s2 * (0.57707802f + s2 * 0.41219858f)));
}

AAG_FN float lane_sum(Real a) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += a[lane];
  return sum;
}

}  // namespace aag
