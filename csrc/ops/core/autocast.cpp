// Under autocast each op has the dtypes of the stock PyTorch code that it stands for.
#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/core/tracked.h"
#include "ops/fp8/network.h"
#include "ops/matmul/matmul.h"

namespace ltmatmul::ops {
namespace {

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

  MaybeTensor operator()(const MaybeTensor& tensor) const {
    return or_nullopt((*this)(or_undefined(tensor)));
  }

  [[nodiscard]] ScalarType dtype() const { return dtype_; }

  // An FP8 layer takes float32 parameters as they are, with one rounding and one pass less.
  [[nodiscard]] Layer layer(const Tensor& weight, const MaybeTensor& bias, bool fp8 = false) const {
    Layer cast(weight, bias);
    if (!fp8 || weight.scalar_type() != at::kFloat) cast.weight = (*this)(weight);
    if (!fp8 || (cast.bias && cast.bias->scalar_type() != at::kFloat))
      cast.bias = (*this)(cast.bias);
    return cast;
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

template <c10::DeviceType kDevice>
Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              std::string_view activation, const MaybeTensor& residual) {
  const Caster cast(kDevice);
  return cast.with_residual(input, residual, [&](const Tensor& x, const MaybeTensor& addend) {
    return tracked_linear(x, cast.layer(weight, bias), activation, addend);
  });
}

template <c10::DeviceType kDevice>
Tensor linear_fp8(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                  std::string_view activation, const MaybeTensor& residual,
                  const MaybeTensor& weight_scale, const MaybeTensor& input_scale,
                  std::string_view scaling, std::optional<ScalarType> out_dtype,
                  std::optional<ScalarType> grad_dtype, std::optional<bool> fast_accum) {
  const Caster cast(kDevice);
  const ScalarType dtype = out_dtype.value_or(cast.dtype());
  const auto run = [&](const Tensor& x, const MaybeTensor& addend) {
    return tracked_linear_fp8(
        x, cast.layer(weight, bias, true),
        {activation, addend, weight_scale, input_scale, scaling, dtype, grad_dtype, fast_accum});
  };
  return cast.with_residual(input, residual, run, dtype);
}

template <c10::DeviceType kDevice>
Tensor mlp(const Tensor& input, const Tensor& weight1, const MaybeTensor& bias1,
           const Tensor& weight2, const MaybeTensor& bias2, std::string_view activation,
           const MaybeTensor& residual, bool recompute, std::optional<std::string_view> fp8) {
  const Caster cast(kDevice);
  return cast.with_residual(input, residual, [&](const Tensor& x, const MaybeTensor& addend) {
    return tracked_mlp(x, cast.layer(weight1, bias1, fp8.has_value()),
                       cast.layer(weight2, bias2, fp8.has_value()),
                       {activation, addend, recompute, fp8});
  });
}

template <c10::DeviceType kDevice>
Tensor gated_mlp(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                 const Tensor& down_weight, std::string_view activation,
                 const MaybeTensor& residual, const MaybeTensor& gate_bias,
                 const MaybeTensor& up_bias, const MaybeTensor& down_bias, bool recompute,
                 std::optional<std::string_view> fp8) {
  const Caster cast(kDevice);
  return cast.with_residual(input, residual, [&](const Tensor& x, const MaybeTensor& addend) {
    return tracked_gated_mlp(x, cast.layer(gate_weight, gate_bias, fp8.has_value()),
                             cast.layer(up_weight, up_bias, fp8.has_value()),
                             cast.layer(down_weight, down_bias, fp8.has_value()),
                             {activation, addend, recompute, fp8});
  });
}

template <c10::DeviceType kDevice>
MatmulOutputs cast_matmul(const MatmulArgs& given) {
  const Caster cast(kDevice);
  MatmulArgs args = given;
  args.a = cast(args.a);
  args.b = cast(args.b);
  for (Tensor* extra : {&args.bias, &args.aux, &args.c}) {
    if (extra->defined() && extra->scalar_type() != args.out_dtype) *extra = cast(*extra);
  }
  return matmul_epilogue(args);
}

template <c10::DeviceType kDevice>
void register_autocast(torch::Library& m) {
  m.impl("lt_linear", linear<kDevice>);
  m.impl("lt_linear_fp8", linear_fp8<kDevice>);
  m.impl("lt_mlp", mlp<kDevice>);
  m.impl("lt_gated_mlp", gated_mlp<kDevice>);
  m.impl("lt_matmul_epilogue", matmul_op<cast_matmul<kDevice>>);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCPU, m) { register_autocast<at::kCPU>(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCUDA, m) { register_autocast<at::kCUDA>(m); }

}  // namespace ltmatmul::ops
