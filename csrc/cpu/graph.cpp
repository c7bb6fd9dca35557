// Building a graph's CSR and its transpose by counting sort. The layout is
// described in torch_bls/ops/graph.py. Other devices use torch's own sort.
#include <tuple>
#include <utility>

#include "../tensor.h"
#include "parallel.h"

namespace bls {
namespace {

using Compressed = std::tuple<Tensor, Tensor, Tensor>;
enum Section { kAddedLoop, kNeighbor, kGivenLoop, kSections };

// Sorts entries by (row, section), stably. visit(part, parts, emit) calls
// emit(row, section, col, id) on its share of the entries, in order.
template <typename Visit>
Compressed counting_sort(const Tensor& like, int64_t num_rows, int64_t size,
                         const Visit& visit) {
  require(0 <= num_rows && num_rows < INT32_MAX && size <= INT32_MAX,
          "too many nodes or edges for int32");
  Tensor ptr = allocate(like, {kSections, num_rows + 1}, ScalarType::Int);
  Tensor col = allocate(ptr, {size}), id = allocate(ptr, {size});
  // Each part has its own counters, so there are no more parts than pay for them.
  const int64_t parts = std::clamp<int64_t>(size / (num_rows + (1 << 14)), 1,
                                            torch::stable::get_num_threads());
  const int64_t stride = kSections * num_rows;
  const Tensor counters = allocate(ptr, {parts, stride});
  int32_t* cursors = write<int32_t>(counters);
  const auto each_part = [&](const auto& body) {
    parallel_tasks(parts, [&] { return body; });
  };

  // Sections lie apart, so that the common one is dense in the cache.
  each_part([&](int64_t part) {
    int32_t* count = cursors + part * stride;
    std::fill_n(count, stride, 0);
    visit(part, parts, [=](int64_t row, int section, int32_t, int32_t) {
      ++count[section * num_rows + row];
    });
  });
  int32_t* starts = write<int32_t>(ptr);
  int32_t position = 0;
  for (int64_t row = 0; row <= num_rows; ++row)
    for (int section = 0; section < kSections; ++section) {
      starts[section * (num_rows + 1) + row] = position;
      if (row < num_rows)
        for (int64_t part = 0; part < parts; ++part)
          position += std::exchange(cursors[part * stride + section * num_rows + row],
                                    position);
    }
  each_part([&, cols = write<int32_t>(col), ids = write<int32_t>(id)](int64_t part) {
    int32_t* cursor = cursors + part * stride;
    visit(part, parts, [=](int64_t row, int section, int32_t c, int32_t i) {
      const int32_t to = cursor[section * num_rows + row]++;
      cols[to] = c;
      ids[to] = i;
    });
  });
  return {ptr, col, id};
}

Compressed compress(Tensor row, Tensor col, int64_t num_rows, int64_t num_cols,
                    bool loops) {
  require(num_cols <= INT32_MAX && (!loops || num_rows <= num_cols),
          "wrong number of columns");
  const int64_t size = row.numel(), added = loops ? num_rows : 0;
  Compressed result;
  dispatch<int32_t, int64_t>(row, [&](auto index) {
    using Index = decltype(index);
    const Index* rows = Arguments{row}.read<Index>("row", row, {size});
    const Index* cols = Arguments{row}.read<Index>("col", col, {size});
    result = counting_sort(
        row, num_rows, size + added,
        [=](int64_t part, int64_t parts, const auto& emit) {
          for (int64_t i = added * part / parts, stop = added * (part + 1) / parts;
               i < stop; ++i)
            emit(i, kAddedLoop, i, size + i);
          for (int64_t e = size * part / parts, stop = size * (part + 1) / parts;
               e < stop; ++e) {
            const int64_t i = rows[e], j = cols[e];
            require(0 <= i && i < num_rows && 0 <= j && j < num_cols,
                    "a node index is out of range");
            emit(i, loops && i == j ? kGivenLoop : kNeighbor, j, e);
          }
        });
  });
  return result;
}

Compressed transpose(Tensor ptr, Tensor col, int64_t num_cols) {
  const int64_t num_rows = size(ptr, 1) - 1, size = col.numel();
  const int32_t* starts =
      Arguments{col}.read<int32_t>("ptr", ptr, {kSections, num_rows + 1});
  const int32_t* cols = Arguments{col}.read<int32_t>("col", col, {size});
  const auto start = [=](int64_t row, int section) {
    return section < kSections ? starts[section * (num_rows + 1) + row]
                               : starts[row + 1];
  };
  bool ascends = num_rows >= 0 && starts[0] == 0 && starts[num_rows] == size;
  for (int64_t row = 0; row < num_rows; ++row)
    for (int section = 0; section < kSections; ++section)
      ascends &= start(row, section) <= start(row, section + 1);
  require(ascends, "row pointers must ascend within the edges");

  return counting_sort(
      col, num_cols, size, [=](int64_t part, int64_t parts, const auto& emit) {
        const auto first_row = [&](int64_t p) {
          return std::lower_bound(starts, starts + num_rows, size * p / parts) - starts;
        };
        for (int64_t row = first_row(part), stop = first_row(part + 1); row < stop;
             ++row) {
          const int32_t neighbors = start(row, kNeighbor),
                        loops = start(row, kGivenLoop);
          for (int32_t e = starts[row], end = starts[row + 1]; e < end; ++e) {
            require(0 <= cols[e] && cols[e] < num_cols,
                    "a column index is out of range");
            emit(cols[e], (e >= neighbors) + (e >= loops), row, e);
          }
        }
      });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) {
  m.impl("compress", TORCH_BOX(&compress));
  m.impl("transpose", TORCH_BOX(&transpose));
}

}  // namespace bls
