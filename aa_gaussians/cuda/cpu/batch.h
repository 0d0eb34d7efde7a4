// A run of a tile's entries, small enough to stay in the cache, and each cell's list of them.
#pragma once

#include "cpu/tile.h"
#include "methods/planar.h"

namespace aag {

// The cells of a tile that each of kLanes splats can give a fragment in.
template <class Method>
AAG_FN void find_cells(const Tile& tile, const Row* rows, CellSet* cells) {
  const View& view = tile.frame.view;
  const auto splats =
      splats_across<Method>([&](int lane) AAG_INLINE -> const Row& { return rows[lane]; });
  Bits words[sizeof(CellSet) / 4] = {};
  const auto add_row = [&](int row, Bits columns) AAG_INLINE {
    words[row * kCellsAcross / 32] |= columns << row * kCellsAcross % 32;
  };
  if constexpr (Method::kHasHull) {
    const HullSpans spans(Method::hull(splats));
    AAG_UNROLL for (int row = 0; row < kCellsDown; ++row) {
      const float top = tile.top + row * kCellHeight + 0.5f, left = tile.left + 0.5f;
      const Vec2 span = spans.between(top, top + (kCellHeight - 1));
      // Columns are counted from one, so that rounding toward zero rounds down. NaN gives none.
      const auto column = [](Real x) AAG_INLINE {
        return bit_at(to_integer(clamp(x * (1.f / kCellWidth) + 1.f, 0.f, kCellsAcross + 0.5f)));
      };
      const Bits from = column(span.x + (0.999f - left - kCellWidth));
      const Bits end = column(span.y - left);
      add_row(row, (end - Bits(1)) & (Bits(0) - from));
    }
  } else {
    for (int row = 0; row < kCellsDown; ++row) {
      Real columns = 0.f;
      for (int column = 0; column < kCellsAcross; ++column) {
        const Rect rect = centres(tile.left + column * kCellWidth, tile.top + row * kCellHeight,
                                  kCellWidth, kCellHeight);
        columns = add_where(Method::reach(splats, view, rect).hit, columns, 1 << column);
      }
      add_row(row, to_integer(columns));
    }
  }
  if constexpr (sizeof(CellSet) == 4) {
    words[0].store(reinterpret_cast<uint32_t*>(cells));
  } else {
    for (int i = 0; i < kLanes; ++i) cells[i] = words[0][i] | uint64_t(words[1][i]) << 32;
  }
}

template <class Method>
class Batch {
 public:
  static constexpr uint32_t kSize = 128;

  // An entry in a cell's list: its kind, its fragment's number in the batch, and where its splat
  // is.
  struct Item {
    static constexpr int kFragmentShift = 16, kKindShift = 30;
    uint16_t offset;  // in bytes
    uint16_t rest;

    AAG_FN uint32_t place() const { return offset / sizeof(Row); }
    AAG_FN uint32_t fragment() const {
      return Method::kKinds > 1 ? rest & kMostFragments - 1 : rest;
    }
  };
  static constexpr uint32_t kMostFragments = 1 << (Item::kKindShift - Item::kFragmentShift);
  static_assert(kSize * sizeof(Row) <= 1 << 16 && kSize * kCells <= kMostFragments &&
                Method::kKinds <= 4);

  const uint32_t first, size;

  Batch(const Tile& tile, uint32_t begin, uint32_t end)
      : first(begin), size(std::min(kSize, end - begin)) {
    for (uint32_t i = 0; i < uint32_t(divide_up(size, kLanes) * kLanes); ++i) {
      splats_[i] = tile.splat(first + i);
    }
    tile.prefetch_splats(first + kSize, std::min(first + 2 * kSize, end));
  }

  const Row* splats() const { return splats_; }
  AAG_FN const SplatOf<Method>& splat(const Item& item) const {
    return *reinterpret_cast<const SplatOf<Method>*>(reinterpret_cast<const char*>(splats_) +
                                                     item.offset);
  }
  const Item* list(int cell) const { return reinterpret_cast<const Item*>(lists_[cell]); }
  uint32_t length(int cell) const { return lengths_[cell]; }

