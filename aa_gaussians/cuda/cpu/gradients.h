// From the entries' sums to each Gaussian's gradient, which is stored or at once applied.
#pragma once

#include "cpu/frame.h"
#include "cpu/gaussians.h"

namespace aag {

using ViewTotals = std::array<double, kViewGradients>;

// The rows of `frame.sums` that belong to one chunk's Gaussians, in the order of the tiles.
class ChunkSums {
 public:
  ChunkSums(const Frame& frame, int chunk, Worker& worker)
      : first_slot_(frame.first_group(chunk) * kGroupSize),
        slots_(frame.first_group(chunk + 1) * kGroupSize - first_slot_),
        rows_(worker.sorting[0].reserve(frame.chunks[chunk].count + kAhead)),
        sums_(worker.sums.reserve(slots_)) {
    const uint32_t* begins = frame.starts_of(chunk);
    const Chunk::Found* found = frame.chunks[chunk].found.data();
    const uint32_t* sum_of = frame.sum_of.data();
    size_t count = 0;
    for (const auto* end = found + frame.chunks[chunk].count; found < end; ++found) {
      const Entry row = {sum_of[begins[found->tile] + found->place], found->entry.slot};
      rows_[count] = row;
      count += row.key != 0;
    }
    count_ = count;
    std::fill_n(rows_ + count_, kAhead, Entry{});
  }

  // A total for each of the chunk's slots, valid until the next call.
  const Row* gather(const Row* all, size_t stride = 1) const {
    std::fill_n(sums_, slots_, Row{});
    for (size_t i = 0; i < count_; ++i) {
      __builtin_prefetch(all + rows_[i + kAhead].key * stride);
      sums_[rows_[i].slot - first_slot_] += all[rows_[i].key * stride];
    }
    return sums_;
  }

 private:
  static constexpr size_t kAhead = 48;  // listing the rows first lets them be fetched this early
  const uint32_t first_slot_, slots_;
  Entry* rows_;
  Row* sums_;
  size_t count_ = 0;
};

inline void store_feature_gradients(const Frame& frame, const Scene& scene, const Features& d,
                                    int chunk, const ChunkSums& sums) {
  const uint32_t begin = frame.first_group(chunk) * kGroupSize;
  const uint32_t end = frame.first_group(chunk + 1) * kGroupSize;
  const int rows = divide_up(d.channels, kRowFloats);
  for (int row = 0; row < rows; ++row) {
    const Row* totals = sums.gather(frame.feature_sums.data() + row, rows);
    const int first = row * kRowFloats, count = std::min(kRowFloats, d.channels - first);
    for (uint32_t slot = begin; slot < end; ++slot) {
      const size_t gaussian = frame.gaussian_in(slot);
      if (gaussian >= size_t(scene.count)) break;
      std::copy_n(totals[slot - begin].floats(), count, d.values + gaussian * d.channels + first);
    }
  }
}

inline void add_statistics(const Scene& scene, const Sink& sink, int first, const Real* added) {
  if (!sink.statistics) return;
  Real statistics[kStatistics];
  load_rows<kStatistics>(sink.statistics, first, scene.count, statistics);
  for (int i = 0; i < kStatistics; ++i) statistics[i] += added[i];
  store_rows<kStatistics>(statistics, sink.statistics, first, scene.count);
}

inline void deliver(const Scene& scene, const Sink& sink, int first, const Gradient& d,
                    const Real* d_sh) {
  if (sink.screen) store_rows<kScreenGradients>(d.screen, sink.screen, first, scene.count);
  if (sink.fused) update_gaussians(scene, first, d.gaussian, d_sh, sink.update);
  else store_gradients(scene, first, d.gaussian, d_sh, sink.gradients);
}

// Whether a group that touched no pixel can be passed over.
inline bool ignores_unseen(const Sink& sink) {
  return sink.fused && skips_unseen(sink.update) && !sink.screen && !sink.d_features.channels;
}

inline void deliver_zeros(const Scene& scene, const Sink& sink, int first) {
  static const Gradient zero = {};
  static const Real zero_sh[kMaxShFloats] = {};
  if (!sink.fused || !skips_unseen(sink.update)) return deliver(scene, sink, first, zero, zero_sh);
  if (sink.screen) store_rows<kScreenGradients>(zero.screen, sink.screen, first, scene.count);
}

inline void groups_out_of_view_backward(const Frame& frame, const Scene& scene, const Sink& sink) {
  if (ignores_unseen(sink)) return;
  for_each_group(frame.workers.size(), scene.count, [&](int first) {
    if (frame.in_view[first / kGroupSize]) return;
    for_each_vector(first, scene.count, [&](int at) { deliver_zeros(scene, sink, at); });
    const size_t channels = sink.d_features.channels;
    std::fill_n(sink.d_features.values + first * channels,
                std::min(kGroupSize, scene.count - first) * channels, 0.f);
  });
}

template <class Method>
ViewTotals chunk_backward(const Frame& frame, const Scene& scene, const Sink& sink, bool full,
                          int chunk, Worker& worker) {
  const View view = frame.view;
  const ChunkSums chunk_sums(frame, chunk, worker);
  store_feature_gradients(frame, scene, sink.d_features, chunk, chunk_sums);
  const Row* rows = chunk_sums.gather(frame.sums.data());
  ViewTotals view_totals{};
  const int end = frame.first_group(chunk + 1);
  for (int group = frame.first_group(chunk); group < end; ++group, rows += kGroupSize) {
    const bool seen = any_nonzero(rows->parts, kGroupSize * kRowFloats / kLanes);
    for_each_vector(frame.groups[group], scene.count, [&](int first) AAG_INLINE {
      const int place = first % kGroupSize;
      const Bits lanes = frame.visible[group] >> place;
      const Mask visible = to_real(lanes & bit_at(lane_index())) > 0.f;
      if (!seen) {
        const Real hidden[kStatistics] = {0.f, 0.f, select(visible, 1.f, 0.f)};
        if (any(visible)) add_statistics(scene, sink, first, hidden);
        return deliver_zeros(scene, sink, first);
      }
      Real sums[kMaxSums], sh[kMaxShFloats];
      load_columns<kSumCount<Method, true>>(
          [&](int lane) AAG_INLINE { return rows[place + lane].floats(); }, sums);
      load_sh(scene.values, scene, first, sh);
      Gradient d =
          gaussian_backward<Method>(load_shapes(scene, view, first), scene, view, sums, full, sh);
      contain(d, visible);
      for (int i = 0; i < 3 * scene.sh_count; ++i) sh[i] = contained(sh[i], visible);
      add_statistics(scene, sink, first, d.statistics);
      for (int i = 0; sink.view_gradients && i < kViewGradients; ++i) {
        view_totals[i] += lane_sum(reinterpret_cast<const Real*>(&d.view)[i]);
      }
      deliver(scene, sink, first, d, sh);
    });
  }
  return view_totals;
}

}  // namespace aag
