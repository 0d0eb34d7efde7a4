// What the CPU's stages hand to each other.
//
// Gaussians are worked on in chunks and pixels in tiles, and no two threads write to one of
// either, so results do not depend on the number of threads. An entry is a Gaussian in a tile.
// Only the groups of Gaussians that may be in view are worked on, and a Gaussian's slot is its
// place among those.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/buffer.h"
#include "cpu/pool.h"
#include "cpu/shuffle.h"
#include "math/splat.h"

namespace aag {

constexpr int kBlock = 4;  // pixels along a block's side: one Real
constexpr int kBlocksAcross = kTile / kBlock, kBlocks = kBlocksAcross * kBlocksAcross;

// A cache line: one splat, or one splat's sums.
using Row = Real;
static_assert(kMaxSums == kLanes && kMaxSplatFloats == kLanes);
AAG_FN const float* floats(const Row& row) { return reinterpret_cast<const float*>(&row); }

template <class Method>
AAG_FN const SplatOf<Method>& splat_in(const Row& row) {
  return reinterpret_cast<const SplatOf<Method>&>(row);
}

template <class Method, class RowAt>
AAG_FN SplatLanes<Method> splats_across(RowAt row_at) {
  SplatLanes<Method> splats;
  load_columns<kSplatFloats<Method>>([&](int i) AAG_INLINE { return floats(row_at(i)); },
                                     reinterpret_cast<Real*>(&splats));
  return splats;
}

struct Entry {
  uint32_t key;  // the depth's bits; after sorting, the entry's former place in its tile
  uint32_t slot;
};

struct alignas(64) Chunk {
  struct Found {
    uint32_t tile;
    Entry entry;
  };
  Buffer<Found> found;
  size_t count;
};

// Which of a tile's entries, by rank in depth, each block blended, and in what order.
struct TileRecord {
  int worker;
  size_t first;  // in that worker's `blended`
  uint32_t counts[kBlocks];
  uint32_t reached;    // entries looked at before every pixel was opaque
  uint32_t first_sum;  // in the frame's `sums`
};

struct alignas(64) Worker {
  Buffer<uint32_t> blended;
  size_t blended_count;
  // Scratch.
  Buffer<Entry> sorting[2];
  Buffer<Row> splats, sums;
  Buffer<uint32_t> lists;
  Buffer<float> depths;
  Buffer<Real> fragments, weights, channels;
};

struct Frame {
  View view;
  Output output;
  int tiles_across, tiles;
  std::vector<uint8_t> in_view;  // for each group of the scene
  std::vector<int> groups;       // the first Gaussian of each that is
  int chunk_groups;
  std::atomic<uint64_t> candidates;  // entries before culling
  std::vector<Chunk> chunks;
  std::vector<Worker> workers;

  Buffer<Row> splats;        // for each slot
  Buffer<uint16_t> visible;  // a bit for each
  // [chunks + 1, tiles]: where each chunk's entries start within `entries`; the last row has
  // the tiles' ends.
  Buffer<uint32_t> starts;
  Buffer<Entry> entries;
  std::vector<int> schedule;  // the tiles, the heavy ones first
  int heavy_tiles;
  Buffer<TileRecord> records;

  Buffer<Row> sums;          // from row 1 on, one for each entry reached
  Buffer<Row> feature_sums;  // the same, with as many rows for each as the channels fill
  // The entries in their places before sorting, with their rows in `sums`, or 0, as keys.
  Buffer<Entry> sum_of;

  size_t gaussian_in(uint32_t slot) const { return groups[slot / kLanes] + slot % kLanes; }
  int first_group(int chunk) const { return std::min<size_t>(chunk * chunk_groups, groups.size()); }
  uint32_t* starts_of(size_t chunk) const { return &starts[chunk * tiles]; }
  uint32_t begin(int tile) const { return starts[tile]; }
  uint32_t size(int tile) const { return starts_of(chunks.size())[tile] - begin(tile); }
};

}  // namespace aag
