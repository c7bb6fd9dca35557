// What a device implements. ops.cpp checks shapes and types and allocates the
// results; a kernel checks the indices that it follows.
#pragma once

#include <cstdint>
#include <stdexcept>

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

namespace bls {

using torch::headeronly::BFloat16;
using torch::headeronly::Half;

// Row i of a sparse matrix holds the entries [begin[i], end[i]). Rows ascend
// and may leave gaps, which is how self loops are passed over.
template <typename Index>
struct Rows {
  const Index* begin;
  const Index* end;
  const Index* col;
  int64_t num_rows, num_cols, num_entries;
  int device;
};

// The rows that a layer aggregates over. Per-edge data (`keep`, weights,
// scores) is indexed by slot, so that a matrix and its transpose share it.
struct Edges : Rows<int32_t> {
  const int32_t* slot;  // null: an entry's slot is its position
  const bool* keep;     // null: every entry is kept
};

template <typename Index, typename Prob>
struct Selection {
  Rows<Index> rows;
  const Prob* source;  // [num_cols, classes]
  const Prob* target;  // [num_rows, classes]
  int64_t classes;
  int64_t numerator, denominator;  // rho
  bool* keep;                      // [num_entries], true in the gaps
};

// out[i] = row_scale[i] * sum_j weight[ij] * col_scale[j] * f(x[j]), where f is
// the identity or, given `gate`, the derivative of LeakyReLU at x[j] + gate[i].
template <typename T>
struct Aggregation {
  Edges edges;
  int64_t heads, channels;
  const T* x;          // [num_cols, heads, channels]
  const T* weight;     // [num_entries, heads] or null
  const T* row_scale;  // [num_rows] or null
  const T* col_scale;  // [num_cols] or null
  const T* gate;       // [num_rows, heads, channels] or null
  T slope;
  T* out;  // [num_rows, heads, channels]
};

// out[ij] = target[i] . source[j] or, given `att`,
// att . LeakyReLU(target[i] + source[j]).
template <typename T>
struct Scoring {
  Edges edges;
  int64_t heads, channels;
  const T* source;  // [num_cols, heads, channels]
  const T* target;  // [num_rows, heads, channels]
  const T* att;     // [heads, channels] or null
  T slope;
  T* out;  // [num_entries, heads], zeroed
};

// out = the softmax over each row of LeakyReLU(source[j] + target[i] + edge[ij])
// or, given that result and its gradient, the gradient of the inner sum.
template <typename T>
struct Softmax {
  Edges edges;
  int64_t heads;
  const T* source;  // [num_cols, heads] or null
  const T* target;  // [num_rows, heads] or null
  const T* edge;    // [num_entries, heads] or null
  T slope;
  const T* alpha;  // [num_entries, heads] or null
  const T* grad;   // as alpha
  T* out;          // [num_entries, heads], zeroed
};

// out[i] = sum_j value[ij], or the number of kept entries without `value`.
template <typename T>
struct RowSum {
  Edges edges;
  int64_t heads;
  const T* value;  // [num_entries, heads] or null
  T* out;          // [num_rows, heads]
};

template <typename Index, typename Prob>
void run(const Selection<Index, Prob>&);
template <typename T>
void run(const Aggregation<T>&);
template <typename T>
void run(const Scoring<T>&);
template <typename T>
void run(const Softmax<T>&);
template <typename T>
void run(const RowSum<T>&);

#define BLS_INSTANTIATE(Job)            \
  template void run(const Job<float>&); \
  template void run(const Job<double>&);

#define BLS_INSTANTIATE_SELECTION(Index)              \
  template void run(const Selection<Index, float>&);  \
  template void run(const Selection<Index, double>&); \
  template void run(const Selection<Index, Half>&);   \
  template void run(const Selection<Index, BFloat16>&);

inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

}  // namespace bls
