// Growable scratch memory that, unlike a vector's, is aligned and never initialised.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

namespace aag {

template <class T>
class Buffer {
 public:
  T* data() const { return memory_.get(); }
  T& operator[](size_t index) const { return data()[index]; }

  // Makes room for `count` values, of which the first `keep` stay as they are.
  T* reserve(size_t count, size_t keep = 0) {
    if (count > capacity_) grow(count + count / 4, keep);
    return data();
  }

 private:
  __attribute__((noinline)) void grow(size_t capacity, size_t keep) {
    // Splats are read in depth order, all over their array, and small pages would miss the TLB.
    constexpr size_t kHugePage = 2 << 20;
    const size_t bytes = capacity * sizeof(T), alignment = bytes >= kHugePage ? kHugePage : 64;
    void* fresh;
    if (posix_memalign(&fresh, alignment, bytes) != 0) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (bytes >= kHugePage) madvise(fresh, bytes, MADV_HUGEPAGE);
#endif
    if (keep) std::memcpy(fresh, data(), keep * sizeof(T));
    memory_.reset(static_cast<T*>(fresh));
    capacity_ = capacity;
  }

  struct Free {
    void operator()(T* memory) const { std::free(memory); }
  };
  std::unique_ptr<T, Free> memory_;
  size_t capacity_ = 0;
};

}  // namespace aag
