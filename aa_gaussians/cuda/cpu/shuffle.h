// Moves across lanes: rows in memory to one Real per column and back, sums, and compaction.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "math/linear.h"

namespace aag {

// Swaps the lanes of `a` whose index has kBit set with those of `b` whose index has not.
template <int kBit, int... kLane>
AAG_FN void exchange(Floats& a, Floats& b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__) || __GNUC__ >= 12
#define AAG_SHUFFLE(...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define AAG_SHUFFLE(...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif
  const Floats low = AAG_SHUFFLE((kLane & kBit ? kWidth + kLane - kBit : kLane)...);
  b = AAG_SHUFFLE((kLane & kBit ? kWidth + kLane : kLane + kBit)...);
  a = low;
}

template <int kBit = kWidth / 2>
AAG_FN void transpose(Floats* square) {
  AAG_UNROLL for (int i = 0; i < kWidth; ++i) {
    if (i & kBit) continue;
    exchange<kBit>(square[i], square[i + kBit], std::make_integer_sequence<int, kWidth>());
  }
  if constexpr (kBit > 1) transpose<kBit / 2>(square);
}

// Reads row(0) to row(15). Up to kWidth - 1 floats past each row's end must be readable.
template <int kColumns, class Row>
AAG_FN void load_columns(Row row, Real* columns) {
  AAG_UNROLL for (int first = 0; first < kColumns; first += kWidth) {
    AAG_EACH_PART {
      Floats square[kWidth];
      AAG_UNROLL for (int i = 0; i < kWidth; ++i) {
        std::memcpy(&square[i], row(p * kWidth + i) + first, sizeof(Floats));
      }
      transpose(square);
      AAG_UNROLL for (int i = 0; i < kWidth; ++i) {
        if (first + i < kColumns) columns[first + i].part[p] = square[i];
      }
    }
  }
}

// Writes sixteen rows, kStride floats apart, and up to kWidth - 1 floats of waste after the last.
template <int kColumns, int kStride = kColumns>
AAG_FN void store_columns(const Real* columns, float* rows) {
  // Last columns first, so that what spills into the next row is overwritten.
  AAG_UNROLL for (int first = (kColumns - 1) / kWidth * kWidth; first >= 0; first -= kWidth) {
    AAG_EACH_PART {
      Floats square[kWidth];
      AAG_UNROLL for (int i = 0; i < kWidth; ++i) {
        square[i] = first + i < kColumns ? columns[first + i].part[p] : Floats{};
      }
      transpose(square);
      AAG_UNROLL for (int i = 0; i < kWidth; ++i) {
        std::memcpy(rows + (p * kWidth + i) * kStride + first, &square[i], sizeof(Floats));
      }
    }
  }
}

// Rows first to first + 15 of a [count, kColumns] array, with zeros for those past its end.
template <int kColumns>
AAG_FN void load_rows(const float* array, int first, int count, Real* columns) {
  constexpr int kTouched = kLanes * kColumns + kWidth;
  const float* rows = array + size_t(first) * kColumns;
  const size_t left = size_t(count - first) * kColumns;
  float padded[kTouched];
  if (left < kTouched) {
    std::fill(std::copy_n(rows, left, padded), padded + kTouched, 0.f);
    rows = padded;
  }
  if constexpr (kColumns == 1) columns[0] = Real::load(rows);
  else load_columns<kColumns>([&](int i) AAG_INLINE { return rows + i * kColumns; }, columns);
}

template <int kColumns>
AAG_FN void store_rows(const Real* columns, float* array, int first, int count) {
  alignas(64) float rows[kLanes * kColumns + kWidth];
  store_columns<kColumns>(columns, rows);
  float* to = array + size_t(first) * kColumns;
  if (count - first >= kLanes) std::copy_n(rows, kLanes * kColumns, to);
  else std::copy_n(rows, (count - first) * kColumns, to);
}

// Leaves the sum of the lanes of values[i] in lane i of values[0].
template <int kCount, int kBit = 1>
AAG_FN void fold(Floats* values) {
  AAG_UNROLL for (int i = 0; i < kCount; i += 2) {
    Floats a = values[i], b = values[i + 1 < kCount ? i + 1 : i];
    exchange<kBit>(a, b, std::make_integer_sequence<int, kWidth>());
    values[i / 2] = a + b;
  }
  if constexpr (2 * kBit < kWidth) fold<(kCount + 1) / 2, 2 * kBit>(values);
}

// Adds the sum of the lanes of values[i] to lane i of `sums`. Lanes from kCount on are waste.
template <int kCount, int kFirst = 0>
AAG_FN void add_lane_sums(const Real* values, Real& sums) {
  constexpr int kHere = std::min(kCount - kFirst, kWidth);
  Floats merged[kHere];
  AAG_UNROLL for (int i = 0; i < kHere; ++i) {
    merged[i] = values[kFirst + i].part[0];
    AAG_UNROLL for (int p = 1; p < kParts; ++p) merged[i] += values[kFirst + i].part[p];
  }
  fold<kHere>(merged);
  sums.part[kFirst / kWidth] += merged[0];
  if constexpr (kFirst + kWidth < kCount) add_lane_sums<kCount, kFirst + kWidth>(values, sums);
}

// For each byte, the positions of its set bits, and in the ninth place how many there are.
inline constexpr auto kSetBits = [] {
  std::array<std::array<uint32_t, 9>, 256> table{};
  for (int byte = 0; byte < 256; ++byte) {
    for (int bit = 0; bit < 8; ++bit) {
      if (byte >> bit & 1) table[byte][table[byte][8]++] = bit;
    }
  }
  return table;
}();

// Writes first + lane for each of `lanes` and returns how many. `to` needs room for sixteen.
AAG_FN int list_lanes(unsigned lanes, uint32_t first, uint32_t* to) {
#if defined(__AVX512F__)
  const Bits indices = lane_index() + Bits(first);
  _mm512_storeu_si512(to, _mm512_maskz_compress_epi32(lanes, (__m512i)indices.part[0]));
  return __builtin_popcount(lanes);
#else
  int count = 0;
  AAG_UNROLL for (int half = 0; half < kLanes; half += 8) {
    const auto& bits = kSetBits[lanes >> half & 255];
    AAG_UNROLL for (int i = 0; i < 8; i += kWidth) {
      Words indices;
      std::memcpy(&indices, &bits[i], sizeof indices);
      indices += first + half;
      std::memcpy(to + count + i, &indices, sizeof indices);
    }
    count += bits[8];
  }
  return count;
#endif
}

}  // namespace aag
