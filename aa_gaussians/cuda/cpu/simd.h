// Sixteen lanes of floats (Real), integers (Bits) and flags (Mask), on the compiler's vector
// types. A lane is a pixel of a 4 x 4 block, or one of sixteen Gaussians.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#ifdef __SANITIZE_ADDRESS__  // instrumenting the flattened code takes minutes
#define AAG_INLINE
#define AAG_UNROLL
#else
#define AAG_INLINE __attribute__((always_inline))
#define AAG_UNROLL _Pragma("GCC unroll 16")
#endif
#define AAG_FN inline AAG_INLINE

namespace aag {

constexpr int kLanes = 16;
#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX2__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif
constexpr int kParts = kLanes / kWidth;

typedef float Floats __attribute__((vector_size(4 * kWidth)));
typedef int32_t Ints __attribute__((vector_size(4 * kWidth)));
typedef uint32_t Words __attribute__((vector_size(4 * kWidth)));

#define AAG_EACH_PART AAG_UNROLL for (int p = 0; p < kParts; ++p)
#define AAG_RETURN_PARTS(Type, expression)   \
  Type result;                               \
  AAG_EACH_PART result.part[p] = expression; \
  return result

template <class Scalar, class Native>
struct Vector {
  Native part[kParts];

  Vector() = default;
  AAG_FN Vector(Scalar value) { AAG_EACH_PART part[p] = value - Native{}; }
  AAG_FN static Vector load(const Scalar* from) {
    Vector result;
    AAG_EACH_PART std::memcpy(&result.part[p], from + p * kWidth, sizeof(Native));
    return result;
  }
  AAG_FN void store(Scalar* to) const {
    AAG_EACH_PART std::memcpy(to + p * kWidth, &part[p], sizeof(Native));
  }
  AAG_FN Scalar operator[](int lane) const { return reinterpret_cast<const Scalar*>(part)[lane]; }
};
using Real = Vector<float, Floats>;
using Bits = Vector<uint32_t, Words>;

#define AAG_OPERATOR(Type, op)                                                                \
  AAG_FN Type operator op(Type a, Type b) { AAG_RETURN_PARTS(Type, a.part[p] op b.part[p]); } \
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
AAG_FN Real operator-(Real a) { AAG_RETURN_PARTS(Real, -a.part[p]); }
AAG_FN Bits operator<<(Bits a, int n) { AAG_RETURN_PARTS(Bits, a.part[p] << n); }
AAG_FN Bits operator>>(Bits a, int n) { AAG_RETURN_PARTS(Bits, a.part[p] >> n); }

AAG_FN Bits as_bits(Real a) { AAG_RETURN_PARTS(Bits, (Words)a.part[p]); }
AAG_FN Real as_real(Bits a) { AAG_RETURN_PARTS(Real, (Floats)a.part[p]); }
// Conversions of values that fit a signed 32-bit integer; to_integer rounds toward zero.
AAG_FN Real to_real(Bits a) {
  AAG_RETURN_PARTS(Real, __builtin_convertvector((Ints)a.part[p], Floats));
}
AAG_FN Bits to_integer(Real a) {
  AAG_RETURN_PARTS(Bits, (Words) __builtin_convertvector(a.part[p], Ints));
}
AAG_FN Real abs(Real a) { return as_real(as_bits(a) & Bits(0x7fffffff)); }

AAG_FN Bits lane_index() {
  static constexpr uint32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Bits::load(kIndices);
}

AAG_FN Bits lane_bit() {
  Bits result = lane_index();
  AAG_EACH_PART result.part[p] = 1 << result.part[p];
  return result;
}

#if defined(__AVX512F__)

struct Mask {
  __mmask16 lanes;
};
#define AAG_COMPARISON(op, predicate)                             \
  AAG_FN Mask operator op(Real a, Real b) {                       \
    return {_mm512_cmp_ps_mask(a.part[0], b.part[0], predicate)}; \
  }
AAG_FN Mask operator&&(Mask a, Mask b) { return {_kand_mask16(a.lanes, b.lanes)}; }
AAG_FN Mask operator||(Mask a, Mask b) { return {_kor_mask16(a.lanes, b.lanes)}; }
AAG_FN Mask operator!(Mask a) { return {_knot_mask16(a.lanes)}; }
AAG_FN unsigned lanes_of(Mask m) { return m.lanes; }
AAG_FN bool any(Mask m) { return m.lanes != 0; }
AAG_FN Real select(Mask m, Real a, Real b) {
  AAG_RETURN_PARTS(Real, _mm512_mask_mov_ps(b.part[p], m.lanes, a.part[p]));
}
AAG_FN Real multiply_where(Mask m, Real a, Real b) {
  AAG_RETURN_PARTS(Real, _mm512_mask_mul_ps(a.part[p], m.lanes, a.part[p], b.part[p]));
}
AAG_FN Real add_where(Mask m, Real a, Real b) {
  AAG_RETURN_PARTS(Real, _mm512_mask_add_ps(a.part[p], m.lanes, a.part[p], b.part[p]));
}
// To 14 bits.
AAG_FN Real rough_reciprocal(Real a) { AAG_RETURN_PARTS(Real, _mm512_rcp14_ps(a.part[p])); }
#define AAG_X86(name) _mm512_##name

#else

using Mask = Vector<int32_t, Ints>;
#define AAG_COMPARISON(op, predicate) \
  AAG_FN Mask operator op(Real a, Real b) { AAG_RETURN_PARTS(Mask, a.part[p] op b.part[p]); }
AAG_FN Mask operator&&(Mask a, Mask b) { AAG_RETURN_PARTS(Mask, a.part[p] & b.part[p]); }
AAG_FN Mask operator||(Mask a, Mask b) { AAG_RETURN_PARTS(Mask, a.part[p] | b.part[p]); }
AAG_FN Mask operator!(Mask a) { AAG_RETURN_PARTS(Mask, ~a.part[p]); }
#if defined(__AVX2__)
#define AAG_X86(name) _mm256_##name
#elif defined(__SSE2__)
#define AAG_X86(name) _mm_##name
#endif
AAG_FN unsigned lanes_of(Ints m) {
#ifdef AAG_X86
  return AAG_X86(movemask_ps)((Floats)m);
#else
  const Ints weighted = m & Ints{1, 2, 4, 8};
  return weighted[0] | weighted[1] | weighted[2] | weighted[3];
#endif
}
AAG_FN unsigned lanes_of(Mask m) {
  unsigned lanes = 0;
  AAG_EACH_PART lanes |= lanes_of(m.part[p]) << (p * kWidth);
  return lanes;
}
AAG_FN bool any(Mask m) {
  Ints merged{};
  AAG_EACH_PART merged |= m.part[p];
  return lanes_of(merged) != 0;
}
AAG_FN Real select(Mask m, Real a, Real b) {
  AAG_RETURN_PARTS(Real, (Floats)((m.part[p] & (Ints)a.part[p]) | (~m.part[p] & (Ints)b.part[p])));
}
AAG_FN Real multiply_where(Mask m, Real a, Real b) { return a * select(m, b, 1.f); }
AAG_FN Real add_where(Mask m, Real a, Real b) { return a + select(m, b, 0.f); }
AAG_FN Real rough_reciprocal(Real a) { return 1.f / a; }

#endif

AAG_COMPARISON(<, _CMP_LT_OQ)
AAG_COMPARISON(<=, _CMP_LE_OQ)
AAG_COMPARISON(>, _CMP_GT_OQ)
AAG_COMPARISON(>=, _CMP_GE_OQ)
AAG_COMPARISON(==, _CMP_EQ_OQ)

// As on a GPU, min and max give `b` where `a` is NaN.
#ifdef AAG_X86
AAG_FN Real min(Real a, Real b) { AAG_RETURN_PARTS(Real, AAG_X86(min_ps)(a.part[p], b.part[p])); }
AAG_FN Real max(Real a, Real b) { AAG_RETURN_PARTS(Real, AAG_X86(max_ps)(a.part[p], b.part[p])); }
AAG_FN Real sqrt(Real a) { AAG_RETURN_PARTS(Real, AAG_X86(sqrt_ps)(a.part[p])); }
#else
AAG_FN Real min(Real a, Real b) { return select(a < b, a, b); }
AAG_FN Real max(Real a, Real b) { return select(a > b, a, b); }
AAG_FN Real sqrt(Real a) { AAG_RETURN_PARTS(Real, (Floats)vsqrtq_f32((float32x4_t)a.part[p])); }
#endif

// For values that fit a signed 32-bit integer.
AAG_FN Real floor(Real a) {
  const Real truncated = to_real(to_integer(a));
  return add_where(truncated > a, truncated, -1.f);
}

// 2^x to a relative error of 4e-6.
AAG_FN Real exp2(Real x) {
#if defined(__AVX512F__)
  Real f;
  f.part[0] = _mm512_reduce_ps(x.part[0], _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const Real y = 1.f + f * (0.69303212f + f * (0.24137976f + f * (0.05203237f + f * 0.01355575f)));
  AAG_RETURN_PARTS(Real, _mm512_scalef_ps(y.part[p], x.part[p]));
#else
  constexpr float kRounder = 12582912.f;  // adding 1.5 * 2^23 leaves an integer in the low bits
  x = min(max(x, -125.f), 127.f);
  const Real shifted = x + kRounder, f = x - (shifted - kRounder);
  const Real y = 1.f + f * (0.69312419f + f * (0.24024099f + f * (0.05590642f + f * 0.00958285f)));
  return as_real(as_bits(y) + (as_bits(shifted) << 23));
#endif
}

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
