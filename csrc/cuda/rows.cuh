// Reading rows safely, and the teams of threads that share one. A kernel cannot
// raise without a host synchronisation, so it passes over what is out of range.
#pragma once

#include "launch.cuh"

namespace bls {

constexpr unsigned kAllLanes = 0xffffffff;

struct Span {
  int64_t begin, size;
};

template <typename Index>
__device__ Span span_of(const Rows<Index>& rows, int64_t row) {
  if (row >= rows.num_rows) return {0, 0};
  const int64_t begin = rows.begin[row], end = rows.end[row];
  if (begin < 0 || end < begin || end > rows.num_entries) return {0, 0};
  return {begin, end - begin};
}

__device__ inline bool in_range(int64_t index, int64_t size) {
  return uint64_t(index) < uint64_t(size);
}

struct Entry {
  int64_t col, slot;
  bool kept;
};

__device__ inline Entry entry_of(const Edges& edges, Span span, int64_t i) {
  if (i >= span.size) return {0, 0, false};
  const int64_t position = span.begin + i, col = edges.col[position];
  const int64_t slot = edges.slot ? edges.slot[position] : position;
  const bool valid = in_range(col, edges.num_cols) && in_range(slot, edges.num_entries);
  return {col, slot, valid && (!edges.keep || edges.keep[slot])};
}

struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};
struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// reduce() folds, in a fixed order, the values of all threads of the team whose
// ranks agree modulo `period`, a power of two up to a warp. All get the result.
struct Warp {
  static constexpr int kSize = kWarpSize;
  __device__ static int rank() { return threadIdx.x % kWarpSize; }

  template <typename T, typename F>
  __device__ static T reduce(T value, F f, int period = 1) {
    for (int step = kWarpSize / 2; step >= period; step /= 2)
      value = f(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
  }
};

struct Block {
  static constexpr int kSize = kThreads;
  __device__ static int rank() { return threadIdx.x; }

  template <typename T, typename F>
  __device__ static T reduce(T value, F f, int period = 1) {
    __shared__ T partial[kThreads];
    partial[rank()] = Warp::reduce(value, f, period);
    __syncthreads();
    value = partial[Warp::rank()];
    for (int warp = 1; warp < kWarps; ++warp)
      value = f(value, partial[warp * kWarpSize + Warp::rank()]);
    __syncthreads();
    return value;
  }
};

constexpr int kLongestWarpRow = 1024;

// Calls process(team, job, row, span) on every row: with a warp, or with the
// whole block for a hub.
template <typename Job>
__global__ void __launch_bounds__(kThreads, 1) for_each_row(const Job job) {
  const int64_t first = int64_t(blockIdx.x) * kWarps,
                own = first + threadIdx.x / kWarpSize;
  const Span span = span_of(job.edges, own);
  const bool is_hub = span.size > kLongestWarpRow;
  const bool has_hub = __syncthreads_or(is_hub);
  if (own < job.edges.num_rows && !is_hub) process(Warp{}, job, own, span);
  if (!has_hub) return;
  for (int64_t row = first; row < first + kWarps; ++row) {
    const Span hub = span_of(job.edges, row);
    if (hub.size > kLongestWarpRow) process(Block{}, job, row, hub);
  }
}

template <typename Job>
void launch_rows(const Job& job) {
  Launcher(job.edges.device)(for_each_row<Job>, job.edges.num_rows, kWarps, job);
}

}  // namespace bls
