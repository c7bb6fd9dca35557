// The weighted cross entropy of one or two logits, with its gradient.
#pragma once

#include "../kernels.h"
#include "simd.h"

namespace bls {

template <typename T>
struct CrossEntropy {
  const T* logits;
  int64_t num_rows, classes;
  const int64_t *rows, *y;  // Rows from num_rows on are left out.
  const T* weight;
  int64_t count;
  T* gradient;  // of the shape of `logits`, and zeroed
};

// log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)).
BLS_INLINE Vector<float> log_one_plus(Vector<float> x) {
  const Vector<float> s = x / (2 + x), square = s * s;
  Vector<float> series = {};
  for (int n = 15; n > 0; n -= 2) series = series * square + 2.f / n;
  return s * series;
}

inline Vector<double> log_one_plus(Vector<double> x) {
  return generate<Vector<double>>([&](int lane) { return std::log1p(x[lane]); });
}

template <typename T>
double sum_losses(const CrossEntropy<T>& job) {
  using V = Vector<T>;
  const int64_t fraud = job.classes - 1;
  double total = 0;
  for (int64_t first = 0; first < job.count; first += kLanes<T>) {
    const int64_t size = std::min<int64_t>(kLanes<T>, job.count - first);
    const int64_t *rows = job.rows + first, *y = job.y + first;
    T wrong[kLanes<T>] = {}, weight[kLanes<T>] = {};  // the log-odds against a label
    for (int i = 0; i < size; ++i) {
      require(rows[i] >= 0, "an index is out of range");
      if (rows[i] >= job.num_rows) continue;
      const T* z = job.logits + rows[i] * job.classes;
      wrong[i] = (fraud ? z[1] - z[0] : z[0]) * T(1 - 2 * (y[i] > 0));
      weight[i] = job.weight[first + i];
    }
    const V z = load<V>(wrong), small = exponential(-magnitude(z));
    total += reduce(V(((z > 0 ? z : 0) + log_one_plus(small)) * load<V>(weight)), kAdd);
    const V slope = (z > 0 ? 1 : small) / (1 + small) * load<V>(weight);
    for (int i = 0; i < size; ++i) {
      if (rows[i] >= job.num_rows) continue;
      T* to = job.gradient + rows[i] * job.classes;
      const T rise = slope[i] * T(1 - 2 * (y[i] > 0));
      to[fraud] += rise;
      if (fraud) to[0] -= rise;
    }
  }
  return total;
}

}  // namespace bls
