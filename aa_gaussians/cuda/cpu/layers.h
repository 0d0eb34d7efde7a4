// The fragments of one cell, with each pixel's transmittance in its own order of depth.
//
// Pixels have no queues, whose lanes would diverge. A fragment's transmittance is a product over
// the fragments in front of it, in any order, so each pair that the cell's list may have the wrong
// way round is compared, in all lanes at once.
#pragma once

#include "cpu/cell.h"

namespace aag {

constexpr int kGroup = 8;    // fragments held in registers at once
constexpr int kMaxLag = 32;  // groups; deeper inversions blend in the list's order

// One entry of the list, in all of a cell's pixels.
struct Layer {
  Real order;  // 0 where there is no fragment
  Real alpha, transmittance;
  Real own, earlier;  // weight x worth, and that of all in front; only for the backward pass
};

struct alignas(sizeof(Real)) Group {
  Layer layers[kGroup];
  Real nearest;   // of its own fragments
  Real farthest;  // of its own and all earlier ones
  int lag;        // how many earlier groups may have a fragment behind one of its own
};

struct Product {
  static constexpr auto kFront = &Layer::transmittance;
  AAG_FN static Real value(const Layer& layer) { return 1.f - layer.alpha; }
  AAG_FN static Real inverse(Real a) { return 1.f / a; }
  AAG_FN static Real combine(Real a, Real b) { return a * b; }
  AAG_FN static Real combine_where(Mask m, Real a, Real b) { return multiply_where(m, a, b); }
};

struct Sum {
  static constexpr auto kFront = &Layer::earlier;
  AAG_FN static Real value(const Layer& layer) { return layer.own; }
  AAG_FN static Real inverse(Real a) { return -a; }
  AAG_FN static Real combine(Real a, Real b) { return a + b; }
  AAG_FN static Real combine_where(Mask m, Real a, Real b) { return add_where(m, a, b); }
};

// Combines what is in front of each layer of group g, and corrects that in the earlier layers that
// lie behind one of its own. `total` is all earlier groups combined, and is returned with this one
// added.
template <class Scan>
AAG_FN Real scan_group(Group* groups, int g, Real total) {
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
    order[i] = group.layers[i].order, value[i] = Scan::value(group.layers[i]), front[i] = total;
    total = Scan::combine(total, value[i]);
  }
  AAG_UNROLL for (int i = 0; i < kGroup - 1; ++i) {
    front[i] = trade(order[i], value[i], front[i], i + 1);
  }
  for (int r = 0; r < rival_count; ++r) {
    Layer& rival = *rivals[r];
    rival.*Scan::kFront = trade(rival.order, Scan::value(rival), rival.*Scan::kFront, 0);
  }
  AAG_UNROLL for (int i = 0; i < kGroup; ++i) group.layers[i].*Scan::kFront = front[i];
  return total;
}

template <class Method>
class Layers {
 public:
  AAG_FN Layers(const Cell& cell, const View& view, Worker& worker, const Row* splats)
      : pixels_(cell.pixels<Method>(view)),
        transmittance_(cell.transmittance() * kUnit),
        horizon_(cell.transmittance() * kHuge),
        storage_(worker.layers),
        splats_(splats) {}

  AAG_FN Layer& operator[](uint32_t i) const { return groups_[i / kGroup].layers[i % kGroup]; }
  AAG_FN bool open() const { return idle_groups_ < patience_; }
  AAG_FN static Real weight_of(const Layer& layer) {
    return blend_weight(layer.alpha, layer.transmittance * (1 / kUnit));
  }
  AAG_FN Real sum_group(int g, Real total) const { return scan_group<Sum>(groups_, g, total); }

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
    Real alphas[kGroup], orders[kGroup];
    AAG_UNROLL for (uint32_t i = 0; i < kGroup; ++i) {
      const auto& splat = splat_in<Method>(splats_[ranks[std::min(i, count - 1)]]);
      const auto fragment = Method::evaluate(splat, pixels);
      alphas[i] = fragment.alpha;
      orders[i] = Method::order(splat, pixels, fragment);
    }
    for (uint32_t i = count; i < kGroup; ++i) alphas[i] = 0.f;
    AAG_UNROLL for (uint32_t i = 0; i < kGroup; ++i) {
      const Real order = max(orders[i], floor);
      const Mask hit = alphas[i] >= kMinAlpha && order < horizon;
      Layer& layer = group.layers[i];
      layer.order = select(hit, order, 0.f);
      layer.alpha = select(hit, min(alphas[i], kMaxAlpha), 0.f);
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

 private:
  // Late fragments divide the transmittance back up, so it must not underflow: it starts high, and
  // a pixel closes while one more group at the highest alpha would still fit.
  static constexpr float kUnit = 0x1p120f, kExhausted = 1e-21f;

  const typename Method::Pixel pixels_;
  Real transmittance_;  // times kUnit
  Real horizon_;        // once a pixel is opaque, a depth beyond which nothing can show
  // An opaque cell ends when enough groups in a row bring nothing in front of its horizon. The
  // more disorder it has seen, the longer it waits.
  int idle_groups_ = 0, patience_ = 1;
  Buffer<Real>& storage_;
  const Row* splats_;
  Group* groups_ = nullptr;
  int size_ = 0;
};

}  // namespace aag
