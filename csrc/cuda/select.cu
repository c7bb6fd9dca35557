// Eq. 5 and the top-rho selection of each row: a thread for a tiny row, a warp
// for an ordinary one, a block for a hub. One launch serves all three, so the
// host never needs to know the degrees.
#include <cstring>

#include "../distance.h"
#include "rows.cuh"

namespace bls {
namespace {

constexpr int kLongestThreadRow = 8;
constexpr int kWarpBytes = 4096;  // of shared memory for the keys of a warp's row

template <typename To, typename From>
__device__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <typename Index, typename Prob>
struct Row {
  using Real = typename Distance<Prob>::Real;
  using Key = typename Distance<Prob>::Key;

  const Selection<Index, Prob>& job;
  int64_t index;
  Span span;

  __device__ int64_t quota() const {
    return (span.size * job.numerator - 1 + job.denominator) / job.denominator;
  }

  // The keys of the edges first, first + stride, ..., with all their loads in
  // flight at once. Edges past the end rank after every other.
  template <int Count>
  __device__ void read(int64_t first, int stride, Key (&keys)[Count]) const {
    int64_t col[Count];
    Real sum[Count] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i)
      col[i] = first + i * stride < span.size
                   ? job.rows.col[span.begin + first + i * stride]
                   : -1;
#pragma unroll 1
    for (int64_t c = 0; c < job.classes; ++c) {
      const Real own = job.target[index * job.classes + c];
#pragma unroll
      for (int i = 0; i < Count; ++i)
        if (in_range(col[i], job.rows.num_cols))
          sum[i] += fabs(Real(job.source[col[i] * job.classes + c]) - own);
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const bool ordered = in_range(col[i], job.rows.num_cols) && sum[i] == sum[i];
      keys[i] = ordered ? bit_cast<Key>(sum[i]) : Distance<Prob>::kNaN;
    }
  }

  __device__ void write(int64_t edge, bool keep) const {
    if (edge < span.size) job.keep[span.begin + edge] = keep;
  }
};

// Ranks every edge against every other, in registers.
template <typename R>
__device__ void select_by_thread(const R& row) {
  typename R::Key keys[kLongestThreadRow];
  row.read(0, 1, keys);
  const int quota = row.quota();
#pragma unroll
  for (int i = 0; i < kLongestThreadRow; ++i) {
    int rank = 0;
#pragma unroll
    for (int j = 0; j < kLongestThreadRow; ++j) rank += keys[j] < keys[i];
    row.write(i, rank < quota);
  }
}

// Finds the threshold one bit at a time. A lane reads back only its own keys.
template <typename R>
__device__ void select_by_warp(const R& row, typename R::Key* keys) {
  using Key = typename R::Key;
  constexpr int kUnroll = 4, kStep = kUnroll * kWarpSize;
  const int size = row.span.size, quota = row.quota();
  for (int first = Warp::rank(); first - Warp::rank() < size; first += kStep) {
    Key part[kUnroll];
    row.read(first, kWarpSize, part);
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) keys[first + i * kWarpSize] = part[i];
  }

  Key threshold = 0;
  for (Key bit = Key(1) << (8 * sizeof(Key) - 2); bit; bit >>= 1) {
    int count = 0;
#pragma unroll 4
    for (int i = Warp::rank(); i < size; i += kWarpSize)
      count += keys[i] < (threshold | bit);
    count = Warp::reduce(count, Add{});
    if (count < quota) threshold |= bit;
  }
  for (int i = Warp::rank(); i < size; i += kWarpSize)
    row.write(i, keys[i] <= threshold);
}

