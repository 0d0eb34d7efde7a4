// Lists each visible Gaussian in the tiles that it reaches.
//
// The visible Gaussians are gathered and sorted by depth once, so a stable sort on short tile keys
// finishes the job. A method that sorts pixels wants the depth within each tile, which then takes
// the bits of the key that the tile leaves free.
#pragma once

#include "gpu/frame.cuh"

namespace aag {

constexpr int kBinThreads = 256;

// A thread for each Gaussian. Gathers the visible ones in the order of their indices, so that equal
// depths blend alike in every frame, and fills the spare room with what sorts last.
static __global__ void __launch_bounds__(kBinThreads)
    compact(const Frame frame, uint32_t count, uint32_t* depths, uint32_t* order) {
  const uint32_t i = blockIdx.x * kBinThreads + threadIdx.x;
  if (i >= frame.sizes->visible && i < frame.room.visible) {
    depths[i] = UINT32_MAX, order[i] = kNoGaussian;
  }
  const uint32_t warp = i / kWarp, chunk = warp / kWarpsPerChunk;
  const unsigned seen = warp * kWarp < count ? frame.seen[warp] : 0;
  if (!seen) return;
  uint32_t earlier = 0;
  for (uint32_t k = lane(); k < chunk; k += kWarp) earlier += frame.seen_in_chunk[k];
  for (uint32_t k = chunk * kWarpsPerChunk + lane(); k < warp; k += kWarp) {
    earlier += __popc(frame.seen[k]);
  }
  const uint32_t place = warp_sum(earlier) + rank_in(seen);
  if (seen >> lane() & 1 && place < frame.room.visible) {
    depths[place] = frame.depths[i], order[place] = i;
  }
}

struct AreaOf {
  const TileBox* boxes;
  __host__ __device__ uint32_t operator()(uint32_t gaussian) const {
    return gaussian == kNoGaussian ? 0 : boxes[gaussian].area();
  }
};

// Whose entry a place in the list is, as a rank in the order, and which of that one's entries.
struct Owner {
  uint32_t rank, within;
};

// The whole warp calls this, for consecutive places. It looks for the first one's owner 32 probes
// at a time, and since every Gaussian has an entry, the others' are among the 31 after that.
AAG_FN Owner owner_of(uint32_t place, const uint32_t* ends, uint32_t count) {
  const auto end_of = [&](uint32_t rank) { return ends[rank < count ? rank : count - 1]; };
  uint32_t first = 0;
  for (uint32_t step = count; step > 1;) {
    step = (step + kWarp - 1) / kWarp;
    first += step * __popc(__ballot_sync(
                        kWholeWarp, end_of(first + (lane() + 1) * step - 1) <= place - lane()));
  }
  const uint32_t end = end_of(first + lane());
  int offset = 0;
  AAG_UNROLL for (int step = kWarp / 2; step > 0; step /= 2) {
    if (__shfl_sync(kWholeWarp, end, offset + step - 1) <= place) offset += step;
  }
  return {first + offset, __shfl_sync(kWholeWarp, end, offset) - 1 - place};
}

// A thread for each place in the list, so a huge Gaussian holds up no one. `ends` is the running
// total of the boxes' areas in `order`. Culled and unused places get the tile after the last.
template <class Method>
__global__ void __launch_bounds__(kBinThreads)
    list_entries(const Frame frame, const uint32_t* order, const uint32_t* ends, int depth_bits,
                 uint32_t* keys, uint32_t* gaussians) {
  const uint32_t place = blockIdx.x * kBinThreads + threadIdx.x;
  const uint32_t used = frame.fits() ? frame.sizes->entries : 0;
  uint32_t key = uint32_t(frame.tiles) << depth_bits, gaussian = kNoGaussian;
  Owner owner = {};
  if (place - lane() < used) owner = owner_of(place, ends, frame.sizes->visible);
  if (place < used) {
    gaussian = order[owner.rank];
    const TileBox box = frame.boxes[gaussian];
    const int x = box.left + owner.within % box.across, y = box.top + owner.within / box.across;
    const int tile = y * frame.tiles_across + x;
    const Packed<Method> packed = splats_of<Method>(frame)[gaussian];
    const Reach reach =
        Method::reach(packed.splat, frame.view, centres(x * kTile, y * kTile, kTile, kTile));
    if (reach.hit || !frame.view.culling) {
      key = uint32_t(tile) << depth_bits;
      if (Method::kSortsPixels) key |= short_depth(reach.depth, depth_bits);
    }
  }
  if (place < frame.room.entries) keys[place] = key, gaussians[place] = gaussian;
}

// `ranges` starts as zeros.
static __global__ void __launch_bounds__(kBinThreads)
    find_ranges(const Frame frame, const uint32_t* keys, int depth_bits) {
  const uint32_t place = blockIdx.x * kBinThreads + threadIdx.x;
  if (place >= frame.room.entries) return;
  const uint32_t tile = keys[place] >> depth_bits;
  if (tile >= uint32_t(frame.tiles)) return;
  if (place == 0 || keys[place - 1] >> depth_bits != tile) frame.ranges[tile].x = place;
  if (place + 1 == frame.room.entries || keys[place + 1] >> depth_bits != tile) {
    frame.ranges[tile].y = place + 1;
  }
}

}  // namespace aag
