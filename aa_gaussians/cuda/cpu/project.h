// Turns Gaussians into splats, and lists each in the tiles that it reaches.
// Fills the frame's splats, visible, starts, entries (not yet sorted) and schedule.
#pragma once

#include <numeric>
#include <stdexcept>

#include "cpu/frame.h"
#include "cpu/gaussians.h"

namespace aag {

// Collects (Gaussian, tile) candidates, and tests them sixteen at a time.
template <class Method>
class Binner {
 public:
  Binner(Frame& frame, int chunk)
      : frame_(frame), chunk_(frame.chunks[chunk]), counts_(frame.starts_of(chunk + 1)) {
    chunk_.count = 0;
    std::fill_n(counts_, frame.tiles, 0);
  }

  // Almost every Gaussian has under sixteen tiles, so this loop's branch is predictable.
  AAG_FN void add(uint32_t slot, float depth, float left, float top, float across, float per_across,
                  int count) {
    Real index = to_real(lane_index());
    do {
      const Real row = to_real(to_integer((index + 0.5f) * per_across));
      const Real column = index - row * across;
      (column + left).store(x_ + size_), (row + top).store(y_ + size_);
      Real(depth).store(depth_ + size_), Bits(slot).store(slot_ + size_);
      size_ += std::min(count, kLanes);
      if (size_ >= kBatch) flush();
      index += float(kLanes);
    } while ((count -= kLanes) > 0);
  }

  __attribute__((noinline)) void flush() {
    if (size_ == 0) return;
    const View& view = frame_.view;
    std::fill_n(slot_ + size_, kLanes, slot_[0]);
    uint32_t kept[kBatch + 2 * kLanes], tiles[kBatch + kLanes], keys[kBatch + kLanes];
    int kept_count = 0;
    for (int i = 0; i < size_; i += kLanes) {
      const Real x = Real::load(x_ + i), y = Real::load(y_ + i);
      const auto splats = splats_across<Method>(
          [&](int lane) AAG_INLINE -> const Row& { return frame_.splats[slot_[i + lane]]; });
      const Reach reach =
          Method::reach(splats, view, centres(x * float(kTile), y * float(kTile), kTile, kTile));
      to_integer(y * float(frame_.tiles_across) + x).store(tiles + i);
      as_bits(depth_key<Method::kSortsPixels>(reach, Real::load(depth_ + i))).store(keys + i);
      const unsigned present = (1u << std::min(size_ - i, kLanes)) - 1;
      kept_count +=
          list_lanes(view.culling ? lanes_of(reach.hit) & present : present, i, kept + kept_count);
    }
    if (const uint8_t* wanted = frame_.output.wanted) {
      kept_count =
          std::remove_if(kept, kept + kept_count, [&](uint32_t i) { return !wanted[tiles[i]]; }) -
          kept;
    }
    Chunk::Found* found = chunk_.found.reserve(chunk_.count + kept_count, chunk_.count);
    found += chunk_.count;
    for (int k = 0; k < kept_count; ++k) {
      const uint32_t i = kept[k];
      found[k] = {tiles[i], {keys[i], slot_[i]}};
      ++counts_[tiles[i]];
    }
    chunk_.count += kept_count;
    // Now and then, so that threads seldom meet here, yet long before memory runs out.
    if ((unreported_ += size_) >= 1 << 16) {
      if ((frame_.candidates += std::exchange(unreported_, 0)) > kMaxEntries) {
        throw std::length_error(kTooManyEntries);
      }
    }
    size_ = 0;
  }

