// The FP8 steps that are kernels of our own.
#include "ops/fp8/fp8_casts.h"

#include <torch/library.h>

#include <span>

#include "kernels/gemm/decode.h"
#include "lt/error.h"
#include "ops/core/dispatch.h"
#include "ops/fp8/cast.h"
#include "ops/fp8/steps.h"
#include "ops/gemm/records.h"

namespace ltmatmul::ops {
namespace {

// Above this, dequantising the weight for cuBLASLt costs less than reading it again and again.
constexpr int64_t kMostRowsForWeightOnly = 64;

kernels::Scales scales_of(const Tensor& scale, Grain grain) {
  kernels::Scales scales{const_cast<float*>(scale.const_data_ptr<float>())};
  if (grain >= Grain::kRow) scales.row_stride = scale.stride(0);
  if (grain >= Grain::k1x128) scales.block_stride = scale.stride(1);
  if (grain == Grain::k128x128) scales.row_shift = 7;
  return scales;
}

kernels::Fp8Target target_of(const Quantized& matrix, Grain grain, bool dynamic) {
  if (grain == Grain::kNone) return {};
  kernels::Fp8Target target{grain, dynamic, scales_of(matrix.scale, grain)};
  if (matrix.data.defined()) target.rows = {matrix.data.mutable_data_ptr(), matrix.data.size(1)};
  return target;
}

kernels::CastOutput output_of(const CastResult& result, const CastRequest& request) {
  return {target_of(result.straight, request.straight, !request.straight_scale.defined()),
          target_of(result.transposed, request.transposed,
                    !request.transposed_scale.defined() && !request.shares_scale()),
          result.sums.defined() ? result.sums.mutable_data_ptr() : nullptr};
}

// False if the kernel lacks the producer for these operands.
bool try_cast(const Context& context, at::TensorList operands, const CastRequest& request,
              Producer producer, std::span<const CastResult> results) {
  std::array<Matrix, 3> matrices;
  for (size_t i = 0; i < operands.size(); ++i)
    matrices.at(i) = matrix_of(operands[i], Order::kRowMajor);
  kernels::Cast args{.extent = matrices[0].extent(),
                     .producer = producer,
                     .activation = request.activation,
                     .x = matrices[0].as_rows(),
                     .y = matrices[1].as_rows(),
                     .z = matrices[2].as_rows(),
                     .e5m2 = request.dtype == at::kFloat8_e5m2,
                     .first = output_of(results[0], request),
                     .wide_sums = request.sums != matrices[0].dtype()};
  if (!kernels::can_produce(args)) return false;
  if (producer == Producer::kGateBackward) args.second = output_of(results[1], request);
  const c10::DataPtr scratch = context.scratch(kernels::cast_scratch_bytes(args));
  args.scratch = scratch.get();
  lt::require(kernels::cast_fp8(args, context.queue()), "the FP8 cast kernel");
  return true;
}

CastResults cuda_cast(at::TensorList operands, const CastRequest& request) {
  const Context context(operands[0].device());
  CastResults results =
      allocate_results(operands[0], request, [&](auto sizes, auto strides, ScalarType dtype) {
        return context.empty_strided(C10_AS_INTARRAYREF_SLOW(sizes),
                                     C10_AS_INTARRAYREF_SLOW(strides), dtype);
      });
  if (!try_cast(context, operands, request, request.producer, results)) {
    const std::vector<Tensor> values = produced_values(operands, request);
    for (size_t i = 0; i < values.size(); ++i) {
      try_cast(context, values[i], request, Producer::kCopy, {&results[i], 1});
    }
  }
  return results;
}

Tensor cuda_dequantize(const Tensor& data, const Tensor& scale, ScalarType dtype) {
  return dequantized(Context(data.device()), matrix_of(data, Order::kRowMajor), scale, dtype).owner;
}

Tensor cuda_weight_only(const Tensor& input, const Tensor& weight, const Tensor& scale,
                        const MaybeTensor& bias) {
  if (!can_decode(input, {weight, scale}, kMostRowsForWeightOnly)) {
    return call::linear(input, cuda_dequantize(weight, scale, input.scalar_type()), bias);
  }
  const Context context(input.device());
  const Matrix given = matrix_of(input, Order::kRowMajor);
  const Matrix rows = resized(context, given, given.rows, given.columns);
  const Matrix vector = matrix_of(or_undefined(bias), Order::kRowMajor);
  at::DimVector sizes(input.sizes());
  sizes.back() = weight.size(0);
  const Matrix out = matrix_of(context.empty(sizes, input.scalar_type()));
  lt::require(
      kernels::decode({.extent = out.extent(),
                       .k = rows.columns,
                       .input = rows.as_rows(),
                       .weight = {const_cast<void*>(weight.const_data_ptr()), weight.stride(0)},
                       .scales = scales_of(scale, grain_of({weight, scale})),
                       .bias = vector.data(),
                       .out = out.as_rows()},
                      context.queue()),
      "the weight-only kernel");
  record({"forward", rows.rows, rows.columns, out.columns, weight.scalar_type(), "weight_only",
          vector ? lt::Epilogue::kBias : lt::Epilogue::kNone});
  return out.owner;
}

}  // namespace

Matrix dequantized(const Context& context, const Matrix& data, const Tensor& scale,
                   ScalarType dtype) {
  Matrix out = matrix_of(context.empty({data.rows, data.columns}, dtype));
  lt::require(kernels::dequantize(
                  {out.extent(), data.as_rows(), data.dtype() == at::kFloat8_e5m2,
                   scales_of(scale, grain_of(scale, data.rows, data.columns)), out.as_rows()},
                  context.queue()),
              "the dequantisation kernel");
  return out;
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("_cast_fp8", cast_op<cuda_cast>);
  m.impl("_dequantize_rows", cuda_dequantize);
  m.impl("_weight_only_linear", cuda_weight_only);
}

}  // namespace ltmatmul::ops
