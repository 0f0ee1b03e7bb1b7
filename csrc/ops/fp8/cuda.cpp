// The CUDA kernels of the FP8 ops.
#include <torch/library.h>

#include <bit>
#include <span>

#include "lt/error.h"
#include "ops/fp8/linear.h"
#include "ops/gemm/decode.h"
#include "ops/linear/cuda.h"
#include "ops/linear/linear.h"
#include "ops/routes/choice.h"
#include "ops/routes/rules.h"

namespace ltmatmul::ops {
namespace {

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

// Drops the unused columns of transposed block scales.
Quantized without_padding(const Quantized& matrix) {
  const c10::SymInt blocks = blocks_in(matrix.data.sym_size(1));
  if (matrix.scale.dim() < 2 || matrix.scale.sym_size(1) <= blocks || matrix.scale.numel() == 1)
    return matrix;
  return {matrix.data, matrix.scale.narrow_symint(1, 0, blocks)};
}

TensorPair cuda_gemm(const Fp8Gemm& args) {
  constexpr std::array kOps{"forward", "grad_input", "grad_weight"};
  const Context context(args.a.data.device(), backward_policy(args.policy));
  const Quantized a = without_padding(args.a);
  const Quantized b = without_padding(args.b);
  Gemm layer{.a = matrix_of(args.a.data),
             .b = matrix_of(args.b.data).t(),
             .tokens = args.role == Role::kGradWeight ? Tokens::kInner : Tokens::kRows,
             .a_scale = {a.scale, grain_of(a)},
             .b_scale = {b.scale, grain_of(b)},
             .fast_accum = args.fast_accum,
             .dequantized_dtype = args.dequantized_dtype};
  return run_layer(
      context, layer,
      {at::DimVector(C10_AS_INTARRAYREF_SLOW(args.sizes)), args.dtype, args.bias, args.residual,
       args.activation, args.keep_pre ? Keep::kPreActivation : Keep::kNothing,
       kOps.at(static_cast<size_t>(args.role))});
}

// The form of both kernels follows the number of tokens, so they promise no batch invariance.
WeightOnlyCase case_of(const Context& context, const Tensor& input, const Quantized& weight,
                       bool backward = false) {
  const bool may_vary = !context.policy().batch_invariant;
  return {{rows_of(input).expect_int(), input.size(-1), weight.data.size(backward ? 1 : 0)},
          may_vary && !backward && can_decode(input, weight),
          may_vary && can_widen(context, input, weight),
          grain_of(weight) == Grain::k128x128,
          backward};
}

struct WeightOnlyStep {
  const Context& context;
  const Tensor& input;
  const Quantized& weight;
  const DecodeTail& tail;
  const WeightOnlyCase& call;
};

bool supports_kernel(const WeightOnlyStep& step, Route route) {
  return route == Route::kWidened ? step.call.widens : step.call.decodes;
}

std::optional<Results> decode(const WeightOnlyStep& step, Route route, bool /*timed*/) {
  auto out = run_decode(step.context, route, step.input, step.weight, step.tail);
  return out ? std::optional(Results{std::move(*out)}) : std::nullopt;
}

std::optional<Results> dequantize_first(const WeightOnlyStep& step, Route /*route*/,
                                        bool /*timed*/) {
  const auto& [data, scale] = step.weight;
  return Results{step.tail.backward
                     ? dequantizing_backward(step.input, data, scale, or_nullopt(step.tail.addend),
                                             std::bit_cast<int64_t>(step.context.policy()))
                     : dequantizing_linear(step.input, data, scale, or_nullopt(step.tail.bias))};
}

constexpr auto kWeightOnlyRoutes = std::to_array<RouteRow<WeightOnlyStep>>({
    {Route::kDequantized, always, dequantize_first},
    {Route::kWeightOnly, supports_kernel, decode},
    {Route::kWidened, supports_kernel, decode},
});

Tensor run_weight_only(const Context& context, const Tensor& input, const Quantized& weight,
                       const DecodeTail& tail) {
  const WeightOnlyCase call = case_of(context, input, weight, tail.backward);
  const bool adds = tail.bias.defined() || tail.addend.defined();
  return std::move(run_step(
      kWeightOnlyRoutes, {context, input, weight, tail, call},
      {weight_only_route(context, call), context.policy().fp8,
       key_of(context, StepKind::kWeightOnly, call.mkn, input.scalar_type(), Activation::kNone,
              {call.backward, adds, call.decodes, call.block_scales})})[0]);
}

Tensor cuda_weight_only(const Tensor& input, const Tensor& weight, const Tensor& scale,
                        const MaybeTensor& bias) {
  return run_weight_only(Context(input.device()), input, {weight, scale}, {or_undefined(bias)});
}

Tensor cuda_weight_only_backward(const Tensor& grad, const Tensor& weight, const Tensor& scale,
                                 const MaybeTensor& addend, int64_t policy) {
  return run_weight_only(Context(grad.device(), backward_policy(policy)), grad, {weight, scale},
                         {.backward = true, .addend = or_undefined(addend)});
}

bool leaves_input_unquantized(const CheckedLinearFp8& checked) {
  const auto& [input, layer, residual, settings, input_scale, weight_scale] = checked;
  if (settings.input == Grain::kNone) return true;
  if (!is_fp8(layer.weight.scalar_type()) || input_scale.defined() ||
      settings.out_dtype != input.scalar_type()) {
    return false;
  }
  const Context context(input.device());
  return spares_input_cast(context, case_of(context, input, {layer.weight, weight_scale}));
}

Tensor cuda_linear_fp8(const LinearFp8Args& args) {
  const CheckedLinearFp8 checked(args);
  if (!leaves_input_unquantized(checked)) return quantized_forward(checked);
  const Tensor out = weight_only_forward(checked);
  if (checked.residual.defined()) out.add_(checked.residual);
  return as_dtype(out, checked.settings.out_dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, CUDA, m) {
  m.impl("lt_linear_fp8", linear_fp8_op<cuda_linear_fp8>);
  m.impl("_cast_fp8", cast_op<cuda_cast>);
  m.impl("_gemm_fp8", gemm_fp8_op<cuda_gemm>);
  m.impl("_dequantize_rows", cuda_dequantize);
  m.impl("_weight_only_linear", cuda_weight_only);
  m.impl("_weight_only_backward", cuda_weight_only_backward);
}

}  // namespace ltmatmul::ops
