#include "tiles.h"

#include "storage.h"

namespace bls {
namespace {

constexpr int kTile = 4;  // vectors

// The vectors [first, first + Count) of each row, with their sums in registers.
template <Reading Of, typename S, int Count>
void read_tile(const Batch batch, const Features<typename S::Real> job, int64_t first) {
  using V = typename S::V;
  constexpr bool kDots =
      Of == Reading::kWeightedAndDot || Of == Reading::kDot || Of == Reading::kAdditive;
  constexpr bool kSums = Of != Reading::kDot && Of != Reading::kAdditive;
  constexpr bool kOwn = kDots || Of == Reading::kGated;
  // A narrow tile alternates between sums, to hide the latency of an addition.
  constexpr int kChains = kSums && Count == 1 ? 4 : 1;
  const typename S::Tail tail(
      std::min(job.x.width - first * S::kLanes, int64_t(Count) * S::kLanes));
  const auto read = [&](const char* row, int v, const char* end) {
    return v < Count - 1 ? S::read(row + v * S::kStep)
                         : tail.read(row + v * S::kStep, end);
  };
  const char* x = job.x.data + first * S::kStep;
  const int64_t stride = job.x.stride;
  const bool is_cached = batch.node;
  // A row that does not start with a cache line reaches into one more.
  const int ahead = ((uintptr_t(x) | stride) % 64 ? Count * S::kStep - 1 : 0);
  V att[Count];
  if constexpr (Of == Reading::kAdditive)
    for (int v = 0; v < Count; ++v) att[v] = load<V>(job.att + (first + v) * S::kLanes);

  for (int s = 0; s < batch.count; ++s) {
    V sums[kChains][Count] = {}, own[Count];
    char* state = kSums
                      ? job.sums + batch.place[s] * job.state_bytes + first * sizeof(V)
                      : nullptr;
    const int later = std::min(s + 3, batch.count - 1);
    if (kSums && is_cached)
      prefetch(job.sums + batch.place[later] * job.state_bytes + first * sizeof(V),
               Count * sizeof(V));
    if (kOwn && is_cached)
      prefetch(job.own.template row<char>(batch.row[later]) + first * S::kStep,
               Count * S::kStep);
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) {
      if constexpr (kSums) sums[0][v] = load<V>(state + v * sizeof(V));
      if (Of == Reading::kWeighted && job.decay) sums[0][v] *= job.decay[s];
      if constexpr (kOwn)
        own[v] = read(job.own.template row<char>(batch.row[s]) + first * S::kStep, v,
                      job.own.end);
    }
    const auto add = [&](int64_t i, V(&sum)[Count]) __attribute__((always_inline)) {
      if (!is_cached) {
        const char* next = x + batch.col[i + Batch::kLookAhead] * stride;
        prefetch(next, Count * S::kStep);
        __builtin_prefetch(next + ahead);
      }
      const char* row = x + batch.col[i] * stride;
      V dot = kDots && first ? load<V>(job.lanes + i * S::kLanes) : V{};
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) {
        const V value = read(row, v, job.x.end);
        if constexpr (Of == Reading::kSum)
          sum[v] += value;
        else if constexpr (Of == Reading::kGated)
          sum[v] +=
              (value + own[v] > 0 ? splat<V>(1) : splat<V>(job.slope)) * job.weight[i];
        else if constexpr (kSums)
          sum[v] += value * job.weight[i];
        if constexpr (Of == Reading::kAdditive)
          dot += leaky_relu(value + own[v], job.slope) * att[v];
        else if constexpr (kDots)
          dot += value * own[v];
      }
      if constexpr (kDots) store(job.lanes + i * S::kLanes, dot);
    };
    int64_t i = batch.offset[s];
    const int64_t end = batch.offset[s + 1];
    if constexpr (kChains > 1) {
      for (; is_cached && i + kChains <= end; i += kChains)
#pragma GCC unroll 4
        for (int chain = 0; chain < kChains; ++chain) add(i + chain, sums[chain]);
      sums[0][0] += sums[1][0] + (sums[2][0] + sums[3][0]);
    }
    for (; i < end; ++i) add(i, sums[0]);
    if constexpr (kSums)
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) store(state + v * sizeof(V), sums[0][v]);
  }
}

template <Reading Of, typename S>
void read_tiles(const Batch& batch, const Features<typename S::Real>& job) {
  // float64 is for checking results, so it does without the faster shapes.
  constexpr int kMost = S::kBytes == 8 ? 1 : kTile;
  const int64_t vectors = (job.x.width + S::kLanes - 1) / S::kLanes;
  for (int64_t first = 0; first < vectors; first += kMost) {
    const int64_t left = vectors - first;
    if (left >= kMost)
      read_tile<Of, S, kMost>(batch, job, first);
    else if (left == 3)
      read_tile<Of, S, std::min(kMost, 3)>(batch, job, first);
    else if (left == 2)
      read_tile<Of, S, std::min(kMost, 2)>(batch, job, first);
    else
      read_tile<Of, S, 1>(batch, job, first);
  }
}

}  // namespace

template <typename Real>
void read_features(Reading reading, const Batch& batch, const Features<Real>& job) {
  with_storage<Real>(job.x.type, [&]<typename S>(S) {
    using enum Reading;
    static constexpr decltype(&read_tiles<kSum, S>) kLoops[] = {
        read_tiles<kSum, S>, read_tiles<kWeighted, S>, read_tiles<kWeightedAndDot, S>,
        read_tiles<kDot, S>, read_tiles<kAdditive, S>, read_tiles<kGated, S>};
    kLoops[int(reading)](batch, job);
  });
  if (!job.dots) return;
  constexpr int kWidth = kLanes<Real>;
  std::fill_n(job.lanes + batch.size * kWidth, kWidth * kWidth, 0);
  for (int i = 0; i < batch.size; i += kWidth)
    store(job.dots + i, sum_each<Vector<Real>>(job.lanes + i * kWidth));
}

template void read_features(Reading, const Batch&, const Features<float>&);
template void read_features(Reading, const Batch&, const Features<double>&);

}  // namespace bls
