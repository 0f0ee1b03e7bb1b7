#include "ops/gemm/decode.h"

#include "kernels/gemm/decode.h"
#include "lt/error.h"
#include "ops/gemm/records.h"

namespace ltmatmul::ops {

bool can_decode(const Tensor& input, const Quantized& weight) {
  const Tensor& data = weight.data;
  const auto lengths = static_cast<uintptr_t>(data.size(1) | data.stride(0));
  return is_16_bit(input.scalar_type()) && data.scalar_type() == at::kFloat8_e4m3fn &&
         grain_of(weight) <= Grain::kRow && data.stride(1) == 1 &&
         (reinterpret_cast<uintptr_t>(data.const_data_ptr()) | lengths) % 16 == 0;
}

Tensor run_decode(const Context& context, const Tensor& input, const Quantized& weight,
                  const Tensor& bias) {
  const Tensor& data = weight.data;
  const Matrix given = matrix_of(input, Order::kRowMajor);
  const Matrix rows = resized(context, given, given.rows, given.columns);
  const Matrix vector = matrix_of(bias, Order::kRowMajor);
  at::DimVector sizes(input.sizes());
  sizes.back() = data.size(0);
  Matrix out = matrix_of(context.empty(sizes, input.scalar_type()));
  lt::require(kernels::decode({.extent = out.extent(),
                               .k = rows.columns,
                               .input = rows.as_rows(),
                               .weight = {const_cast<void*>(data.const_data_ptr()), data.stride(0)},
                               .scales = scales_of(weight.scale, grain_of(weight)),
                               .bias = vector.data(),
                               .out = out.as_rows()},
                              context.queue()),
              "the weight-only kernel");
  if (is_recording()) {
    record({"forward", rows.rows, rows.columns, out.columns, data.scalar_type(), Route::kWeightOnly,
            false, vector ? "bias" : "none"});
  }
  return std::move(out.owner);
}

}  // namespace ltmatmul::ops
