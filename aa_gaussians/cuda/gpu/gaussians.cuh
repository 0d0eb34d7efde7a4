// Reads and writes the parameters of a warp's 32 Gaussians, one for each thread.
//
// A Gaussian's values are a row, and a thread that walked its own row would waste most of each
// memory transaction. So rows pass through shared memory, and the warp moves them as one flat
// range, leaving out the rows that it has no use for.
#pragma once

#include <cuda_fp16.h>

#include "gpu/launch.cuh"
#include "math/sh.h"
#include "math/update.h"

namespace aag {

constexpr int kGaussiansPerBlock = 128;

AAG_FN Gaussian load_gaussian(const Fields<float>& fields, size_t i) {
  const float* q = fields.of[kQuats] + 4 * i;
  return {vec3(fields.of[kMeans] + 3 * i),
          {q[0], vec3(q + 1)},
          vec3(fields.of[kScales] + 3 * i),
          fields.of[kOpacities][i]};
}

AAG_FN float load_rate(const Scene& scene, const View& view, size_t i) {
  return scene.rates && view.filter != Filter::kNone ? scene.rates[i] : INFINITY;
}

AAG_FN Shape load_shape(const Scene& scene, const View& view, size_t i) {
  return shape_of(load_gaussian(scene.values, i), load_rate(scene, view, i), scene.raw, view);
}

AAG_FN bool any_nonzero(const float* values, int count) {
  bool found = false;
  for (int i = 0; i < count; ++i) found |= values[i] != 0;
  return found;
}

// `lanes` is always a bit for each Gaussian. The whole warp calls whatever takes one.
class GaussianWarp {
 public:
  // A Gaussian, then its SH. The count is odd, so the threads' rows start in different banks.
  static constexpr int kShapeFloats = sizeof(Gaussian) / sizeof(float);
  using Row = float[kShapeFloats + kMaxShFloats];
  using Rows = Row[kGaussiansPerBlock];

  AAG_FN GaussianWarp(const Scene& scene, Rows& rows)
      : scene_(scene),
        rows_(rows + threadIdx.x - lane()),
        first_(size_t(blockIdx.x) * kGaussiansPerBlock + threadIdx.x - lane()) {}

  AAG_FN bool empty() const { return first_ >= size_t(scene_.count); }
  AAG_FN bool present() const { return index() < size_t(scene_.count); }
  AAG_FN size_t index() const { return first_ + lane(); }
  AAG_FN float* sh() const { return rows_[lane()] + kShapeFloats; }

  AAG_FN unsigned all() const { return __ballot_sync(kWholeWarp, present()); }

  // The Gaussians that an update changes, given those that have a gradient.
  AAG_FN unsigned updated(unsigned lanes, const Update& u) const {
    static_assert(2 * kGroupSize == kWarp);
    constexpr unsigned kLow = (1u << kGroupSize) - 1;
    const unsigned groups = (lanes & kLow ? kLow : 0) | (lanes & ~kLow ? ~kLow : 0);
    return all() & (skips_unseen(u) ? groups : kWholeWarp);
  }

  AAG_FN void load_sh(const Fields<float>& from, unsigned lanes) const {
    in_batches<kShBatch>(
        3 * scene_.sh_count, kShapeFloats, lanes, [&](size_t i) { return from.of[kSh][i]; },
        [](float& cell, size_t, int, float value) { cell = value; });
    __syncwarp();
  }

  AAG_FN void load_sh(const uint16_t* halves, unsigned lanes) const {
    in_batches<kShBatch>(
        3 * scene_.sh_count, kShapeFloats, lanes, [&](size_t i) { return halves[i]; },
        [](float& cell, size_t, int, uint16_t bits) {
          cell = __half2float(__ushort_as_half(bits));
        });
    __syncwarp();
  }

