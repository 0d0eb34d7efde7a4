#include "cpu/pool.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace aag {
namespace {

// Gaussians' tails and decayed moments are full of denormals, which x86 handles slowly. Arm
// flushes them too, so that both round alike.
struct FlushDenormals {
#if defined(__SSE2__)
  unsigned saved = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved); }
#else
  uint64_t saved;
  static void set(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control)); }
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved));
    set(saved | 1 << 24);
  }
  ~FlushDenormals() { set(saved); }
#endif
};

// The stages of a step follow each other faster than a sleeping thread wakes.
template <class Condition>
void spin_briefly(Condition condition) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(300);
  while (!condition() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

class Pool {
 public:
  void run(int threads, int tasks, const std::function<void(int, int)>& body) {
    const std::lock_guard turn(turn_);
    std::unique_lock lock(state_);
    wanted_ = std::min(threads, tasks);
    for (; started_ < wanted_; ++started_) std::thread(&Pool::serve, this, started_).detach();
    body_ = &body, tasks_ = tasks, next_ = 0, error_ = nullptr;
    ++generation_;
    lock.unlock();
    wake_.notify_all();
    work(0);
    spin_briefly([&] { return busy_ == 0; });
    lock.lock();
    // A worker that has not woken by now is not waited for.
    wanted_ = 0;
    idle_.wait(lock, [&] { return busy_ == 0; });
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void work(int worker) {
    [[maybe_unused]] const FlushDenormals flush;
    try {
      for (int task; (task = next_++) < tasks_;) (*body_)(task, worker);
    } catch (...) {
      const std::lock_guard lock(state_);
      error_ = std::current_exception();
      next_ = tasks_;
    }
  }

  void serve(int worker) {
    for (uint64_t seen = 0;;) {
      const auto news = [&] { return generation_ != seen; };
      spin_briefly(news);
      std::unique_lock lock(state_);
      wake_.wait(lock, news);
      seen = generation_;
      if (worker >= wanted_) continue;
      ++busy_;
      lock.unlock();
      work(worker);
      lock.lock();
      if (--busy_ == 0) idle_.notify_one();
    }
  }

  std::mutex turn_, state_;
  std::condition_variable wake_, idle_;
  const std::function<void(int, int)>* body_ = nullptr;
  std::exception_ptr error_;
  int tasks_ = 0, wanted_ = 0, started_ = 1;
  std::atomic<int> next_{0}, busy_{0};
  std::atomic<uint64_t> generation_{0};
};

// Never destroyed, as its threads outlive main. A forked child has none of them and starts anew.
Pool* pool = (pthread_atfork(nullptr, nullptr, [] { pool = new Pool; }), new Pool);

}  // namespace

void parallel_for(int threads, int tasks, const std::function<void(int, int)>& body) {
  pool->run(threads, tasks, body);
}

}  // namespace aag
