// Moves across lanes: rows in memory to one Real per column and back, sums, and compaction.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "math/linear.h"

namespace aag {

// Lane i of the result is lane Pick::at(i) of `a` and `b` laid end to end.
template <class Pick, int... kLane>
AAG_FN Real shuffled(Real a, Real b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__) || __GNUC__ >= 12
  return __builtin_shufflevector(a.v, b.v, Pick::at(kLane)...);
#else
  return __builtin_shuffle(a.v, b.v, Ints{Pick::at(kLane)...});
#endif
}

template <class Pick>
AAG_FN Real shuffled(Real a, Real b) {
  return shuffled<Pick>(a, b, std::make_integer_sequence<int, kLanes>());
}

template <int kBit, bool kUpper>
struct Exchanged {
  static constexpr int at(int i) { return (i & kBit ? kLanes + i - kBit : i) + kUpper * kBit; }
};

// Swaps the lanes of `a` whose index has kBit set with those of `b` whose index has not.
template <int kBit>
AAG_FN void exchange(Real& a, Real& b) {
  const Real low = shuffled<Exchanged<kBit, false>>(a, b);
  b = shuffled<Exchanged<kBit, true>>(a, b);
  a = low;
}

template <int kBit = kLanes / 2>
AAG_FN void transpose(Real* square) {
  AAG_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & kBit)) exchange<kBit>(square[i], square[i + kBit]);
  }
  if constexpr (kBit > 1) transpose<kBit / 2>(square);
}

// Reads row(lane) for each lane. Up to kLanes - 1 floats past each row's end must be readable.
template <int kColumns, class Row>
AAG_FN void load_columns(Row row, Real* columns) {
  AAG_UNROLL for (int first = 0; first < kColumns; first += kLanes) {
    Real square[kLanes];
    AAG_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = Real::load(row(i) + first);
    transpose(square);
    AAG_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (first + i < kColumns) columns[first + i] = square[i];
    }
  }
}

// Rows of three floats are everywhere, and take far fewer shuffles than a square. This gives vector
// kIndex of the columns from those of the rows, or the reverse.
template <bool kToColumns, int kIndex>
AAG_FN Real rearranged_triples(const Real* from) {
  struct Source {
    static constexpr int of(int lane) {
      const int flat = kIndex * kLanes + lane;
      return kToColumns ? 3 * lane + kIndex : flat % 3 * kLanes + flat / 3;
    }
  };
  struct FirstTwo {
    static constexpr int at(int i) { return Source::of(i) % (2 * kLanes); }
  };
  struct Third {
    static constexpr int at(int i) {
      return Source::of(i) < 2 * kLanes ? i : Source::of(i) - kLanes;
    }
  };
  return shuffled<Third>(shuffled<FirstTwo>(from[0], from[1]), from[2]);
}

// Writes a row for each lane, kStride floats apart, and up to kLanes - 1 floats of waste after the
// last.
template <int kColumns, int kStride = kColumns>
AAG_FN void store_columns(const Real* columns, float* rows) {
  if constexpr (kStride == 1) {
    columns->store(rows);
  } else if constexpr (kStride == 3) {
    rearranged_triples<false, 0>(columns).store(rows);
    rearranged_triples<false, 1>(columns).store(rows + kLanes);
    rearranged_triples<false, 2>(columns).store(rows + 2 * kLanes);
  } else {
    // Last columns first, so that what spills into the next row is overwritten.
    AAG_UNROLL for (int first = (kColumns - 1) / kLanes * kLanes; first >= 0; first -= kLanes) {
      Real square[kLanes];
      AAG_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = first + i < kColumns ? columns[first + i] : Real(0.f);
      }
      transpose(square);
      AAG_UNROLL for (int i = 0; i < kLanes; ++i) square[i].store(rows + i * kStride + first);
    }
  }
}

// kLanes rows of a [count, kColumns] array from `first` on, with zeros for those past its end.
template <int kColumns>
AAG_FN void load_rows(const float* array, int first, int count, Real* columns) {
  constexpr int kTouched = kLanes * kColumns + kLanes;
  const float* rows = array + size_t(first) * kColumns;
  const size_t left = size_t(count - first) * kColumns;
  float padded[kTouched];
  if (__builtin_expect(left < kTouched, 0)) {
    std::fill(std::copy_n(rows, left, padded), padded + kTouched, 0.f);
    rows = padded;
  }
  if constexpr (kColumns == 1) {
    columns[0] = Real::load(rows);
  } else if constexpr (kColumns == 3) {
    const Real flat[] = {Real::load(rows), Real::load(rows + kLanes),
                         Real::load(rows + 2 * kLanes)};
    columns[0] = rearranged_triples<true, 0>(flat);
    columns[1] = rearranged_triples<true, 1>(flat);
    columns[2] = rearranged_triples<true, 2>(flat);
  } else {
    load_columns<kColumns>([&](int i) AAG_INLINE { return rows + i * kColumns; }, columns);
  }
}

