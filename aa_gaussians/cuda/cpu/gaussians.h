// Reads and writes the parameters of kLanes Gaussians, from `first` on, one in each lane.
#pragma once

#include "cpu/pool.h"
#include "cpu/shuffle.h"
#include "math/sh.h"
#include "math/update.h"

namespace aag {

// Calls body(first) for each vector of Gaussians in the group that starts at `group`.
template <class Body>
AAG_FN void for_each_vector(int group, int count, Body body) {
  const int end = group + std::min(kGroupSize, count - group);
  _Pragma("GCC unroll 1") for (int first = group; first < end; first += kLanes) body(first);
}

template <class Body>
void for_each_group(int threads, int count, Body body) {
  constexpr int kTask = 4096;
  parallel_for(threads, divide_up(count, kTask), [&](int task, int) {
    const int begin = task * kTask, end = begin + std::min(kTask, count - begin);
    for (int first = begin; first < end; first += kGroupSize) body(first);
  });
}

AAG_FN bool any_nonzero(const Real* values, int count) {
  Bits all = 0;
  for (int i = 0; i < count; ++i) all |= as_bits(values[i]);
  return any(to_real(all & Bits(0x7fffffff)) > 0.f);
}

AAG_APART inline Gaussian load_gaussians(const Fields<float>& fields, int first, int count) {
  Gaussian g;
  for_each_shape_field([&](Field field, auto width, int place) AAG_INLINE {
    load_rows<width()>(fields.of[field], first, count, reinterpret_cast<Real*>(&g) + place);
  });
  return g;
}

AAG_APART inline void load_sh(const Fields<float>& fields, const Scene& scene, int first,
                              Real* sh) {
  with_sh_width(scene.sh_count, [&](auto width) AAG_INLINE {
    load_rows<width()>(fields.of[kSh], first, scene.count, sh);
  });
}

AAG_FN void prefetch_sh(const Scene& scene, int first) {
  const float* rows = scene.values.of[kSh] + size_t(first) * 3 * scene.sh_count;
  for (int i = 0; i < 3 * scene.sh_count * kLanes; i += 16) __builtin_prefetch(rows + i);
}

AAG_FN Real load_rates(const Scene& scene, const View& view, int first) {
  Real rate = INFINITY;
  if (scene.rates && view.filter != Filter::kNone) {
    load_rows<1>(scene.rates, first, scene.count, &rate);
  }
  return rate;
}

AAG_APART inline Shape load_shapes(const Scene& scene, const View& view, int first) {
  const Real rate = load_rates(scene, view, first);
  Shape shape = shape_of(load_gaussians(scene.values, first, scene.count), rate, scene.raw, view);
  shape.finite = shape.finite && to_real(lane_index()) < float(scene.count - first);
  return shape;
}

AAG_APART inline void store_gradients(const Scene& scene, int first, const Gaussian& d,
                                      const Real* d_sh, const Fields<float>& to) {
  for_each_shape_field([&](Field field, auto width, int place) AAG_INLINE {
    store_rows<width()>(reinterpret_cast<const Real*>(&d) + place, to.of[field], first,
                        scene.count);
  });
  with_sh_width(scene.sh_count, [&](auto width) AAG_INLINE {
    store_rows<width()>(d_sh, to.of[kSh], first, scene.count);
  });
}

// Adam on one field. The gradients are turned into rows, so the rest is a pass over flat memory.
template <int kColumns>
AAG_FN void update_field(const Scene& scene, int first, Field field, const Real* d,
                         const Update& update) {
  alignas(64) float gradients[kLanes * kColumns + kLanes];
  store_columns<kColumns>(d, gradients);
  alignas(64) float paces[3 * kLanes];
  const bool paced = kColumns == 3 && field == kMeans;
  if (paced) {
    Vec3 log_scale;
    load_rows<3>(scene.values.of[kScales], first, scene.count, &log_scale.x);
    const Vec3 pace = all3(means_pace(log_scale, update));
    store_columns<3>(&pace.x, paces);
  }
  const size_t start = size_t(first) * kColumns;
  float* values = scene.values.of[field] + start;
  uint32_t* moments = update.moments.of[field] + start;

  // Whether each place in the rows is past the first three columns.
  alignas(64) static constexpr auto kIsRest = [] {
    std::array<float, kLanes * kColumns> flags{};
    for (int i = 0; i < kLanes * kColumns; ++i) flags[i] = kColumns > 4 && i % kColumns >= 3;
    return flags;
  }();
  const Update u = update;  // a copy, which the stores below cannot alias
  const auto step = [&](float* value_at, uint32_t* moments_at) AAG_INLINE {
    for (int i = 0; i < kLanes * kColumns; i += kLanes) {
      // The next group's come from memory while these are worked on.
      __builtin_prefetch(values + i + kGroupSize * kColumns);
      __builtin_prefetch(moments + i + kGroupSize * kColumns);
      Real value = Real::load(value_at + i);
      Bits moment = Bits::load(moments_at + i);
      Real rate = select(Real::load(&kIsRest[i]) > 0.f, u.sh_rest_rate, u.rates[field]);
      if (paced) rate *= Real::load(paces + i);
      adam(value, moment, Real::load(gradients + i), rate, u, lane_index() + Bits(start + i));
      value.store(value_at + i);
      moment.store(moments_at + i);
    }
  };
  if (scene.count - first >= kLanes) return step(values, moments);
  const int size = (scene.count - first) * kColumns;
  float padded_values[kLanes * kColumns] = {};
  uint32_t padded_moments[kLanes * kColumns] = {};
  std::copy_n(values, size, padded_values), std::copy_n(moments, size, padded_moments);
  step(padded_values, padded_moments);
  std::copy_n(padded_values, size, values), std::copy_n(padded_moments, size, moments);
}

AAG_APART inline void update_gaussians(const Scene& scene, int first, Gaussian d, const Real* d_sh,
                                       const Update& update) {
  if (perturbs(update)) {
    const Gaussian g = activated(load_gaussians(scene.values, first, scene.count));
    regularise(g, update, d);
    const Vec3 mean = jittered_mean(g, update, lane_index() + Bits(first));
    store_rows<3>(&mean.x, scene.values.of[kMeans], first, scene.count);
  }
  for_each_shape_field([&](Field field, auto width, int place) AAG_INLINE {
    update_field<width()>(scene, first, field, reinterpret_cast<const Real*>(&d) + place, update);
  });
  with_sh_width(scene.sh_count, [&](auto width) AAG_INLINE {
    update_field<width()>(scene, first, kSh, d_sh, update);
  });
}

}  // namespace aag
