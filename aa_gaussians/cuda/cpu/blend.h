// Blends a block in the order of its list, forward and backward.
#pragma once

#include "cpu/block.h"
#include "cpu/tile.h"

namespace aag {

template <class Method, bool kFull>
AAG_FN void add_fragment_terms(const SplatOf<Method>& splat,
                               const typename Method::Fragment& fragment,
                               const PixelGradient<kFull>& gradient, FragmentGradient d,
                               Row& sums) {
  Real terms[kSumCount<Method, kFull>];
  fragment_terms<Method>(splat, fragment, gradient, d, terms);
  add_lane_sums<kSumCount<Method, kFull>>(terms, sums);
}

// All that the forward pass needs of a Fragment.
struct Sample {
  Real alpha, depth;

  Sample() = default;
  template <class Fragment>
  AAG_FN Sample(const Fragment& fragment) : alpha(fragment.alpha), depth(fragment.depth) {}
};

// One fragment is a long chain of dependent steps, so several are worked on side by side.
// Narrower vectors already do that, as the parts of a Real.
constexpr uint32_t kAtOnce = kParts == 1 ? 4 : 1;

// Evaluates up to kRun splats a kind at a time, so that no branch depends on the data.
template <class Method, class Kept>
struct Run {
  static constexpr uint32_t kRun = sizeof(Kept) > sizeof(Sample) ? 32 : 64;  // to stay in the cache
  Kept fragments[kRun];

  AAG_FN Run(const uint32_t* list, uint32_t count, const Row* splats,
             const typename Method::Pixel& pixels) {
    static_assert(Method::kKinds == 3);
    uint32_t places[3][kRun + kLanes], sizes[3] = {};
    for (uint32_t first = 0; first < count; first += kLanes) {
      // Only the columns that is_kind reads survive the optimizer.
      const auto lanes_of_splats =
          splats_across<Method>([&](uint32_t lane) AAG_INLINE -> const Row& {
            return splats[list[std::min(first + lane, count - 1)]];
          });
      unsigned left = (1u << std::min<uint32_t>(count - first, kLanes)) - 1;
      AAG_UNROLL for (int kind = 0; kind < 3; ++kind) {
        const unsigned lanes =
            kind == 2 ? left : left & lanes_of(Method::is_kind(kind, lanes_of_splats));
        sizes[kind] += list_lanes(lanes, first, places[kind] + sizes[kind]);
        left &= ~lanes;
      }
    }
    const auto evaluate = [&](auto kind, auto at_once) AAG_INLINE {
      uint32_t *place = places[kind], *end = place + sizes[kind];
      if (place < end) Bits(end[-1]).store(end);
      for (; place < end; place += at_once) {
        Kept results[at_once()];
        AAG_UNROLL for (uint32_t j = 0; j < decltype(at_once)::value; ++j) {
          results[j] =
              Method::template evaluate<kind()>(splat_in<Method>(splats[list[place[j]]]), pixels);
        }
        AAG_UNROLL for (uint32_t j = 0; j < decltype(at_once)::value; ++j) {
          fragments[place[j]] = results[j];
        }
      }
    };
    evaluate(Constant<0>(), Constant<kAtOnce>());
    evaluate(Constant<1>(), Constant<(kAtOnce + 1) / 2>());
    evaluate(Constant<2>(), Constant<1>());
  }
};

// Calls visit(rank, splat, fragment) in the list's order, until about when it returns false.
// `Kept` is as much of a Fragment as it needs.
template <class Method, class Kept, class Visit>
AAG_FN bool for_each_fragment(const uint32_t* list, uint32_t count, const Row* splats,
                              const typename Method::Pixel& pixels, Visit visit) {
  const auto walk = [&](const uint32_t* from, uint32_t size, auto fragment_at) AAG_INLINE {
    const auto step = [&](uint32_t i, auto at_once) AAG_INLINE {
      uint32_t ranks[at_once()];
      Kept fragments[at_once()];
      AAG_UNROLL for (uint32_t j = 0; j < decltype(at_once)::value; ++j) {
        ranks[j] = from[i + j], fragments[j] = fragment_at(i + j);
      }
      bool open = true;
      AAG_UNROLL for (uint32_t j = 0; j < decltype(at_once)::value; ++j) {
        open = visit(ranks[j], splat_in<Method>(splats[ranks[j]]), fragments[j]);
      }
      return open;
    };
    uint32_t i = 0;
    for (; i + kAtOnce <= size; i += kAtOnce) {
      if (!step(i, Constant<kAtOnce>())) return false;
    }
    for (; kAtOnce > 1 && i < size; ++i) step(i, Constant<1>());
    return true;
  };
  if constexpr (Method::kKinds == 1) {
    return walk(list, count, [&](uint32_t i) AAG_INLINE {
      return Method::evaluate(splat_in<Method>(splats[list[i]]), pixels);
    });
  } else {
    constexpr uint32_t kRun = Run<Method, Kept>::kRun;
    for (uint32_t first = 0; first < count; first += kRun) {
      const uint32_t size = std::min(count - first, kRun);
      const Run<Method, Kept> run(list + first, size, splats, pixels);
      if (!walk(list + first, size, [&](uint32_t i) AAG_INLINE { return run.fragments[i]; }))
        return false;
    }
    return true;
  }
}

template <class Method>
struct ListOrder {
  // Moves the ranks that gave a fragment to the front of the list, and counts them. Leaves their
  // weights in the worker.
  static PixelValue forward(TileLists<Method>& lists, int index, const Block& block,
                            const View& view, Worker& worker, uint32_t& blended) {
    const typename Method::Pixel pixels = block.pixels<Method>(view);
    uint32_t* list = lists.list(index);
    PixelValue value;
    Real transmittance = block.transmittance();
    uint32_t kept = 0;
    Real* weights = worker.weights.data();
    const auto blend = [&](uint32_t rank, const auto& splat, const auto& fragment) AAG_INLINE {
      const Real weight = pass_through(effective(fragment.alpha), transmittance);
      value.add(weight, splat.colour, fragment.depth);
      list[kept] = rank, weights[kept] = weight;
      kept += any(weight > 0.f);
      return any(transmittance >= kMinTransmittance);
    };
    for (uint32_t done = 0;; done = lists.size(index)) {
      const bool more = lists.fill(index, done + 2 * kLanes);
      const uint32_t count = lists.size(index) - done;
      if (!for_each_fragment<Method, Sample>(list + done, count, lists.splats(), pixels, blend))
        break;
      if (!more) break;
    }
    blended = kept;
    return value;
  }

  // `worths`, if given, adds to each fragment's worth, and is replaced by its weight.
  template <bool kFull>
  static void backward(const uint32_t* list, uint32_t count, const Block& block, const View& view,
                       const PixelGradient<kFull> gradient, Real* worths, Worker& worker,
                       Row* sums) {
    Unblending unblending = {block.transmittance(), gradient.total};
    const auto unblend = [&](uint32_t rank, const auto& splat, const auto& fragment) AAG_INLINE {
      Real worth = gradient.worth(splat.colour, fragment.depth);
      if (kFull && worths) worth += *worths;
      const FragmentGradient d = unblending.next(fragment.alpha, worth);
      if (kFull && worths) *worths++ = d.weight;
      add_fragment_terms<Method>(splat, fragment, gradient, d, sums[rank]);
      return true;
    };
    const typename Method::Pixel pixels = block.pixels<Method>(view);
    for_each_fragment<Method, typename Method::Fragment>(list, count, worker.splats.data(), pixels,
                                                         unblend);
  }
};

}  // namespace aag
