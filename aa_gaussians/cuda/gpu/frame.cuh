// What the GPU's kernels hand to each other. An entry is a Gaussian in a tile.
#pragma once

#include "gpu/launch.cuh"
#include "math/splat.h"

namespace aag {

// A box of tiles; `across` is 0 for a hidden Gaussian.
struct alignas(8) TileBox {
  uint16_t left, top, across, down;

  __host__ __device__ uint32_t area() const { return uint32_t(across) * down; }
};

struct Frame {
  View view;
  Output output;
  int count, tiles_across, tiles;

  float4* splats;       // [N], of SplatOf<Method>
  TileBox* boxes;       // [N]
  float* sums;          // [N, kMaxSums]
  uint32_t* entries;    // [capacity]: Gaussians, by tile and then by depth
  uint2* ranges;        // [tiles]: each one's first entry and its end
  uint8_t* disordered;  // [tiles, kWarpsPerTile]: patches that needed the exact sort
  unsigned long long* entry_count;
  uint32_t capacity;

  // If not, no kernel may change the Gaussians: the host will repeat the frame with more room.
  AAG_FN bool fits() const { return *entry_count <= capacity; }
};

// A splat as it lies in memory, where it moves sixteen bytes at a time.
template <class Method>
struct alignas(16) Packed {
  SplatOf<Method> splat;
};

template <class Method>
AAG_FN Packed<Method>* splats_of(const Frame& frame) {
  static_assert(sizeof(Packed<Method>) == sizeof(SplatOf<Method>));
  return reinterpret_cast<Packed<Method>*>(frame.splats);
}

}  // namespace aag
