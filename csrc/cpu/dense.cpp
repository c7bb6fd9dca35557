// The operators that follow no edges: a linear layer's products, and its loss.
#include <tuple>

#include "../tensor.h"
#include "cross_entropy.h"
#include "parallel.h"
#include "products.h"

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

Matrix floats(const char* name, const Tensor& tensor, int64_t rows, int64_t width) {
  require(tensor.is_cpu(), "a tensor is on another device");
  return Arguments{tensor}.matrix(name, tensor, rows, width, ScalarType::Float);
}

Matrix floats(const char* name, const Tensor& tensor) {
  return floats(name, tensor, size(tensor, 0), size(tensor, 1));
}

Tensor product(std::vector<Tensor> xs, std::vector<Tensor> weights, OptTensor bias,
               bool transposed, int64_t rows) {
  require(!xs.empty() && xs.size() == weights.size(), "each input needs a weight");
  require(rows < INT32_MAX, "too many rows");
  const int64_t width = size(weights[0], transposed);
  Product job{{}, transposed, {}, {}, rows};
  for (size_t i = 0; i < xs.size(); ++i) {
    const Matrix x = floats("x", xs[i]);
    job.factors.push_back({x, std::min(xs[i].size(0), rows),
                           transposed ? floats("weight", weights[i], x.width, width)
                                      : floats("weight", weights[i], width, x.width)});
  }
  if (bias) {
    require(bias->is_contiguous(), "bias must be contiguous");
    job.bias = floats("bias", *bias, width, 1);
  }
  const Tensor out = allocate(xs[0], {rows, width});
  job.out = floats("out", out);
  run(job);
  return out;
}

std::vector<Tensor> weight_gradients(Tensor grad, std::vector<Tensor> xs,
                                     bool with_bias) {
  WeightGradients job{{}, floats("grad", grad)};
  const int64_t rows = grad.size(0), width = job.grad.width;
  std::vector<Tensor> results;
  for (const Tensor& x : xs) {
    const Matrix input = floats("x", x);
    results.push_back(allocate(grad, {width, input.width}));
    job.factors.push_back(
        {input, std::min(x.size(0), rows), floats("out", results.back())});
  }
  float one = 1;  // A bias is the weight of a constant input.
  if (with_bias) {
    results.push_back(allocate(grad, {width}));
    char* data = reinterpret_cast<char*>(&one);
    job.factors.push_back({{data, data + sizeof one, 1, 0, Type::kFloat},
                           rows,
                           floats("out", results.back(), width, 1)});
  }
  run(job);
  return results;
}

int64_t used_rows(Tensor grad) {
  return count_used_rows(floats("grad", grad), size(grad, 0));
}

std::tuple<Tensor, Tensor> binary_cross_entropy(Tensor logits, Tensor rows, Tensor y,
                                                Tensor weight) {
  const Arguments in{logits};
  const int64_t num_rows = size(logits, 0), classes = size(logits, 1);
  const int64_t count = rows.numel();
  require(classes == 1 || classes == 2, "logits must have one or two columns");
  const Tensor loss = allocate(logits, {});
  const Tensor gradient = allocate(logits, {num_rows, classes});
  dispatch<float, double>(logits, [&]<typename T>(T) {
    std::fill_n(write<T>(gradient), num_rows * classes, 0);
    *write<T>(loss) = sum_losses<T>(
        {in.read<T>("logits", logits, {num_rows, classes}), num_rows, classes,
         in.read<int64_t>("rows", rows, {count}), in.read<int64_t>("y", y, {count}),
         in.read<T>("weight", weight, {count}), count, write<T>(gradient)});
  });
  return {loss, gradient};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(torch_bls, CPU, m) {
  m.impl("empty", TORCH_BOX(&empty));
  m.impl("product", TORCH_BOX(&product));
  m.impl("weight_gradients", TORCH_BOX(&weight_gradients));
  m.impl("used_rows", TORCH_BOX(&used_rows));
  m.impl("binary_cross_entropy", TORCH_BOX(&binary_cross_entropy));
}

}  // namespace bls
