// Blends each pixel of a block in its own order of depth, forward and backward.
//
// The hierarchy: a tile's entries are sorted by their depth in the tile, and a queue of 64 sorts
// them again by their depth in the block. Pixels then need no queues, whose lanes would diverge.
// A fragment's transmittance is a product over the fragments in front of it, in any order, so
// each pair that the list may have the wrong way round is compared, in all lanes at once.
#pragma once

#include "cpu/blend.h"

namespace aag {

constexpr int kGroup = 8;    // fragments held in registers at once
constexpr int kMaxLag = 32;  // groups; deeper inversions blend in the list's order

// One entry of the list, in all sixteen pixels.
struct Layer {
  Real order;  // 0 where there is no fragment
  Real alpha, depth;
  Real value[2], front[2];  // for each Scan: what it combines, and that of all in front
};

struct alignas(sizeof(Real)) Group {
  Layer layers[kGroup];
  Real nearest;   // of its own fragments
  Real farthest;  // of its own and all earlier ones
  int lag;        // how many earlier groups may have a fragment behind one of its own
};

struct Product {
  static constexpr int kSlot = 0;
  AAG_FN static Real inverse(Real a) { return 1.f / a; }
  AAG_FN static Real combine(Real a, Real b) { return a * b; }
  AAG_FN static Real combine_where(Mask m, Real a, Real b) { return multiply_where(m, a, b); }
};

struct Sum {
  static constexpr int kSlot = 1;
  AAG_FN static Real inverse(Real a) { return -a; }
  AAG_FN static Real combine(Real a, Real b) { return a + b; }
  AAG_FN static Real combine_where(Mask m, Real a, Real b) { return add_where(m, a, b); }
};

// Sets `front` for group g, and corrects it in the earlier layers that lie behind one of its own.
// `total` is all earlier groups combined, and is returned with this one added.
template <class Scan>
AAG_FN Real scan_group(Group* groups, int g, Real total) {
  constexpr int kSlot = Scan::kSlot;
  Group& group = groups[g];
  Layer* rivals[kMaxLag * kGroup + 1];
  int rival_count = 0;
  for (int h = g - group.lag; h < g; ++h) {
    AAG_UNROLL for (Layer& layer : groups[h].layers) {
      rivals[rival_count] = &layer;
      rival_count += any(layer.order > group.nearest);
    }
  }

  // Start from the list's order. Each inverted pair then trades places.
  Real order[kGroup], front[kGroup], value[kGroup];
  const auto trade = [&](Real first_order, Real first_value, Real first_front, int from)
                         AAG_INLINE {
                           const Real undo = Scan::inverse(first_value);
                           AAG_UNROLL for (int i = 0; i < kGroup; ++i) {
                             if (i < from) continue;
                             const Mask inverted = first_order > order[i];
                             first_front = Scan::combine_where(inverted, first_front, value[i]);
                             front[i] = Scan::combine_where(inverted, front[i], undo);
                           }
                           return first_front;
                         };
  AAG_UNROLL for (int i = 0; i < kGroup; ++i) {
    order[i] = group.layers[i].order, value[i] = group.layers[i].value[kSlot], front[i] = total;
    total = Scan::combine(total, value[i]);
  }
  AAG_UNROLL for (int i = 0; i < kGroup - 1; ++i) {
    front[i] = trade(order[i], value[i], front[i], i + 1);
  }
  for (int r = 0; r < rival_count; ++r) {
    Layer& rival = *rivals[r];
    rival.front[kSlot] = trade(rival.order, rival.value[kSlot], rival.front[kSlot], 0);
  }
  AAG_UNROLL for (int i = 0; i < kGroup; ++i) group.layers[i].front[kSlot] = front[i];
  return total;
}

template <class Method>
class PixelOrder {
 public:
  static PixelValue forward(TileLists<Method>& lists, int index, const Block& block,
                            const View& view, Worker& worker, uint32_t& blended) {
    PixelOrder layers(block, view, worker, lists.splats());
    uint32_t* list = lists.list(index);
    uint32_t count = 0;
    for (bool open = true; open;) {
      const bool more = lists.fill(index, count + kQueue + 1);
      const uint32_t queued = std::min(lists.size(index) - count, kQueue);
      sort_queue(list + count, queued, lists.depths(index));
      const uint32_t end = count + (more ? kQueue / 2 : queued);
      while (count < end && open) {
        const uint32_t size = std::min<uint32_t>(end - count, kGroup);
        layers.add_group(list + count, size);
        count += size;
        open = layers.open();
      }
      if (!more) break;
    }
    blended = count;

    PixelValue value;
    for (uint32_t i = 0; i < count; ++i) {
      const Layer& layer = layers[i];
      const Real weight = worker.weights[i] = weight_of(layer);
      value.add(weight, splat_in<Method>(lists.splats()[list[i]]).colour, layer.depth);
    }
    return value;
  }

