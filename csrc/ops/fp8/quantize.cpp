// The ops behind `quantize` and `dequantize`.
#include <ATen/ops/_unsafe_view.h>

#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/fp8/cast.h"
#include "ops/fp8/gemm.h"

namespace ltmatmul::ops {
namespace {

TensorPair quantize(const Tensor& tensor, int64_t grain, ScalarType dtype) {
  TORCH_CHECK_VALUE(is_fp8(dtype), "dtype must be float8_e4m3fn or float8_e5m2, but got ",
                    name_of(dtype));
  TORCH_CHECK(
      tensor.dim() >= 1 && (is_16_bit(tensor.scalar_type()) || tensor.scalar_type() == at::kFloat),
      "the tensor must be bfloat16, float16 or float32 [..., K], but got ", describe(tensor));
  TORCH_CHECK_VALUE(grain >= 1 && grain <= static_cast<int64_t>(Grain::k128x128),
                    "there is no grain ", grain);
  const auto [data, scale] =
      call::cast_fp8(tensor.detach(), {.dtype = dtype, .straight = static_cast<Grain>(grain)})[0]
          .straight;
  return {at::_unsafe_view_symint(data.narrow_symint(1, 0, tensor.sym_size(-1)).contiguous(),
                                  tensor.sym_sizes()),
          scale.contiguous()};
}

Tensor checked_dequantize(const Tensor& data, const Tensor& scale, ScalarType dtype) {
  TORCH_CHECK(data.dim() >= 1 && is_fp8(data.scalar_type()),
              "data must be float8_e4m3fn or float8_e5m2 [..., K], but got ", describe(data));
  TORCH_CHECK_VALUE(is_served(dtype),
                    "dtype must be bfloat16, float16, float32 or float64, but got ",
                    name_of(dtype));
  return at::_unsafe_view_symint(
      call::dequantize(as_rows(data.detach()), checked_scale("scale", scale.detach(), data), dtype),
      data.sym_sizes());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  define(m, "_quantize(Tensor tensor, int grain, ScalarType dtype) -> (Tensor data, Tensor scale)");
  define(m, "_dequantize(Tensor data, Tensor scale, ScalarType dtype) -> Tensor");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeImplicitAutograd, m) {
  m.impl("_quantize", quantize);
  m.impl("_dequantize", checked_dequantize);
}

}  // namespace ltmatmul::ops