  // Here and in `update`, the gradient is `d` and what the thread has left in sh().
  AAG_FN void store(const Gaussian& d, const Fields<float>& to, unsigned lanes) const {
    for_each_value(
        d, lanes, [](Field, size_t) { return 0; },
        [&](Field field, float gradient, size_t i, int, int) { to.of[field][i] = gradient; });
  }

  AAG_FN void update(Gaussian d, const Update& u, unsigned lanes) const {
    if (present() && perturbs(u)) {
      const Gaussian g = activated(load_gaussian(scene_.values, index()));
      regularise(g, u, d);
      const Vec3 mean = jittered_mean(g, u, Bits(index()));
      float* to = scene_.values.of[kMeans] + 3 * index();
      to[0] = mean.x, to[1] = mean.y, to[2] = mean.z;
    }
    __shared__ float paces[kGaussiansPerBlock];
    if (lanes >> lane() & 1)
      paces[threadIdx.x] = means_pace(vec3(scene_.values.of[kScales] + 3 * index()), u);
    struct State {
      float value;
      Bits moments;
    };
    for_each_value(
        d, lanes,
        [&](Field field, size_t i) {
          return State{scene_.values.of[field][i], u.moments.of[field][i]};
        },
        [&](Field field, float gradient, size_t i, int column, State state) {
          float rate = field == kSh && column >= 3 ? u.sh_rest_rate : u.rates[field];
          if (field == kMeans) rate *= paces[unsigned(i - 3 * first_) / 3 + threadIdx.x - lane()];
          adam(state.value, state.moments, gradient, rate, u, Bits(i));
          scene_.values.of[field][i] = state.value, u.moments.of[field][i] = state.moments;
        });
  }

 private:
  static constexpr int kShBatch = 12;

  // Calls use(its cell in the rows, its index in the field, its column, load(that index)) for each
  // of a field's values. A batch's loads are all issued before the first is waited for.
  template <int kBatch, class Load, class Use>
  AAG_FN void in_batches(unsigned columns, int place, unsigned lanes, Load load, Use use) const {
    const unsigned per_column = (1u << 20) / columns + 1;  // divides exactly, at these sizes
    const auto row_of = [&](unsigned i) { return i * per_column >> 20; };
    const auto wanted = [&](unsigned i) { return i < kWarp * columns && lanes >> row_of(i) & 1; };
    const size_t base = first_ * columns;
    _Pragma("unroll 1") for (unsigned first = lane(); first < kWarp * columns;
                             first += kBatch * kWarp) {
      decltype(load(0)) held[kBatch] = {};
      AAG_UNROLL for (int k = 0; k < kBatch; ++k) {
        if (wanted(first + k * kWarp)) held[k] = load(base + first + k * kWarp);
      }
      AAG_UNROLL for (int k = 0; k < kBatch; ++k) {
        const unsigned i = first + k * kWarp, row = row_of(i), column = i - row * columns;
        if (wanted(i)) use(rows_[row][place + column], base + first + k * kWarp, column, held[k]);
      }
    }
  }

  // As `in_batches`, over every field of a gradient. `load` and `use` are told the field first.
  template <class Load, class Use>
  AAG_FN void for_each_value(const Gaussian& d, unsigned lanes, Load load, Use use) const {
    *reinterpret_cast<Gaussian*>(rows_[lane()]) = d;
    __syncwarp();
    const auto of_field = [&](Field field, auto batch, int columns, int place) {
      in_batches<decltype(batch)::value>(
          columns, place, lanes, [&](size_t i) { return load(field, i); },
          [&](float cell, size_t i, int column, auto held) { use(field, cell, i, column, held); });
    };
    for_each_shape_field([&](Field field, auto width, int place) {
      of_field(field, width, decltype(width)::value, place);
    });
    of_field(kSh, Constant<kShBatch>(), 3 * scene_.sh_count, kShapeFloats);
  }

  const Scene& scene_;
  Row* const rows_;
  const size_t first_;
};

}  // namespace aag