  template <bool kFull>
  static void backward(const uint32_t* list, uint32_t count, const Block& block, const View& view,
                       const PixelGradient<kFull> gradient, Real* worths, Worker& worker,
                       Row* sums) {
    const Row* splats = worker.splats.data();
    PixelOrder layers(block, view, worker, splats);
    for (uint32_t i = 0; i < count; i += kGroup) {
      layers.add_group(list + i, std::min<uint32_t>(count - i, kGroup));
    }
    Real total = 0.f;
    for (int g = 0; g < layers.size_; ++g) {
      for (uint32_t i = g * kGroup; i < uint32_t(g + 1) * kGroup; ++i) {
        Layer& layer = layers[i];
        const float* colour = splat_in<Method>(splats[list[std::min(i, count - 1)]]).colour;
        Real worth = gradient.worth(colour, layer.depth);
        const Real weight = weight_of(layer);
        if (kFull && worths && i < count) worth += std::exchange(worths[i], weight);
        layer.value[Sum::kSlot] = weight * worth;
      }
      total = scan_group<Sum>(layers.groups_, g, total);
    }
    for (uint32_t i = 0; i < count; ++i) {
      const Layer& layer = layers[i];
      const auto& splat = splat_in<Method>(splats[list[i]]);
      const Real weight = weight_of(layer), own = layer.value[Sum::kSlot];
      const Real behind = total - layer.front[Sum::kSlot] - own;
      add_fragment_terms<Method>(splat, Method::evaluate(splat, layers.pixels_), gradient,
                                 fragment_gradient(layer.alpha, weight, own, behind),
                                 sums[list[i]]);
    }
  }

 private:
  static constexpr uint32_t kQueue = 64;
  // Late fragments divide the transmittance back up, so it must not underflow: it starts high, and
  // a pixel closes while one more group at the highest alpha would still fit.
  static constexpr float kUnit = 0x1p120f, kExhausted = 1e-21f;

  AAG_FN PixelOrder(const Block& block, const View& view, Worker& worker, const Row* splats)
      : pixels_(block.pixels<Method>(view)),
        transmittance_(block.transmittance() * kUnit),
        horizon_(block.transmittance() * kHuge),
        storage_(worker.fragments),
        splats_(splats) {}

  AAG_FN Layer& operator[](uint32_t i) const { return groups_[i / kGroup].layers[i % kGroup]; }
  AAG_FN bool open() const { return idle_groups_ < patience_; }
  AAG_FN static Real weight_of(const Layer& layer) {
    return blend_weight(layer.alpha, layer.front[Product::kSlot] * (1 / kUnit));
  }

