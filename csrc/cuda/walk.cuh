// Visiting the kept entries of every row with a team of threads, without atomics.
//
// A team is `lanes` threads across the features, so that loads coalesce, times
// `ways` across the entries. Short and narrow rows get small teams, several to a
// warp. A hub is cut at every multiple of kPiece entries, and each piece gets a team
// of its own, in any block. A second launch merges their states in order. So the
// host never needs to know the degrees.
//
// A visitor has a State of Real numbers that starts at zero, and the methods
// visit(state, place, entry), merge(state, other) and finish(state, place).
#pragma once

#include "features.cuh"
#include "rows.cuh"

namespace bls {

constexpr int64_t kPiece = 1024;

struct Teams {
  int64_t first, last;  // rows
  int heads, channels;
  int lanes, ways, tiles;  // A team takes one tile of one head.
  int64_t chunks;          // of kPiece entries; none if no row can be longer
  void* states;            // [chunks, 2, heads * tiles, lanes]

  BLS_ANY_DEVICE int size() const { return lanes * ways; }
  BLS_ANY_DEVICE int slices() const { return heads * tiles; }
};

// What one thread works on.
struct Place {
  int64_t unit, row;
  int slice, head, lane, way;
  int lanes, channels;
  int channel;  // the first of its own, within the head

  __device__ explicit Place(const Teams& teams)
      : lanes(teams.lanes), channels(teams.channels) {
    const int64_t team = (int64_t(blockIdx.x) * kThreads + threadIdx.x) / teams.size();
    row = unit = team / teams.slices(), slice = team % teams.slices();
    head = slice / teams.tiles;
    lane = threadIdx.x % lanes, way = threadIdx.x % teams.size() / lanes;
    channel = (slice % teams.tiles * lanes + lane) * kPack;
  }

  __device__ static unsigned mask_of(int size) {
    return kAllLanes >> (kWarpSize - size) << (threadIdx.x % kWarpSize & -size);
  }

  __device__ bool is_leader() const { return channel == 0; }

  template <typename Real>
  __device__ Pack<Real> read(const Matrix& matrix, int64_t index) const {
    return bls::read<Real>(matrix, index, head * channels + channel,
                           channels - channel);
  }

  template <typename Real>
  __device__ void write(const Matrix& matrix, int64_t index,
                        const Pack<Real>& pack) const {
    bls::write(matrix, index, head * channels + channel, channels - channel, pack);
  }

  // The sum of term(a[c], b[c], c) over the whole head, which all lanes receive.
  template <typename Real, typename Term>
  __device__ Real sum(const Matrix& a, int64_t row_a, const Matrix& b, int64_t row_b,
                      const Term& term) const {
    Real total = 0;
#pragma unroll 1
    for (int c = lane * kPack; c < channels; c += lanes * kPack) {
      const int first = head * channels + c;
      const Pack<Real> x = bls::read<Real>(a, row_a, first, channels - c);
      const Pack<Real> y = bls::read<Real>(b, row_b, first, channels - c);
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        if (c + i < channels) total += term(x[i], y[i], first + i);
    }
    return sum_over(lanes, mask_of(lanes), total);
  }

  template <typename Real>
  __device__ Real dot(const Matrix& a, int64_t row_a, const Matrix& b,
                      int64_t row_b) const {
    return sum<Real>(a, row_a, b, row_b, [](Real x, Real y, int) { return x * y; });
  }
};

template <typename T, int Size>
struct Numbers {
  using Real = T;
  static constexpr int kSize = Size;
  T values[Size];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }

  __device__ void add(const Numbers& other) {
#pragma unroll
    for (int i = 0; i < Size; ++i) values[i] += other[i];
  }

  __device__ Pack<T> pack(int first, T factor = 1) const {
    Pack<T> result;
#pragma unroll
    for (int i = 0; i < kPack; ++i) result[i] = values[first + i] * factor;
    return result;
  }
};

// The hub that holds this entry and an earlier one, or -1.
__device__ inline int64_t hub_across(const Rows& rows, const Teams& teams,
                                     int64_t entry) {
  int64_t low = teams.first, high = teams.last;
  while (high - low > 1) {
    const int64_t middle = (low + high) / 2;
    (rows.ptr[middle] <= entry ? low : high) = middle;
  }
  const Span span = span_of(rows, low);
  const bool crosses = span.begin < entry && entry < span.begin + span.size;
  return crosses && span.size > kPiece ? low : -1;
}

// A chunk holds at most the end of one hub and, on its second side, the start of one.
template <typename State>
__device__ State& piece_state(const Teams& teams, const Place& at, int64_t chunk,
                              int side) {
  const int64_t team = (2 * chunk + side) * teams.slices() + at.slice;
  return static_cast<State*>(teams.states)[team * teams.lanes + at.lane];
}

