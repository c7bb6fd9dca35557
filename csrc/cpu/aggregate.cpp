// Sums over the kept neighbours of each row, accumulated in registers.
#include "schedule.h"
#include "tiles.h"

namespace bls {
namespace {

template <typename T, typename Shape>
void sum_tile(const Aggregation<T> job, const Kept kept, const T* weight,
              const Shape tile) {
  using V = Vector<T, Shape::kLanes>;
  const int64_t heads = job.heads, width = heads * job.channels;
  for (int r = 0; r < kept.num_rows; ++r) {
    const int64_t row = kept.row[r];
    V sum[Shape::kCount] = {};
    for (int64_t i = kept.offset[r], end = kept.offset[r + 1]; i < end; ++i) {
      const T* x = job.x + kept.col[i] * width;
      prefetch(job.x + kept.col[i + Kept::kLookAhead] * width + tile.offset(0),
               Shape::kLanes * Shape::kCount);
#pragma GCC unroll 8
      for (int v = 0; v < Shape::kCount; ++v) {
        V value = load<V>(x + tile.offset(v));
        if constexpr (Shape::kKind == Kind::kGated)
          value = leaky_slope(value + load<V>(job.gate + row * width + tile.offset(v)),
                              job.slope);
        sum[v] += value * weight[i * heads + tile.head_of(v)];
      }
    }
    const T scale = job.row_scale ? job.row_scale[row] : 1;
#pragma GCC unroll 8
    for (int v = 0; v < Shape::kCount; ++v)
      store(job.out + row * width + tile.offset(v), sum[v] * scale);
  }
}

}  // namespace

template <typename T>
void run(const Aggregation<T>& job) {
  with_lanes<T>(job.channels, [&]<int Lanes>(std::integral_constant<int, Lanes>) {
    const std::vector<Tile> tiles = make_tiles(job.heads, job.channels, Lanes);
    parallel_gather<T>(job.edges, job.heads * job.channels,
                       [&](const Kept& kept, Scratch<T>& scratch) {
                         const T* weight = gather_weights(job, kept, scratch);
                         for (const Tile& tile : tiles)
                           with_shape<Lanes>(tile, job.gate, [&](const auto& shape) {
                             sum_tile(job, kept, weight, shape);
                           });
                       });
  });
}

template <typename T>
void run(const RowSum<T>& job) {
  const int64_t heads = job.heads;
  parallel_kept<T>(job.edges, heads, [&](const Kept& kept, Scratch<T>& scratch) {
    T* out = job.out + kept.row[0] * heads;
    if (!job.value) {
      for (int r = 0; r < kept.num_rows; ++r)
        out[r] = kept.offset[r + 1] - kept.offset[r];
      return;
    }
    T* value = scratch.reserve(kept.size * heads);
    gather_rows(job.value, kept.slot, kept.size, heads, value);
    for (int r = 0; r < kept.num_rows; ++r)
      for (int64_t head = 0; head < heads; ++head) {
        T sum = 0;
        for (int i = kept.offset[r]; i < kept.offset[r + 1]; ++i)
          sum += value[i * heads + head];
        out[r * heads + head] = sum;
      }
  });
}

BLS_INSTANTIATE(Aggregation)
BLS_INSTANTIATE(RowSum)

}  // namespace bls
