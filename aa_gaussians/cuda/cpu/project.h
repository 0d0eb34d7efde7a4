// Turns Gaussians into splats, and lists each in the tiles that it reaches.
// Fills the frame's splats, visible, starts, entries (not yet sorted) and schedule.
#pragma once

#include <numeric>
#include <stdexcept>

#include "cpu/frame.h"
#include "cpu/gaussians.h"

namespace aag {

// Collects (Gaussian, tile) candidates, and tests them a vector at a time.
template <class Method>
class Binner {
 public:
  static constexpr float kPitch = 2048;  // the most tiles across; a place still fits a float

  Binner(Frame& frame, int chunk, Worker& worker)
      : frame_(frame),
        chunk_(frame.chunks[chunk]),
        counts_(frame.starts_of(chunk + 1)),
        first_slot_(frame.first_group(chunk) * kGroupSize),
        keys_(worker.lists.reserve(frame.chunk_groups * kGroupSize)) {
    chunk_.count = 0;
    std::fill_n(counts_, frame.tiles, 0);
  }

  AAG_FN void set_depths(uint32_t slot, Real depths) {
    as_bits(depth_key<false>({}, depths)).store(keys_ + (slot - first_slot_));
  }

  // Almost every Gaussian has no more tiles than lanes, so this loop's branch is predictable.
  AAG_FN void add(uint32_t slot, float corner, float across, float per_across, int count) {
    Real index = to_real(lane_index());
    int size = size_;
    do {
      const Real row = to_real(to_integer((index + 0.5f) * per_across));
      (index + corner + row * (kPitch - across)).store(place_ + size),
          Bits(slot).store(slot_ + size);
      size_ = size += std::min(count, kLanes);
      if (size >= kBatch) flush(), size = 0;
      index += float(kLanes);
    } while ((count -= kLanes) > 0);
  }

  AAG_APART void flush() {
    if (size_ == 0) return;
    const View& view = frame_.view;
    std::fill_n(slot_ + size_, kLanes, slot_[0]);
    uint32_t kept[kBatch + 2 * kLanes], tiles[kBatch + kLanes], keys[kBatch + kLanes];
    int kept_count = 0;
    for (int i = 0; i < size_; i += kLanes) {
      const Real place = Real::load(place_ + i), y = floor(place * (1 / kPitch)),
                 x = place - y * kPitch;
      const auto splats = splats_across<Method>(
          [&](int lane) AAG_INLINE -> const Row& { return frame_.splats[slot_[i + lane]]; });
      const Reach reach =
          Method::reach(splats, view, centres(x * float(kTile), y * float(kTile), kTile, kTile));
      to_integer(y * float(frame_.tiles_across) + x).store(tiles + i);
      if (Method::kSortsPixels) as_bits(depth_key<true>(reach, 0.f)).store(keys + i);
      const unsigned present = first_lanes(size_ - i);
      kept_count +=
          list_lanes(view.culling ? lanes_of(reach.hit) & present : present, i, kept + kept_count);
    }
    Chunk::Found* found = chunk_.found.reserve(chunk_.count + kept_count, chunk_.count);
    found += chunk_.count;
    for (int k = 0; k < kept_count; ++k) {
      const uint32_t i = kept[k];
      const uint32_t key = Method::kSortsPixels ? keys[i] : keys_[slot_[i] - first_slot_];
      found[k] = {tiles[i], counts_[tiles[i]]++, {key, slot_[i]}};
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
  const uint32_t first_slot_;
  uint32_t* keys_;  // for each of the chunk's slots
  int size_ = 0, unreported_ = 0;
  float place_[kRoom] = {};  // y kPitch + x, in tiles
  uint32_t slot_[kRoom];
};

AAG_APART inline Vec3 load_colours(const Scene& scene, int first, const Vec3& direction) {
  Real sh[kMaxShFloats];
  load_sh(scene.values, scene, first, sh);
  prefetch_sh(scene, first + kGroupSize);  // a visible Gaussian's neighbours mostly are too
  return sh_colour(sh, scene.sh_count, direction);
}

template <class Method>
void project_chunk(Frame& frame, const Scene& scene, int chunk, Worker& worker) {
  const View view = frame.view;
  Binner<Method> binner(frame, chunk, worker);
  for (int group = frame.first_group(chunk); group < frame.first_group(chunk + 1); ++group) {
    frame.visible[group] = 0;
    for_each_vector(frame.groups[group], scene.count, [&](int first) AAG_INLINE {
      const int place = first % kGroupSize, slot = group * kGroupSize + place;
      const Shape shape = load_shapes(scene, view, first);
      Prepared<Method> prepared = Method::prepare(shape, view);
      const Rect tiles = tiles_within(prepared.bounds, view, prepared.visible);
      if (!any(prepared.visible)) return;
      paint(prepared, load_colours(scene, first, shape.direction));
      store_columns<kSplatFloats<Method>, kRowFloats>(
          reinterpret_cast<const Real*>(&prepared.splat), frame.splats[slot].floats());
      unsigned lanes = lanes_of(prepared.visible);
      frame.visible[group] |= lanes << place;
      const Real across = tiles.right - tiles.left + 1.f, per_across = 1.f / across;
      const Bits count = to_integer(across * (tiles.bottom - tiles.top + 1.f));
      const Real corner = tiles.top * binner.kPitch + tiles.left;
      binner.set_depths(slot, shape.centre.z);
      for (; lanes; lanes &= lanes - 1) {
        const int i = __builtin_ctz(lanes);
        binner.add(slot + i, corner[i], across[i], per_across[i], count[i]);
      }
    });
  }
  binner.flush();
}

// Turns the counts, which chunk c left in row c + 1 of `starts`, into the ends of its entries.
inline size_t place_entries(Frame& frame) {
  const size_t chunks = frame.chunks.size(), tiles = frame.tiles;
  std::fill_n(frame.starts_of(0), tiles, 0);
  const auto add = [&](const uint32_t* __restrict from, uint32_t* __restrict to) {
    for (size_t tile = 0; tile < tiles; ++tile) to[tile] += from[tile];
  };
  for (size_t c = 1; c < chunks; ++c) add(frame.starts_of(c), frame.starts_of(c + 1));
  const uint32_t* sizes = frame.starts_of(chunks);
  std::partial_sum(sizes, sizes + tiles - 1, frame.starts_of(0) + 1);
  for (size_t c = 1; c <= chunks; ++c) add(frame.starts_of(0), frame.starts_of(c));
  return sizes[tiles - 1];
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
  frame.splats.reserve(size_t(groups) * kGroupSize);
  frame.visible.reserve(groups);
  frame.candidates = 0;
  frame.starts.reserve(size_t(chunks + 1) * frame.tiles);
  parallel_for(threads, chunks, [&](int chunk, int worker) {
    project_chunk<Method>(frame, scene, chunk, frame.workers[worker]);
  });

  const size_t entry_count = place_entries(frame);
  Entry* entries = frame.entries.reserve(entry_count);
  frame.cells.reserve(entry_count);
  parallel_for(threads, chunks, [&](int c, int) {
    const uint32_t* starts = frame.starts_of(c);
    const Chunk::Found* found = frame.chunks[c].found.data();
    for (const auto* end = found + frame.chunks[c].count; found < end; ++found) {
      entries[starts[found->tile] + found->place] = found->entry;
    }
  });
  schedule_tiles(frame);
}

}  // namespace aag
