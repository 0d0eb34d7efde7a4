// Blends each pixel in its own order of depth, forward and backward.
//
// The hierarchy: a tile's entries are sorted by their depth in the tile. Each warp culls them to
// its patch and sorts them again in a queue, by their depth there. Each pixel then sorts its own
// fragments in a queue of registers.
//
// Pixels blend different splats at the same moment, which would cost the backward pass an atomic
// for every term of every fragment. So a pixel only notes two numbers for each fragment, in a ring
// of recent splats, and the warp sums a splat's terms together when it leaves the ring.
//
// A patch whose queues prove too short is done again by blend_exact.cuh.
#pragma once

#include "gpu/blend_exact.cuh"

namespace aag {

constexpr int kPatchQueue = 4 * kWarp, kPixelQueue = 16;
constexpr int kRing = 64, kRound = 16;  // splats enter and leave the ring kRound at a time

// The warp's queue of (depth, Gaussian), from which it takes the nearest.
template <class Method>
class PatchQueue {
 public:
  using Storage = uint64_t[kPatchQueue];

  AAG_FN PatchQueue(const Frame& frame, const ThreadPixel& pixel, Storage& items)
      : frame_(frame), patch_(pixel.patch()), range_(frame.ranges[pixel.tile]), items_(items) {}

  // Gives lane i the i-th of the next kRound Gaussians, and returns how many there are.
  AAG_FN int take(uint32_t& gaussian) {
    // Refilling only when two warps' worth fit halves the number of sorts.
    if (range_.x < range_.y && end_ - begin_ <= kPatchQueue - 2 * kWarp) refill();
    const int count = end_ - begin_ < kRound ? end_ - begin_ : kRound;
    if (lane() < count) gaussian = uint32_t(items_[begin_ + lane()]);
    begin_ += count;
    return count;
  }

 private:
  static constexpr int kPerLane = kPatchQueue / kWarp;

  AAG_FN void refill() {
    uint64_t own[kPerLane];
    const auto read = [&] {
      __syncwarp();
      AAG_UNROLL for (int k = 0; k < kPerLane; ++k) {
        const int i = begin_ + k * kWarp + lane();
        own[k] = i < end_ ? items_[i] : UINT64_MAX;
      }
    };
    read();
    __syncwarp();
    AAG_UNROLL for (int k = 0; k < kPerLane; ++k) items_[k * kWarp + lane()] = own[k];
    end_ -= begin_, begin_ = 0;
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
      if (hit) items_[end_ + __popc(hits & ((1u << lane()) - 1))] = item;
      end_ += __popc(hits);
    }

    // Items are distinct, so each one's place is the number of smaller ones.
    read();
    int places[kPerLane] = {};
    for (int i = 0; i < end_; ++i) {
      const uint64_t other = items_[i];
      AAG_UNROLL for (int k = 0; k < kPerLane; ++k) places[k] += other < own[k];
    }
    __syncwarp();
    AAG_UNROLL for (int k = 0; k < kPerLane; ++k) {
      if (own[k] != UINT64_MAX) items_[places[k]] = own[k];
    }
    __syncwarp();
  }

  const Frame& frame_;
  const Rect patch_;
  uint2 range_;
  Storage& items_;
  int begin_ = 0, end_ = 0;
};

// A pixel's fragments as keys: the depth, with the splat's slot in the ring for its last bits.
// Empty places are zeros at the front, so pushing is a chain of minima and maxima.
struct PixelQueue {
  uint32_t keys[kPixelQueue] = {};
  uint64_t waiting = 0;  // a bit for each slot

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
  static constexpr float kTolerated = 0.02f, kNearlyOpaque = 0.02f;
  uint32_t farthest = 0, farthest_showing = 0;
  float error = 0;

  AAG_FN void note(uint32_t key, float alpha, float transmittance) {
    if (key < farthest) error += key < farthest_showing ? alpha : alpha * kNearlyOpaque;
    else farthest = key;
    if (transmittance > kNearlyOpaque) farthest_showing = farthest;
  }
};

// Calls blend(slot, splat, fragment) for each of the pixel's fragments in its order; that lowers
// `transmittance`. Once every pixel is past a slot, the whole warp calls retire(slot, gaussian).
// Returns whether the order was good enough in the whole patch.
template <class Method>
struct SortedWalk {
  struct Storage {
    typename PatchQueue<Method>::Storage queue;
    Packed<Method> splats[kRing];
    uint32_t gaussians[kRing];
  };

