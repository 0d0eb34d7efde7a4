// From the entries' sums to each Gaussian's gradient, which is stored or at once applied.
#pragma once

#include "cpu/frame.h"
#include "cpu/gaussians.h"

namespace aag {

using ViewTotals = std::array<double, kViewGradients>;

// Adds up, in the order of the tiles, the sums of one chunk's Gaussians.
inline const Row* gather_sums(const Frame& frame, int chunk, Worker& worker) {
  Row* sums = worker.sums.reserve(frame.chunk_size);
  std::fill_n(sums, frame.chunk_size, 0.f);
  const uint32_t first = chunk * frame.chunk_size;
  const uint32_t *begins = frame.starts_of(chunk), *ends = frame.starts_of(chunk + 1);
  // Listing the rows first lets them be fetched ahead of their use.
  constexpr size_t kAhead = 24;
  Entry* rows = worker.sorting[0].reserve(frame.chunks[chunk].count + kAhead);
  size_t count = 0;
  for (int tile = 0; tile < frame.tiles; ++tile) {
    for (uint32_t place = begins[tile]; place < ends[tile]; ++place) {
      rows[count] = frame.sum_of[place];
      count += rows[count].key != 0;
    }
  }
  std::fill_n(rows + count, kAhead, Entry{});
  const Row* all = frame.sums.data();
  for (size_t i = 0; i < count; ++i) {
    __builtin_prefetch(all + rows[i + kAhead].key);
    sums[rows[i].gaussian - first] += all[rows[i].key];
  }
  return sums;
}

template <class Method>
ViewTotals chunk_backward(const Frame& frame, const Scene& scene, const Sink& sink, bool full,
                          int chunk, Worker& worker) {
  const View view = frame.view;
  const Row* rows = gather_sums(frame, chunk, worker);
  const int begin = chunk * frame.chunk_size;
  const int end = begin + std::min(frame.chunk_size, scene.count - begin);
  ViewTotals view_totals{};
  for (int first = begin; first < end; first += kLanes) {
    Gradient d;
    Real sh[kMaxShFloats];
    const Bits lanes = frame.visible[first / kLanes];
    const Mask visible = to_real(lanes & lane_bit()) > 0.f;
    if (any(visible)) {
      Real sums[kMaxSums];
      load_columns<kSumCount<Method, false>>(
          [&](int lane) AAG_INLINE { return floats(rows[first - begin + lane]); }, sums);
      load_sh(scene.values, scene, first, sh);
      d = gaussian_backward<Method>(load_shapes(scene, view, first), scene, view, sums, full, sh);
      contain(d, visible);
      for (int i = 0; i < 3 * scene.sh_count; ++i) sh[i] = contained(sh[i], visible);
      if (sink.statistics) {
        Real statistics[kStatistics];
        load_rows<kStatistics>(sink.statistics, first, scene.count, statistics);
        for (int i = 0; i < kStatistics; ++i) statistics[i] += d.statistics[i];
        store_rows<kStatistics>(statistics, sink.statistics, first, scene.count);
      }
      for (int i = 0; sink.view_gradients && i < kViewGradients; ++i) {
        view_totals[i] += lane_sum(reinterpret_cast<const Real*>(&d.view)[i]);
      }
    } else {
      d.gaussian = {};
      std::fill_n(sh, 3 * scene.sh_count, 0.f);
    }
    if (sink.fused) update_gaussians(scene, first, d.gaussian, sh, sink.update);
    else store_gradients(scene, first, d.gaussian, sh, sink.gradients);
  }
  return view_totals;
}

}  // namespace aag
