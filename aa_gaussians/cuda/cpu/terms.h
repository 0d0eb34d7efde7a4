// Adds up the terms of each entry's fragments, for any order of blending.
//
// One splat at a time visits its cells, so its sums stay in registers and are added across the
// lanes once for the entry, not once for each cell.
#pragma once

#include "cpu/tile.h"

namespace aag {

template <class Method>
AAG_FN void find_pixels(const Tile& tile, typename Method::Pixel* pixels) {
  for (int cell = 0; cell < kCells; ++cell) {
    pixels[cell] = tile.cell(cell).pixels<Method>(tile.frame.view);
  }
}

// Calls visit(cell, fragment) for each of the cells, by the splat's own shortest way.
template <class Method, int kKind = 0, class Visit>
AAG_FN void for_each_fragment(const SplatOf<Method>& splat, CellSet cells,
                              const typename Method::Pixel* pixels, Visit visit) {
  if constexpr (kKind + 1 < Method::kKinds) {
    if (Method::kind_of(splat) != kKind) {
      return for_each_fragment<Method, kKind + 1>(splat, cells, pixels, visit);
    }
  }
  for (; cells; cells &= cells - 1) {
    const int cell = first_cell(cells);
    if constexpr (Method::kKinds == 1) visit(cell, Method::evaluate(splat, pixels[cell]));
    else visit(cell, Method::template evaluate<kKind>(splat, pixels[cell]));
  }
}

// `fragments` are in the order of FragmentIndex. Entries without cells get no sums.
template <class Method, bool kFull>
AAG_APART void sum_terms(const Row* splats, const CellSet* cells, uint32_t count,
                         const typename Method::Pixel* pixels,
                         const PixelGradient<kFull>* gradients, const FragmentGradient* fragments,
                         Row* sums) {
  constexpr int kCount = kSumCount<Method, kFull>;
  for (uint32_t i = 0; i < count; ++i) {
    if (!cells[i]) continue;
    const SplatOf<Method>& splat = splat_in<Method>(splats[i]);
    Real totals[kCount];
    AAG_UNROLL for (Real& total : totals) total = 0.f;
    for_each_fragment<Method>(
        splat, cells[i], pixels, [&](int cell, const auto& fragment) AAG_INLINE {
          Real terms[kCount];
          fragment_terms<Method>(splat, fragment, gradients[cell], *fragments++, terms);
          AAG_UNROLL for (int t = 0; t < kCount; ++t) totals[t] += terms[t];
        });
    if (kCount <= kRowFloats - kLanes) sums[i] = {};
    store_lane_sums<kCount>(totals, sums[i].floats());
  }
}

}  // namespace aag
