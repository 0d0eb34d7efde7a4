// Reads and writes the parameters of a block of Gaussians, one for each thread.
//
// A Gaussian's values are a row, and a thread that walked its own row would waste most of each
// memory transaction. So wide rows pass through shared memory, and the block moves them as one
// flat range.
#pragma once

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

AAG_FN Shape load_shape(const Scene& scene, const View& view, size_t i) {
  const float rate = scene.rates && view.filter != Filter::kNone ? scene.rates[i] : INFINITY;
  return shape_of(load_gaussian(scene.values, i), rate, scene.raw, view);
}

class GaussianBlock {
 public:
  // A Gaussian, then its SH. The count is odd, so the threads' rows start in different banks.
  static constexpr int kShapeFloats = sizeof(Gaussian) / sizeof(float);
  static constexpr int kRowFloats = kShapeFloats + kMaxShFloats;
  using Rows = float[kGaussiansPerBlock][kRowFloats];

  AAG_FN GaussianBlock(const Scene& scene, Rows& rows)
      : scene_(scene),
        rows_(rows),
        first_(size_t(blockIdx.x) * kGaussiansPerBlock),
        count_(scene.count - first_ < kGaussiansPerBlock ? scene.count - first_
                                                         : kGaussiansPerBlock) {}

  AAG_FN bool present() const { return threadIdx.x < count_; }
  AAG_FN size_t index() const { return first_ + threadIdx.x; }
  AAG_FN float* sh() const { return rows_[threadIdx.x] + kShapeFloats; }

  // These three synchronise the block.
  AAG_FN void load_sh(const Fields<float>& from) const {
    for_each_sh([&](float& cell, size_t i, int) { cell = from.of[kSh][i]; });
    __syncthreads();
  }

  // The gradient is `d` and what the thread has left in sh().
  AAG_FN void store(const Gaussian& d, const Fields<float>& to) const {
    share(d);
    for_each_value([&](Field field, float cell, size_t i, int) { to.of[field][i] = cell; });
  }

  AAG_FN void update(Gaussian d, const Update& u) const {
    if (present() && perturbs(u)) {
      const Gaussian g = activated(load_gaussian(scene_.values, index()));
      regularise(g, u, d);
      const Vec3 mean = jittered_mean(g, u, Bits(index()));
      float* to = scene_.values.of[kMeans] + 3 * index();
      to[0] = mean.x, to[1] = mean.y, to[2] = mean.z;
    }
    share(d);
    for_each_value([&](Field field, float gradient, size_t i, int column) {
      float value = scene_.values.of[field][i];
      Bits moments = u.moments.of[field][i];
      const float rate = field == kSh && column >= 3 ? u.sh_rest_rate : u.rates[field];
      adam(value, moments, gradient, rate, u, Bits(i));
      scene_.values.of[field][i] = value;
      u.moments.of[field][i] = moments;
    });
  }

 private:
  AAG_FN void share(const Gaussian& d) const {
    *reinterpret_cast<Gaussian*>(rows_[threadIdx.x]) = d;
    __syncthreads();
  }

  // Calls visit(its cell in the rows, its index in the field, its column) for each of a field's
  // values.
  template <int kColumns, class Visit>
  AAG_FN void for_each_in(int place, Visit visit) const {
    _Pragma("unroll 4") for (unsigned i = threadIdx.x; i < count_ * kColumns;
                             i += kGaussiansPerBlock) {
      visit(rows_[i / kColumns][place + i % kColumns], first_ * kColumns + i, i % kColumns);
    }
  }

  template <class Visit>
  AAG_FN void for_each_sh(Visit visit) const {
    with_sh_width(scene_.sh_count,
                  [&](auto width) { for_each_in<decltype(width)::value>(kShapeFloats, visit); });
  }

  template <class Visit>
  AAG_FN void for_each_value(Visit visit) const {
    for_each_shape_field([&](Field field, auto width, int place) {
      for_each_in<decltype(width)::value>(
          place, [&](float cell, size_t i, int column) { visit(field, cell, i, column); });
    });
    for_each_sh([&](float cell, size_t i, int column) { visit(kSh, cell, i, column); });
  }

  const Scene& scene_;
  Rows& rows_;
  const size_t first_;
  const unsigned count_;
};

}  // namespace aag
