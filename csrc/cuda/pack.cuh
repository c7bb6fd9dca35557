// Sixteen-byte loads wherever the width and the addresses allow them.
#pragma once

#include "rows.cuh"

namespace bls {

template <typename T, int Size>
struct alignas(Size * sizeof(T)) Pack {
  T values[Size];

  __device__ static Pack load(const T* from) {
    return *reinterpret_cast<const Pack*>(from);
  }
  __device__ void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }
  __device__ T& operator[](int i) { return values[i]; }
};

template <typename Job, int Size>
struct Packed : Job {};

template <template <typename> class Job, typename T, typename... Pointers>
void launch_packed(const Job<T>& job, Pointers... features) {
  constexpr int kSize = 16 / sizeof(T);
  if (job.channels % kSize == 0 && (uintptr_t(features) | ...) % 16 == 0)
    launch_rows(Packed<Job<T>, kSize>{job});
  else
    launch_rows(Packed<Job<T>, 1>{job});
}

// How many lanes, a power of two, share `count` packs. The others take other edges.
__device__ inline int lanes_for(int64_t count) {
  int lanes = 1;
  while (lanes < count && lanes < kWarpSize) lanes *= 2;
  return lanes;
}

}  // namespace bls
