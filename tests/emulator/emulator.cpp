// Runs a CUDA kernel on the host, with a fiber for each thread of a block. It proves logic, not
// speed.
//
// A fiber runs until it meets a barrier, a shuffle or a vote. Threads, warps and blocks take their
// turns in an order that changes all the time, and a warp runs as far ahead as barriers allow, so a
// missing barrier gives wrong results. Shared memory starts each block as NaNs. Threads that wait
// at different places, or for one that has left, are an error.
#include <link.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda_runtime.h"

Index threadIdx, blockIdx, blockDim;

namespace emulator {

Counts counts;
Sabotage sabotage;

namespace {

constexpr int kWarp = 32, kMostThreads = 256;
constexpr size_t kStackBytes = 128 << 10;

enum State { kRunning, kAtWarp, kAtBlock, kDone };

struct Fiber {
  void* resume[5];
  State state;
  int line;
  uint32_t offer;
};

Fiber fibers[kMostThreads];
void* scheduler[5];
const std::function<void()>* body;
uint32_t warp_offers[kMostThreads / kWarp][kWarp + 1];
bool block_vote, partial_mask;
std::minstd_rand random_order;

// The builtins save three words, where swapcontext makes a system call. The attribute keeps
// AddressSanitizer from treating the jump as the end of the stack.
#define AAG_UNCHECKED __attribute__((noinline, no_sanitize_address))
AAG_UNCHECKED void jump(void** to) { __builtin_longjmp(to, 1); }
AAG_UNCHECKED void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void pause(State state, uint32_t offer, int line) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state, self.offer = offer, self.line = line;
  switch_to(self.resume, scheduler);
}

void fiber_main() {
  for (;;) {
    pause(kDone, 0, 0);
    (*body)();
  }
}

AAG_UNCHECKED void start_fiber(int thread) {
  static std::vector<char> stacks(kMostThreads * kStackBytes);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {&stacks[thread * kStackBytes], 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  threadIdx.x = thread;
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

thread_local char anchor;  // touching it makes this module's thread-local block exist

void poison_shared_memory() {
  dl_iterate_phdr(
      [](dl_phdr_info* module, size_t, void* inside) {
        for (int i = 0; i < module->dlpi_phnum; ++i) {
          char* begin = static_cast<char*>(module->dlpi_tls_data);
          const size_t bytes = module->dlpi_phdr[i].p_memsz;
          if (module->dlpi_phdr[i].p_type == PT_TLS && inside >= begin && inside < begin + bytes) {
            std::memset(begin, 0xff, bytes);
          }
        }
        return 0;
      },
      &anchor);
}

std::vector<int> shuffled(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random_order);
  return order;
}

void require_agreement(const Fiber* begin, const Fiber* end) {
  if (partial_mask) throw std::runtime_error("emulator: only whole-warp masks are supported");
  for (const Fiber* fiber = begin; fiber < end; ++fiber) {
    if (fiber->state == begin->state && fiber->line == begin->line) continue;
    throw std::runtime_error("emulator: divergent barrier, at lines " +
                             std::to_string(begin->line) + " and " + std::to_string(fiber->line) +
                             " (0 is the kernel's end)");
  }
}

// Runs a warp up to the block's next barrier, or to its end.
void run_warp(int warp) {
  Fiber* lanes = fibers + warp * kWarp;
  for (;;) {
    const unsigned start = random_order(), stride = (start >> 8) | 1;
    for (unsigned i = 0; i < kWarp; ++i) {
      threadIdx.x = warp * kWarp + (start + i * stride) % kWarp;
      fibers[threadIdx.x].state = kRunning;
      switch_to(scheduler, fibers[threadIdx.x].resume);
    }
    require_agreement(lanes, lanes + kWarp);
    if (lanes->state != kAtWarp) return;
    uint32_t* offers = warp_offers[warp];
    offers[kWarp] = 0;
    for (int i = 0; i < kWarp; ++i)
      offers[kWarp] |= uint32_t((offers[i] = lanes[i].offer) != 0) << i;
  }
}

void run_block(int threads) {
  poison_shared_memory();
  do {
    for (const int warp : shuffled(threads / kWarp)) run_warp(warp);
    require_agreement(fibers, fibers + threads);
    block_vote = std::any_of(fibers, fibers + threads, [](const Fiber& f) { return f.offer; });
  } while (fibers->state != kDone);
}

}  // namespace

void launch(int blocks, int threads, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  if (threads % kWarp || threads > kMostThreads)
    throw std::runtime_error("emulator: bad block size");
  for (int thread = 0; thread < threads; ++thread) {
    // An error leaves fibers in the middle of a kernel.
    if (fibers[thread].state != kDone) start_fiber(thread);
  }
  ++counts.launches;
  body = &kernel, blockDim.x = threads, partial_mask = false;
  for (const int block : shuffled(blocks)) {
    if (block == 0 && counts.launches == sabotage.launch_without_a_block) continue;
    blockIdx.x = block, run_block(threads);
  }
}

void poison_array(void* array, size_t bytes, [[maybe_unused]] size_t padded) {
  ASAN_UNPOISON_MEMORY_REGION(array, bytes);
  std::memset(array, 0xff, bytes);
  ASAN_POISON_MEMORY_REGION(static_cast<char*>(array) + bytes, padded - bytes);
}

const uint32_t* meet_warp(unsigned mask, uint32_t offer, int line) {
  partial_mask |= mask != ~0u;
  pause(kAtWarp, offer, line);
  return warp_offers[threadIdx.x / kWarp];
}

bool meet_block(bool offer, int line) {
  pause(kAtBlock, offer, line);
  return block_vote;
}

}  // namespace emulator

// For the tests, through ctypes.
#define AAG_EXPORT extern "C" __attribute__((visibility("default")))
AAG_EXPORT emulator::Counts* emulator_counts() { return &emulator::counts; }
AAG_EXPORT emulator::Sabotage* emulator_sabotage() { return &emulator::sabotage; }

// Whether the emulator notices the fault: 0 a divergent barrier, 1 a missing one, 2 fresh shared
// memory.
AAG_EXPORT bool emulator_notices(int fault) {
  bool wrong = false;
  try {
    emulator::launch(8, 64, [&] {
      __shared__ float cells[64];
      if (fault == 2) wrong |= std::isnan(cells[threadIdx.x]);
      cells[threadIdx.x] = blockIdx.x;
      if (fault == 0 ? threadIdx.x != 5 : fault != 1) __syncthreads();
      if (fault != 0) wrong |= cells[63 - threadIdx.x] != blockIdx.x;
    });
  } catch (const std::runtime_error&) {
    return true;
  }
  return wrong;
}
