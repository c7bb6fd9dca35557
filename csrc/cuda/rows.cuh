// Reading rows safely. A kernel cannot
// raise without a host synchronisation, so it passes over what is out of range.
#pragma once

#include <cstring>

#include "../distance.h"
#include "launch.cuh"

namespace bls {

constexpr unsigned kAllLanes = 0xffffffff;

template <typename To, typename From>
__device__ To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct Span {
  int64_t begin, size;
};

__device__ inline Span span_of(const Rows& rows, int64_t row) {
  if (row >= rows.num_rows) return {0, 0};
  const int64_t begin = rows.ptr[row], end = rows.ptr[row + 1];
  if (begin < 0 || end < begin || end > rows.num_entries) return {0, 0};
  return {begin, end - begin};
}

__device__ inline bool in_range(int64_t index, int64_t size) {
  return uint64_t(index) < uint64_t(size);
}

struct Entry {
  int32_t col, slot;
  bool counts;
};

template <typename Real>
__device__ bool is_near(const Edges& edges, int64_t row, int64_t col) {
  return is_near(edges.row_prob.row<Real>(row), edges.col_prob.row<Real>(col),
                 edges.row_prob.width,
                 *edges.threshold.row<Real>(edges.transposed ? col : row));
}

__device__ inline Entry entry_at(const Edges& edges, int64_t row, int64_t position) {
  const int64_t col = edges.col[position];
  const int64_t slot = edges.slot ? edges.slot[position] : position;
  if (!in_range(col, edges.num_cols) || !in_range(slot, edges.num_entries)) return {};
  const bool counts = edges.loops && col == row ? edges.given
                      : !edges.threshold        ? true
                      : edges.threshold.type == Type::kDouble
                          ? is_near<double>(edges, row, col)
                          : is_near<float>(edges, row, col);
  return {int32_t(col), int32_t(slot), counts};
}

// The sum over `size` neighbouring threads, a power of two, in a fixed order.
template <typename T>
__device__ T sum_over(int size, unsigned mask, T value) {
  for (int step = size / 2; step > 0; step /= 2)
    value += __shfl_xor_sync(mask, value, step);
  return value;
}

}  // namespace bls
