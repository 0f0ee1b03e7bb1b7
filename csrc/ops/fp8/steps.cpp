#include "ops/fp8/steps.h"

#include "ops/core/find_op.h"
#include "ops/core/policy.h"

namespace ltmatmul::ops {

TensorPair gemm_fp8(const Fp8Gemm& gemm) {
  static const auto op = find_op<decltype(gemm_fp8_op<gemm_fp8>)>("_gemm_fp8");
  return op.call(gemm.a.data, gemm.a.scale, gemm.b.data, gemm.b.scale, gemm.sizes, gemm.dtype,
                 static_cast<int64_t>(gemm.role), gemm.fast_accum, gemm.policy,
                 or_nullopt(gemm.bias), or_nullopt(gemm.residual),
                 static_cast<int64_t>(gemm.activation), gemm.keep_pre);
}

Tensor dequantize(const Tensor& data, const Tensor& scale, ScalarType dtype) {
  static const auto op = find_op<decltype(dequantize)>("_dequantize_rows");
  return op.call(data, scale, dtype);
}

Tensor weight_only_linear(const Tensor& input, const Tensor& weight, const Tensor& scale,
                          const MaybeTensor& bias) {
  static const auto op = find_op<decltype(weight_only_linear)>("_weight_only_linear");
  return op.call(input, weight, scale, bias);
}

bool can_decode(const Tensor& input, const Quantized& weight, int64_t most_rows) {
  const Policy policy = current_policy();
  if (!input.is_cuda() || policy.batch_invariant || policy.fp8 == Route::kDequantized) return false;
  const Tensor& data = weight.data;
  const auto steps = static_cast<uintptr_t>(data.size(1) | data.stride(0));
  return is_16_bit(input.scalar_type()) && rows_of(input) <= most_rows &&
         data.scalar_type() == at::kFloat8_e4m3fn && grain_of(weight) <= Grain::kRow &&
         data.stride(1) == 1 &&
         (reinterpret_cast<uintptr_t>(data.const_data_ptr()) | steps) % 16 == 0;
}

}  // namespace ltmatmul::ops
