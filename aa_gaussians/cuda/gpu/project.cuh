// The kernels with a thread for each Gaussian: to a splat, and from its sums to its gradient.
//
// In spatial order a warp's Gaussians are mostly all seen or all hidden, and a warp with nothing
// to do leaves before it has read their rotations, colours or moments.
#pragma once

#include "gpu/frame.cuh"
#include "gpu/gaussians.cuh"
#include "math/frustum.h"

namespace aag {

AAG_FN bool may_be_in_view(const Scene& scene, const View& view, const Frustum& frustum, size_t i) {
  if (!frustum.applies()) return true;
  const Vec3 mean = vec3(scene.values.of[kMeans] + 3 * i);
  const Vec3 scale = vec3(scene.values.of[kScales] + 3 * i);
  const float rate = load_rate(scene, view, i);
  const bool faint_enough = scene.raw || scene.values.of[kOpacities][i] <= 1.f;
  const float size = scene.raw ? exp2(largest(scale) * kLog2E)
                               : largest({abs(scale.x), abs(scale.y), abs(scale.z)});
  return !(frustum.excludes(mean, size, rate) && faint_enough);
}

// Fills in the visible Gaussians' rows of the frame, marks them as seen, and counts them and their
// entries. The marks and the counts start as zeros.
template <class Method>
__global__ void __launch_bounds__(kGaussiansPerBlock)
    project(const Frame frame, const Scene scene, const Frustum frustum) {
  __shared__ GaussianWarp::Rows rows;
  const GaussianWarp warp(scene, rows);
  const size_t i = warp.present() ? warp.index() : 0;
  if (!__ballot_sync(kWholeWarp, warp.present() && may_be_in_view(scene, frame.view, frustum, i)))
    return;
  tally(Event::kProjectedWarp);

  const Shape shape = load_shape(scene, frame.view, i);
  Prepared<Method> prepared = Method::prepare(shape, frame.view);
  const Rect tiles = tiles_within(prepared.bounds, frame.view, prepared.visible);
  prepared.visible = prepared.visible && warp.present();
  const unsigned coloured = __ballot_sync(kWholeWarp, prepared.visible);
  if (!coloured) return;
  if (scene.half_sh) warp.load_sh(scene.half_sh, coloured);
  else warp.load_sh(scene.values, coloured);
  if (prepared.visible) paint(prepared, sh_colour(warp.sh(), scene.sh_count, shape.direction));

  TileBox box = {};
  if (prepared.visible) {
    box = {uint16_t(tiles.left), uint16_t(tiles.top), uint16_t(tiles.right - tiles.left + 1),
           uint16_t(tiles.bottom - tiles.top + 1)};
    splats_of<Method>(frame)[i] = {prepared.splat};
    frame.boxes[i] = box;
    frame.depths[i] = as_bits(depth_key<false>({}, shape.centre.z));
    if (frame.sums) reinterpret_cast<Sums*>(frame.sums)[i] = {};
  }
  const unsigned seen = __ballot_sync(kWholeWarp, prepared.visible);
  const uint32_t entries = warp_sum(box.area()), visible = __popc(seen);
  if (lane() != 0) return;
  frame.seen[i / kWarp] = seen;
  atomicAdd(frame.seen_in_chunk + i / kWarp / kWarpsPerChunk, visible);
  atomicAdd(&frame.sizes->visible, visible);
  atomicAdd(&frame.sizes->entries, (unsigned long long)entries);
}

template <class Method>
__global__ void __launch_bounds__(kGaussiansPerBlock)
    project_backward(const Frame frame, const Scene scene, const Sink sink, bool full) {
  __shared__ GaussianWarp::Rows rows;
  const GaussianWarp warp(scene, rows);
  if (warp.empty() || !frame.fits()) return;
  const size_t i = warp.index();
  const bool visible = frame.seen[i / kWarp] >> lane() & 1;
  Sums sums = {};
  if (visible) sums = reinterpret_cast<const Sums*>(frame.sums)[i];
  const bool touched = any_nonzero(sums.of, kMaxSums);  // not so if it lies behind others
  const unsigned touched_lanes = __ballot_sync(kWholeWarp, touched);

  Gradient d = {};
  d.statistics[2] = 1;  // in view, even if it reached no pixel
  if (touched_lanes) {
    warp.load_sh(scene.values, touched_lanes);
    if (touched) {
      const Shape shape = load_shape(scene, frame.view, i);
      d = gaussian_backward<Method>(shape, scene, frame.view, sums.of, full, warp.sh());
      contain(d, true);
    }
    if (sink.view_gradients) {
      const float sum = warp_sums<kViewGradients>(reinterpret_cast<float*>(&d.view));
      if (lane() < kViewGradients) atomicAdd(sink.view_gradients + lane(), sum);
    }
  }
  AAG_UNROLL for (int k = 0; k < kStatistics; ++k) {
    if (sink.statistics && visible) sink.statistics[kStatistics * i + k] += d.statistics[k];
  }
  AAG_UNROLL for (int k = 0; k < kScreenGradients; ++k) {
    if (sink.screen && warp.present()) sink.screen[kScreenGradients * i + k] = d.screen[k];
  }

  const unsigned lanes = sink.fused ? warp.updated(touched_lanes, sink.update) : warp.all();
  if (!lanes) return;
  tally(Event::kUpdatedWarp);
  for (int k = 0; k < 3 * scene.sh_count; ++k) warp.sh()[k] = contained(warp.sh()[k], touched);
  if (sink.fused) warp.update(d.gaussian, sink.update, lanes);
  else warp.store(d.gaussian, sink.gradients, lanes);
}

}  // namespace aag
