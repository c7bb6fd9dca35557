// Cutting the rows of a CSR into validated runs, and sharing those among threads.
#pragma once

#include <bit>
#include <mutex>
#include <vector>

#include "parallel.h"
#include "simd.h"

namespace bls {

constexpr const char* kBadPointers = "row pointers must ascend within the edges";
constexpr const char* kBadIndex = "a node index is out of range";

inline void check_pointers(const Rows& rows) {
  bool ascends = rows.ptr[0] >= 0 && rows.ptr[rows.num_rows] <= rows.num_entries;
  for (int64_t row = 0; row < rows.num_rows; ++row)
    ascends &= rows.ptr[row] <= rows.ptr[row + 1];
  require(ascends, kBadPointers);
}

// to[i] = from[i], each of which must be below `limit`.
template <typename From>
void copy_checked(const From* __restrict from, int64_t size, int32_t limit,
                  int32_t* __restrict to) {
  std::make_unsigned_t<From> largest = 0;
  for (int64_t i = 0; i < size; ++i) {
    to[i] = from[i];
    largest = std::max<decltype(largest)>(largest, from[i]);
  }
  require(size == 0 || largest < uint64_t(limit), kBadIndex);
}

inline void read_columns(const Rows& rows, int64_t start, int64_t size, int32_t* to) {
  const void* col = rows.col.data;
  // The hardware gives up on a stream that is read in bursts.
  const int64_t bytes = rows.col.wide ? 8 : 4, next = start + size;
  prefetch(static_cast<const char*>(col) + next * bytes,
           std::min({size + 64, rows.num_entries - next, int64_t(1024)}) * bytes);
  if (rows.col.wide)
    copy_checked(static_cast<const int64_t*>(col) + start, size, rows.num_cols, to);
  else
    copy_checked(static_cast<const int32_t*>(col) + start, size, rows.num_cols, to);
}

// to[i] = the first number of row index[i].
template <typename T>
void gather(const Matrix& from, const int32_t* __restrict index, int64_t size,
            T* __restrict to) {
  const char* __restrict data = from.data;
  const int64_t stride = from.stride;
  // Scalar loads beat the vector gathers that the compiler would make of this.
  const auto loop = [&](auto step) {
    const auto at = [&](uint64_t row) {
      asm("" : "+r"(row));
      return data + row * step;
    };
    int64_t i = 0;
    if constexpr (sizeof(T) == 4 && std::endian::native == std::endian::little)
#pragma GCC unroll 4
      for (; i + 1 < size; i += 2) {  // half the loads of indices, and the stores
        const uint64_t two = load<uint64_t>(index + i);
        store(to + i, load<uint32_t>(at(uint32_t(two))) |
                          uint64_t(load<uint32_t>(at(two >> 32))) << 32);
      }
#pragma GCC unroll 4
    for (; i < size; ++i) std::memcpy(to + i, at(index[i]), sizeof(T));
  };
  stride == sizeof(T) ? loop(std::integral_constant<int64_t, sizeof(T)>{})
                      : loop(stride);
}

// The entries before a row, with each row counted as a few more.
inline int64_t work_before(const Rows& rows, int64_t row) {
  return std::clamp<int64_t>(rows.ptr[row], 0, rows.num_entries) + 3 * row;
}

// The row at which one of `parts` equal shares of the rows [first, last) begins.
inline int64_t split_rows(const Rows& rows, int64_t first, int64_t last, int64_t part,
                          int64_t parts) {
  if (part == 0 || part == parts) return part ? last : first;
  const int64_t before = work_before(rows, first);
  const int64_t wanted = before + (work_before(rows, last) - before) * part / parts;
  while (first < last) {
    const int64_t middle = (first + last) / 2;
    work_before(rows, middle) < wanted ? first = middle + 1 : last = middle;
  }
  return first;
}

// Consecutive rows: about kEntries entries, unless it is a single long row.
struct Run {
  static constexpr int kEntries = 512, kRows = 128;
  int64_t first, start;  // the first row and its first entry
  int count;
  int32_t offset[kRows + 1];  // from `start`

  int size() const { return offset[count]; }
};

struct Sharing {
  int64_t cost;     // of an entry, in about the time to read a cache line
  int64_t longest;  // A longer row is a hub.
  bool fixed_order = false;
};

// Calls a per-thread make_worker(thread) on the runs of the rows [first, last).
// Returns the hubs, which it leaves out, in order.
template <typename MakeWorker>
std::vector<int32_t> parallel_runs(const Rows& rows, int64_t first, int64_t last,
                                   Sharing sharing, const MakeWorker& make_worker) {
  constexpr int64_t kTaskCost = 1 << 13, kTasksPerThread = 16;
  const int64_t work = work_before(rows, last) - work_before(rows, first);
  const int64_t tasks = std::clamp<int64_t>(work * sharing.cost / kTaskCost, 1,
                                            kTasksPerThread * num_threads());
  std::vector<int32_t> hubs;
  std::mutex mutex;
  const auto make_task_worker = [&](int64_t thread) {
    return [&, worker = make_worker(thread)](int64_t task) mutable {
      const int64_t limit = split_rows(rows, first, last, task + 1, tasks);
      const Indices ptr = rows.ptr;
      Run run;
      run.offset[0] = 0;
      for (int64_t row = split_rows(rows, first, last, task, tasks); row < limit;) {
        const int64_t start = ptr[row],
                      most = std::min<int64_t>(Run::kRows, limit - row);
        int count = 0;
        for (int64_t begin = start; count < most; ++count) {
          const int64_t end = ptr[row + count + 1];
          require(0 <= begin && begin <= end && end <= rows.num_entries, kBadPointers);
          if (end - start > (count ? Run::kEntries : sharing.longest)) break;
          run.offset[count + 1] = end - start;
          begin = end;
        }
        if (count) {
          run.first = row, run.start = start, run.count = count;
          worker(run);
          row += count;
        } else {
          const std::lock_guard lock(mutex);
          hubs.push_back(row++);
        }
      }
    };
  };
  parallel_tasks(tasks, make_task_worker, sharing.fixed_order);
  std::sort(hubs.begin(), hubs.end());
  return hubs;
}

}  // namespace bls
