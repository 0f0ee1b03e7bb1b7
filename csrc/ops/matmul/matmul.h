// What all kernels of lt_matmul_epilogue share: its arguments, their checks, and its meaning.
#pragma once

#include "lt/epilogue.h"
#include "ops/core/checks.h"

namespace ltmatmul::ops {

using MatmulOutputs = std::tuple<Tensor, Tensor, Tensor, Tensor>;

// Absent tensors are undefined.
struct MatmulArgs {
  Tensor a, b;
  std::string_view epilogue = "none";
  Tensor bias, aux, c;
  Tensor a_scale, b_scale, c_scale, out_scale;
  at::Scalar alpha = 1, beta = 1;
  std::optional<ScalarType> out_dtype;
  bool amax = false, fast_accum = false;
};

// The op's own signature around a kernel that takes the struct.
template <MatmulOutputs kKernel(const MatmulArgs&)>
MatmulOutputs matmul_op(const Tensor& a, const Tensor& b, std::string_view epilogue,
                        const MaybeTensor& bias, const MaybeTensor& aux, const MaybeTensor& c,
                        const MaybeTensor& a_scale, const MaybeTensor& b_scale,
                        const MaybeTensor& c_scale, const MaybeTensor& out_scale,
                        const at::Scalar& alpha, const at::Scalar& beta,
                        std::optional<ScalarType> out_dtype, bool amax, bool fast_accum) {
  return kKernel({a, b, epilogue, or_undefined(bias), or_undefined(aux), or_undefined(c),
                  or_undefined(a_scale), or_undefined(b_scale), or_undefined(c_scale),
                  or_undefined(out_scale), alpha, beta, out_dtype, amax, fast_accum});
}

namespace call {
MatmulOutputs matmul_epilogue(const MatmulArgs& args);
}  // namespace call

// The sizes of a batched GEMM's outputs. Those that its epilogue does not touch are {0}.
struct MatmulSizes {
  at::SymDimVector out, aux{0}, sums{0};
};

struct MatmulOperands {
  const Tensor &a, &b;
  const Tensor &bias, &aux, &c;  // may be undefined
};

const lt::EpilogueInfo& parse_epilogue(std::string_view name);

// Checks sizes, and that the epilogue gets the operands that it reads.
MatmulSizes check_matmul_sizes(const MatmulOperands& operands, const lt::EpilogueInfo& epilogue);

ScalarType checked_out_dtype(const Tensor& a, std::optional<ScalarType> out_dtype);

struct CheckedMatmul {
  explicit CheckedMatmul(const MatmulArgs& args);

  const lt::EpilogueInfo& epilogue;
  MatmulSizes sizes;  // here aux is {0} unless it is written
  ScalarType dtype;
  ScalarType extra_dtype;  // of bias, c and sums: the output's, or bfloat16 if that is FP8
  ScalarType aux_dtype;
  Tensor a_scale, b_scale;  // float32, for a and for b's transpose
};

// Everything after alpha * a @ b, in ATen. `product` may be wider than the output.
MatmulOutputs finish_matmul(const Tensor& product, const MatmulArgs& args,
                            const CheckedMatmul& checked);

MatmulOutputs stock_matmul_epilogue(const MatmulArgs& args);

}  // namespace ltmatmul::ops
