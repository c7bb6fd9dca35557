// What a device implements. ops.cpp checks shapes and types and allocates the
// results; a kernel checks the indices that it follows.
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>

#ifdef __CUDACC__
#define BLS_ANY_DEVICE __host__ __device__
#else
#define BLS_ANY_DEVICE
#endif

namespace bls {

// Kernels compute in double for kDouble, and in float otherwise. Below, a matrix
// that is called "real" has that type.
enum class Type { kFloat, kDouble, kHalf, kBFloat16 };

BLS_ANY_DEVICE constexpr int bytes_of(Type type) {
  return type == Type::kDouble ? 8 : type == Type::kFloat ? 4 : 2;
}

// Rows of numbers, `stride` bytes apart. An optional one is false when absent.
struct Matrix {
  char* data = nullptr;
  const char* end = nullptr;  // of the memory that may be read
  int64_t width = 0, stride = 0;
  Type type = Type::kFloat;

  BLS_ANY_DEVICE explicit operator bool() const { return data; }

  template <typename T>
  BLS_ANY_DEVICE T* row(int64_t index) const {
    return reinterpret_cast<T*>(data + index * stride);
  }

  BLS_ANY_DEVICE Matrix columns(int64_t first, int64_t count) const {
    return {data ? data + first * bytes_of(type) : data, end, count, stride, type};
  }
};

// int32 or int64, so that a caller's indices are read where they lie.
struct Indices {
  const void* data;
  bool wide;

  BLS_ANY_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i]
                : static_cast<const int32_t*>(data)[i];
  }
};

// Row i holds the entries [ptr[i], ptr[i + 1]), which need not cover all of `col`.
struct Rows {
  Indices ptr, col;
  int64_t num_rows, num_cols, num_entries;
  bool loops;  // whether an entry in column i of row i is a self loop
  int device;
  const void* tensor;  // that of `col`, for device_memory
};

// Memory from torch's allocator, for work that is queued on the current stream.
std::shared_ptr<void> device_memory(const Rows&, int64_t bytes);

// The CPU's layout for dense graphs, which cpu/blocks.h describes.
struct Blocks {
  template <typename T>
  struct Array {
    const T* data = nullptr;
    int64_t size = 0;
  };
  Array<int32_t> parts, blocks, segments, rows, nodes, slot;
  Array<uint16_t> col;
};

// The entries that a layer aggregates over. With a `threshold`, a neighbour counts
// if its distance is at most its target's threshold, or if that is NaN.
struct Edges : Rows {
  // Where an entry's per-edge data lies; without it, at the entry's position. The
  // loop that is added to row i has the slot num_entries + i.
  const int32_t* slot;
  bool transposed;    // whether the rows are the sources, and not the targets
  bool added, given;  // which self loops count
  Matrix row_prob, col_prob, threshold;
  Blocks blocks;

  BLS_ANY_DEVICE int64_t num_slots() const {
    return num_entries + (!added ? 0 : num_rows < num_cols ? num_rows : num_cols);
  }
};

// threshold[i] = the ceil(rho * degree)-th smallest distance of row i, without its
// self loops. It is NaN where the row has nothing to drop.
struct Selection {
  Rows rows;
  Matrix source, target;           // probabilities, float or double
  int64_t numerator, denominator;  // rho
  const bool* active;              // optional; false keeps every edge
  Matrix threshold;                // [num_rows, 1]
  float* degree;  // [2, num_rows] kept entries, without and with the self loops
  bool* keep;     // [num_entries], optional
};

// The number of entries of each row that count, and a mark in the slot of each.
struct Census {
  Edges edges;
  float* degree;  // [num_rows], optional
  bool* keep;     // [num_slots], optional and cleared
};

// out[i - first] = row_scale[i] * sum_j weight[ij] * col_scale[j] * x[j]
//                  + base_scale * base[i], for the rows [first, last).
struct Aggregation {
  Edges edges;
  int64_t first, last;
  Matrix x;
  Matrix weight, row_scale, col_scale, base_scale;  // real and optional
  Matrix base;                                      // optional, of the type of `out`
  Matrix out;
};

// out[ij] = target[i] . source[j]
struct EdgeDots {
  Edges edges;
  Matrix source, target;
  Matrix out;  // [num_slots, 1], real and zeroed
};

enum class Score {
  kScalar,    // GAT: LeakyReLU(query[i] + key[j] + edge[ij])
  kAdditive,  // GATv2: att . LeakyReLU(query[i] + key[j])
  kDot,       // Transformer: query[i] . key[j]
};

// For each head, out[i] = sum_j dropout(softmax_j(score[ij])) * value[j].
struct Attention {
  Edges edges;
  Score score;
  int64_t heads, channels;
  Matrix key, query;  // [nodes, heads] and real for kScalar; otherwise as `value`
  Matrix value;       // [sources, heads * channels]
  Matrix att, edge;   // real: [1, heads * channels], [num_slots, heads]
  double slope, dropout;
  const int64_t* seed;  // given with dropout
};

// What the backward pass knows of one head of a target, in one cache line.
enum Term { kTop, kInverseSum, kMeanDot, kScalarQuery, kTerms };

struct AttentionForward : Attention {
  Matrix bias;     // optional
  Matrix out;      // with the bias
  Matrix plain;    // optional, without it
  Matrix softmax;  // [targets, heads * 2], real: kTop and kInverseSum
};

// terms = softmax, plain . grad and, for kScalar, query.
struct AttentionTerms {
  int64_t num_rows, heads, channels;
  int device;
  Matrix softmax, plain, grad, query;
  Matrix terms;  // [targets, heads * kTerms], real
};

// The gradients of the nodes that are the rows of `edges`.
struct AttentionBackward : Attention {
  Matrix grad, terms;
  Matrix grad_own;    // of query, or of key if transposed; before the factor `att`
  Matrix grad_value;  // if transposed
  Matrix grad_edge;   // if transposed and `edge` is given; zeroed
  Matrix grad_query;  // if transposed, kScalar and kScattersQuery
};

// A sum for each thread saves the CPU a pass. A GPU would need atomics.
#ifdef USE_CUDA
constexpr bool kScattersQuery = false;
#else
constexpr bool kScattersQuery = true;
#endif

struct Probe {  // a launch that does nothing, to see whether launches work
  int device;
};

void run(const Probe&);
void run(const Selection&);
void run(const Census&);
void run(const Aggregation&);
void run(const EdgeDots&);
void run(const AttentionForward&);
void run(const AttentionTerms&);
void run(const AttentionBackward&);

// Calls body(Real{}) with the type in which `type` is summed.
template <typename Body>
void with_real(Type type, const Body& body) {
  type == Type::kDouble ? body(double{}) : body(float{});
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::runtime_error(message);
}

}  // namespace bls