// How many blocks a multiprocessor must have registers for: as many as spill none.
template <typename Visitor>
constexpr int kBlocks = sizeof(typename Visitor::State) <= 16   ? 4
                        : sizeof(typename Visitor::State) <= 32 ? 3
                                                                : 2;

// The first units are the rows, and the others the chunks.
template <typename Visitor>
__global__ void __launch_bounds__(kThreads, kBlocks<Visitor>)
    visit_rows(const Visitor visitor, const Teams teams) {
  using State = typename Visitor::State;
  const Edges& edges = visitor.job.edges;
  Place at(teams);
  const int64_t chunk = at.unit - (teams.last - teams.first);
  if (chunk >= teams.chunks) return;
  const bool is_start = chunk < 0;
  at.row = is_start ? teams.first + at.unit : hub_across(edges, teams, chunk * kPiece);
  if (at.row < 0) return;
  const Span span = span_of(edges, at.row);
  const int64_t begin = is_start ? span.begin : chunk * kPiece;
  int64_t end = span.begin + span.size;
  if (const int64_t cut = (begin / kPiece + 1) * kPiece;
      span.size > kPiece && cut < end)
    end = cut;

  State state = {};
  const bool adds = is_start && edges.added && at.row < edges.num_cols;
  const Entry loop{int32_t(at.row), int32_t(edges.num_entries + at.row), true};
#pragma unroll 1
  for (int64_t e = begin - adds + at.way; e < end; e += teams.ways)
    if (const Entry entry = e < begin ? loop : entry_at(edges, at.row, e); entry.counts)
      visitor.visit(state, at, entry);
  for (int step = teams.lanes; step < teams.size(); step *= 2) {
    State other;
#pragma unroll
    for (int i = 0; i < State::kSize; ++i)
      other[i] = __shfl_xor_sync(Place::mask_of(teams.size()), state[i], step);
    visitor.merge(state, other);
  }
  if (at.way > 0) return;
  if (span.size > kPiece)
    piece_state<State>(teams, at, begin / kPiece, is_start) = state;
  else
    visitor.finish(state, at);
}

// Each unit finishes the hub that starts in its chunk.
template <typename Visitor>
__global__ void __launch_bounds__(kThreads, 1)
    merge_hubs(const Visitor visitor, const Teams teams) {
  using State = typename Visitor::State;
  Place at(teams);
  if (at.unit >= teams.chunks) return;
  at.row = hub_across(visitor.job.edges, teams, (at.unit + 1) * kPiece);
  if (at.row < 0) return;
  const Span span = span_of(visitor.job.edges, at.row);
  if (span.begin / kPiece != at.unit) return;
  State state = piece_state<State>(teams, at, at.unit, 1);
#pragma unroll 1
  for (int64_t chunk = at.unit + 1; chunk * kPiece < span.begin + span.size; ++chunk)
    visitor.merge(state, piece_state<State>(teams, at, chunk, 0));
  visitor.finish(state, at);
}

inline Teams teams_for(int64_t first, int64_t last, int64_t heads, int64_t channels) {
  require(heads * channels < INT32_MAX / 2, "too many features");
  Teams teams{first, last, int(heads), int(channels), 1, 1, 1, 0, nullptr};
  while (teams.lanes * kPack < channels && teams.lanes < kWarpSize) teams.lanes *= 2;
  teams.tiles = (channels + teams.lanes * kPack - 1) / (teams.lanes * kPack);
  return teams;
}

template <typename Visitor>
void walk(const Visitor& visitor, Teams teams) {
  const Edges& edges = visitor.job.edges;
  if (teams.first == teams.last || teams.channels == 0) return;
  // A further way needs a few entries of the average row.
  while (teams.size() < kWarpSize &&
         edges.num_entries >= 8 * teams.ways * edges.num_rows)
    teams.ways *= 2;
  std::shared_ptr<void> memory;
  if (edges.num_entries > kPiece) {
    teams.chunks = (edges.num_entries + kPiece - 1) / kPiece;
    memory = device_memory(edges, 2 * teams.chunks * teams.slices() * teams.lanes *
                                      sizeof(typename Visitor::State));
    teams.states = memory.get();
  }
  const Launcher launch(edges.device);
  launch(visit_rows<Visitor>,
         (teams.last - teams.first + teams.chunks) * teams.slices(),
         kThreads / teams.size(), visitor, teams);
  teams.ways = 1;
  launch(merge_hubs<Visitor>, teams.chunks * teams.slices(), kThreads / teams.size(),
         visitor, teams);
}

}  // namespace bls