  void add_group(const uint32_t* ranks, uint32_t count) {
    constexpr size_t kReals = sizeof(Group) / sizeof(Real);
    const int g = size_++;
    groups_ = reinterpret_cast<Group*>(storage_.reserve(size_ * kReals, g * kReals));
    Group& group = groups_[g];
    // No fragment may go before one that is too far back to be compared with it.
    const Real floor = g > kMaxLag ? groups_[g - kMaxLag - 1].farthest : 0.f;
    Real nearest = kHuge, farthest = g > 0 ? groups_[g - 1].farthest : 0.f;
    const typename Method::Pixel pixels = pixels_;
    const Real horizon = horizon_;
    Real alphas[kGroup], depths[kGroup], orders[kGroup];
    AAG_UNROLL for (uint32_t i = 0; i < kGroup; ++i) {
      const auto& splat = splat_in<Method>(splats_[ranks[std::min(i, count - 1)]]);
      const auto fragment = Method::evaluate(splat, pixels);
      alphas[i] = fragment.alpha, depths[i] = fragment.depth;
      orders[i] = Method::order(splat, pixels, fragment);
    }
    for (uint32_t i = count; i < kGroup; ++i) alphas[i] = 0.f;
    AAG_UNROLL for (uint32_t i = 0; i < kGroup; ++i) {
      const Real order = max(orders[i], floor);
      const Mask hit = alphas[i] >= kMinAlpha && order < horizon;
      const Real alpha = select(hit, min(alphas[i], kMaxAlpha), 0.f);
      Layer& layer = group.layers[i];
      layer.order = select(hit, order, 0.f);
      layer.alpha = alpha, layer.depth = depths[i], layer.value[Product::kSlot] = 1.f - alpha;
      nearest = select(hit, min(nearest, order), nearest);
      farthest = max(farthest, layer.order);
    }
    group.nearest = nearest, group.farthest = farthest, group.lag = 0;
    while (group.lag < g && any(groups_[g - 1 - group.lag].farthest > nearest)) ++group.lag;
    transmittance_ = scan_group<Product>(groups_, g, transmittance_);
    patience_ = std::max(patience_, group.lag * group.lag / 4);

    const Mask opaque = transmittance_ < kMinTransmittance * kUnit;
    horizon_ =
        select(transmittance_ < kExhausted, 0.f, select(opaque, min(horizon, farthest), horizon));
    idle_groups_ = any(!opaque || nearest < horizon_) ? 0 : idle_groups_ + 1;
  }

  // Each entry's place is the number of smaller keys. Their low bits make the keys distinct.
  static void sort_queue(uint32_t* ranks, uint32_t count, const float* depths) {
    alignas(64) float keys[kQueue];
    uint32_t unsorted[kQueue];
    std::fill_n(keys, kQueue, INFINITY);
    for (uint32_t i = 0; i < count; ++i) {
      uint32_t bits;
      std::memcpy(&bits, depths + (unsorted[i] = ranks[i]), sizeof bits);
      bits = (bits & ~(kQueue - 1)) | i;
      std::memcpy(keys + i, &bits, sizeof bits);
    }
    constexpr int kVectors = kQueue / kLanes;
    Real own[kVectors], smaller[kVectors];
    AAG_UNROLL for (int v = 0; v < kVectors; ++v) {
      own[v] = Real::load(keys + v * kLanes), smaller[v] = 0.f;
    }
    for (uint32_t i = 0; i < count; ++i) {
      AAG_UNROLL for (int v = 0; v < kVectors; ++v) {
        smaller[v] = add_where(own[v] > keys[i], smaller[v], 1.f);
      }
    }
    uint32_t places[kQueue];
    AAG_UNROLL for (int v = 0; v < kVectors; ++v) to_integer(smaller[v]).store(places + v * kLanes);
    for (uint32_t i = 0; i < count; ++i) ranks[places[i]] = unsorted[i];
  }

  const typename Method::Pixel pixels_;
  Real transmittance_;  // times kUnit
  Real horizon_;        // once a pixel is opaque, a depth beyond which nothing can show
  // An opaque block ends when enough groups in a row bring nothing in front of its horizon. The
  // more disorder it has seen, the longer it waits.
  int idle_groups_ = 0, patience_ = 1;
  Buffer<Real>& storage_;
  const Row* splats_;
  Group* groups_ = nullptr;
  int size_ = 0;
};

}  // namespace aag
