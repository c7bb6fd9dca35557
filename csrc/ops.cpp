// The operators that every device has. This file is compiled into each kernel
// library, with BLS_DEVICE as its dispatch key; torch_bls/ops holds the schemas.
#include "tensor.h"

namespace bls {
namespace {

Tensor zeros(const Tensor& like, Shape shape) {
  Tensor tensor = allocate(like, shape);
  return torch::stable::zero_(tensor);
}

Tensor select(Tensor begin, Tensor end, Tensor col, Tensor source, Tensor target,
              int64_t numerator, int64_t denominator) {
  require(0 < numerator && numerator <= denominator && denominator <= INT32_MAX,
          "rho must lie in (0, 1]");
  require(col.numel() < INT64_MAX / numerator, "too many edges for this rho");
  const int64_t num_cols = size(source, 0), classes = size(source, 1);
  require(classes > 0 && num_cols <= UINT32_MAX, "source has the wrong shape");
  const Arguments in{col};
  Tensor keep = allocate(col, {col.numel()}, ScalarType::Bool);
  dispatch<int32_t, int64_t>(col, [&](auto index) {
    dispatch<float, double, Half, BFloat16>(source, [&](auto prob) {
      using Index = decltype(index);
      using Prob = decltype(prob);
      run(Selection<Index, Prob>{
          read_rows<Index>(begin, end, col, num_cols),
          in.read<Prob>("source", source, {num_cols, classes}),
          in.read<Prob>("target", target, {begin.numel(), classes}), classes, numerator,
          denominator, write<bool>(keep)});
    });
  });
  return keep;
}

Tensor aggregate(Tensor begin, Tensor end, Tensor col, OptTensor slot, OptTensor keep,
                 Tensor x, OptTensor weight, OptTensor row_scale, OptTensor col_scale,
                 OptTensor gate, double slope) {
  const Edges edges = read_edges(begin, end, col, slot, keep, size(x, 0));
  Tensor out = allocate(x, {edges.num_rows, size(x, 1), size(x, 2)});
  dispatch<float, double>(x, [&](auto real) {
    run(read_aggregation<decltype(real)>(edges, col, x, edges.num_cols, weight,
                                         row_scale, col_scale, gate, slope, out));
  });
  return out;
}

Tensor score(Tensor begin, Tensor end, Tensor col, OptTensor slot, OptTensor keep,
             Tensor source, Tensor target, OptTensor att, double slope) {
  const Edges edges = read_edges(begin, end, col, slot, keep, size(source, 0));
  const int64_t heads = size(source, 1), channels = size(source, 2);
  const Arguments in{col};
  Tensor out = zeros(source, {edges.num_entries, heads});
  dispatch<float, double>(source, [&](auto real) {
    using T = decltype(real);
    run(Scoring<T>{edges, heads, channels,
                   in.read<T>("source", source, {edges.num_cols, heads, channels}),
                   in.read<T>("target", target, {edges.num_rows, heads, channels}),
                   in.read<T>("att", att, {heads, channels}), T(slope), write<T>(out)});
  });
  return out;
}

Tensor softmax(Tensor begin, Tensor end, Tensor col, OptTensor slot, OptTensor keep,
               OptTensor source, OptTensor target, OptTensor edge, double slope,
               OptTensor alpha, OptTensor grad) {
  require(source || edge, "softmax needs source or edge scores");
  require(!alpha == !grad, "alpha and grad come together");
  const Tensor& scores = source ? *source : *edge;
  const Edges edges =
      read_edges(begin, end, col, slot, keep, source ? size(*source, 0) : INT32_MAX);
  const int64_t heads = size(scores, 1);
  const Arguments in{col};
  Tensor out = zeros(scores, {edges.num_entries, heads});
  dispatch<float, double>(scores, [&](auto real) {
    using T = decltype(real);
    run(Softmax<T>{edges, heads, in.read<T>("source", source, {edges.num_cols, heads}),
                   in.read<T>("target", target, {edges.num_rows, heads}),
                   in.read<T>("edge", edge, {edges.num_entries, heads}), T(slope),
                   in.read<T>("alpha", alpha, {edges.num_entries, heads}),
                   in.read<T>("grad", grad, {edges.num_entries, heads}),
                   write<T>(out)});
  });
  return out;
}

Tensor row_sum(Tensor begin, Tensor end, Tensor col, OptTensor slot, OptTensor keep,
               OptTensor value) {
  const Edges edges = read_edges(begin, end, col, slot, keep);
  const int64_t heads = value ? size(*value, 1) : 1;
  Tensor out = allocate(col, {edges.num_rows, heads},
                        value ? value->scalar_type() : ScalarType::Float);
  dispatch<float, double>(out, [&](auto real) {
    using T = decltype(real);
    run(RowSum<T>{edges, heads,
                  Arguments{col}.read<T>("value", value, {edges.num_entries, heads}),
                  write<T>(out)});
  });
  return out;
}

}  // namespace

// The extra macro expands BLS_DEVICE before torch turns it into a string.
#define BLS_LIBRARY(device) STABLE_TORCH_LIBRARY_IMPL(torch_bls, device, m)

BLS_LIBRARY(BLS_DEVICE) {
  m.impl("select", TORCH_BOX(&select));
  m.impl("aggregate", TORCH_BOX(&aggregate));
  m.impl("score", TORCH_BOX(&score));
  m.impl("softmax", TORCH_BOX(&softmax));
  m.impl("row_sum", TORCH_BOX(&row_sum));
}

}  // namespace bls
