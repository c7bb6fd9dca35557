// Aggregation against the direction of the edges, without a transpose:
//
//   out[j] = col_scale[j] * sum_i weight[ij] * row_scale[i] * f(x[i]).
//
// Each thread adds a fixed share of the rows into a sum of its own. On a dense
// graph that is far cheaper than fetching masks and weights in transposed order.
#include "../tensor.h"
#include "schedule.h"
#include "tiles.h"

namespace bls {
namespace {

// `sums` holds whole vectors, which unlike those of a feature row never overlap.
template <typename T, typename Shape>
void add_tile(const Aggregation<T> job, const Kept kept, const T* weight,
              const Shape tile, T* sums) {
  using V = Vector<T, Shape::kLanes>;
  constexpr int64_t kStride = Shape::kLanes * Shape::kCount;
  const int64_t heads = job.heads, width = heads * job.channels;
  for (int r = 0; r < kept.num_rows; ++r) {
    V x[Shape::kCount];
#pragma GCC unroll 8
    for (int v = 0; v < Shape::kCount; ++v)
      x[v] = load<V>(job.x + kept.row[r] * width + tile.offset(v));
    const T scale = job.row_scale ? job.row_scale[kept.row[r]] : 1;
    for (int64_t i = kept.offset[r], end = kept.offset[r + 1]; i < end; ++i) {
      const int64_t col = kept.col[i];
      T* __restrict sum = sums + col * kStride;
      prefetch(sums + kept.col[i + Kept::kLookAhead] * kStride, kStride);
      const T first = scale * weight[i * heads + tile.head_of(0)];
#pragma GCC unroll 8
      for (int v = 0; v < Shape::kCount; ++v) {
        V value = x[v];
        if constexpr (Shape::kKind == Kind::kGated)
          value = leaky_slope(value + load<V>(job.gate + col * width + tile.offset(v)),
                              job.slope);
        const T factor = Shape::kKind == Kind::kRun
                             ? first
                             : scale * weight[i * heads + tile.head_of(v)];
        store(sum + v * Shape::kLanes,
              load<V>(sum + v * Shape::kLanes) + value * factor);
      }
    }
  }
}

template <int Lanes, typename T>
void scatter_tile(Aggregation<T> job, const Schedule& schedule, const Tile& tile,
                  int64_t parts, T* sums) {
  using V = Vector<T, Lanes>;
  const int64_t num_cols = job.edges.num_cols, stride = tile.padded_size() * Lanes;
  const T* col_scale = std::exchange(job.col_scale, nullptr);  // applied last
  parallel_tasks(parts, [&] {
    return [&](int64_t part) {
      T* own = sums + part * num_cols * stride;
      std::fill_n(own, num_cols * stride, 0);
      schedule.run<T>(part, parts, [&](const Kept& kept, Scratch<T>& scratch) {
        const T* weight = gather_weights(job, kept, scratch);
        with_shape<Lanes>(tile, job.gate, [&](const auto& shape) {
          add_tile(job, kept, weight, shape, own);
        });
      });
    };
  });
  torch::stable::parallel_for(0, num_cols, 1024, [&](int64_t first, int64_t last) {
    for (int64_t col = first; col < last; ++col)
      for (int v = 0; v < tile.size; ++v) {
        V total = {};
        for (int64_t part = 0; part < parts; ++part)
          total += load<V>(sums + (part * num_cols + col) * stride + v * Lanes);
        store(job.out + col * job.heads * job.channels + tile.offsets[v],
              total * (col_scale ? col_scale[col] : 1));
      }
  });
}

Tensor scatter(Tensor begin, Tensor end, Tensor col, OptTensor slot, OptTensor keep,
               Tensor x, OptTensor weight, OptTensor row_scale, OptTensor col_scale,
               OptTensor gate, double slope, int64_t num_cols) {
  const Edges edges = read_edges(begin, end, col, slot, keep, num_cols);
  Tensor out = allocate(x, {num_cols, size(x, 1), size(x, 2)});
  dispatch<float, double>(x, [&]<typename T>(T) {
    const auto job = read_aggregation<T>(edges, col, x, edges.num_rows, weight,
                                         row_scale, col_scale, gate, slope, out);
    const Schedule schedule(
        edges, Schedule::pays(edges, job.heads * job.channels * sizeof(T)));
    const int64_t parts = std::min<int64_t>(1 + edges.num_entries / 8192,
                                            torch::stable::get_num_threads());
    with_lanes<T>(job.channels, [&]<int Lanes>(std::integral_constant<int, Lanes>) {
      const std::vector<Tile> tiles = make_tiles(job.heads, job.channels, Lanes);
      if (tiles.empty()) return;
      const Tensor sums =
          allocate(x, {parts, num_cols, tiles[0].padded_size() * Lanes});
      for (const Tile& tile : tiles)
        scatter_tile<Lanes>(job, schedule, tile, parts, write<T>(sums));
    });
  });
  return out;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) { m.impl("scatter", TORCH_BOX(&scatter)); }

}  // namespace bls
