// Blends a block in the order of its list, forward and backward.
#pragma once

#include "cpu/block.h"
#include "cpu/tile.h"

namespace aag {

template <class Method, bool kFull>
AAG_FN void add_fragment_terms(const SplatOf<Method>& splat,
                               const typename Method::Fragment& fragment,
                               const PixelGradient<kFull>& gradient, Real weight, Real d_log_alpha,
                               Row& sums) {
  Real terms[kSumCount<Method, kFull>];
  fragment_terms<Method>(splat, fragment, gradient, weight, d_log_alpha, terms);
  add_lane_sums<kSumCount<Method, kFull>>(terms, sums);
}

template <class Method>
struct ListOrder {
  // Moves the ranks that gave a fragment to the front of the list, and counts them.
  static PixelValue forward(TileLists<Method>& lists, int index, const Block& block,
                            const View& view, Worker&, uint32_t& blended) {
    const typename Method::Pixel pixels = block.pixels<Method>(view);
    uint32_t* list = lists.list(index);
    const Row* splats = lists.splats();
    PixelValue value;
    Real transmittance = block.transmittance();
    uint32_t kept = 0;
    bool open = true;
    for (uint32_t i = 0; open && lists.fill(index, i + 1);) {
      for (const uint32_t end = lists.size(index); open && i < end; ++i) {
        const auto& splat = splat_in<Method>(splats[list[kept] = list[i]]);
        const auto fragment = Method::evaluate(splat, pixels);
        const Real weight = pass_through(effective(fragment.alpha), transmittance);
        value.add(weight, splat.colour, fragment.depth);
        kept += any(weight > 0.f);
        open = any(transmittance >= kMinTransmittance);
      }
    }
    blended = kept;
    return value;
  }

  template <bool kFull>
  static void backward(const uint32_t* list, uint32_t count, const Block& block, const View& view,
                       const PixelGradient<kFull> gradient, Worker& worker, Row* sums) {
    const typename Method::Pixel pixels = block.pixels<Method>(view);
    const Row* splats = worker.splats.data();
    Real transmittance = block.transmittance(), behind = gradient.total;
    for (const uint32_t* rank = list; rank < list + count; ++rank) {
      const auto& splat = splat_in<Method>(splats[*rank]);
      const auto fragment = Method::evaluate(splat, pixels);
      const Real alpha = effective(fragment.alpha), weight = pass_through(alpha, transmittance);
      const Real own = weight * gradient.worth(splat.colour, fragment.depth);
      behind -= own;
      add_fragment_terms<Method>(splat, fragment, gradient, weight,
                                 log_alpha_gradient(alpha, weight, own, behind), sums[*rank]);
    }
  }
};

}  // namespace aag
