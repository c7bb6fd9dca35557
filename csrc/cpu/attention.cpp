// Per-edge scores and their softmax, on the kept edges only.
#include <cmath>

#include "schedule.h"

namespace bls {
namespace {

template <typename V, typename T>
BLS_INLINE V leaky_relu(V value, T slope) {
  return value > 0 ? value : value * slope;
}

template <bool Additive, int Lanes, typename T>
void score_batch(const Scoring<T> job, const Kept& kept) {
  using V = Vector<T, Lanes>;
  constexpr int kGroup = 4;  // edges that share each load of the target
  const int64_t heads = job.heads, channels = job.channels, width = heads * channels;
  // The last vector of a head ends with it, and skips lanes already counted.
  const int64_t last = channels - Lanes;
  const auto fresh = iota<V>() >= T((Lanes - channels % Lanes) % Lanes);

  for (int r = 0; r < kept.num_rows; ++r) {
    const T* target = job.target + kept.row[r] * width;
    for (int i = kept.offset[r], end = kept.offset[r + 1]; i < end; i += kGroup) {
      const T* source[kGroup];
      T* out[kGroup];
#pragma GCC unroll 4
      for (int g = 0; g < kGroup; ++g) {
        const int edge = std::min(i + g, end - 1);
        source[g] = job.source + kept.col[edge] * width;
        out[g] = job.out + kept.slot[edge] * heads;
        prefetch(job.source + kept.col[edge + Kept::kLookAhead] * width, width);
      }
      const auto term = [&](int g, int64_t c) {
        const V a = load<V>(source[g] + c), b = load<V>(target + c);
        if constexpr (Additive)
          return leaky_relu(a + b, job.slope) * load<V>(job.att + c);
        else
          return a * b;
      };
      for (int64_t head = 0, base = 0; head < heads; ++head, base += channels) {
        V sum[kGroup];
#pragma GCC unroll 4
        for (int g = 0; g < kGroup; ++g) sum[g] = fresh ? term(g, base + last) : V{};
        for (int64_t c = 0; c < last; c += Lanes)
#pragma GCC unroll 4
          for (int g = 0; g < kGroup; ++g) sum[g] += term(g, base + c);
#pragma GCC unroll 4
        for (int g = 0; g < kGroup; ++g) out[g][head] = reduce(sum[g], kAdd);
      }
    }
  }
}

// exp of non-positive values, in place. Overruns by up to a vector.
void exponentiate(float* values, int64_t size) {
  using V = Vector<float>;
  using Bits = Vector<uint32_t>;
  constexpr float kRound = 0x1.8p23f;  // Adding it leaves an integer in the low bits.
  for (int64_t i = 0; i < size; i += kSize<V>) {
    const V x = load<V>(values + i);
    const V shifted = x * 1.44269504f + kRound, n = shifted - kRound;
    const V r = x - n * 0.693359375f + n * 2.12194440e-4f;  // x - n ln 2
    V series = splat<V>(1.f / 5040);
    for (float factorial : {720.f, 120.f, 24.f, 6.f, 2.f, 1.f, 1.f})
      series = series * r + 1 / factorial;
    store(values + i, x < -87.f ? V{} : series * V((Bits(shifted) + 127) << 23));
  }
}

void exponentiate(double* values, int64_t size) {
  for (int64_t i = 0; i < size; ++i) values[i] = std::exp(values[i]);
}

// Folds values[from:to] in vectors. Reads up to a vector past `to`.
template <typename T, typename F>
BLS_INLINE T fold(const T* values, int from, int to, T neutral, const F& f) {
  using V = Vector<T>;
  V result = splat<V>(neutral);
  for (int i = from; i < to; i += kSize<V>)
    result = f(result, iota<V>() < T(to - i) ? load<V>(values + i) : splat<V>(neutral));
  return reduce(result, f);
}

// values[i] = f(values[i], per_row(row)) for each row of the batch.
template <typename T, typename PerRow, typename F>
BLS_INLINE void update_rows(const Kept& kept, T* values, const PerRow& per_row,
                            const F& f) {
  using V = Vector<T>;
  // All rows are read first, and no vector is loaded across a pending store.
  T operand[Batch::kRows];
  for (int r = 0; r < kept.num_rows; ++r)
    operand[r] = per_row(r, kept.offset[r], kept.offset[r + 1]);
  T* __restrict spread = values + kept.size + kSize<V>;
  for (int r = 0; r < kept.num_rows; ++r) {
    int i = kept.offset[r];
    do store(spread + i, splat<V>(operand[r]));
    while ((i += kSize<V>) < kept.offset[r + 1]);
  }
  for (int i = 0; i < kept.size; ++i) values[i] = f(values[i], spread[i]);
}

template <typename T>
void softmax_head(const Softmax<T> job, const Kept kept, int64_t head,
                  Scratch<T>& scratch) {
  const int64_t heads = job.heads, size = kept.size, stride = 2 * (size + kLanes<T>);
  T* __restrict z = scratch.reserve(2 * stride);
  T* __restrict y = z + stride;
  const auto at_slot = [&](auto* data, int i) -> auto& {
    return data[kept.slot[i] * heads + head];
  };
  const auto sum_of = [&](const T* values) {
    return [=](int, int from, int to) { return fold(values, from, to, T(0), kAdd); };
  };

  std::fill_n(z, size + kLanes<T>, 0);
  if (job.source)
    for (int i = 0; i < size; ++i) z[i] = job.source[kept.col[i] * heads + head];
  if (job.target)
    update_rows(
        kept, z,
        [&](int r, int, int) { return job.target[kept.row[r] * heads + head]; }, kAdd);
  if (job.edge)
    for (int i = 0; i < size; ++i) z[i] += at_slot(job.edge, i);

  if (job.grad) {
    for (int i = 0; i < size; ++i) y[i] = at_slot(job.alpha, i) * at_slot(job.grad, i);
    update_rows(kept, y, sum_of(y), [](T, T sum) { return sum; });
    for (int i = 0; i < size; ++i) z[i] = z[i] > 0 ? 1 : job.slope;
    for (int i = 0; i < size; ++i)
      z[i] *= at_slot(job.alpha, i) * (at_slot(job.grad, i) - y[i]);
  } else {
    for (int i = 0; i < size; ++i) z[i] *= z[i] > 0 ? 1 : job.slope;
    update_rows(
        kept, z,
        [&](int, int from, int to) { return -fold(z, from, to, T(-INFINITY), kMax); },
        kAdd);
    exponentiate(z, size);
    update_rows(kept, z, sum_of(z), [](T value, T sum) { return value / sum; });
  }
  for (int i = 0; i < size; ++i) at_slot(job.out, i) = z[i];
}

}  // namespace

template <typename T>
void run(const Scoring<T>& job) {
  if (job.channels == 0) return;
  with_lanes<T>(job.channels, [&]<int Lanes>(std::integral_constant<int, Lanes>) {
    parallel_gather<T>(job.edges, job.heads * job.channels,
                       [&](const Kept& kept, Scratch<T>&) {
                         job.att ? score_batch<true, Lanes>(job, kept)
                                 : score_batch<false, Lanes>(job, kept);
                       });
  });
}

template <typename T>
void run(const Softmax<T>& job) {
  parallel_kept<T>(job.edges, 2 * job.heads,
                   [&](const Kept& kept, Scratch<T>& scratch) {
                     for (int64_t head = 0; head < job.heads; ++head)
                       softmax_head(job, kept, head, scratch);
                   });
}

BLS_INSTANTIATE(Scoring)
BLS_INSTANTIATE(Softmax)

}  // namespace bls