// Finds the threshold one byte at a time, from histograms. A hub's keys fit
// nowhere, so each pass computes them again.
template <typename R>
__device__ void select_by_block(const R& row) {
  using Key = typename R::Key;
  using Count = unsigned long long;
  constexpr int kUnroll = 8, kStep = kUnroll * kThreads, kDigits = 256;
  static_assert(kDigits == kThreads);
  __shared__ Count histogram[kDigits];
  Key keys[kUnroll], threshold = 0;
  int64_t ties = row.quota();

  for (int shift = 8 * sizeof(Key) - 8; shift >= 0; shift -= 8) {
    histogram[threadIdx.x] = 0;
    __syncthreads();  // The histogram is clear.
    // Counting runs of one digit keeps mass ties from queueing at one counter.
    int digit = 0;
    Count run = 0;
    for (int64_t first = threadIdx.x; first < row.span.size; first += kStep) {
      row.read(first, kThreads, keys);
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        const Key next = (keys[i] ^ threshold) >> shift;
        if (next >= kDigits || first + i * kThreads >= row.span.size) continue;
        if (next != digit && run) atomicAdd(&histogram[digit], run), run = 0;
        digit = next, ++run;
      }
    }
    if (run) atomicAdd(&histogram[digit], run);
    __syncthreads();  // The histogram is complete.
    for (digit = 0; digit < kDigits - 1 && int64_t(histogram[digit]) < ties; ++digit)
      ties -= histogram[digit];
    threshold |= Key(digit) << shift;
    __syncthreads();  // The histogram has been read.
  }

  for (int64_t first = threadIdx.x; first < row.span.size; first += kStep) {
    row.read(first, kThreads, keys);
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      row.write(first + i * kThreads, keys[i] <= threshold);
  }
}

template <typename Index, typename Prob>
__global__ void __launch_bounds__(kThreads, 1)
    select_kernel(const Selection<Index, Prob> job, const int rows_per_block) {
  using R = Row<Index, Prob>;
  constexpr int kLongest = kWarpBytes / sizeof(typename R::Key);
  __shared__ typename R::Key keys[kWarps][kLongest];
  __shared__ unsigned hubs[kWarps];
  // Each warp takes an equal share of the block's rows, one to a lane.
  const int warp = threadIdx.x / kWarpSize, rows_per_warp = rows_per_block / kWarps;
  const auto row_at = [&](int owner, int lane) {
    const int64_t index =
        int64_t(blockIdx.x) * rows_per_block + owner * rows_per_warp + lane;
    return R{job, index, lane < rows_per_warp ? span_of(job.rows, index) : Span{0, 0}};
  };

  const R own = row_at(warp, Warp::rank());
  const int64_t size = own.span.size;
  const unsigned long_rows = __ballot_sync(kAllLanes, size > kLongestThreadRow);
  const unsigned own_hubs = __ballot_sync(kAllLanes, size > kLongest);
  if (Warp::rank() == 0) hubs[warp] = own_hubs;
  const bool has_hub = __syncthreads_or(own_hubs != 0);

  if (1 < size && size <= kLongestThreadRow) select_by_thread(own);
  for (unsigned todo = long_rows & ~own_hubs; todo; todo &= todo - 1)
    select_by_warp(row_at(warp, __ffs(todo) - 1), keys[warp]);
  if (!has_hub) return;
  for (int owner = 0; owner < kWarps; ++owner)
    for (unsigned todo = hubs[owner]; todo; todo &= todo - 1)
      select_by_block(row_at(owner, __ffs(todo) - 1));
}

}  // namespace

template <typename Index, typename Prob>
void run(const Selection<Index, Prob>& job) {
  const Rows<Index>& rows = job.rows;
  const Launcher launch(rows.device);
  launch.fill(job.keep, rows.num_entries);
  // A row to a thread on sparse graphs, down to a row to a warp on dense ones.
  int rows_per_block = kThreads;
  while (rows_per_block > kWarps &&
         rows.num_entries * rows_per_block > rows.num_rows * 2048)
    rows_per_block /= 2;
  launch(select_kernel<Index, Prob>, rows.num_rows, rows_per_block, job,
         rows_per_block);
}

BLS_INSTANTIATE_SELECTION(int32_t)
BLS_INSTANTIATE_SELECTION(int64_t)

}  // namespace bls
