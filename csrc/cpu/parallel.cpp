// torch's thread pool and allocator, for files that do without its slow headers.
#include "parallel.h"

#include <exception>

#include "../tensor.h"

namespace bls {
namespace {

// A matrix for torch to fill. The threads fault its pages in side by side: while
// filling one block, they would queue for the same huge page.
Tensor empty(Tensor like, int64_t rows, int64_t width) {
  Tensor out = allocate(like, {rows, width});
  char* data = write<char>(out);
  const int64_t bytes = out.numel() * out.element_size(), step = 2 * kHugePage;
  parallel_tasks((bytes + step - 1) / step, [=] {
    return [=](int64_t task) {
      for (int64_t i = task * step; i < std::min(bytes, (task + 1) * step); i += 4096)
        data[i] = 0;
    };
  });
  return out;
}

}  // namespace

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

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) { m.impl("empty", TORCH_BOX(&empty)); }

}  // namespace bls
