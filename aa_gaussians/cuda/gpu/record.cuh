// The order that a sorted frame found for each pixel, written down so that the passes after it
// (features, and the backward pass) need not sort again.
//
// A patch's record is rows of 32 Gaussians, in which row r holds each pixel's r-th fragment. How
// many rows a patch needs is not known beforehand, so it takes pages from a pool and links them.
#pragma once

#include "gpu/pixels.cuh"

namespace aag {

constexpr int kPageRows = 16;

AAG_FN uint32_t& recorded(const Frame& frame, uint32_t page, uint32_t row) {
  return frame.record.gaussians[(size_t(page) * kPageRows + row % kPageRows) * kWarp + lane()];
}

// The whole warp calls all of this. Once the pool runs out, it only counts the pages.
class Recorder {
 public:
  AAG_FN Recorder(const Frame& frame, const ThreadPixel& pixel)
      : frame_(frame), patch_(pixel.index) {}

  // `gaussian` is the pixel's next, or kNoGaussian if it has none at this moment.
  AAG_FN void add(uint32_t gaussian) {
    if (!frame_.record.lengths) return;
    const bool adds = gaussian != kNoGaussian;
    if (__any_sync(kWholeWarp, adds && length_ == rows_)) take_page();
    if (!adds) return;
    if (last_page_ < frame_.room.pages) {
      if (length_ % kPageRows == 0) page_ = link(page_, length_);
      recorded(frame_, page_, length_) = gaussian;
    }
    ++length_;
  }

  // Forgets what was added, and keeps the pages.
  AAG_FN void restart() { length_ = 0; }

  AAG_FN void finish() const {
    if (frame_.record.lengths) frame_.record.lengths[size_t(patch_) * kWarp + lane()] = length_;
  }

 private:
  // Where the page that starts at `row` is named. `page` is the one before it.
  AAG_FN uint32_t& link(uint32_t page, uint32_t row) const {
    return row == 0 ? frame_.record.first[patch_] : frame_.record.next[page];
  }

  AAG_FN void take_page() {
    tally(Event::kRecordedPage);
    uint32_t page = 0;
    if (lane() == 0) {
      page = atomicAdd(&frame_.sizes->pages, 1u);
      if (page < frame_.room.pages) link(last_page_, rows_) = page;
    }
    __syncwarp();
    last_page_ = __shfl_sync(kWholeWarp, page, 0), rows_ += kPageRows;
  }

  const Frame& frame_;
  const int patch_;
  uint32_t rows_ = 0, last_page_ = 0;  // the warp's
  uint32_t length_ = 0, page_ = 0;     // the pixel's
};

// Meets a patch's fragments in the recorded order. It has ListWalk's interface, but here each
// thread is at a Gaussian of its own, and one whose pixel has ended gets kNoGaussian and no alpha.
template <class Method>
struct RecordWalk {
  static constexpr int kHalf = kWarp / 2;
  // A thread's terms and its Gaussian. The size is odd, so the rows start in different banks.
  struct Terms {
    float of[kHalf];
    uint32_t gaussian;
  };
  using Storage = Terms[kTilePixels];

  const Frame& frame;
  const ThreadPixel& pixel;
  Storage& staged;

  template <class Visit>
  AAG_FN void for_each_fragment(const float&, Visit visit) const {
    if (!frame.fits()) return;
    const typename Method::Pixel at = pixel.centre<Method>(frame.view);
    const uint32_t length = frame.record.lengths[size_t(pixel.index) * kWarp + lane()];
    uint32_t page = 0;
    for (uint32_t row = 0; __any_sync(kWholeWarp, row < length); ++row) {
      if (row % kPageRows == 0) {
        page = row == 0 ? frame.record.first[pixel.index] : frame.record.next[page];
      }
      const uint32_t gaussian = row < length ? recorded(frame, page, row) : kNoGaussian;
      Packed<Method> packed = {};
      if (row < length) packed = splats_of<Method>(frame)[gaussian];
      auto fragment = Method::evaluate(packed.splat, at);
      if (row >= length) fragment.alpha = 0;
      visit(gaussian, packed.splat, fragment);
    }
  }

  // If each thread added its own terms, every instruction would touch up to 32 cache lines. So the
  // terms are turned about: half a warp adds one fragment's, and joins neighbours that are at the
  // same Gaussian.
  template <int kCount>
  AAG_FN void add(float* terms, int count, uint32_t gaussian, float* rows, int stride) const {
    static_assert(kCount <= kHalf);
    __syncwarp();
    AAG_UNROLL for (int i = 0; i < kCount; ++i) staged[threadIdx.x].of[i] = terms[i];
    staged[threadIdx.x].gaussian = gaussian;
    __syncwarp();
    const int column = lane() % kHalf;
    if (column >= count) return;
    const Terms* fragments = staged + threadIdx.x - column;
    float sum = 0;
    uint32_t own = fragments[0].gaussian;
    _Pragma("unroll 4") for (int i = 0; i < kHalf; ++i) {
      const uint32_t next = i + 1 < kHalf ? fragments[i + 1].gaussian : kNoGaussian;
      sum += fragments[i].of[column];
      if (next == own) continue;
      if (own != kNoGaussian) atomicAdd(rows + size_t(own) * stride + column, sum);
      sum = 0, own = next;
    }
  }
};

}  // namespace aag
