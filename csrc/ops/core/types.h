// Names and small helpers that all of the op layer uses.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>
#include <string_view>
#include <tuple>

#include "common/activation.h"

namespace ltmatmul::ops {

using at::ScalarType;
using at::Tensor;
using MaybeTensor = std::optional<Tensor>;
using TensorPair = std::tuple<Tensor, Tensor>;
using TensorTriple = std::tuple<Tensor, Tensor, Tensor>;

// An absent tensor arrives as nullopt from Python, and may be an undefined one from C++.
inline const Tensor& or_undefined(const MaybeTensor& tensor) {
  static const auto* const undefined = new Tensor;
  return tensor.has_value() ? *tensor : *undefined;
}

inline MaybeTensor or_nullopt(const Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : std::nullopt;
}

inline bool is_16_bit(ScalarType dtype) { return dtype == at::kHalf || dtype == at::kBFloat16; }

inline bool is_served(ScalarType dtype) {
  return is_16_bit(dtype) || dtype == at::kFloat || dtype == at::kDouble;
}

inline bool is_fp8(ScalarType dtype) {
  return dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e5m2;
}

inline bool is_fp4(ScalarType dtype) { return dtype == at::kFloat4_e2m1fn_x2; }

inline bool is_narrow(ScalarType dtype) { return is_fp8(dtype) || is_fp4(dtype); }

inline int64_t values_per_element(ScalarType dtype) { return is_fp4(dtype) ? 2 : 1; }

inline std::string name_of(ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

// All sizes but the last, multiplied.
inline c10::SymInt rows_of(const Tensor& tensor) {
  c10::SymInt rows = 1;
  for (int64_t i = 0; i + 1 < tensor.dim(); ++i) rows *= tensor.sym_size(i);
  return rows;
}

// The tensor's sizes with another last one.
inline at::SymDimVector with_last_size(const Tensor& tensor, c10::SymInt last) {
  at::SymDimVector sizes(tensor.sym_sizes());
  sizes.back() = std::move(last);
  return sizes;
}

inline Tensor new_empty(const Tensor& like, c10::SymIntArrayRef sizes, ScalarType dtype) {
  return like.new_empty_symint(sizes, like.options().dtype(dtype));
}

inline Tensor empty_rows(const Tensor& like, const c10::SymInt& columns) {
  return new_empty(like, with_last_size(like, columns), like.scalar_type());
}

inline Tensor only_if(bool condition, const Tensor& tensor) {
  return condition ? tensor : Tensor();
}

// [..., C] as [rows, C]. Unlike a size of -1, this also serves empty tensors.
inline Tensor as_rows(const Tensor& tensor) {
  return tensor.reshape_symint({rows_of(tensor), tensor.sym_size(-1)});
}

// A layer's parameters as the GEMMs read them, and as they are trained. The two differ under
// autocast, where gradients bypass the cast so that the GEMM can write them in fp32.
struct Layer {
  const Tensor& weight;
  const MaybeTensor& bias;
  const Tensor& trained_weight = weight;
  const MaybeTensor& trained_bias = bias;

  [[nodiscard]] bool trains() const {
    return trained_weight.requires_grad() || or_undefined(trained_bias).requires_grad();
  }
};

}  // namespace ltmatmul::ops
