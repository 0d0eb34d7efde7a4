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

// A cell is the pixels of one Real. A tile's cells are numbered row by row.
constexpr int kCellWidth = 4, kCellHeight = kLanes / kCellWidth;
constexpr int kCellsAcross = kTile / kCellWidth, kCellsDown = kTile / kCellHeight;
constexpr int kCells = kCellsAcross * kCellsDown;
using CellSet = std::conditional_t<(kCells > 32), uint64_t, uint32_t>;  // a bit for each
constexpr CellSet kAllCells = CellSet(-1) >> (8 * sizeof(CellSet) - kCells);

// A cache line: one splat, or one splat's sums.
constexpr int kRowFloats = 16;
static_assert(kMaxSums == kRowFloats && kMaxSplatFloats == kRowFloats);
struct alignas(64) Row {
  Real parts[kRowFloats / kLanes];

  AAG_FN float* floats() { return reinterpret_cast<float*>(parts); }
  AAG_FN const float* floats() const { return reinterpret_cast<const float*>(parts); }
  AAG_FN void operator+=(const Row& other) {
    AAG_UNROLL for (int i = 0; i < kRowFloats / kLanes; ++i) parts[i] += other.parts[i];
  }
};

template <class Method>
AAG_FN const SplatOf<Method>& splat_in(const Row& row) {
  return reinterpret_cast<const SplatOf<Method>&>(row);
}

template <class Method, class RowAt>
AAG_FN SplatLanes<Method> splats_across(RowAt row_at) {
  SplatLanes<Method> splats;
  load_columns<kSplatFloats<Method>>([&](int i) AAG_INLINE { return row_at(i).floats(); },
                                     reinterpret_cast<Real*>(&splats));
  return splats;
}

struct Entry {
  uint32_t key;  // the depth's bits; after sorting, the entry's former place in its tile
  uint32_t slot;
};

struct alignas(64) Chunk {
  struct Found {
    uint32_t tile, place;  // the second counts the chunk's earlier entries in that tile
    Entry entry;
  };
  Buffer<Found> found;
  size_t count;
};

// What a tile's forward pass leaves for its backward pass. A rank is a place in the sorted entries.
struct TileRecord {
  uint32_t reached;    // entries looked at before every pixel was opaque
  uint32_t first_sum;  // in the frame's `sums`
  // Where pixels are sorted: the order in which the tile blended, in that worker's `orders`.
  int worker;
  size_t first_order;
};

struct alignas(64) Worker {
  Buffer<uint32_t> orders;
  size_t order_count;
  // Scratch.
  Buffer<Entry> sorting[2];
  Buffer<Row> splats, sums;
  Buffer<uint32_t> lists, depths, first_fragments;
  Buffer<Real> layers, weights, listed_weights, channels;
  Buffer<FragmentGradient> fragments;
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
  Buffer<CellSet> cells;      // for each entry reached, those that it was blended in
  std::vector<int> schedule;  // the tiles, the heavy ones first
  int heavy_tiles;
  Buffer<TileRecord> records;

  Buffer<Row> sums;          // from row 1 on, one for each entry reached
  Buffer<Row> feature_sums;  // the same, with as many rows for each as the channels fill
  Buffer<uint32_t> sum_of;   // for each entry in its place before sorting, its row in `sums` or 0

  size_t gaussian_in(uint32_t slot) const { return groups[slot / kGroupSize] + slot % kGroupSize; }
  int first_group(int chunk) const { return std::min<size_t>(chunk * chunk_groups, groups.size()); }
  uint32_t* starts_of(size_t chunk) const { return &starts[chunk * tiles]; }
  uint32_t begin(int tile) const { return starts[tile]; }
  uint32_t size(int tile) const { return starts_of(chunks.size())[tile] - begin(tile); }
};

}  // namespace aag
