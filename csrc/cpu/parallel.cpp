// torch's thread pool, for files that do without its slow headers.
#include "parallel.h"

#include <exception>

#include <torch/csrc/stable/ops.h>

namespace bls {

int64_t num_threads() { return torch::stable::get_num_threads(); }

void run_workers(int64_t count, const std::function<void(int64_t)>& worker) {
  if (count == 1) return worker(0);
  std::atomic<bool> failed{false};
  std::exception_ptr error;
  torch::stable::parallel_for(0, count, 1, [&](int64_t first, int64_t last) {
    try {  // An exception that left parallel_for would lose its message.
      while (first < last) worker(first++);
    } catch (...) {
      if (!failed.exchange(true)) error = std::current_exception();
    }
  });
  if (error) std::rethrow_exception(error);
}

}  // namespace bls
