// What the GPU's kernels hand to each other. An entry is a Gaussian in a tile.
#pragma once

#include "gpu/launch.cuh"
#include "math/splat.h"

namespace aag {

constexpr uint32_t kNoGaussian = UINT32_MAX;
constexpr int kWarpsPerChunk = 256;  // of Gaussians; see `compact`

// A box of tiles.
struct alignas(8) TileBox {
  uint16_t left, top, across, down;

  __host__ __device__ uint32_t area() const { return uint32_t(across) * down; }
};

// What only the GPU finds out about a frame, and the host has to guess beforehand.
struct Sizes {
  unsigned long long entries;
  uint32_t visible;
  uint32_t pages;  // of the record

  __host__ __device__ bool within(const Sizes& room) const {
    return entries <= room.entries && visible <= room.visible && pages <= room.pages;
  }
};

// The order in which each pixel blended its fragments; see record.cuh.
struct Record {
  uint32_t* lengths;    // [patches, kWarp]; null if nothing is recorded
  uint32_t* first;      // [patches]: a page
  uint32_t* next;       // [pages]
  uint32_t* gaussians;  // [pages, kPageRows, kWarp]
};

struct Frame {
  View view;
  Output output;
  int tiles_across, tiles;

  uint32_t* seen;           // [N / kWarp]: a bit for each Gaussian that is visible
  uint32_t* seen_in_chunk;  // [N / kWarp / kWarpsPerChunk]: how many are
  // Only the visible Gaussians' rows of these four are written or read.
  float4* splats;    // [N], of SplatOf<Method>
  TileBox* boxes;    // [N]
  uint32_t* depths;  // [N], as keys to sort by
  float* sums;       // [N, kMaxSums]; null unless a backward pass may follow

  uint32_t* entries;  // [room.entries]: Gaussians, by tile and then by depth
  uint2* ranges;      // [tiles]: each one's first entry and its end
  Record record;
  Sizes *sizes, room;

  // If not, no kernel may change the Gaussians: the host will repeat the frame with more room.
  AAG_FN bool fits() const { return sizes->within(room); }
};

// A splat, and its sums, as they lie in memory, where they move sixteen bytes at a time.
template <class Method>
struct alignas(16) Packed {
  SplatOf<Method> splat;
};

struct alignas(16) Sums {
  float of[kMaxSums];
};

template <class Method>
AAG_FN Packed<Method>* splats_of(const Frame& frame) {
  static_assert(sizeof(Packed<Method>) == sizeof(SplatOf<Method>));
  return reinterpret_cast<Packed<Method>*>(frame.splats);
}

// A depth in `bits` bits that sort as it does. Six go to the exponent, for 2^-24 to 2^40.
AAG_FN uint32_t short_depth(float depth, int bits) {
  constexpr float kLeast = 0x1p-24f, kMost = 0x1.fp39f;
  constexpr int kExactBits = 6 + 23;
  const uint32_t exact = as_bits(clamp(depth, kLeast, kMost)) - as_bits(kLeast);
  return bits < kExactBits ? exact >> (kExactBits - bits) : exact;
}

}  // namespace aag
