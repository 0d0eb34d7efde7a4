// Blends each pixel in its own order of depth, and records that order if it will be needed again.
//
// The hierarchy: a tile's entries are sorted by their depth in the tile. Each warp culls them to
// its patch and sorts them again in a queue, by their depth there. Each pixel then sorts its own
// fragments in a queue of registers, which names them by their slots in a ring of recent Gaussians.
//
// A patch whose queues prove too short is done again by blend_exact.cuh.
#pragma once

#include "gpu/blend_exact.cuh"
#include "gpu/record.cuh"

namespace aag {

constexpr int kPatchQueue = 256, kPixelQueue = 40;
constexpr int kSlotBits = 7, kRing = 1 << kSlotBits;
constexpr int kRound = kRing / 8;  // Gaussians enter and leave the ring this many at a time

// The warp's queue of (depth, Gaussian), from which it takes the nearest.
template <class Method>
class PatchQueue {
 public:
  using Storage = uint64_t[kPatchQueue];

  AAG_FN PatchQueue(const Frame& frame, const ThreadPixel& pixel, Storage& items)
      : frame_(frame), patch_(pixel.patch()), range_(frame.ranges[pixel.tile]), items_(items) {}

  // Gives lane i the i-th of the next kRound Gaussians, and returns how many there are.
  AAG_FN int take(uint32_t& gaussian) {
    // Refilling later would save sorts, and let more Gaussians out before nearer ones are in.
    if (range_.x < range_.y && end_ - begin_ <= kPatchQueue - 2 * kWarp) refill();
    const int count = end_ - begin_ < kRound ? end_ - begin_ : kRound;
    if (lane() < count) gaussian = uint32_t(items_[begin_ + lane()]);
    begin_ += count;
    return count;
  }

 private:
  AAG_FN void refill() {
    end_ -= begin_;
    for (int i = lane(); i - lane() < end_; i += kWarp) {
      const uint64_t item = i < end_ ? items_[begin_ + i] : 0;
      __syncwarp();
      if (i < end_) items_[i] = item;
    }
    begin_ = 0;
    __syncwarp();

    for (; range_.x < range_.y && end_ <= kPatchQueue - kWarp; range_.x += kWarp) {
      bool hit = range_.x + lane() < range_.y;
      uint64_t item = 0;
      if (hit) {
        const uint32_t gaussian = frame_.entries[range_.x + lane()];
        const Packed<Method> packed = splats_of<Method>(frame_)[gaussian];
        const Reach reach = Method::reach(packed.splat, frame_.view, patch_);
        hit = reach.hit || !frame_.view.culling;
        item = uint64_t(as_bits(depth_key<true>(reach, 0))) << 32 | gaussian;
      }
      const unsigned hits = __ballot_sync(kWholeWarp, hit);
      if (hit) items_[end_ + rank_in(hits)] = item;
      end_ += __popc(hits);
    }
    __syncwarp();
    sort();
  }

  // A bitonic network in which every pair puts its smaller item first, so that places beyond the
  // end can be left out as if they held the largest.
  AAG_FN void sort() {
    tally(Event::kQueueSort);
    for (int half = 1; half < end_; half *= 2) {
      for (int bit = half; bit > 0; bit /= 2) {
        const int flip = bit == half ? 2 * half - 1 : bit;
        for (int pair = lane(); 2 * pair < end_ + bit; pair += kWarp) {
          const int low = pair + (pair & -bit), high = low ^ flip;
          if (high >= end_) continue;
          const uint64_t a = items_[low], b = items_[high];
          if (b < a) items_[low] = b, items_[high] = a;
        }
        __syncwarp();
      }
    }
  }

  const Frame& frame_;
  const Rect patch_;
  uint2 range_;
  Storage& items_;
  int begin_ = 0, end_ = 0;
};

// A pixel's fragments as keys: the depth, then the Gaussian's slot in the ring.
// Empty places are zeros at the front, so pushing is a chain of minima and maxima.
struct PixelQueue {
  uint32_t keys[kPixelQueue] = {};

  AAG_FN static uint32_t key_of(float depth, int slot) {
    return (short_depth(depth, 32 - kSlotBits) + 1) * kRing + slot;
  }

  // Adds `key`, and returns the nearest if that leaves no room, or else 0.
  AAG_FN uint32_t push(uint32_t key) {
    AAG_UNROLL for (int i = kPixelQueue - 1; i >= 0; --i) {
      const uint32_t held = keys[i];
      keys[i] = held > key ? held : key;
      key = held > key ? key : held;
    }
    return key;
  }

