// The steps of the reweighter's default rule, each as one pass over the training rows.
// torch_bls/meta/suspicion_rule.py defines and explains them.
#include <algorithm>
#include <cmath>
#include <vector>

#include "../tensor.h"

namespace bls {
namespace {

const int64_t* read_index(const Arguments& in, const char* name, const Tensor& tensor,
                          int64_t count, int64_t bound) {
  const int64_t* index = in.read<int64_t>(name, tensor, {count});
  bool is_inside = bound >= 0;
  for (int64_t i = 0; i < count; ++i) is_inside &= uint64_t(index[i]) < uint64_t(bound);
  require(is_inside, "an index is out of range");
  return index;
}

template <typename T>
T sigmoid(T z) {
  return 1 / (1 + std::exp(-z));
}

template <typename T>
T fraud_logit(const T* logits, int64_t classes) {
  if (classes <= 2) return classes == 1 ? logits[0] : logits[1] - logits[0];
  const T top = *std::max_element(logits + 1, logits + classes);
  T sum = 0;
  for (int64_t c = 1; c < classes; ++c) sum += std::exp(logits[c] - top);
  return top + std::log(sum) - logits[0];
}

// (a - centre) . b, in partial sums that the compiler can keep in a vector.
template <typename T>
T centred_dot(const T* a, const T* centre, const T* b, int64_t size) {
  constexpr int kLanes = 8;
  T lanes[kLanes] = {}, sum = 0;
  int64_t c = 0;
  for (; c + kLanes <= size; c += kLanes)
    for (int l = 0; l < kLanes; ++l) lanes[l] += (a[c + l] - centre[c + l]) * b[c + l];
  for (; c < size; ++c) sum += (a[c] - centre[c]) * b[c];
  for (const T lane : lanes) sum += lane;
  return sum;
}

Tensor corrected_logits(Tensor h, Tensor rows, Tensor logits, Tensor train, Tensor meta,
                        Tensor meta_y, double rate) {
  const int64_t num_rows = size(logits, 0), classes = size(logits, 1);
  const int64_t width = size(h, 1), count = train.numel(), num_meta = meta.numel();
  require(classes > 0, "logits has no columns");
  const Arguments in{logits};
  const int64_t* head_row = read_index(in, "rows", rows, num_rows, h.size(0));
  const int64_t* trained = read_index(in, "train", train, count, num_rows);
  const int64_t* trusted = read_index(in, "meta", meta, num_meta, num_rows);
  const int64_t* y = in.read<int64_t>("meta_y", meta_y, {num_meta});
  Tensor result = allocate(logits, {count});
  dispatch<float, double>(logits, [&](auto real) {
    using T = decltype(real);
    const T* all = in.read<T>("h", h, {h.size(0), width});
    const T* z = in.read<T>("logits", logits, {num_rows, classes});
    const auto features = [=](int64_t row) { return all + head_row[row] * width; };
    const T frauds = std::count_if(y, y + num_meta, [](int64_t c) { return c > 0; });
    const T shares[] = {T(0.5) / (num_meta - frauds), T(0.5) / frauds};

    std::vector<T> centre(width), step(width), variances(width);
    for (int64_t i = 0; i < num_meta; ++i) {
      const T *row = features(trusted[i]), share = shares[y[i] > 0];
      for (int64_t c = 0; c < width; ++c) centre[c] += share * row[c];
    }
    for (int64_t i = 0; i < num_meta; ++i) {
      const T *row = features(trusted[i]), share = shares[y[i] > 0];
      const T residual =
          sigmoid(fraud_logit(z + trusted[i] * classes, classes)) - (y[i] > 0);
      for (int64_t c = 0; c < width; ++c) {
        step[c] += share * residual * (row[c] - centre[c]);
        variances[c] += share * (row[c] - centre[c]) * (row[c] - centre[c]);
      }
    }
    T variance = 0;
    for (const T part : variances) variance += part;
    for (T& part : step) part = T(rate) * part / std::max(variance, T(1e-30));
    T* out = write<T>(result);
    torch::stable::parallel_for(0, count, 1 << 14, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        out[i] = fraud_logit(z + trained[i] * classes, classes) -
                 centred_dot(features(trained[i]), centre.data(), step.data(), width);
    });
  });
  return result;
}

void remember(Tensor total, Tensor mass, Tensor is_fraud, Tensor ids, Tensor y,
              Tensor logit, int64_t step) {
  constexpr int64_t kAhead = 16;
  const int64_t num_nodes = total.numel(), count = ids.numel();
  const Arguments in{total};
  in.read<float>("total", total, {num_nodes});
  in.read<float>("mass", mass, {num_nodes});
  in.read<bool>("is_fraud", is_fraud, {num_nodes});
  const int64_t* node = read_index(in, "ids", ids, count, num_nodes);
  const int64_t* labels = in.read<int64_t>("y", y, {count});
  const float* z = in.read<float>("logit", logit, {count});
  float *totals = write<float>(total), *masses = write<float>(mass);
  bool* frauds = write<bool>(is_fraud);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t later = node[std::min(i + kAhead, count - 1)];
    __builtin_prefetch(totals + later);
    __builtin_prefetch(masses + later);
    __builtin_prefetch(frauds + later);
    totals[node[i]] += step * z[i];
    masses[node[i]] += step;
    frauds[node[i]] = labels[i] > 0;
  }
}

Tensor suspicion_weights(Tensor total, Tensor mass, OptTensor offset, Tensor ids,
                         Tensor y, Tensor trusted, int64_t num_classes, double floor,
                         double power) {
  const int64_t num_nodes = total.numel(), count = ids.numel();
  require(num_classes <= 1 << 24, "too many classes");
  const Arguments in{total};
  const float* totals = in.read<float>("total", total, {num_nodes});
  const float* masses = in.read<float>("mass", mass, {num_nodes});
  const float shift = offset ? *in.read<float>("offset", offset, {}) : NAN;
  const int64_t* node = read_index(in, "ids", ids, count, num_nodes);
  const int64_t* labels = read_index(in, "y", y, count, num_classes);
  const bool* is_trusted = in.read<bool>("trusted", trusted, {count});
  Tensor result = allocate(total, {count});
  float* weight = write<float>(result);
  std::vector<double> sums(num_classes);
  for (int64_t i = 0; i < count; ++i) {
    const float suspicion = totals[node[i]] / masses[node[i]];
    weight[i] = is_trusted[i] || std::isnan(shift) ? 1
                : labels[i] > 0 ? std::pow(sigmoid<double>(suspicion), power)
                                : sigmoid(-suspicion - shift);
    weight[i] = std::max(weight[i], float(floor));
    sums[labels[i]] += weight[i];
  }
  const double present =
      std::count_if(sums.begin(), sums.end(), [](double s) { return s > 0; });
  for (double& sum : sums) sum = sum > 0 ? 1 / (sum * present) : 0;
  for (int64_t i = 0; i < count; ++i) weight[i] *= sums[labels[i]];
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) {
  m.impl("corrected_logits", TORCH_BOX(&corrected_logits));
  m.impl("remember", TORCH_BOX(&remember));
  m.impl("suspicion_weights", TORCH_BOX(&suspicion_weights));
}

}  // namespace bls
