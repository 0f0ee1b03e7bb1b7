// What all kernels of lt_linear_fp8 share: its arguments, their checks, and its forward.
#pragma once

#include "ops/fp8/layer.h"

namespace ltmatmul::ops {

struct LinearFp8Args {
  const Tensor& input;
  const Layer& layer;
  std::string_view activation;
  const MaybeTensor &residual, &weight_scale, &input_scale;
  std::string_view scaling;
  std::optional<ScalarType> out_dtype, grad_dtype;
  std::optional<bool> fast_accum;
};

// The op's own signature around a kernel that takes the struct.
template <Tensor kKernel(const LinearFp8Args&)>
Tensor linear_fp8_op(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                     std::string_view activation, const MaybeTensor& residual,
                     const MaybeTensor& weight_scale, const MaybeTensor& input_scale,
                     std::string_view scaling, std::optional<ScalarType> out_dtype,
                     std::optional<ScalarType> grad_dtype, std::optional<bool> fast_accum) {
  return kKernel({input,
                  {weight, bias},
                  activation,
                  residual,
                  weight_scale,
                  input_scale,
                  scaling,
                  out_dtype,
                  grad_dtype,
                  fast_accum});
}

namespace call {
Tensor linear_fp8(const LinearFp8Args& args);
}  // namespace call

struct CheckedLinearFp8 {
  explicit CheckedLinearFp8(const LinearFp8Args& args);

  const Tensor& input;
  const Layer& layer;
  const Tensor& residual;
  Fp8Settings settings;
  Tensor input_scale, weight_scale;  // float32, in the natural layout
};

// Casts both operands. With `kept`, it also makes what the tracked gradients will need. A
// `shared` cast of the input is used if it is enough, and otherwise replaced.
Tensor quantized_forward(const CheckedLinearFp8& checked, KeptLayer* kept = nullptr,
                         CastResult* shared = nullptr);

// Leaves the input as it is. The result still lacks the residual and the cast to out_dtype.
Tensor weight_only_forward(const CheckedLinearFp8& checked);

}  // namespace ltmatmul::ops
