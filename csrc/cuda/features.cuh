// A thread's four neighbouring features, read and written in their stored type.
#pragma once

#include <torch/headeronly/util/Half.h>

#include <type_traits>

#include "rows.cuh"

namespace bls {

constexpr int kPack = 4;

// torch's own rounds through a function that only the host can call.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  __device__ explicit BFloat16(float value) {
    const uint32_t all = bit_cast<uint32_t>(value);
    bits = value == value ? (all + 0x7fff + (all >> 16 & 1)) >> 16 : 0x7fc0;
  }
  __device__ explicit operator float() const {
    return bit_cast<float>(uint32_t(bits) << 16);
  }
};

template <typename T>
struct alignas(sizeof(T) * kPack > 16 ? 16 : sizeof(T) * kPack) Pack {
  T values[kPack];

  __device__ T& operator[](int i) { return values[i]; }
  __device__ const T& operator[](int i) const { return values[i]; }
};

// Calls body(T{}) with the stored type. The branch is the same for all threads.
template <typename Real, typename Body>
__device__ void with_stored(Type type, const Body& body) {
  if constexpr (std::is_same_v<Real, double>)
    body(double{});
  else if (type == Type::kFloat)
    body(float{});
  else if (type == Type::kHalf)
    body(torch::headeronly::Half{});
  else
    body(BFloat16{});
}

// The columns from `first` on, of which `count` exist. The others read as zero.
template <typename Real>
__device__ Pack<Real> read(const Matrix& matrix, int64_t row, int first, int count) {
  Pack<Real> result = {};
  with_stored<Real>(matrix.type, [&](auto stored) {
    using T = decltype(stored);
    const T* from = matrix.row<T>(row) + first;
    if (count >= kPack && uintptr_t(from) % alignof(Pack<T>) == 0) {
      const Pack<T> whole = *reinterpret_cast<const Pack<T>*>(from);
#pragma unroll
      for (int i = 0; i < kPack; ++i) result[i] = Real(whole[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        if (i < count) result[i] = Real(from[i]);
    }
  });
  return result;
}

template <typename Real>
__device__ void write(const Matrix& matrix, int64_t row, int first, int count,
                      const Pack<Real>& values) {
  with_stored<Real>(matrix.type, [&](auto stored) {
    using T = decltype(stored);
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      if (i < count) matrix.row<T>(row)[first + i] = T(values[i]);
  });
}

}  // namespace bls
