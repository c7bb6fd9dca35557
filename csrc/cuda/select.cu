// Eq. 5 and the threshold of each row: a thread for a tiny row, a warp for an
// ordinary one, a block for a hub. One launch serves all three, so the host never
// needs to know the degrees.
#include "rows.cuh"

namespace bls {
namespace {

constexpr int kLongestThreadRow = 8, kUnroll = 4;

__device__ int lane() { return threadIdx.x % kWarpSize; }

template <typename T>
__device__ T warp_sum(T value) {
  return sum_over(kWarpSize, kAllLanes, value);
}

template <typename Real>
struct Row {
  using Key = typename Distance<Real>::Key;
  static constexpr Key kNaN = Distance<Real>::kNaN, kNone = Distance<Real>::kMax;

  const Selection& job;
  int64_t index;
  Span span;

  __device__ int64_t wanted(int64_t degree) const {
    return job.active && !*job.active ? degree : quota(job, degree);
  }

  // The keys of the edges first, first + stride, ..., with all their loads in flight
  // at once. Self loops and edges past the end are kNone, and rank after every other.
  template <int Count>
  __device__ void read(int64_t first, int stride, Key (&keys)[Count]) const {
    const Rows& rows = job.rows;
    int32_t col[Count];
    Real sum[Count] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int64_t edge = first + i * stride;
      const int64_t found = edge < span.size ? rows.col[span.begin + edge] : -1;
      col[i] = in_range(found, rows.num_cols) && !(rows.loops && found == index) ? found
                                                                                 : -1;
    }
#pragma unroll 1
    for (int64_t c = 0; c < job.source.width; ++c) {
      const Real own = job.target.row<Real>(index)[c];
#pragma unroll
      for (int i = 0; i < Count; ++i)
        if (col[i] >= 0) sum[i] += fabs(job.source.row<Real>(col[i])[c] - own);
    }
#pragma unroll
    for (int i = 0; i < Count; ++i)
      keys[i] = col[i] < 0 ? kNone : sum[i] == sum[i] ? bit_cast<Key>(sum[i]) : kNaN;
  }

  // Returns whether it is a neighbour that is kept.
  __device__ bool mark(int64_t edge, Key key, Key threshold) const {
    if (job.keep && edge < span.size)
      job.keep[span.begin + edge] = key <= threshold || key == kNone;
    return key <= threshold;
  }

  __device__ void finish(Key threshold, int64_t kept, int64_t degree) const {
    *job.threshold.row<Real>(index) = bit_cast<Real>(threshold);
    job.degree[index] = kept;
    job.degree[job.rows.num_rows + index] = kept + span.size - degree;
  }
};

// Ranks every edge against every other, in registers.
template <typename R>
__device__ void select_by_thread(const R& row) {
  typename R::Key keys[kLongestThreadRow], threshold = 0;
  row.read(0, 1, keys);
  int degree = 0, kept = 0;
#pragma unroll
  for (int i = 0; i < kLongestThreadRow; ++i) degree += keys[i] != R::kNone;
  const int wanted = row.wanted(degree);
#pragma unroll
  for (int i = 0; i < kLongestThreadRow; ++i) {
    int rank = 0;
#pragma unroll
    for (int j = 0; j < kLongestThreadRow; ++j) rank += keys[j] < keys[i];
    if (rank < wanted && keys[i] > threshold) threshold = keys[i];
  }
  if (wanted == degree) threshold = R::kNaN;
#pragma unroll
  for (int i = 0; i < kLongestThreadRow; ++i) kept += row.mark(i, keys[i], threshold);
  row.finish(threshold, kept, degree);
}

// Finds the threshold one bit at a time. A lane reads back only its own keys.
template <typename R>
__device__ void select_by_warp(const R& row, typename R::Key* keys) {
  using Key = typename R::Key;
  const int size = row.span.size;
  for (int first = lane(); first < size; first += kUnroll * kWarpSize) {
    Key part[kUnroll];
    row.read(first, kWarpSize, part);
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) keys[first + i * kWarpSize] = part[i];
  }
  const auto count_below = [&](Key limit) {
    int count = 0;
#pragma unroll 4
    for (int i = lane(); i < size; i += kWarpSize) count += keys[i] < limit;
    return warp_sum(count);
  };

  const int degree = count_below(R::kNone), wanted = row.wanted(degree);
  Key threshold = wanted < degree ? 0 : R::kNaN;
  for (Key bit = Key(1) << (8 * sizeof(Key) - 2); bit && wanted < degree; bit >>= 1)
    if (count_below(threshold | bit) < wanted) threshold |= bit;
  int kept = 0;
  for (int i = lane(); i < size; i += kWarpSize)
    kept += row.mark(i, keys[i], threshold);
  kept = warp_sum(kept);
  if (lane() == 0) row.finish(threshold, kept, degree);
}

