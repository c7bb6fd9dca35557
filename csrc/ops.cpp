// The operators that every device has. This file is compiled into each kernel
// library, with BLS_DEVICE as its dispatch key; torch_bls/ops holds the schemas.
#include <tuple>
#include <vector>

#include "tensor.h"

// The leading arguments of every operator that follows edges.
#define BLS_EDGE_PARAMETERS                                                \
  Tensor ptr, Tensor col, OptTensor slot, int64_t num_cols, int64_t flags, \
      std::vector<Tensor> selection, std::vector<Tensor> blocks
#define BLS_EDGES selected_edges(ptr, col, slot, num_cols, flags, selection, blocks)

#define BLS_ATTENTION_PARAMETERS                                                       \
  int64_t score, int64_t heads, Tensor key, Tensor query, Tensor value, OptTensor att, \
      OptTensor edge, double slope, double dropout, OptTensor seed
#define BLS_ATTENTION                                                                 \
  read_attention(BLS_EDGES, {col}, score, heads, key, query, value, att, edge, slope, \
                 dropout, seed)

namespace bls {
namespace {

Tensor zeros(const Tensor& like, Shape shape, ScalarType type) {
  Tensor tensor = allocate(like, shape, type);
  return torch::stable::zero_(tensor);
}

Matrix as_output(const OptTensor& tensor) {
  if (!tensor) return {};
  return Arguments{*tensor}.matrix("out", tensor, tensor->size(0),
                                   tensor->dim() > 1 ? tensor->size(1) : 1,
                                   tensor->scalar_type());
}

Blocks read_blocks(const Arguments& in, const std::vector<Tensor>& arrays) {
  require(arrays.size() == 7, "blocks has the wrong length");
  const auto array = [&](int i) {
    const int64_t size = arrays[i].numel();
    return Blocks::Array<int32_t>{in.read<int32_t>("blocks", arrays[i], {size}), size};
  };
  const int64_t size = arrays[6].numel();
  const auto* col = in.read<int16_t>("blocks", arrays[6], {size});
  return {array(0),
          array(1),
          array(2),
          array(3),
          array(4),
          array(5),
          {reinterpret_cast<const uint16_t*>(col), size}};
}

// `selection` is empty, or the sources' and targets' probabilities and a threshold.
Edges selected_edges(const Tensor& ptr, const Tensor& col, const OptTensor& slot,
                     int64_t num_cols, int64_t flags,
                     const std::vector<Tensor>& selection,
                     const std::vector<Tensor>& blocks) {
  const Arguments in{col};
  Edges edges = read_edges(ptr, col, slot, num_cols, flags);
  if (!blocks.empty()) edges.blocks = read_blocks(in, blocks);
  if (selection.empty()) return edges;
  require(selection.size() == 3, "selection has the wrong length");
  const int64_t classes = size(selection[0], 1), num_rows = edges.num_rows;
  require(classes > 0, "prob has the wrong shape");
  const ScalarType real = real_type(selection[0]);
  const bool back = edges.transposed;
  edges.row_prob = in.matrix("prob", selection[!back], num_rows, classes, real);
  edges.col_prob = in.matrix("prob", selection[back], num_cols, classes, real);
  edges.threshold =
      in.matrix("threshold", selection[2], back ? num_cols : num_rows, 1, real);
  return edges;
}

std::tuple<Tensor, Tensor, OptTensor> select(Tensor ptr, Tensor col, bool loops,
                                             Tensor source, Tensor target,
                                             int64_t numerator, int64_t denominator,
                                             OptTensor active, bool with_mask) {
  require(0 < numerator && numerator <= denominator && denominator <= INT32_MAX,
          "rho must lie in (0, 1]");
  require(col.numel() < (INT64_MAX - INT32_MAX) / numerator,
          "too many edges for this rho");
  const Arguments in{col};
  const Rows rows = read_rows(ptr, col, size(source, 0), loops);
  const int64_t classes = size(source, 1);
  require(classes > 0, "source has the wrong shape");
  const ScalarType real = real_type(source);
  const Tensor threshold = allocate(col, {rows.num_rows}, real);
  const Tensor degree = allocate(col, {2, rows.num_rows}, ScalarType::Float);
  OptTensor keep;
  if (with_mask) keep = allocate(col, {col.numel()}, ScalarType::Bool);
  run(Selection{rows, in.matrix("source", source, rows.num_cols, classes, real),
                in.matrix("target", target, rows.num_rows, classes, real), numerator,
                denominator, in.read<bool>("active", active, {}), as_output(threshold),
                write<float>(degree), keep ? write<bool>(*keep) : nullptr});
  return {threshold, degree, keep};
}

Tensor degree(BLS_EDGE_PARAMETERS) {
  const Edges edges = BLS_EDGES;
  const Tensor out = allocate(col, {edges.num_rows}, ScalarType::Float);
  run(Census{edges, write<float>(out), nullptr});
  return out;
}

Tensor mask(BLS_EDGE_PARAMETERS) {
  const Edges edges = BLS_EDGES;
  const Tensor out = zeros(col, {edges.num_slots()}, ScalarType::Bool);
  run(Census{edges, nullptr, write<bool>(out)});
  return out;
}

Tensor aggregate(BLS_EDGE_PARAMETERS, Tensor x, OptTensor weight, OptTensor row_scale,
                 OptTensor col_scale, OptTensor base, OptTensor base_scale,
                 ScalarType type, int64_t first, int64_t last) {
  const Arguments in{col};
  const Edges edges = BLS_EDGES;
  const int64_t width = size(x, 1), num_rows = edges.num_rows;
  require(0 <= first && first <= last && last <= num_rows, "wrong range of rows");
  require(blocks.empty() || last - first == num_rows, "blocks hold all the rows");
  const Tensor out = allocate(x, {last - first, width}, type);
  const ScalarType real = real_type(x);
  require(real == real_type(out), "the result has the wrong dtype");
  run(Aggregation{edges, first, last,
                  in.matrix("x", x, num_cols, width, x.scalar_type()),
                  in.matrix("weight", weight, edges.num_slots(), 1, real),
                  in.matrix("row_scale", row_scale, num_rows, 1, real),
                  in.matrix("col_scale", col_scale, num_cols, 1, real),
                  in.matrix("base_scale", base_scale, 1, 1, real),
                  in.matrix("base", base, num_rows, width, type), as_output(out)});
  return out;
}

Tensor edge_dots(BLS_EDGE_PARAMETERS, Tensor source, Tensor target) {
  const Arguments in{col};
  const Edges edges = BLS_EDGES;
  const int64_t width = size(source, 1);
  const ScalarType type = source.scalar_type();
  const Tensor out = zeros(col, {edges.num_slots()}, real_type(source));
  run(EdgeDots{edges, in.matrix("source", source, num_cols, width, type),
               in.matrix("target", target, edges.num_rows, width, type),
               as_output(out)});
  return out;
}

Attention read_attention(const Edges& edges, const Arguments& in, int64_t kind,
                         int64_t heads, const Tensor& key, const Tensor& query,
                         const Tensor& value, const OptTensor& att,
                         const OptTensor& edge, double slope, double dropout,
                         const OptTensor& seed) {
  require(0 <= kind && kind <= int(Score::kDot), "unknown kind of score");
  const Score score = Score(kind);
  const int64_t width = size(value, 1);
  require(0 < heads && heads <= width && width % heads == 0, "wrong number of heads");
  require(
      bool(att) == (score == Score::kAdditive) && (!edge || score == Score::kScalar),
      "wrong arguments for this score");
  require(0 <= dropout && dropout <= 1 && bool(seed) == (dropout > 0),
          "dropout must lie in [0, 1], and needs a seed");
  const ScalarType type = value.scalar_type(), real = real_type(value);
  const int64_t sources = edges.transposed ? edges.num_rows : edges.num_cols;
  const int64_t targets = edges.transposed ? edges.num_cols : edges.num_rows;
  const auto side = [&](const char* name, const Tensor& tensor, int64_t rows) {
    return score == Score::kScalar ? in.matrix(name, tensor, rows, heads, real)
                                   : in.matrix(name, tensor, rows, width, type);
  };
  return {edges,
          score,
          heads,
          width / heads,
          side("key", key, sources),
          side("query", query, targets),
          in.matrix("value", value, sources, width, type),
          in.matrix("att", att, 1, width, real),
          in.matrix("edge", edge, edges.num_slots(), heads, real),
          slope,
          dropout,
          in.read<int64_t>("seed", seed, {})};
}

std::tuple<Tensor, OptTensor, Tensor> attend(BLS_EDGE_PARAMETERS,
                                             BLS_ATTENTION_PARAMETERS, OptTensor bias,
                                             bool with_plain) {
  const Attention job = BLS_ATTENTION;
  require(!job.edges.transposed, "attention runs along the edges");
  const int64_t num_rows = job.edges.num_rows, width = job.value.width;
  const Tensor out = allocate(value, {num_rows, width});
  const Tensor softmax = allocate(value, {num_rows, 2 * heads}, real_type(value));
  OptTensor plain;
  if (with_plain) plain = allocate(value, {num_rows, width});
  run(AttentionForward{
      job, Arguments{col}.matrix("bias", bias, 1, width, value.scalar_type()),
      as_output(out), as_output(plain), as_output(softmax)});
  return {out, plain, softmax};
}

Tensor attention_terms(Tensor softmax, Tensor plain, Tensor grad, OptTensor query) {
  const Arguments in{plain};
  const int64_t rows = size(plain, 0), width = size(plain, 1);
  const int64_t heads = size(softmax, 1) / 2;
  require(0 < heads && heads <= width && width % heads == 0, "wrong number of heads");
  const ScalarType type = plain.scalar_type(), real = real_type(plain);
  const Tensor terms = allocate(plain, {rows, heads * kTerms}, real);
  run(AttentionTerms{rows, heads, width / heads, plain.get_device_index(),
                     in.matrix("softmax", softmax, rows, 2 * heads, real),
                     in.matrix("plain", plain, rows, width, type),
                     in.matrix("grad", grad, rows, width, type),
                     in.matrix("query", query, rows, heads, real), as_output(terms)});
  return terms;
}

std::tuple<Tensor, OptTensor, OptTensor, OptTensor> attend_backward(
    BLS_EDGE_PARAMETERS, BLS_ATTENTION_PARAMETERS, Tensor grad, Tensor terms) {
  const Arguments in{col};
  const Attention job = BLS_ATTENTION;
  const Edges& edges = job.edges;
  const int64_t width = job.value.width;
  const int64_t targets = edges.transposed ? num_cols : edges.num_rows;
  const ScalarType real = real_type(value);
  const Tensor grad_own = allocate(key, {edges.num_rows, job.key.width});
  OptTensor grad_value, grad_edge, grad_query;
  if (edges.transposed) {
    grad_value = allocate(value, {edges.num_rows, width});
    if (edge) grad_edge = zeros(col, {edges.num_slots(), heads}, real);
    if (kScattersQuery && job.score == Score::kScalar)
      grad_query = allocate(key, {targets, heads});
  }
  run(AttentionBackward{
      job, in.matrix("grad", grad, targets, width, value.scalar_type()),
      in.matrix("terms", terms, targets, heads * kTerms, real), as_output(grad_own),
      as_output(grad_value), as_output(grad_edge), as_output(grad_query)});
  return {grad_own, grad_value, grad_edge, grad_query};
}

#ifdef USE_CUDA
Tensor probe(Tensor like) {
  run(Probe{like.get_device_index()});
  return allocate(like, {0});
}
#endif

}  // namespace

std::shared_ptr<void> device_memory(const Rows& rows, int64_t bytes) {
  const auto owner = std::make_shared<Tensor>(
      allocate(*static_cast<const Tensor*>(rows.tensor), {bytes}, ScalarType::Byte));
  return {owner, owner->mutable_data_ptr()};
}

// The extra macro expands BLS_DEVICE before torch turns it into a string.
#define BLS_LIBRARY(device) STABLE_TORCH_LIBRARY_IMPL(torch_bls, device, m)

BLS_LIBRARY(BLS_DEVICE) {
#ifdef USE_CUDA
  m.impl("probe", TORCH_BOX(&probe));
#endif
  m.impl("select", TORCH_BOX(&select));
  m.impl("degree", TORCH_BOX(&degree));
  m.impl("mask", TORCH_BOX(&mask));
  m.impl("aggregate", TORCH_BOX(&aggregate));
  m.impl("edge_dots", TORCH_BOX(&edge_dots));
  m.impl("attend", TORCH_BOX(&attend));
  m.impl("attention_terms", TORCH_BOX(&attention_terms));
  m.impl("attend_backward", TORCH_BOX(&attend_backward));
}

}  // namespace bls
