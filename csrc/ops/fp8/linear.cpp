// The schema and the reference of lt_linear_fp8, which is made of the private FP8 ops.
#include "ops/fp8/linear.h"

#include <ATen/TensorOperators.h>

#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/core/dispatch.h"
#include "ops/linear/linear.h"

namespace ltmatmul::ops {
namespace {

// The weight gradient reads the transposed input in the place of a weight.
CastResult cast_input(const CheckedLinearFp8& checked, bool transposed) {
  const Tensor& input = checked.input;
  const Tensor& scale = checked.input_scale;
  if (is_fp8(input.scalar_type())) {
    const Tensor rows = as_rows(input);
    if (!transposed) return {.straight = {rows, scale}};
    const Tensor values = call::dequantize(rows, scale, at::kFloat);
    return {{rows, scale},
            call::cast_fp8(values, {.transposed = checked.settings.weight})[0].transposed};
  }
  const Grain grain = given_or(checked.settings.input, scale, input);
  const Grain across = scale.defined() && grain == Grain::kTensor ? grain : checked.settings.weight;
  return call::cast_fp8(input, {.straight = grain,
                                .transposed = transposed ? across : Grain::kNone,
                                .straight_scale = scale})[0];
}

Tensor composed_linear_fp8(const LinearFp8Args& args) {
  const CheckedLinearFp8 checked(args);
  if (checked.settings.input != Grain::kNone) return quantized_forward(checked);
  const Tensor out = weight_only_forward(checked);
  return as_dtype(checked.residual.defined() ? out + checked.residual : out,
                  checked.settings.out_dtype);
}

}  // namespace

CheckedLinearFp8::CheckedLinearFp8(const LinearFp8Args& args)
    : input(args.input),
      layer(args.layer),
      residual(or_undefined(args.residual)),
      settings(settings_for(input, args.scaling, args.activation)) {
  settings.out_dtype = args.out_dtype.value_or(settings.out_dtype);
  settings.grad_dtype = args.grad_dtype.value_or(settings.grad_dtype);
  settings.fast_accum = args.fast_accum.value_or(false);
  TORCH_CHECK_VALUE(!args.out_dtype || is_castable(settings.out_dtype),
                    "out_dtype must be bfloat16, float16 or float32, but got ",
                    name_of(settings.out_dtype));
  TORCH_CHECK_VALUE(is_fp8(settings.grad_dtype),
                    "grad_dtype must be float8_e4m3fn or float8_e5m2, but got ",
                    name_of(settings.grad_dtype));
  check_fp8_input(input, /*may_be_fp8=*/true);
  check_fp8_layer(input, layer, input.sym_size(-1), settings, /*may_be_fp8=*/true);
  check_fp8_output(input, layer, residual, settings, or_undefined(args.input_scale).defined());
  input_scale = checked_scale("input_scale", or_undefined(args.input_scale), input);
  weight_scale = checked_scale("weight_scale", or_undefined(args.weight_scale), layer.weight);
  TORCH_CHECK_VALUE(settings.input != Grain::kNone || !input_scale.defined(),
                    "scaling 'weight_only' leaves the input as it is, but got the input_scale ",
                    describe(input_scale));
}

Tensor quantized_forward(const CheckedLinearFp8& checked, KeptLayer* kept, CastResult* shared) {
  const auto& [input, layer, residual, settings, input_scale, weight_scale] = checked;
  const bool training = kept != nullptr;
  const bool tracks_input = training && input.requires_grad();
  const bool transposed = training && layer.trained_weight.requires_grad();
  CastResult own;
  CastResult& cast = shared != nullptr ? *shared : own;
  if (!(transposed ? cast.transposed : cast.straight).data.defined()) {
    cast = cast_input(checked, transposed);
  }
  Fp8Gemm gemm = forward_gemm(input, cast, layer, weight_scale, settings, kept, tracks_input);
  gemm.residual = residual;
  gemm.activation = settings.activation;
  gemm.keep_pre =
      training && settings.activation != Activation::kNone && (tracks_input || layer.trains());
  auto [out, pre] = call::gemm_fp8(gemm);
  if (training) kept->pre = std::move(pre);
  return std::move(out);
}

Tensor weight_only_forward(const CheckedLinearFp8& checked) {
  const auto& [input, layer, residual, settings, input_scale, weight_scale] = checked;
  const auto [data, scale] = stored_weight(layer.weight, weight_scale, settings);
  const ScalarType wide = c10::promoteTypes(input.scalar_type(), settings.out_dtype);
  Tensor out = call::weight_only_linear(as_dtype(input, wide), data, scale,
                                        or_nullopt(as_dtype(or_undefined(layer.bias), wide)));
  if (settings.activation == Activation::kNone) return out;
  return call::activate(out, name_of(settings.activation), std::nullopt);
}

Tensor call::linear_fp8(const LinearFp8Args& args) {
  return op_like<linear_fp8_op<linear_fp8>>("lt_linear_fp8")
      .call(args.input, args.layer.weight, args.layer.bias, args.activation, args.residual,
            args.weight_scale, args.input_scale, args.scaling, args.out_dtype, args.grad_dtype,
            args.fast_accum);
}

TORCH_LIBRARY_FRAGMENT(torch_ltmatmul, m) {
  define(m,
         "lt_linear_fp8(Tensor input, Tensor weight, Tensor? bias=None, str activation='none', "
         "Tensor? residual=None, Tensor? weight_scale=None, Tensor? input_scale=None, *, "
         "str scaling='row', ScalarType? out_dtype=None, ScalarType? grad_dtype=None, "
         "bool? fast_accum=None) -> Tensor");
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeExplicitAutograd, m) {
  m.impl("lt_linear_fp8", linear_fp8_op<composed_linear_fp8>);
}

// Here the checks see the transform's wrappers, and refuse them.
TORCH_LIBRARY_IMPL(torch_ltmatmul, FuncTorchDynamicLayerFrontMode, m) {
  m.impl("lt_linear_fp8", linear_fp8_op<composed_linear_fp8>);
}

}  // namespace ltmatmul::ops
