// The products of a linear layer in float32, for many rows and a small weight. A BLAS
// takes one input at a time, and is slow at widths such as 17 or 2.
#pragma once

#include <vector>

#include "../kernels.h"

namespace bls {

// An input of the layer. The rows past its last count as zero, and cost nothing.
struct Factor {
  Matrix x;
  int64_t num_rows;
  Matrix weight;  // [out.width, x.width], unless it is transposed
};

// out = bias + sum(x @ weight.T), or with x @ weight if transposed.
struct Product {
  std::vector<Factor> factors;
  bool transposed;
  Matrix bias;  // [1, out.width], optional
  Matrix out;
  int64_t num_rows;
};

// Writes weight = grad.T @ x for each factor. The threads do not affect the result.
struct WeightGradients {
  std::vector<Factor> factors;  // with no more rows than `grad`
  Matrix grad;
};

void run(const Product&);
void run(const WeightGradients&);

// The number of rows up to the last one that is not all zero.
int64_t count_used_rows(const Matrix&, int64_t num_rows);

}  // namespace bls
