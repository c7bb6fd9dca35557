// Sorting a graph's edges into the rows that the sampler draws from.
#include <numeric>
#include <tuple>

#include "../tensor.h"
#include "parallel.h"
#include "sample.h"

namespace bls {
namespace {

// Sorts the rows [first, last) by time, then by source, then by id.
void sort_by_time(const int32_t* ptr, int64_t first, int64_t last, const int64_t* given,
                  Entry* entries, int64_t* time) {
  for (int32_t e = ptr[first]; e < ptr[last]; ++e) time[e] = given[entries[e].id];
  std::vector<std::tuple<int64_t, int32_t, int32_t>> row;
  for (int64_t i = first; i < last; ++i) {
    row.clear();
    for (int32_t e = ptr[i]; e < ptr[i + 1]; ++e)
      row.emplace_back(time[e], entries[e].source, entries[e].id);
    std::sort(row.begin(), row.end());
    for (int32_t e = ptr[i]; e < ptr[i + 1]; ++e)
      std::tie(time[e], entries[e].source, entries[e].id) = row[e - ptr[i]];
  }
}

std::tuple<Tensor, Tensor, Tensor> sort_in_edges(Tensor source, Tensor target,
                                                 OptTensor time, int64_t num_targets) {
  constexpr int64_t kRowsPerTask = 1024;
  const int64_t count = source.numel();
  require(0 <= num_targets && num_targets < INT32_MAX && count < INT32_MAX,
          "too many nodes or edges for int32");
  const Arguments in{source};
  const int64_t* given = in.read<int64_t>("time", time, {count});
  Tensor ptr = allocate(source, {num_targets + 1}, ScalarType::Int);
  Tensor entries = allocate(ptr, {count, 2});
  Tensor sorted = allocate(ptr, {time ? count : 0}, ScalarType::Long);
  int32_t* starts = write<int32_t>(ptr);
  Entry* out = write<Entry>(entries);

  dispatch<int32_t, int64_t>(source, [&](auto index) {
    using Index = decltype(index);
    const Index* sources = in.read<Index>("source", source, {count});
    const Index* targets = in.read<Index>("target", target, {count});
    std::fill_n(starts, num_targets + 1, 0);
    for (int64_t e = 0; e < count; ++e) {
      require(0 <= targets[e] && targets[e] < num_targets,
              "a node index is out of range");
      ++starts[targets[e]];
    }
    // Filled from its end, each row's pointer arrives at its start.
    std::partial_sum(starts, starts + num_targets + 1, starts);
    for (int64_t e = count - 1; e >= 0; --e) {
      __builtin_prefetch(starts + targets[std::max<int64_t>(e - 2 * kAhead, 0)]);
      __builtin_prefetch(out + starts[targets[std::max<int64_t>(e - kAhead, 0)]]);
      out[--starts[targets[e]]] = {int32_t(sources[e]), int32_t(e)};
    }
  });
  if (time && count)
    parallel_tasks(num_targets / kRowsPerTask + 1, [&] {
      return [&, times = write<int64_t>(sorted)](int64_t task) {
        const int64_t first = task * kRowsPerTask;
        sort_by_time(starts, first, std::min(first + kRowsPerTask, num_targets), given,
                     out, times);
      };
    });
  return {ptr, entries, sorted};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) {
  m.impl("sort_in_edges", TORCH_BOX(&sort_in_edges));
}

}  // namespace bls
