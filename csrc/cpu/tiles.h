// Cutting a feature row of any width into pieces that fit in registers.
#pragma once

#include <vector>

#include "kept.h"

namespace bls {

// Up to eight vectors of a feature row. A head whose width is no multiple of the
// vector ends in one that overlaps the one before: no masks, no scalar tail.
struct Tile {
  static constexpr int kVectors = 8;
  int size = 0;
  int64_t offsets[kVectors], head[kVectors];

  int padded_size() const { return size > 4 ? 8 : size > 2 ? 4 : size; }
};

inline std::vector<Tile> make_tiles(int64_t heads, int64_t channels, int lanes) {
  std::vector<Tile> tiles;
  for (int64_t head = 0; head < heads; ++head)
    for (int64_t c = 0; c < channels; c += lanes) {
      if (tiles.empty() || tiles.back().size == Tile::kVectors) tiles.emplace_back();
      Tile& tile = tiles.back();
      for (int v = tile.size; v < Tile::kVectors; ++v) {  // Spare ones repeat it.
        tile.offsets[v] = head * channels + std::min(c, channels - lanes);
        tile.head[v] = head;
      }
      ++tile.size;
    }
  return tiles;
}

// kRun is the usual case: one head's vectors, back to back.
enum class Kind { kRun, kAny, kGated };

template <Kind Of, int Lanes, int Vectors>
struct TileShape : Tile {
  static constexpr Kind kKind = Of;
  static constexpr int kLanes = Lanes, kCount = Vectors;

  BLS_INLINE int64_t offset(int v) const {
    return Of == Kind::kRun ? offsets[0] + v * Lanes : offsets[v];
  }
  BLS_INLINE int64_t head_of(int v) const { return head[Of == Kind::kRun ? 0 : v]; }
};

// Calls body(shape) with the tile's size and kind as constants.
template <int Lanes, int Vectors = Tile::kVectors, typename Body>
void with_shape(const Tile& tile, bool gated, const Body& body) {
  if constexpr (Vectors > 1)
    if (tile.padded_size() < Vectors)
      return with_shape<Lanes, Vectors / 2>(tile, gated, body);
  const bool is_run =
      tile.head[0] == tile.head[Vectors - 1] &&
      tile.offsets[Vectors - 1] == tile.offsets[0] + (Vectors - 1) * Lanes;
  if (gated)
    body(TileShape<Kind::kGated, Lanes, Vectors>{tile});
  else if (is_run)
    body(TileShape<Kind::kRun, Lanes, Vectors>{tile});
  else
    body(TileShape<Kind::kAny, Lanes, Vectors>{tile});
}

template <typename V, typename T>
BLS_INLINE V leaky_slope(V z, T slope) {
  return z > 0 ? splat<V>(1) : splat<V>(slope);
}

// weight[slot] * col_scale[col] of each kept entry and head.
template <typename T>
const T* gather_weights(const Aggregation<T>& job, const Kept& kept,
                        Scratch<T>& scratch) {
  const int64_t heads = job.heads;
  T* __restrict weight = scratch.reserve(kept.size * heads);
  if (job.weight)
    gather_rows(job.weight, kept.slot, kept.size, heads, weight);
  else
    std::fill_n(weight, kept.size * heads, 1);
  if (job.col_scale)
    for (int64_t head = 0; head < heads; ++head)
      for (int i = 0; i < kept.size; ++i)
        weight[i * heads + head] *= job.col_scale[kept.col[i]];
  return weight;
}

}  // namespace bls