 private:
  static constexpr int kBatch = 256, kRoom = kBatch + 2 * kLanes;
  Frame& frame_;
  Chunk& chunk_;
  uint32_t* counts_;
  int size_ = 0, unreported_ = 0;
  float x_[kRoom] = {}, y_[kRoom] = {}, depth_[kRoom] = {};
  uint32_t slot_[kRoom];
};

template <class Method>
void project_chunk(Frame& frame, const Scene& scene, int chunk) {
  const View view = frame.view;
  Binner<Method> binner(frame, chunk);
  for (int group = frame.first_group(chunk); group < frame.first_group(chunk + 1); ++group) {
    const int first = frame.groups[group], slot = group * kLanes;
    const Shape shape = load_shapes(scene, view, first);
    Prepared<Method> prepared = Method::prepare(shape, view);
    const Rect tiles = tiles_within(prepared.bounds, view, prepared.visible);
    if (any(prepared.visible)) {
      Real sh[kMaxShFloats];
      load_sh(scene.values, scene, first, sh);
      prefetch_sh(scene, first + kLanes);  // a visible Gaussian's neighbours mostly are too
      paint(prepared, sh_colour(sh, scene.sh_count, shape.direction));
      store_columns<kSplatFloats<Method>, kLanes>(reinterpret_cast<const Real*>(&prepared.splat),
                                                  reinterpret_cast<float*>(&frame.splats[slot]));
    }
    unsigned lanes = frame.visible[group] = lanes_of(prepared.visible);
    const Real across = tiles.right - tiles.left + 1.f, per_across = 1.f / across;
    const Bits count = to_integer(across * (tiles.bottom - tiles.top + 1.f));
    for (; lanes; lanes &= lanes - 1) {
      const int i = __builtin_ctz(lanes);
      binner.add(slot + i, shape.centre.z[i], tiles.left[i], tiles.top[i], across[i], per_across[i],
                 count[i]);
    }
  }
  binner.flush();
}

// Turns the counts, which chunk c left in row c + 1 of `starts`, into that chunk's starts.
inline size_t place_entries(Frame& frame) {
  std::vector<uint32_t> next(frame.tiles + 1);
  const size_t chunks = frame.chunks.size();
  for (size_t c = 1; c <= chunks; ++c) {
    const uint32_t* counts = frame.starts_of(c);
    for (int tile = 0, tiles = frame.tiles; tile < tiles; ++tile) next[tile + 1] += counts[tile];
  }
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::copy_n(next.begin(), frame.tiles, frame.starts_of(0));
  for (size_t c = 1; c <= chunks; ++c) {
    uint32_t* row = frame.starts_of(c);
    for (int tile = 0, tiles = frame.tiles; tile < tiles; ++tile) {
      const uint32_t count = row[tile];
      row[tile] = next[tile];
      next[tile] += count;
    }
  }
  return next.back();
}

// Starting with the fullest tiles leaves no thread alone with a big one at the end. Those of
// similar size stay in image order, where neighbours share Gaussians.
inline void schedule_tiles(Frame& frame) {
  const uint64_t heavy =
      uint64_t(frame.starts_of(frame.chunks.size())[frame.tiles - 1]) / (64 * frame.workers.size());
  frame.schedule.resize(frame.tiles);
  std::iota(frame.schedule.begin(), frame.schedule.end(), 0);
  const auto light = std::stable_partition(frame.schedule.begin(), frame.schedule.end(),
                                           [&](int tile) { return frame.size(tile) > heavy; });
  frame.heavy_tiles = light - frame.schedule.begin();
  std::sort(frame.schedule.begin(), light,
            [&](int a, int b) { return frame.size(a) > frame.size(b); });
}

template <class Method>
void project(Frame& frame, const Scene& scene, int threads) {
  // Enough chunks to share out evenly, and few enough for the table of starts to stay small.
  const int most_chunks = std::max(48, 4 * threads), groups = frame.groups.size();
  frame.chunk_groups = std::max(64, divide_up(groups, most_chunks));
  frame.chunks.resize(divide_up(groups, frame.chunk_groups));
  const int chunks = frame.chunks.size();
  frame.splats.reserve(size_t(groups) * kLanes);
  frame.visible.reserve(groups);
  frame.candidates = 0;
  frame.starts.reserve(size_t(chunks + 1) * frame.tiles);
  parallel_for(threads, chunks,
               [&](int chunk, int) { project_chunk<Method>(frame, scene, chunk); });

  Entry* entries = frame.entries.reserve(place_entries(frame));
  // Each chunk's cursors end where the next chunk's entries start, which completes the table.
  parallel_for(threads, chunks, [&](int c, int) {
    uint32_t* cursors = frame.starts_of(c + 1);
    const Chunk::Found* found = frame.chunks[c].found.data();
    for (const auto* end = found + frame.chunks[c].count; found < end; ++found) {
      entries[cursors[found->tile]++] = found->entry;
    }
  });
  schedule_tiles(frame);
}

}  // namespace aag