template <int kColumns>
AAG_FN void store_rows(const Real* columns, float* array, int first, int count) {
  alignas(64) float rows[kLanes * kColumns + kLanes];
  store_columns<kColumns>(columns, rows);
  float* to = array + size_t(first) * kColumns;
  if (count - first >= kLanes) std::memcpy(to, rows, kLanes * kColumns * sizeof(float));
  else std::copy_n(rows, (count - first) * kColumns, to);
}

// Lane i of the result is the sum of the lanes of values[i]; lanes from kCount on repeat others.
template <int kCount, int kBit = 1>
AAG_FN Real folded(const Real* values) {
  Real halved[(kCount + 1) / 2];
  AAG_UNROLL for (int i = 0; i < kCount; i += 2) {
    Real a = values[i], b = values[i + 1 < kCount ? i + 1 : i];
    exchange<kBit>(a, b);
    halved[i / 2] = a + b;
  }
  if constexpr (2 * kBit < kLanes) return folded<(kCount + 1) / 2, 2 * kBit>(halved);
  else return halved[0];
}

// Sets sums[i] to the sum of the lanes of values[i], and fills the last vector with repeats.
template <int kCount>
AAG_FN void store_lane_sums(const Real* values, float* sums) {
  folded<std::min(kCount, kLanes)>(values).store(sums);
  if constexpr (kCount > kLanes) store_lane_sums<kCount - kLanes>(values + kLanes, sums + kLanes);
}

// For each set of up to eight lanes, the shuffle that brings them to the front.
inline constexpr auto kCompactions = [] {
  constexpr int kUnit = kLanes == 4 ? 4 : 1;  // four lanes are shuffled byte by byte
  using Index = std::conditional_t<kLanes == 4, uint8_t, uint32_t>;
  std::array<std::array<Index, kLanes * kUnit>, 1 << std::min(kLanes, 8)> table{};
  for (size_t lanes = 0; lanes < table.size(); ++lanes) {
    for (int i = 0, kept = 0; i < kLanes * kUnit; ++i) {
      if (lanes >> i / kUnit & 1) table[lanes][kept++] = i;
    }
  }
  return table;
}();

// Writes the values in `lanes` side by side, and returns how many. `to` needs room for all lanes.
AAG_FN int keep_lanes(unsigned lanes, Bits values, uint32_t* to) {
#if defined(__AVX512F__)
  _mm512_storeu_si512(to, _mm512_maskz_compress_epi32(lanes, (__m512i)values.v));
#elif defined(__AVX2__)
  const __m256i order = (__m256i)Bits::load(kCompactions[lanes].data()).v;
  Bits((Words)_mm256_permutevar8x32_epi32((__m256i)values.v, order)).store(to);
#elif defined(__aarch64__)
  Bits((Words)vqtbl1q_u8((uint8x16_t)values.v, vld1q_u8(kCompactions[lanes].data()))).store(to);
#else
  for (int i = 0; i < kLanes; ++i) to[i] = values[kCompactions[lanes][4 * i] / 4];
#endif
  return kLanes == 4 ? 0x4332322132212110 >> 4 * lanes & 7 : __builtin_popcount(lanes);
}

// The same for the numbers first + lane.
AAG_FN int list_lanes(unsigned lanes, uint32_t first, uint32_t* to) {
  return keep_lanes(lanes, lane_index() + Bits(first), to);
}

// The lanes whose highest bit is set.
AAG_FN unsigned top_bits(Bits a) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)a.v);
#elif defined(AAG_X86)
  return lanes_of((Ints)a.v);
#else
  return lanes_of((Ints)a.v >> 31);
#endif
}

// A bit for each of the first `count` lanes.
AAG_FN unsigned first_lanes(uint32_t count) {
  return (1u << std::min<uint32_t>(count, kLanes)) - 1;
}

}  // namespace aag
