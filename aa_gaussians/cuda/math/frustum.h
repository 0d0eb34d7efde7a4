// Rules a Gaussian out of a frame from its mean and its size alone, for any method. In a room most
// are out of view, and this spares reading and projecting the rest of them. It keeps no state, so
// nothing can go stale when the Gaussians change.
#pragma once

#include <cmath>

#include "math/linear.h"

namespace aag {

// The Jacobian of a 2D splat is taken no further outside the image than this fraction of its size.
constexpr float kJacobianMargin = 0.15f;

class Frustum {
 public:
  // No method gives a fragment further out than this, for an opacity of at most 1.
  static constexpr float kDeviations = 4.f;

  explicit Frustum(const View& view) {
    applies_ = view.culling && view.projection == Projection::kPinhole;
    // The most that the view's matrix can lengthen anything (Gershgorin): 1 for a rotation.
    float stretch = 0;
    for (const float* a : view.rotation) {
      float row = 0;
      for (const float* b : view.rotation)
        row += std::fabs(a[0] * b[0] + a[1] * b[1] + a[2] * b[2]);
      stretch = std::fmax(stretch, std::sqrt(row));
    }
    for (int row = 0; row < 3; ++row) {
      for (int i = 0; i < 3; ++i) to_camera_[row][i] = view.rotation[row][i];
      to_camera_[row][3] = view.translation[row];
    }
    // A pixel's own window, and what is added on the screen.
    const float blur = kDeviations * std::sqrt(view.screen_variance + 1.f / 12);
    const auto side = [&](float size, float centre, float focal) {
      const float middle = (size / 2 - centre) / focal;
      const float steepest = std::fabs(middle) + (0.5f + kJacobianMargin) * size / focal;
      return Side{middle, (size / 2 + blur) / focal, std::sqrt(1 + steepest * steepest)};
    };
    x_ = side(view.width, view.cx, view.fx), y_ = side(view.height, view.cy, view.fy);
    reach_ = kDeviations * stretch;
    filter_ = view.filter == Filter::kNone ? 0 : std::sqrt(view.filter_variance);
    per_focal_ = view.filter == Filter::kAdaptive ? 1 / std::fmax(view.fx, view.fy) : 0;
  }

  AAG_FN bool applies() const { return applies_; }

  // `size` is the largest standard deviation before the 3D filter, and `rate` may be infinite.
  // It holds for an opacity of at most 1. NaN rules nothing out.
  AAG_FN Mask excludes(Vec3 mean, Real size, Real rate) const {
    const auto along = [&](const float* row) AAG_INLINE { return dot(vec3(row), mean) + row[3]; };
    const Real x = along(to_camera_[0]), y = along(to_camera_[1]), z = along(to_camera_[2]);
    const Real radius = (size + max(1.f / rate, z * per_focal_) * filter_) * reach_;
    const auto beyond = [&](Real at, const Side& side) AAG_INLINE {
      return abs(at - z * side.middle) - z * side.half > radius * side.slant;
    };
    return z < -radius || beyond(x, x_) || beyond(y, y_);
  }

 private:
  struct Side {
    float middle, half;  // the range of x/z or y/z in view
    float slant;         // how much perspective can widen a Gaussian along it
  };
  float to_camera_[3][4];
  Side x_, y_;
  float reach_, filter_, per_focal_;
  bool applies_;
};

}  // namespace aag
