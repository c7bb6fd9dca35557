// Sharing rows among torch's threads. One thread does all of a row.
#pragma once

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>

#include <torch/csrc/stable/ops.h>

#include "../kernels.h"

namespace bls {

constexpr int64_t kTasksPerThread = 16;

// Runs tasks 0 .. count-1, each thread through its own make_worker().
template <typename MakeWorker>
void parallel_tasks(int64_t count, const MakeWorker& make_worker) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  const int64_t threads = std::min<int64_t>(count, torch::stable::get_num_threads());
  torch::stable::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    try {  // An exception that left parallel_for would lose its message.
      auto worker = make_worker();
      for (int64_t task; !failed && (task = next++) < count;) worker(task);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

// Uninitialised memory that only grows, with room for a vector loop to overrun.
template <typename T>
class Scratch {
 public:
  static constexpr int64_t kSlack = 64;

  T* reserve(int64_t size) {
    if (size > capacity_) {
      capacity_ = std::max(size, capacity_ + capacity_ / 2);
      data_.reset(new T[capacity_ + kSlack]);
    }
    return data_.get();
  }

 private:
  std::unique_ptr<T[]> data_;
  int64_t capacity_ = -1;
};

// Consecutive rows, validated, and their entries [start, stop) with the gaps
// after them. Small enough for the L1 cache, unless it is a single long row.
struct Batch {
  static constexpr int64_t kEntries = 2048, kRows = 512;
  int64_t first, last, start, stop;
};

// Calls a per-thread make_worker() on every batch. `cost` is the work per entry.
template <typename Index, typename MakeWorker>
void parallel_batches(const Rows<Index>& rows, int64_t cost,
                      const MakeWorker& make_worker) {
  constexpr const char* kBroken = "row pointers must ascend within the edges";
  constexpr int64_t kTaskCost = 1 << 14;
  if (rows.num_rows == 0) return;
  const int64_t work = rows.num_entries + 2 * rows.num_rows;
  const int64_t tasks = std::clamp<int64_t>(
      work * cost / kTaskCost, 1, kTasksPerThread * torch::stable::get_num_threads());

  const auto start_of = [&](int64_t row) -> int64_t {
    return row < rows.num_rows ? rows.begin[row] : rows.num_entries;
  };
  // The first row of [low, high) that is not `before`, or else `high`.
  const auto bisect = [](int64_t low, int64_t high, const auto& before) {
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      before(middle) ? low = middle + 1 : high = middle;
    }
    return low;
  };
  const auto first_row = [&](int64_t task) {
    if (task == 0 || task == tasks) return task ? rows.num_rows : 0;
    return bisect(0, rows.num_rows, [&](int64_t row) {
      return start_of(row) < work * task / tasks - 2 * row;
    });
  };

  parallel_tasks(tasks, [&] {
    return [&, worker = make_worker()](int64_t task) mutable {
      const int64_t limit = first_row(task + 1);
      for (int64_t first = first_row(task), last; first < limit; first = last) {
        const int64_t start = start_of(first);
        require(0 <= start && start <= rows.num_entries, kBroken);
        last = bisect(
            first + 1, std::min(limit, first + Batch::kRows),
            [&](int64_t row) { return start_of(row + 1) <= start + Batch::kEntries; });
        const int64_t stop = start_of(last);
        int broken = (rows.begin[last - 1] > rows.end[last - 1]) |
                     (rows.end[last - 1] > stop) | (stop > rows.num_entries);
        for (int64_t row = first; row < last - 1; ++row)
          broken |=
              (rows.begin[row] > rows.end[row]) | (rows.end[row] > rows.begin[row + 1]);
        require(!broken, kBroken);
        worker(Batch{first, last, start, stop});
      }
    };
  });
}

}  // namespace bls
