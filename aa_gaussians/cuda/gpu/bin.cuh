// Lists each Gaussian in the tiles that it reaches.
//
// Gaussians are sorted by depth once, so a stable sort on short tile keys finishes the job. A
// method that sorts pixels wants the depth within each tile, which then goes into the key.
#pragma once

#include <type_traits>

#include "gpu/frame.cuh"

namespace aag {

constexpr int kEntriesPerBlock = 256;

template <class Method>
using KeyOf = std::conditional_t<Method::kSortsPixels, uint64_t, uint32_t>;
// The depth's sign and its last seven bits are not worth a pass of the sort.
template <class Method>
constexpr int kDepthBits = Method::kSortsPixels ? 24 : 0;

struct AreaOf {
  const TileBox* boxes;
  __host__ __device__ uint32_t operator()(uint32_t gaussian) const {
    return boxes[gaussian].area();
  }
};

// A thread for each place in the list, so a huge Gaussian holds up no one. `ends` is the running
// total of the boxes' areas in `order`. Culled and unused places get the tile after the last.
template <class Method>
__global__ void __launch_bounds__(kEntriesPerBlock)
    list_entries(const Frame frame, const uint32_t* order, const uint32_t* ends,
                 KeyOf<Method>* keys, uint32_t* gaussians) {
  const uint32_t place = blockIdx.x * kEntriesPerBlock + threadIdx.x;
  if (place >= frame.capacity) return;
  KeyOf<Method> key = KeyOf<Method>(frame.tiles) << kDepthBits<Method>;
  uint32_t gaussian = 0;
  if (frame.fits() && place < *frame.entry_count) {
    uint32_t low = 0;
    for (uint32_t high = frame.count - 1; low < high;) {
      const uint32_t middle = (low + high) / 2;
      if (ends[middle] > place) high = middle;
      else low = middle + 1;
    }
    gaussian = order[low];
    const TileBox box = frame.boxes[gaussian];
    const uint32_t within = ends[low] - 1 - place;
    const int x = box.left + within % box.across, y = box.top + within / box.across;
    const int tile = y * frame.tiles_across + x;
    const Packed<Method> packed = splats_of<Method>(frame)[gaussian];
    const Reach reach =
        Method::reach(packed.splat, frame.view, centres(x * kTile, y * kTile, kTile, kTile));
    if ((reach.hit || !frame.view.culling) && (!frame.output.wanted || frame.output.wanted[tile])) {
      key = KeyOf<Method>(tile) << kDepthBits<Method>;
      if (Method::kSortsPixels)
        key |= as_bits(depth_key<true>(reach, 0)) >> (31 - kDepthBits<Method>);
    }
  }
  keys[place] = key, gaussians[place] = gaussian;
}

// `ranges` starts as zeros.
template <class Key>
__global__ void __launch_bounds__(kEntriesPerBlock)
    find_ranges(const Frame frame, const Key* keys, int depth_bits) {
  const uint32_t place = blockIdx.x * kEntriesPerBlock + threadIdx.x;
  if (place >= frame.capacity) return;
  const Key tile = keys[place] >> depth_bits;
  if (tile >= Key(frame.tiles)) return;
  if (place == 0 || keys[place - 1] >> depth_bits != tile) frame.ranges[tile].x = place;
  if (place + 1 == frame.capacity || keys[place + 1] >> depth_bits != tile) {
    frame.ranges[tile].y = place + 1;
  }
}

}  // namespace aag