  template <class Blend, class Retire>
  AAG_FN static bool run(const Frame& frame, const ThreadPixel& pixel, Storage& storage,
                         const float& transmittance, Blend blend, Retire retire) {
    const typename Method::Pixel at = Method::pixel(frame.view, pixel.x + 0.5f, pixel.y + 0.5f);
    PatchQueue<Method> patch(frame, pixel, storage.queue);
    PixelQueue queue;
    Disorder disorder;
    const auto emit = [&](uint32_t key) {
      const int slot = key % kRing;
      queue.waiting &= ~(uint64_t(1) << slot);
      const Packed<Method> packed = storage.splats[slot];
      const auto fragment = Method::evaluate(packed.splat, at);
      disorder.note(key, fragment.alpha, transmittance);
      blend(slot, packed.splat, fragment);
    };
    uint32_t entered = 0, retired = 0;
    const auto retire_round = [&] {
      const uint64_t leaving = ((uint64_t(1) << kRound) - 1) << retired % kRing;
      while (queue.waiting & leaving) emit(queue.pop());
      for (const uint32_t end = retired + kRound; retired < end && retired < entered; ++retired) {
        retire(retired % kRing, storage.gaussians[retired % kRing], at);
      }
    };

    for (int count = kRound; count == kRound;) {
      if (!__any_sync(kWholeWarp, transmittance >= kMinTransmittance)) break;
      if (entered - retired == kRing) retire_round();
      uint32_t gaussian;
      count = patch.take(gaussian);
      const int first = entered % kRing;
      __syncwarp();
      if (lane() < count) {
        storage.gaussians[first + lane()] = gaussian;
        storage.splats[first + lane()] = splats_of<Method>(frame)[gaussian];
      }
      __syncwarp();
      entered += count;
      for (int slot = first; slot < first + count; ++slot) {
        const Packed<Method> packed = storage.splats[slot];
        const auto fragment = Method::evaluate(packed.splat, at);
        if (!(fragment.alpha >= kMinAlpha && pixel.inside)) continue;
        queue.waiting |= uint64_t(1) << slot;
        const uint32_t depth = as_bits(Method::order(packed.splat, at, fragment));
        if (const uint32_t nearest = queue.push(depth / kRing * kRing + slot)) emit(nearest);
      }
    }
    while (retired < entered) retire_round();
    return !__any_sync(kWholeWarp, disorder.error > Disorder::kTolerated);
  }
};

// Left to aim at more than two blocks on a multiprocessor, the compiler spills the queue.
template <class Method>
__global__ void __launch_bounds__(kTilePixels, 2) blend_sorted(const Frame frame) {
  __shared__ typename SortedWalk<Method>::Storage storage[kWarpsPerTile];
  const ThreadPixel pixel(frame);
  PixelValue value;
  float transmittance = pixel.transmittance();
  const auto blend = [&](uint32_t, const auto& splat, const auto& fragment) {
    value.add(pass_through(effective(fragment.alpha), transmittance), splat.colour, fragment.depth);
  };
  const bool ordered =
      SortedWalk<Method>::run(frame, pixel, storage[threadIdx.x / kWarp], transmittance, blend,
                              [](int, uint32_t, const auto&) {});
  if (lane() == 0) frame.disordered[pixel.index] = !ordered;
  if (!ordered) {
    value = {}, transmittance = pixel.transmittance();
    for_each_in_exact_order<Method>(frame, pixel, transmittance, blend);
  }
  store_tile(frame, pixel, value, reinterpret_cast<float (*)[5]>(storage));
}

// A block is one warp, which needs 21 KB of shared memory.
template <class Method, bool kFull>
__global__ void __launch_bounds__(kWarp)
    blend_sorted_backward(const Frame frame, const Image image, const Image d_image) {
  __shared__ typename SortedWalk<Method>::Storage storage;
  __shared__ float2 notes[kRing][kWarp];  // the weight, and the gradient of ln(alpha)
  const ThreadPixel pixel(frame);
  const PixelGradient<kFull> gradient(pixel.load(image, frame.view),
                                      pixel.load(d_image, frame.view), frame.view);
  Unblending unblending = {pixel.transmittance(), gradient.total};
  const float& transmittance = unblending.transmittance;
  const auto unblend = [&](const auto& splat, const auto& fragment) {
    const FragmentGradient d =
        unblending.next(fragment.alpha, gradient.worth(splat.colour, fragment.depth));
    return float2{d.weight, d.log_alpha};
  };
  if (frame.disordered[pixel.index]) {
    return for_each_in_exact_order<Method>(
        frame, pixel, transmittance,
        [&](uint32_t gaussian, const auto& splat, const auto& fragment) {
          const float2 note = unblend(splat, fragment);
          float terms[kSumCount<Method, kFull>];
          fragment_terms<Method>(splat, fragment, gradient, {note.x, note.y}, terms);
          AAG_UNROLL for (int i = 0; i < kSumCount<Method, kFull>; ++i) {
            atomicAdd(frame.sums + size_t(gaussian) * kMaxSums + i, terms[i]);
          }
        });
  }
  uint64_t noted = 0;
  SortedWalk<Method>::run(
      frame, pixel, storage, transmittance,
      [&](int slot, const auto& splat, const auto& fragment) {
        const float2 note = notes[slot][lane()] = unblend(splat, fragment);
        noted |= uint64_t(note.x > 0) << slot;
      },
      [&](int slot, uint32_t gaussian, const auto& at) {
        const bool mine = noted >> slot & 1;
        if (!__any_sync(kWholeWarp, mine)) return;
        noted &= ~(uint64_t(1) << slot);
        const float2 note = mine ? notes[slot][lane()] : float2{0, 0};
        const Packed<Method> packed = storage.splats[slot];
        add_fragment_terms<Method>(frame, gaussian, packed.splat,
                                   Method::evaluate(packed.splat, at), gradient, {note.x, note.y});
      });
}

}  // namespace aag
