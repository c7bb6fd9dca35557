// An order of the rows in which neighbours' features stay in the cache.
//
// Dense fraud graphs are mostly cliques: the reviews of one product, the users of
// one device. Rows with the same smallest neighbour read nearly the same features.
#pragma once

#include <numeric>
#include <vector>

#include "kept.h"

namespace bls {

class Schedule {
 public:
  static bool pays(const Edges& edges, int64_t row_bytes) {
    return edges.num_entries >= 32 * edges.num_rows && row_bytes >= 64 &&
           edges.num_cols * row_bytes > (1 << 20);
  }

  Schedule(const Edges& edges, bool cluster) : edges_(edges), order_(edges.num_rows) {
    std::vector<uint32_t> key(edges.num_rows), start(cluster ? edges.num_cols + 2 : 2);
    parallel_batches(edges, 1, [&] {  // also validates the rows
      return [&](const Batch& batch) {
        for (int64_t row = batch.first; cluster && row < batch.last; ++row) {
          uint32_t smallest = edges.num_cols;
          for (int64_t i = edges.begin[row], end = edges.end[row]; i < end; ++i)
            smallest = std::min<uint32_t>(smallest, edges.col[i]);
          key[row] = smallest;
        }
      };
    });
    for (uint32_t k : key) ++start[k + 1];
    std::partial_sum(start.begin(), start.end(), start.begin());
    for (int32_t row = 0; row < edges.num_rows; ++row) order_[start[key[row]]++] = row;
    for (int32_t row : order_)
      entries_.push_back(entries_.back() + edges.end[row] - edges.begin[row]);
  }

  // Calls body(kept, scratch) on one of `parts` equal shares of the entries.
  template <typename T, typename Body>
  void run(int64_t part, int64_t parts, const Body& body) const {
    const auto reaching = [&](int64_t entries) -> int64_t {
      return std::lower_bound(entries_.begin(), entries_.end() - 1, entries) -
             entries_.begin();
    };
    const auto first_of = [&](int64_t p) {
      return p < parts ? reaching(entries_.back() * p / parts) : edges_.num_rows;
    };
    Packer pack(edges_);
    Scratch<T> scratch;
    for (int64_t first = first_of(part), limit = first_of(part + 1), last;
         first < limit; first = last) {
      last = std::min(
          {reaching(entries_[first] + Batch::kEntries), first + Batch::kRows, limit});
      const auto row_at = [&](int r) {
        prefetch_row(std::min(first + r + 2, limit - 1));
        return order_[first + r];
      };
      body(pack(last - first, entries_[last] - entries_[first], row_at), scratch);
    }
  }

 private:
  void prefetch_row(int64_t position) const {
    const int64_t begin = edges_.begin[order_[position]];
    const int64_t size =
        std::min<int64_t>(entries_[position + 1] - entries_[position], 256);
    prefetch(edges_.col + begin, size);
    if (edges_.keep && !edges_.slot) prefetch(edges_.keep + begin, size);
  }

  const Edges edges_;
  std::vector<int32_t> order_;
  std::vector<int64_t> entries_{0};  // before each row of the order
};

// parallel_kept for a kernel that reads `width` features of each neighbour.
template <typename T, typename Body>
void parallel_gather(const Edges& edges, int64_t width, const Body& body) {
  if (!Schedule::pays(edges, width * sizeof(T)))
    return parallel_kept<T>(edges, 1 + width / 16, body);
  const Schedule schedule(edges, true);
  const int64_t parts = kTasksPerThread * torch::stable::get_num_threads();
  parallel_tasks(
      parts, [&] { return [&](int64_t part) { schedule.run<T>(part, parts, body); }; });
}

}  // namespace bls
