// Argument checks that stand between a torch tensor and a raw pointer.
#pragma once

#include <optional>
#include <string>

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include "kernels.h"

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
    return static_cast<const T*>(tensor.const_data_ptr());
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

inline int64_t size(const Tensor& tensor, int64_t dim) {
  require(dim < tensor.dim(), "a tensor has too few dimensions");
  return tensor.size(dim);
}

// Calls body(T{}) with the one of Types that the tensor holds.
template <typename... Types, typename Body>
void dispatch(const Tensor& tensor, const Body& body) {
  const ScalarType type = tensor.scalar_type();
  require(((type == kType<Types> && (body(Types{}), true)) || ...),
          "unsupported dtype");
}

}  // namespace bls
