// The kernels with a thread for each Gaussian: to a splat, and from its sums to its gradient.
#pragma once

#include "gpu/frame.cuh"
#include "gpu/gaussians.cuh"

namespace aag {

// Writes splats, boxes and the keys for the depth sort, and counts the entries.
template <class Method>
__global__ void __launch_bounds__(kGaussiansPerBlock)
    project(const Frame frame, const Scene scene, uint32_t* depth_keys, uint32_t* indices) {
  __shared__ GaussianBlock::Rows rows;
  const GaussianBlock block(scene, rows);
  const size_t i = block.present() ? block.index() : 0;
  const Shape shape = load_shape(scene, frame.view, i);
  Prepared<Method> prepared = Method::prepare(shape, frame.view);
  const Rect tiles = tiles_within(prepared.bounds, frame.view, prepared.visible);
  prepared.visible = prepared.visible && block.present();
  // In spatial order most blocks are seen whole or not at all, and colour is most of the bytes.
  if (__syncthreads_or(prepared.visible)) block.load_sh(scene.values);
  if (prepared.visible) paint(prepared, sh_colour(block.sh(), scene.sh_count, shape.direction));

  TileBox box = {};
  if (prepared.visible) {
    box = {uint16_t(tiles.left), uint16_t(tiles.top), uint16_t(tiles.right - tiles.left + 1),
           uint16_t(tiles.bottom - tiles.top + 1)};
    splats_of<Method>(frame)[i] = {prepared.splat};
  }
  if (block.present()) {
    frame.boxes[i] = box;
    depth_keys[i] = as_bits(depth_key<false>({}, shape.centre.z));
    indices[i] = i;
  }
  const uint32_t entries = warp_sum(box.area());
  if (lane() == 0 && entries) atomicAdd(frame.entry_count, (unsigned long long)entries);
}

template <class Method>
__global__ void __launch_bounds__(kGaussiansPerBlock)
    project_backward(const Frame frame, const Scene scene, const Sink sink, bool full) {
  __shared__ GaussianBlock::Rows rows;
  if (!frame.fits()) return;
  const GaussianBlock block(scene, rows);
  const bool visible = block.present() && frame.boxes[block.index()].across != 0;
  if (__syncthreads_or(visible)) block.load_sh(scene.values);

  Gradient d = {};
  if (visible) {
    struct alignas(16) Sums {
      float of[kMaxSums];
    };
    const Sums sums = reinterpret_cast<const Sums*>(frame.sums)[block.index()];
    const Shape shape = load_shape(scene, frame.view, block.index());
    d = gaussian_backward<Method>(shape, scene, frame.view, sums.of, full, block.sh());
    contain(d, true);
    AAG_UNROLL for (int i = 0; i < kStatistics; ++i) {
      if (sink.statistics) sink.statistics[kStatistics * block.index() + i] += d.statistics[i];
    }
  }
  for (int i = 0; i < 3 * scene.sh_count; ++i) block.sh()[i] = contained(block.sh()[i], visible);
  if (sink.view_gradients) {
    const float sum = warp_sums<kViewGradients>(reinterpret_cast<float*>(&d.view));
    if (lane() < kViewGradients) atomicAdd(sink.view_gradients + lane(), sum);
  }
  if (sink.fused) block.update(d.gaussian, sink.update);
  else block.store(d.gaussian, sink.gradients);
}

}  // namespace aag
