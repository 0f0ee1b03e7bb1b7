// Under autocast each op has the dtypes of the stock PyTorch code that it stands for.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>

#include "ops/core/checks.h"

namespace ltmatmul::ops {

// Owns the cast parameters that a Layer refers to.
struct CastLayer {
  const Layer& given;
  Tensor weight;
  MaybeTensor bias;

  [[nodiscard]] Layer view() const { return {weight, bias, given.weight, given.bias}; }
};

// Casts operands, and keeps autocast off for as long as it lives.
class Caster {
 public:
  explicit Caster(c10::DeviceType device)
      : device_(device),
        dtype_(at::autocast::get_autocast_dtype(device)),
        no_autocast_(at::autocast::get_autocast_dispatch_key_from_device_type(device)) {}

  Tensor operator()(const Tensor& tensor) const {
    if (tensor.defined() && is_fp8(tensor.scalar_type())) return tensor;
    return at::autocast::cached_cast(dtype_, tensor, device_);
  }

  [[nodiscard]] ScalarType dtype() const { return dtype_; }

  // An FP8 layer takes float32 parameters as they are, with one rounding and one pass less.
  [[nodiscard]] CastLayer layer(const Layer& given, bool fp8 = false) const {
    const auto cast = [&](const Tensor& tensor) {
      return fp8 && tensor.defined() && tensor.scalar_type() == at::kFloat ? tensor
                                                                           : (*this)(tensor);
    };
    return {given, cast(given.weight), or_nullopt(cast(or_undefined(given.bias)))};
  }

  // A wider residual, such as a transformer's fp32 stream, keeps its precision: it is added
  // afterwards, with type promotion.
  template <typename Op>
  [[nodiscard]] Tensor with_residual(const Tensor& input, const MaybeTensor& residual, Op op,
                                     std::optional<ScalarType> out_dtype = std::nullopt) const {
    const Tensor cast = (*this)(input);
    const Tensor& addend = or_undefined(residual);
    if (!addend.defined() || addend.scalar_type() == out_dtype.value_or(cast.scalar_type()))
      return op(cast, residual);
    const Tensor out = op(cast, std::nullopt);
    check_same_device("residual", addend, "input", input);
    if (!out.is_nested()) check_broadcasts("residual", addend, out.sym_sizes());
    return out + addend;
  }

 private:
  c10::DeviceType device_;
  ScalarType dtype_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_;
};

}  // namespace ltmatmul::ops
