// Argument checks that stand between a torch tensor and a raw pointer.
#pragma once

#include <optional>
#include <string>

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include "kernels.h"
#include "pages.h"

namespace bls {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptTensor = std::optional<Tensor>;
using Shape = std::initializer_list<int64_t>;

template <typename T>
constexpr ScalarType kType = torch::headeronly::CppTypeToScalarType<T>::value;

// Reads the arguments of one call, all of which share the device of `like`.
struct Arguments {
  const Tensor& like;

  template <typename T>
  const T* read(const char* name, const Tensor& tensor, Shape shape) const {
    auto check = [&](bool condition, const char* fault) {
      if (!condition) throw std::runtime_error(std::string(name) + fault);
    };
    check(tensor.scalar_type() == kType<T>, " has the wrong dtype");
    check(tensor.is_cpu() == like.is_cpu() &&
              tensor.get_device_index() == like.get_device_index(),
          " is on another device");
    check(tensor.sizes().equals(shape), " has the wrong shape");
    check(tensor.is_contiguous(), " must be contiguous");
    // An empty tensor has no memory, but to a kernel null means "not given".
    static const T nothing{};
    return tensor.numel() ? static_cast<const T*>(tensor.const_data_ptr()) : &nothing;
  }

  template <typename T>
  const T* read(const char* name, const OptTensor& tensor, Shape shape) const {
    return tensor ? read<T>(name, *tensor, shape) : nullptr;
  }
};

template <typename T>
T* write(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

inline Tensor allocate(const Tensor& like, Shape shape,
                       std::optional<ScalarType> type = {}) {
  Tensor tensor = torch::stable::new_empty(like, shape, type);
  if (tensor.is_cpu())
    prefer_huge_pages(tensor.mutable_data_ptr(),
                      tensor.numel() * tensor.element_size());
  return tensor;
}

inline int64_t size(const Tensor& tensor, int64_t dim) {
  require(dim < tensor.dim(), "a tensor has too few dimensions");
  return tensor.size(dim);
}

template <typename Index>
Rows<Index> read_rows(const Tensor& begin, const Tensor& end, const Tensor& col,
                      int64_t num_cols) {
  const Arguments in{col};
  const int64_t num_rows = begin.numel(), num_entries = col.numel();
  return {in.read<Index>("begin", begin, {num_rows}),
          in.read<Index>("end", end, {num_rows}),
          in.read<Index>("col", col, {num_entries}),
          num_rows,
          num_cols,
          num_entries,
          col.get_device_index()};
}

inline Edges read_edges(const Tensor& begin, const Tensor& end, const Tensor& col,
                        const OptTensor& slot, const OptTensor& keep,
                        int64_t num_cols = INT32_MAX) {
  const Arguments in{col};
  require(num_cols <= INT32_MAX && col.numel() <= INT32_MAX,
          "too many nodes or edges for int32");
  return {read_rows<int32_t>(begin, end, col, num_cols),
          in.read<int32_t>("slot", slot, {col.numel()}),
          in.read<bool>("keep", keep, {col.numel()})};
}

template <typename T>
Aggregation<T> read_aggregation(const Edges& edges, const Tensor& col, const Tensor& x,
                                int64_t num_inputs, const OptTensor& weight,
                                const OptTensor& row_scale, const OptTensor& col_scale,
                                const OptTensor& gate, double slope,
                                const Tensor& out) {
  const Arguments in{col};
  const int64_t heads = out.size(1), channels = out.size(2);
  return {edges,
          heads,
          channels,
          in.read<T>("x", x, {num_inputs, heads, channels}),
          in.read<T>("weight", weight, {edges.num_entries, heads}),
          in.read<T>("row_scale", row_scale, {edges.num_rows}),
          in.read<T>("col_scale", col_scale, {edges.num_cols}),
          in.read<T>("gate", gate, {out.size(0), heads, channels}),
          T(slope),
          write<T>(out)};
}

// Calls body(T{}) with the one of Types that the tensor holds.
template <typename... Types, typename Body>
void dispatch(const Tensor& tensor, const Body& body) {
  const ScalarType type = tensor.scalar_type();
  require(((type == kType<Types> && (body(Types{}), true)) || ...),
          "unsupported dtype");
}

}  // namespace bls
