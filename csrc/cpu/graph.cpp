// Building a graph's CSR and its transpose by counting sort. Other devices use
// torch's own sort.
#include <tuple>
#include <utility>

#include "../tensor.h"
#include "rows.h"

namespace bls {
namespace {

using Compressed = std::tuple<Tensor, Tensor, Tensor>;

// Sorts entries by row, stably. visit(part, parts, emit) calls emit(row, col, id) on
// its share of the entries, in order.
template <typename Visit>
Compressed counting_sort(const Tensor& like, int64_t num_rows, int64_t size,
                         const Visit& visit) {
  require(0 <= num_rows && num_rows < INT32_MAX && size < INT32_MAX,
          "too many nodes or edges for int32");
  Tensor ptr = allocate(like, {num_rows + 1}, ScalarType::Int);
  Tensor col = allocate(ptr, {size}), id = allocate(ptr, {size});
  // Each part has its own counters, so there are no more parts than pay for them.
  const int64_t parts =
      std::clamp<int64_t>(size / (num_rows + (1 << 14)), 1, num_threads());
  const Tensor counters = allocate(ptr, {parts, num_rows});
  int32_t* cursors = write<int32_t>(counters);
  const auto each_part = [&](const auto& body) {
    parallel_tasks(parts, [&] { return body; });
  };

  each_part([&](int64_t part) {
    int32_t* count = cursors + part * num_rows;
    std::fill_n(count, num_rows, 0);
    visit(part, parts, [=](int64_t row, int32_t, int32_t) { ++count[row]; });
  });
  int32_t* starts = write<int32_t>(ptr);
  int32_t position = 0;
  for (int64_t row = 0; row < num_rows; ++row) {
    starts[row] = position;
    for (int64_t part = 0; part < parts; ++part)
      position += std::exchange(cursors[part * num_rows + row], position);
  }
  starts[num_rows] = position;
  each_part([&, cols = write<int32_t>(col), ids = write<int32_t>(id)](int64_t part) {
    int32_t* cursor = cursors + part * num_rows;
    visit(part, parts, [=](int64_t row, int32_t c, int32_t i) {
      const int32_t to = cursor[row]++;
      cols[to] = c;
      ids[to] = i;
    });
  });
  return {ptr, col, id};
}

Compressed sort_by_row(Tensor row, Tensor col, int64_t num_rows, int64_t num_cols) {
  require(num_cols <= INT32_MAX, "wrong number of columns");
  const int64_t size = row.numel();
  require(col.numel() == size, "col has the wrong shape");
  const Indices rows = Arguments{row}.indices("row", row);
  const Indices cols = Arguments{row}.indices("col", col);
  return counting_sort(
      row, num_rows, size, [=](int64_t part, int64_t parts, const auto& emit) {
        for (int64_t e = size * part / parts, stop = size * (part + 1) / parts;
             e < stop; ++e) {
          const int64_t i = rows[e], j = cols[e];
          require(0 <= i && i < num_rows && 0 <= j && j < num_cols, kBadIndex);
          emit(i, j, e);
        }
      });
}

Compressed transpose(Tensor ptr, Tensor col, OptTensor id, int64_t num_cols) {
  const Edges edges = read_edges(ptr, col, id, num_cols, 0);
  check_pointers(edges);
  require(edges.ptr[0] == 0 && edges.ptr[edges.num_rows] == edges.num_entries,
          kBadPointers);
  return counting_sort(
      col, num_cols, col.numel(), [=](int64_t part, int64_t parts, const auto& emit) {
        const int64_t stop = split_rows(edges, 0, edges.num_rows, part + 1, parts);
        for (int64_t row = split_rows(edges, 0, edges.num_rows, part, parts);
             row < stop; ++row)
          for (int64_t e = edges.ptr[row], end = edges.ptr[row + 1]; e < end; ++e) {
            const int64_t j = edges.col[e];
            require(0 <= j && j < num_cols, kBadIndex);
            emit(j, row, edges.slot ? edges.slot[e] : e);
          }
      });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) {
  m.impl("compress", TORCH_BOX(&sort_by_row));
  m.impl("transpose", TORCH_BOX(&transpose));
}

}  // namespace bls