// Finds the threshold one byte at a time, from histograms. A hub's keys fit
// nowhere, so each pass computes them again.
template <typename R>
__device__ void select_by_block(const R& row) {
  using Key = typename R::Key;
  using Count = unsigned long long;
  constexpr int kDigits = 256, kFirstShift = 8 * sizeof(Key) - 8;
  static_assert(kDigits == kThreads);
  __shared__ Count histogram[kDigits];
  const auto each_key = [&](auto visit) {
    for (int64_t first = threadIdx.x; first < row.span.size;
         first += kUnroll * kThreads) {
      Key keys[kUnroll];
      row.read(first, kThreads, keys);
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) visit(first + i * kThreads, keys[i]);
    }
  };

  Key threshold = 0;
  int64_t degree = 0, wanted = 0, below = 0, kept = 0;
  for (int shift = kFirstShift; shift >= 0; shift -= 8) {
    histogram[threadIdx.x] = 0;
    __syncthreads();  // The histogram is clear.
    // Counting runs of one digit keeps mass ties from queueing at one counter.
    int digit = 0;
    Count run = 0;
    each_key([&](int64_t, Key key) {
      const Key next = (key ^ threshold) >> shift;
      if (next >= kDigits || key == R::kNone) return;
      if (next != digit && run) atomicAdd(&histogram[digit], run), run = 0;
      digit = next, ++run;
    });
    if (run) atomicAdd(&histogram[digit], run);
    __syncthreads();  // The histogram is complete.
    if (shift == kFirstShift) {
      for (digit = 0; digit < kDigits; ++digit) degree += histogram[digit];
      wanted = row.wanted(degree);
    }
    for (digit = 0; digit < kDigits - 1 && below + int64_t(histogram[digit]) < wanted;
         ++digit)
      below += histogram[digit];
    threshold |= Key(digit) << shift;
    kept = below + histogram[digit];
    __syncthreads();  // The histogram has been read.
    if (wanted == degree) {
      threshold = R::kNaN, kept = degree;
      break;
    }
  }
  if (row.job.keep)
    each_key([&](int64_t edge, Key key) { row.mark(edge, key, threshold); });
  if (threadIdx.x == 0) row.finish(threshold, kept, degree);
}

// A warp takes the rows whose keys fit in WarpBytes of shared memory.
template <typename Real, int WarpBytes>
__global__ void __launch_bounds__(kThreads, 1)
    select_kernel(const Selection job, const int rows_per_block) {
  using R = Row<Real>;
  constexpr int kLongest = WarpBytes / sizeof(typename R::Key);
  static_assert(kLongest % (kUnroll * kWarpSize) == 0);
  __shared__ typename R::Key keys[kWarps][kLongest];
  __shared__ unsigned hubs[kWarps];
  // Each warp takes an equal share of the block's rows, one to a lane.
  const int warp = threadIdx.x / kWarpSize, rows_per_warp = rows_per_block / kWarps;
  const auto row_at = [&](int owner, int place) {
    const int64_t index = place < rows_per_warp ? int64_t(blockIdx.x) * rows_per_block +
                                                      owner * rows_per_warp + place
                                                : job.rows.num_rows;
    return R{job, index, span_of(job.rows, index)};
  };

  const R own = row_at(warp, lane());
  const int64_t size = own.span.size;
  const unsigned long_rows = __ballot_sync(kAllLanes, size > kLongestThreadRow);
  const unsigned own_hubs = __ballot_sync(kAllLanes, size > kLongest);
  if (lane() == 0) hubs[warp] = own_hubs;
  const bool has_hub = __syncthreads_or(own_hubs != 0);

  if (own.index < job.rows.num_rows && size <= kLongestThreadRow) select_by_thread(own);
  for (unsigned todo = long_rows & ~own_hubs; todo; todo &= todo - 1)
    select_by_warp(row_at(warp, __ffs(todo) - 1), keys[warp]);
  if (!has_hub) return;
  for (int owner = 0; owner < kWarps; ++owner)
    for (unsigned todo = hubs[owner]; todo; todo &= todo - 1)
      select_by_block(row_at(owner, __ffs(todo) - 1));
}

}  // namespace

void run(const Selection& job) {
  const Rows& rows = job.rows;
  // A row to a thread on sparse graphs, down to a row to a warp on dense ones.
  int rows_per_block = kThreads;
  while (rows_per_block > kWarps &&
         rows.num_entries * rows_per_block > rows.num_rows * 2048)
    rows_per_block /= 2;
  with_real(job.source.type, [&](auto real) {
    using Real = decltype(real);
    const bool is_sparse = rows.num_entries <= 32 * rows.num_rows;
    Launcher(rows.device)(
        is_sparse ? select_kernel<Real, 1024> : select_kernel<Real, 4096>,
        rows.num_rows, rows_per_block, job, rows_per_block);
  });
}

}  // namespace bls
