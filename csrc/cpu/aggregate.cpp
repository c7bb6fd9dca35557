// Sums over the kept neighbours of each row, accumulated in registers.
#include <vector>

#include "kept.h"

namespace bls {
namespace {

// Up to eight vectors of a feature row. A head whose width is no multiple of the
// vector ends in one that overlaps the one before: no masks, no scalar tail.
struct Tile {
  static constexpr int kVectors = 8;
  int size = 0;
  int64_t offset[kVectors], head[kVectors];
};

std::vector<Tile> make_tiles(int64_t heads, int64_t channels, int lanes) {
  std::vector<Tile> tiles;
  for (int64_t head = 0; head < heads; ++head)
    for (int64_t c = 0; c < channels; c += lanes) {
      if (tiles.empty() || tiles.back().size == Tile::kVectors) tiles.emplace_back();
      Tile& tile = tiles.back();
      for (int v = tile.size; v < Tile::kVectors; ++v) {  // Spare ones repeat it.
        tile.offset[v] = head * channels + std::min(c, channels - lanes);
        tile.head[v] = head;
      }
      ++tile.size;
    }
  return tiles;
}

enum class Term { kOneHead, kManyHeads, kGated };

template <Term kTerm, int Lanes, int Vectors, typename T>
void sum_tile(const Aggregation<T>& job, const Kept& kept, const T* weight, const Tile& tile) {
  using V = Vector<T, Lanes>;
  const int64_t heads = job.heads, width = heads * job.channels;
  const int32_t* col = kept.col;
  const T* x[Vectors];
  for (int v = 0; v < Vectors; ++v) x[v] = job.x + tile.offset[v];

  for (int r = 0; r < kept.num_rows; ++r) {
    const int64_t row = kept.first_row + r;
    V sum[Vectors] = {};
    for (int64_t i = kept.offset[r], end = kept.offset[r + 1]; i < end; ++i) {
      const int64_t source = col[i] * width;
      prefetch(x[0] + col[i + Kept::kLookAhead] * width, Lanes * Vectors);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        V value = load<V>(x[v] + source);
        if constexpr (kTerm == Term::kGated)
          value = value + load<V>(job.gate + row * width + tile.offset[v]) > 0
                      ? splat<V>(1) : splat<V>(job.slope);
        sum[v] += value * weight[kTerm == Term::kOneHead ? i : i * heads + tile.head[v]];
      }
    }
    const T scale = job.row_scale ? job.row_scale[row] : 1;
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) store(job.out + row * width + tile.offset[v], sum[v] * scale);
  }
}

template <typename T>
const T* gather_weights(const Aggregation<T>& job, const Kept& kept, Scratch<T>& scratch) {
  const int64_t heads = job.heads;
  T* __restrict weight = scratch.reserve(kept.size * heads);
  if (job.weight)
    gather_rows(job.weight, kept.slot, kept.size, heads, weight);
  else
    std::fill_n(weight, kept.size * heads, 1);
  if (job.col_scale)
    for (int64_t head = 0; head < heads; ++head)
      for (int i = 0; i < kept.size; ++i) weight[i * heads + head] *= job.col_scale[kept.col[i]];
  return weight;
}

template <Term kTerm, typename T>
void aggregate(const Aggregation<T>& job) {
  with_lanes<T>(job.channels, [&](auto lanes) {
    constexpr int kWidth = decltype(lanes)::value;
    const std::vector<Tile> tiles = make_tiles(job.heads, job.channels, kWidth);
    const int64_t cost = 1 + job.heads * job.channels / 16;
    parallel_kept<T>(job.edges, cost, [&](const Kept& kept, Scratch<T>& scratch) {
      const T* weight = gather_weights(job, kept, scratch);
      for (const Tile& tile : tiles) {
        if (tile.size > 4) sum_tile<kTerm, kWidth, 8>(job, kept, weight, tile);
        else if (tile.size > 2) sum_tile<kTerm, kWidth, 4>(job, kept, weight, tile);
        else sum_tile<kTerm, kWidth, 2>(job, kept, weight, tile);
      }
    });
  });
}

}  // namespace

template <typename T>
void run(const Aggregation<T>& job) {
  if (job.gate) aggregate<Term::kGated>(job);
  else if (job.heads > 1) aggregate<Term::kManyHeads>(job);
  else aggregate<Term::kOneHead>(job);
}

template <typename T>
void run(const RowSum<T>& job) {
  const int64_t heads = job.heads;
  parallel_kept<T>(job.edges, heads, [&](const Kept& kept, Scratch<T>& scratch) {
    T* out = job.out + kept.first_row * heads;
    if (!job.value) {
      for (int r = 0; r < kept.num_rows; ++r) out[r] = kept.offset[r + 1] - kept.offset[r];
      return;
    }
    T* value = scratch.reserve(kept.size * heads);
    gather_rows(job.value, kept.slot, kept.size, heads, value);
    for (int r = 0; r < kept.num_rows; ++r)
      for (int64_t head = 0; head < heads; ++head) {
        T sum = 0;
        for (int i = kept.offset[r]; i < kept.offset[r + 1]; ++i) sum += value[i * heads + head];
        out[r * heads + head] = sum;
      }
  });
}

BLS_INSTANTIATE(Aggregation)
BLS_INSTANTIATE(RowSum)

}  // namespace bls
