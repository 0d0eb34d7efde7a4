// Where a frame's arrays lie, and how large to make those whose size only the GPU will know.
#pragma once

#include <algorithm>

#include "gpu/launch.cuh"

namespace aag {

// Device memory that is cut into arrays anew for each frame, and only grows.
class Arena {
 public:
  Arena(const Allocator& allocate, int slot) : allocate_(allocate), slot_(slot) {}

  // `plan` calls `take` for each array. It runs twice: to measure, and to place.
  template <class Plan>
  void lay_out(Plan plan) {
    used_ = 0, placing_ = false;
    plan();
    if (used_ > size_) {
      size_ = 0;  // in case the allocation throws
      const size_t wanted = used_ + used_ / 8;
      base_ = reinterpret_cast<uintptr_t>(allocate_(slot_, wanted));
      size_ = wanted;
    }
    used_ = 0, placing_ = true;
    plan();
  }

  template <class T>
  void take(T*& array, size_t count) {
    constexpr size_t kAlignment = 256;
    array = reinterpret_cast<T*>(base_ + used_);
    const size_t bytes = count * sizeof(T), padded = (bytes / kAlignment + 1) * kAlignment;
    used_ += padded;
#ifdef AAG_EMULATED
    if (placing_) emulator::poison_array(array, bytes, padded);
#endif
  }

 private:
  const Allocator& allocate_;
  const int slot_;
  uintptr_t base_ = 0;
  size_t size_ = 0, used_ = 0;
  bool placing_ = false;
};

// Too little room repeats a frame, and spare room is sorted too. Training visits large and small
// views at random, so a guess is a maximum that fades slowly, until only small frames come.
class Guess {
 public:
  uint64_t room(uint64_t limit) const { return std::min(expected_ + expected_ / 8 + 1024, limit); }

  void learn(uint64_t size) {
    small_in_a_row_ = size < expected_ / 4 ? small_in_a_row_ + 1 : 0;
    expected_ = std::max(size, expected_ - expected_ / (small_in_a_row_ > kPatience ? 2 : 256));
  }

 private:
  static constexpr int kPatience = 32;
  uint64_t expected_ = 0;
  int small_in_a_row_ = 0;
};

}  // namespace aag
