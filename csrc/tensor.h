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

inline ScalarType real_type(const Tensor& tensor) {
  const bool wide = tensor.scalar_type() == ScalarType::Double;
  return wide ? ScalarType::Double : ScalarType::Float;
}

// Reads the arguments of one call, all of which share the device of `like`.
struct Arguments {
  const Tensor& like;

  template <typename T>
  const T* read(const char* name, const Tensor& tensor, Shape shape) const {
    const void* data = memory(name, tensor, shape, kType<T>);
    check(tensor.is_contiguous(), name, " must be contiguous");
    return static_cast<const T*>(data);
  }

  template <typename T>
  const T* read(const char* name, const OptTensor& tensor, Shape shape) const {
    return tensor ? read<T>(name, *tensor, shape) : nullptr;
  }

  Indices indices(const char* name, const Tensor& tensor) const {
    if (tensor.scalar_type() == ScalarType::Long)
      return {read<int64_t>(name, tensor, {tensor.numel()}), true};
    return {read<int32_t>(name, tensor, {tensor.numel()}), false};
  }

  // [rows, width] with any distance between rows, or [rows] for a width of one.
  Matrix matrix(const char* name, const OptTensor& given, int64_t rows, int64_t width,
                ScalarType type) const {
    if (!given) return {};
    const Tensor& tensor = *given;
    const bool flat = width == 1 && tensor.dim() == 1;
    char* data = flat ? memory(name, tensor, {rows}, type)
                      : memory(name, tensor, {rows, width}, type);
    const bool empty = rows == 0 || width == 0;
    check(empty || width == 1 || tensor.stride(1) == 1, name, " must be contiguous");
    const int64_t bytes = tensor.element_size();
    const int64_t stride = empty ? 0 : tensor.stride(0) * bytes;
    return {data, data + (empty ? 0 : (rows - 1) * stride + width * bytes), width,
            stride, float_type(name, type)};
  }

 private:
  static void check(bool condition, const char* name, const char* fault) {
    if (!condition) throw std::runtime_error(std::string(name) + fault);
  }

  static Type float_type(const char* name, ScalarType type) {
    if (type == ScalarType::Double) return Type::kDouble;
    if (type == ScalarType::Half) return Type::kHalf;
    if (type == ScalarType::BFloat16) return Type::kBFloat16;
    check(type == ScalarType::Float, name, " has the wrong dtype");
    return Type::kFloat;
  }

  char* memory(const char* name, const Tensor& tensor, Shape shape,
               ScalarType type) const {
    check(tensor.scalar_type() == type, name, " has the wrong dtype");
    check(tensor.is_cpu() == like.is_cpu() &&
              tensor.get_device_index() == like.get_device_index(),
          name, " is on another device");
    check(tensor.sizes().equals(shape), name, " has the wrong shape");
    // An empty tensor has no memory, but to a kernel null means "not given".
    alignas(8) static char nothing[8];
    if (tensor.numel() == 0) return nothing;
    return static_cast<char*>(const_cast<void*>(tensor.const_data_ptr()));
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

inline Rows read_rows(const Tensor& ptr, const Tensor& col, int64_t num_cols,
                      bool loops) {
  const Arguments in{col};
  require(ptr.numel() > 0, "ptr has the wrong shape");
  require(0 <= num_cols && num_cols < INT32_MAX && ptr.numel() <= INT32_MAX,
          "too many nodes for int32");
  return {in.indices("ptr", ptr),
          in.indices("col", col),
          ptr.numel() - 1,
          num_cols,
          col.numel(),
          loops,
          col.get_device_index(),
          &col};
}

// The bits of an operator's `flags`, as torch_bls/ops/kernels.py sets them.
enum Flag { kLoops = 1, kAdded = 2, kGiven = 4, kTransposed = 8 };

inline Edges read_edges(const Tensor& ptr, const Tensor& col, const OptTensor& slot,
                        int64_t num_cols, int64_t flags) {
  Edges edges = {};
  static_cast<Rows&>(edges) = read_rows(ptr, col, num_cols, flags & kLoops);
  edges.slot = Arguments{col}.read<int32_t>("slot", slot, {col.numel()});
  edges.transposed = flags & kTransposed;
  edges.added = edges.loops && flags & kAdded;
  edges.given = !edges.loops || flags & kGiven;
  require(edges.num_slots() < INT32_MAX, "too many edges for int32");
  return edges;
}

// Calls body(T{}) with the one of Types that the tensor holds.
template <typename... Types, typename Body>
void dispatch(const Tensor& tensor, const Body& body) {
  const ScalarType type = tensor.scalar_type();
  require(((type == kType<Types> && (body(Types{}), true)) || ...),
          "unsupported dtype");
}

}  // namespace bls