  // Fills the lists from each entry's cells, and returns how many fragments there are.
  AAG_APART uint32_t deal(const CellSet* cells) {
    constexpr int kWords = sizeof(CellSet) / 4;
    alignas(64) uint32_t items[kSize], words[kWords][kSize] = {};
    uint32_t fragments = 0;
    for (uint32_t i = 0; i < size; ++i) {
      items[i] = fragments << Item::kFragmentShift | i * sizeof(Row);
      if constexpr (Method::kKinds > 1)
        items[i] |= Method::kind_of(splat_in<Method>(splats_[i])) << Item::kKindShift;
      for (int w = 0; w < kWords; ++w) words[w][i] = uint64_t(cells[i]) >> 32 * w;
      fragments += count_cells(cells[i]);
    }
    for (int cell = 0; cell < kCells; ++cell) {
      uint32_t length = 0;
      for (uint32_t i = 0; i < size; i += kLanes) {
        const Bits item = Bits::load(items + i), bit = Bits::load(words[cell / 32] + i)
                                                       << (31 - cell % 32);
        length += keep_lanes(top_bits(bit), item, lists_[cell] + length);
        (item + (bit >> 31 << Item::kFragmentShift)).store(items + i);
      }
      lengths_[cell] = length;
    }
    return fragments;
  }

  // Calls visit(item, splat, effective alpha, depth) along a cell's list, until it returns false.
  // Returns how many it visited.
  //
  // From a pixel to its alpha is a long chain of dependent steps, and blending is another. The
  // processor overlaps far more of them when the first runs some fragments ahead of the second.
  template <class Visit>
  AAG_FN size_t walk(int cell, const typename Method::Pixel pixels, Visit visit) const {
    const Item* items = list(cell);
    const size_t count = lengths_[cell];
    Real alphas[kSize];
    const auto blend = [&](size_t i) AAG_INLINE {
      const SplatOf<Method>& its = splat(items[i]);
      return visit(items[i], its, effective(alphas[i]), Method::evaluate(its, pixels).depth);
    };
    size_t i = 0;
    if constexpr (Method::kKinds == 1) {
      const auto evaluate = [&](size_t at) AAG_INLINE {
        alphas[at] = Method::evaluate(splat(items[at]), pixels).alpha;
      };
      for (size_t at = 0; at < std::min(count, kAhead); ++at) evaluate(at);
      for (; i + kAhead < count; ++i) {
        evaluate(i + kAhead);
        if (!blend(i)) return i + 1;
      }
    } else {
      evaluate_by_kind(cell, pixels, alphas);
    }
    for (; i < count; ++i) {
      if (!blend(i)) return i + 1;
    }
    return count;
  }

 private:
  static constexpr size_t kAhead = 8;

  // A kind at a time, so that no branch depends on the data.
  template <int kKind = 0>
  AAG_FN void evaluate_by_kind(int cell, const typename Method::Pixel pixels, Real* alphas) const {
    uint32_t chosen[kSize + kLanes], count = 0;  // items, with their place in the list as fragment
    for (uint32_t i = 0; i < lengths_[cell]; i += kLanes) {
      const Bits items = Bits::load(lists_[cell] + i);
      const Mask is_kind = to_real(items >> Item::kKindShift) == float(kKind);
      count += keep_lanes(lanes_of(is_kind) & first_lanes(lengths_[cell] - i),
                          (items & Bits(0xffff)) | (lane_index() + Bits(i)) << Item::kFragmentShift,
                          chosen + count);
    }
    for (uint32_t i = 0; i < count; ++i) {
      const Item& item = reinterpret_cast<const Item&>(chosen[i]);
      alphas[item.rest] = Method::template evaluate<kKind>(splat(item), pixels).alpha;
    }
    if constexpr (kKind + 1 < Method::kKinds) evaluate_by_kind<kKind + 1>(cell, pixels, alphas);
  }

  Row splats_[kSize];
  alignas(64) uint32_t lists_[kCells][kSize + kRowFloats];
  uint32_t lengths_[kCells];
};

}  // namespace aag