  AAG_FN uint32_t pop() {
    uint32_t nearest = 0;
    AAG_UNROLL for (int i = 0; i < kPixelQueue; ++i) {
      if (nearest == 0) nearest = keys[i], keys[i] = 0;
    }
    return nearest;
  }
};

// A rough bound on the colour that a pixel gets wrong through fragments that came too late.
struct Disorder {
  static constexpr float kTolerated = 0.01f, kNearlyOpaque = 0.02f;
  uint32_t farthest = 0, farthest_showing = 0;
  float error = 0;

  AAG_FN void note(uint32_t key, float alpha, float transmittance) {
    if (key < farthest) error += key < farthest_showing ? alpha : alpha * kNearlyOpaque;
    else farthest = key;
    if (transmittance > kNearlyOpaque) farthest_showing = farthest;
  }
};

template <class Method>
struct QueueStorage {
  typename PatchQueue<Method>::Storage queue;
  Packed<Method> entering[kRound];
  uint32_t ring[kRing];
};

// The whole warp calls blend(gaussian) until each pixel has had its fragments in its own order. A
// pixel that has none to give at the moment passes kNoGaussian. `blend` lowers `transmittance`, and
// returns the fragment's alpha. The result is whether the order was good enough in the whole patch.
template <class Method, class Blend>
AAG_FN bool for_each_in_queued_order(const Frame& frame, const ThreadPixel& pixel,
                                     QueueStorage<Method>& storage, const float& transmittance,
                                     Blend blend) {
  const typename Method::Pixel at = pixel.centre<Method>(frame.view);
  PatchQueue<Method> patch(frame, pixel, storage.queue);
  PixelQueue queue;
  Disorder disorder;
  uint64_t waiting = 0;  // a byte for each round in the ring: how many of it are in the queue
  const auto one_of = [](uint32_t slot) { return uint64_t(1) << slot / kRound * 8; };
  const auto emit = [&](uint32_t key) {
    const float in_front = transmittance;
    const float alpha = blend(key ? storage.ring[key % kRing] : kNoGaussian);
    if (key) waiting -= one_of(key % kRing), disorder.note(key, alpha, in_front);
  };

  uint32_t entered = 0;
  for (bool more = true; more;) {
    uint32_t gaussian;
    const int count = patch.take(gaussian), first = entered % kRing;
    __syncwarp();
    if (lane() < count) {
      storage.ring[first + lane()] = gaussian;
      storage.entering[lane()] = splats_of<Method>(frame)[gaussian];
    }
    __syncwarp();
    for (int i = 0; i < count; ++i) {
      const Packed<Method> packed = storage.entering[i];
      const auto fragment = Method::evaluate(packed.splat, at);
      uint32_t nearest = 0;
      if (fragment.alpha >= kMinAlpha && pixel.inside) {
        waiting += one_of(first);
        nearest = queue.push(queue.key_of(Method::order(packed.splat, at, fragment), first + i));
      }
      emit(nearest);
    }
    entered += count;
    more = count == kRound && __any_sync(kWholeWarp, transmittance >= kMinTransmittance);
    // The next round takes the oldest one's slots, and at the end all must go.
    const uint64_t leaving = more ? 0xff * one_of(entered % kRing) : UINT64_MAX;
    while (__any_sync(kWholeWarp, (waiting & leaving) != 0))
      emit(waiting & leaving ? queue.pop() : 0);
  }
  if (entered) tally(Event::kSortedPatch);
  return !__any_sync(kWholeWarp, disorder.error > Disorder::kTolerated);
}

// Left to aim at more than two blocks on a multiprocessor, the compiler spills the queue.
template <class Method>
__global__ void __launch_bounds__(kTilePixels, 2) blend_sorted(const Frame frame) {
  __shared__ QueueStorage<Method> storage[kWarpsPerTile];
  const ThreadPixel pixel(frame);
  const typename Method::Pixel at = pixel.centre<Method>(frame.view);
  Recorder recorder(frame, pixel);
  PixelValue value;
  float transmittance = pixel.transmittance();
  const auto blend = [&](uint32_t gaussian) {
    float alpha = 0, weight = 0;
    if (gaussian != kNoGaussian) {
      const Packed<Method> packed = splats_of<Method>(frame)[gaussian];
      const auto fragment = Method::evaluate(packed.splat, at);
      alpha = effective(fragment.alpha), weight = pass_through(alpha, transmittance);
      value.add(weight, packed.splat.colour, fragment.depth);
    }
    recorder.add(weight > 0 ? gaussian : kNoGaussian);
    return alpha;
  };
  if (!for_each_in_queued_order(frame, pixel, storage[threadIdx.x / kWarp], transmittance, blend)) {
    tally(Event::kResortedPatch);
    value = {}, transmittance = pixel.transmittance(), recorder.restart();
    for_each_in_exact_order<Method>(frame, pixel, transmittance, blend);
  }
  recorder.finish();
  store_tile(frame, pixel, value, reinterpret_cast<float (*)[5]>(storage));
}

}  // namespace aag
