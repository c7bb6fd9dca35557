// Launching on the tensors' device and torch's current stream.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "../kernels.h"

namespace bls {

constexpr int kWarpSize = 32, kWarps = 8, kThreads = kWarps * kWarpSize;

class Launcher {
 public:
  explicit Launcher(int device) {
    require(!aoti_torch_get_current_cuda_stream(device, &stream_) &&
                !aoti_torch_create_cuda_guard(device, &guard_),
            "cannot switch to the tensors' CUDA device");
  }
  Launcher(const Launcher&) = delete;
  ~Launcher() { aoti_torch_delete_cuda_guard(guard_); }

  // One block of kThreads for every `per_block` items.
  template <typename... Args>
  void operator()(void (*kernel)(Args...), int64_t items, int per_block,
                  Args... args) const {
    const int64_t blocks = (items + per_block - 1) / per_block;
    require(blocks <= INT32_MAX, "too many rows for one launch");
    void* pointers[] = {&args...};
    if (blocks)
      check(cudaLaunchKernel(kernel, dim3(blocks), dim3(kThreads), pointers, 0,
                             cudaStream_t(stream_)));
  }

 private:
  static void check(cudaError_t status) {
    require(status == cudaSuccess, cudaGetErrorString(status));
  }

  void* stream_;
  CUDAGuardHandle guard_;
};

}  // namespace bls
