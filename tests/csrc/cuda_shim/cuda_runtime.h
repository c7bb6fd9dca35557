// Just enough of CUDA to run csrc/cuda on a CPU, for tests.
//
// Each thread of a block is a fiber. A warp runs as far as it can before the
// next one starts, which is the schedule that a missing barrier fears most;
// successive launches go through the warps and lanes in opposite orders. Shared
// memory is static storage, which AddressSanitizer guards.
#pragma once

#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define __shared__ static

using std::exp;
using std::fabs;

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};
inline dim3 threadIdx, blockIdx;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess };
inline const char* cudaGetErrorString(cudaError_t) { return ""; }

// torch's own are absent from a CPU build.
#define aoti_torch_get_current_cuda_stream(device, stream) (*(stream) = nullptr, 0)
#define aoti_torch_create_cuda_guard(device, guard) (*(guard) = nullptr, 0)
#define aoti_torch_delete_cuda_guard(guard)

namespace shim {

constexpr unsigned kWarp = 32, kMaxThreads = 256, kStackBytes = 1 << 16;

// Where a group of threads meets and swaps one value each.
struct Meeting {
  unsigned arrived = 0, round = 0;
  uint64_t values[2][kMaxThreads];  // The next round may begin while one is read.
};

struct Fiber {
  ucontext_t context;
  bool done;
  const Meeting* waits_at;
  unsigned round;
  alignas(64) char stack[kStackBytes];

  bool can_run() const { return !done && (!waits_at || waits_at->round != round); }
};

inline Fiber fibers[kMaxThreads];
inline Meeting block, groups[2 * kMaxThreads];  // of 1, 2, .. 32 lanes, as a heap
inline ucontext_t scheduler;
inline std::function<void()> kernel;
inline unsigned num_threads, launches;

[[noreturn]] inline void fail(const char* why) {
  std::fprintf(stderr, "CUDA shim: %s\n", why);
  std::abort();
}

inline const uint64_t* meet(Meeting& meeting, unsigned size, uint64_t value) {
  const unsigned round = meeting.round;
  meeting.values[round % 2][threadIdx.x % size] = value;
  if (++meeting.arrived == size) meeting.arrived = 0, ++meeting.round;
  Fiber& self = fibers[threadIdx.x];
  self.waits_at = &meeting, self.round = round;
  swapcontext(&self.context, &scheduler);
  return meeting.values[round % 2];
}

inline const uint64_t* meet_warp(unsigned mask, uint64_t value) {
  const unsigned size = __builtin_popcount(mask), first = threadIdx.x % kWarp & -size;
  if (size & (size - 1) || mask != 0xffffffff >> (kWarp - size) << first)
    fail("a mask must be the aligned group of lanes that holds the caller");
  return meet(groups[(kMaxThreads + threadIdx.x) / size], size, value);
}

inline void run_block(bool backwards) {
  for (unsigned t = 0; t < num_threads; ++t) {
    Fiber& fiber = fibers[t];
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, kStackBytes};
    fiber.context.uc_link = &scheduler;
    makecontext(&fiber.context, [] { kernel(), fibers[threadIdx.x].done = true; }, 0);
    fiber.done = false, fiber.waits_at = nullptr;
  }
  for (unsigned first = 0; first < num_threads;) {
    bool ran = false;
    for (unsigned i = first; i < first + kWarp; ++i) {
      threadIdx = backwards ? num_threads - 1 - i : i;
      if (!fibers[threadIdx.x].can_run()) continue;
      ran = true;
      swapcontext(&scheduler, &fibers[threadIdx.x].context);
    }
    first = ran ? 0 : first + kWarp;
  }
  for (unsigned t = 0; t < num_threads; ++t)
    if (!fibers[t].done) fail("some threads wait for others that never come");
}

template <typename... Args, size_t... I>
void call(void (*function)(Args...), void** args, std::index_sequence<I...>) {
  function(*static_cast<Args*>(args[I])...);
}

}  // namespace shim

template <typename... Args>
cudaError_t cudaLaunchKernel(void (*function)(Args...), dim3 grid, dim3 threads,
                             void** args, size_t, cudaStream_t) {
  if (threads.x > shim::kMaxThreads || threads.x % shim::kWarp)
    shim::fail("bad block size");
  shim::num_threads = threads.x;
  shim::kernel = [=] {
    shim::call(function, args, std::index_sequence_for<Args...>{});
  };
  const bool backwards = shim::launches++ % 2;
  for (blockIdx = 0; blockIdx.x < grid.x; ++blockIdx.x) shim::run_block(backwards);
  return cudaSuccess;
}

inline int __syncthreads_or(int predicate) {
  const uint64_t* values = shim::meet(shim::block, shim::num_threads, predicate != 0);
  uint64_t any = 0;
  for (unsigned t = 0; t < shim::num_threads; ++t) any |= values[t];
  return any;
}

inline void __syncthreads() { shim::meet(shim::block, shim::num_threads, 0); }

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  const uint64_t* values = shim::meet_warp(mask, predicate != 0);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < shim::kWarp; ++lane) bits |= values[lane] << lane;
  return bits;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int lane_mask) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  const uint64_t* values = shim::meet_warp(mask, bits);
  const unsigned size = __builtin_popcount(mask);
  if (unsigned(lane_mask) >= size)
    shim::fail("a shuffle reads a lane outside its mask");
  std::memcpy(&value, &values[(threadIdx.x % size) ^ lane_mask], sizeof value);
  return value;
}

template <typename T>
T atomicAdd(T* to, T value) {
  return std::exchange(*to, *to + value);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
