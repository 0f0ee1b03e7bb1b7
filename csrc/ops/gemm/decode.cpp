#include "ops/gemm/decode.h"

#include <ATen/Context.h>

#include <algorithm>

#include "kernels/gemm/decode.h"
#include "kernels/gemm/hopper/widening.h"
#include "lt/error.h"
#include "ops/core/checks.h"
#include "ops/gemm/hopper.h"
#include "ops/gemm/records.h"

namespace ltmatmul::ops {

bool may_split(ScalarType dtype) {
  if (!is_16_bit(dtype)) return true;
  const at::Context& switches = at::globalContext();
  const auto option = dtype == at::kHalf ? switches.allowFP16ReductionCuBLAS()
                                         : switches.allowBF16ReductionCuBLAS();
  return option != at::CuBLASReductionOption::DisallowReducedPrecisionDisallowSplitK;
}

bool can_decode(const Tensor& input, const Quantized& weight) {
  const Tensor& data = weight.data;
  const auto lengths = static_cast<uintptr_t>(data.size(1) | data.stride(0));
  return is_16_bit(input.scalar_type()) && data.scalar_type() == at::kFloat8_e4m3fn &&
         grain_of(weight) != Grain::k1x128 && data.stride(1) == 1 &&
         (reinterpret_cast<uintptr_t>(data.const_data_ptr()) | lengths) % 16 == 0;
}

bool can_widen(const Context& context, const Tensor& input, const Quantized& weight) {
  const Tensor& data = weight.data;
  if (!kernels::hopper::is_available(context.queue()) || !can_decode(input, weight)) return false;
  if (input.numel() == 0 || data.numel() == 0 || data.stride(0) < data.size(1)) return false;
  const int64_t terms = input.size(-1);
  const int64_t largest = std::max({input.numel() / terms, data.size(0), data.stride(0)});
  return terms % 8 == 0 && largest <= kernels::hopper::kLargestSize;
}

std::optional<Tensor> run_decode(const Context& context, Route route, const Tensor& input,
                                 const Quantized& weight, const DecodeTail& tail) {
  const Tensor& data = weight.data;
  const auto aligned = [&](const Tensor& tensor) {
    const Matrix given = matrix_of(tensor, Order::kRowMajor);
    return resized(context, given, given.rows, given.columns);
  };
  const Matrix rows = aligned(input);
  const Matrix addend = aligned(tail.addend);
  const Matrix vector = matrix_of(tail.bias, Order::kRowMajor);
  at::DimVector sizes(input.sizes());
  sizes.back() = data.size(tail.backward ? 1 : 0);
  Matrix out = matrix_of(context.empty(sizes, input.scalar_type()));
  TORCH_CHECK(!addend || (addend.dtype() == out.dtype() && addend.rows == out.rows &&
                          addend.columns == out.columns),
              "the addend must be like ", describe(out.owner), ", but got ", describe(tail.addend));
  const kernels::Decode args{.extent = out.extent(),
                             .k = rows.columns,
                             .input = rows.as_rows(),
                             .weight = {const_cast<void*>(data.const_data_ptr()), data.stride(0)},
                             .scales = scales_of(weight.scale, grain_of(weight)),
                             .bias = vector.data(),
                             .out = out.as_rows(),
                             .transposed = tail.backward,
                             .addend = addend.as_rows()};
  if (route == Route::kWeightOnly) {
    lt::require(kernels::decode(args, context.queue()), "the weight-only kernel");
  } else if (!was_launched(kernels::hopper::widening_gemm(args, may_split(input.scalar_type()),
                                                          context.queue()),
                           "the widening GEMM")) {
    return std::nullopt;
  }
  if (is_recording()) {
    record({tail.backward ? "grad_input" : "forward", rows.rows, rows.columns, out.columns,
            data.scalar_type(), route, false, vector ? "bias" : "none"});
  }
  return std::move(out.owner);
}

}  // namespace ltmatmul::ops
