// Finds the groups of Gaussians that may be in view. Fills the frame's in_view and groups.
#pragma once

#include "cpu/frame.h"
#include "cpu/gaussians.h"
#include "math/frustum.h"

namespace aag {

AAG_FN bool may_be_in_view(const Scene& scene, const View& view, const Frustum& frustum,
                           int first) {
  Vec3 mean, scale;
  load_rows<3>(scene.values.of[kMeans], first, scene.count, &mean.x);
  load_rows<3>(scene.values.of[kScales], first, scene.count, &scale.x);
  const Real size = scene.raw ? exp2(largest(scale) * kLog2E)
                              : largest({abs(scale.x), abs(scale.y), abs(scale.z)});
  if (any(!frustum.excludes(mean, size, load_rates(scene, view, first)))) return true;
  if (scene.raw) return false;
  Real opacity;
  load_rows<1>(scene.values.of[kOpacities], first, scene.count, &opacity);
  return any(opacity > 1.f);
}

inline void cull(Frame& frame, const Scene& scene, int threads) {
  const View view = frame.view;
  const Frustum frustum(view);
  frame.in_view.assign(divide_up(scene.count, kGroupSize), true);
  if (frustum.applies()) {
    for_each_group(threads, scene.count, [&, in_view = frame.in_view.data()](int group) {
      bool found = false;
      for_each_vector(group, scene.count, [&](int first) AAG_INLINE {
        found = found || may_be_in_view(scene, view, frustum, first);
      });
      in_view[group / kGroupSize] = found;
    });
  }
  frame.groups.clear();
  for (size_t group = 0; group < frame.in_view.size(); ++group) {
    if (frame.in_view[group]) frame.groups.push_back(group * kGroupSize);
  }
}

}  // namespace aag
