// The private ops that multiply and dequantise FP8 matrices.
#pragma once

#include "ops/core/scales.h"

namespace ltmatmul::ops {

// How `explain` names a GEMM, and which of its sizes counts tokens.
enum class Role : uint8_t { kForward, kGradInput, kGradWeight };

// activation(a @ b.T + bias) + residual, in the shape `sizes`. Either operand's rows may be longer
// than the other's by zeros.
struct Fp8Gemm {
  Quantized a, b;
  at::SymDimVector sizes;
  c10::SymInt depth = 0;  // the terms of each sum without those zeros, for counts of FLOPs
  ScalarType dtype = at::kBFloat16;
  Role role = Role::kForward;
  bool fast_accum = false;
  int64_t policy = 0;
  Tensor bias, residual;
  Activation activation = Activation::kNone;
  bool keep_pre = false;
  // A layer's own dtype keeps a float32 weight gradient on tensor cores where FP8 is missing.
  ScalarType dequantized_dtype = at::kFloat;
};

// The op's own signature around a kernel that takes the struct.
template <TensorPair kKernel(const Fp8Gemm&)>
TensorPair gemm_fp8_op(const Tensor& a, const Tensor& a_scale, const Tensor& b,
                       const Tensor& b_scale, c10::SymIntArrayRef sizes, ScalarType dtype,
                       int64_t role, bool fast_accum, int64_t policy, const MaybeTensor& bias,
                       const MaybeTensor& residual, int64_t activation, bool keep_pre,
                       c10::SymInt depth, std::optional<ScalarType> dequantized_dtype) {
  return kKernel({{a, a_scale},
                  {b, b_scale},
                  at::SymDimVector(sizes),
                  std::move(depth),
                  dtype,
                  static_cast<Role>(role),
                  fast_accum,
                  policy,
                  or_undefined(bias),
                  or_undefined(residual),
                  static_cast<Activation>(activation),
                  keep_pre,
                  dequantized_dtype.value_or(at::kFloat)});
}

namespace call {

// The output, and the pre-activation if it is to be kept.
TensorPair gemm_fp8(const Fp8Gemm& gemm);

// A contiguous matrix. The scale must have passed checked_scale.
Tensor dequantize(const Tensor& data, const Tensor& scale, ScalarType dtype);

// input @ dequantize(weight).T + bias, with the input left as it is.
Tensor weight_only_linear(const Tensor& input, const Tensor& weight, const Tensor& scale,
                          const MaybeTensor& bias);

// grad @ dequantize(weight) + addend, under the policy of the layer's forward.
Tensor weight_only_backward(const Tensor& grad, const Tensor& weight, const Tensor& scale,
                            const MaybeTensor& addend, int64_t policy);

}  // namespace call

// weight_only_linear and weight_only_backward, by a copy of the weight in the input's dtype.
Tensor dequantizing_linear(const Tensor& input, const Tensor& weight, const Tensor& scale,
                           const MaybeTensor& bias);
Tensor dequantizing_backward(const Tensor& grad, const Tensor& weight, const Tensor& scale,
                             const MaybeTensor& addend, int64_t policy);

}  // namespace ltmatmul::ops
