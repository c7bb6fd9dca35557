// Sharing tasks among torch's threads, and the memory that each works in.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>

#include "../kernels.h"
#include "../pages.h"

namespace bls {

int64_t num_threads();

// Runs worker(0) .. worker(count - 1) in parallel, and rethrows what one throws.
void run_workers(int64_t count, const std::function<void(int64_t)>& worker);

// Runs tasks 0 .. count-1, each thread through its own make_worker(), which may
// take the thread's number. Given `fixed_order`, that number decides its tasks.
template <typename MakeWorker>
void parallel_tasks(int64_t count, const MakeWorker& make_worker,
                    bool fixed_order = false) {
  const int64_t threads = std::min(count, num_threads());
  std::atomic<int64_t> next{threads};
  run_workers(threads, [&](int64_t thread) {
    auto worker = [&] {
      if constexpr (std::is_invocable_v<MakeWorker>)
        return make_worker();
      else
        return make_worker(thread);
    }();
    for (int64_t task = thread; task < count;
         task = fixed_order ? task + threads : next++)
      worker(task);
  });
}

// Uninitialised, aligned memory that only grows. A vector loop may overrun it.
template <typename T>
class Scratch {
 public:
  T* reserve(int64_t size) {
    if (size > capacity_) {
      capacity_ = std::max(size, capacity_ + capacity_ / 2);
      const size_t needed = (capacity_ + kSlack) * sizeof(T);
      const size_t alignment = needed < kHugePage / 4 ? 64 : kHugePage;
      const size_t bytes = (needed + alignment - 1) & -alignment;
      data_.reset(static_cast<T*>(std::aligned_alloc(alignment, bytes)));
      if (!data_) capacity_ = -1, throw std::bad_alloc();
      prefer_huge_pages(data_.get(), bytes);
    }
    return data_.get();
  }

  int64_t capacity() const { return capacity_; }

 private:
  static constexpr int64_t kSlack = 64;
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };

  std::unique_ptr<T, Free> data_;
  int64_t capacity_ = -1;
};

}  // namespace bls
