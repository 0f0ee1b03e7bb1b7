// A block whose GEMMs are all FP8. The activation and its derivative are computed inside the casts.
#include "ops/blocks/blocks.h"
#include "ops/core/activations.h"
#include "ops/core/checks.h"
#include "ops/fp8/layer.h"
#include "ops/linear/linear.h"

namespace ltmatmul::ops {
namespace {

using Kept = std::array<KeptLayer, 3>;

Fp8Settings checked_settings(const Block& block) {
  const auto& [kind, input, first, up, last, activation, residual, recompute, fp8, gate_first] =
      block;
  const std::string_view scaling = fp8.value_or("");
  TORCH_CHECK_VALUE(scaling == "tensor" || scaling == "row" || scaling == "block",
                    "fp8 must be None or one of tensor, row, block, but got '", scaling, "'");
  const Fp8Settings settings = settings_for(input, scaling, activation);
  if (up != nullptr) check_same_sizes("up_weight", up->weight, "gate_weight", first.weight);
  check_fp8_input(input, /*may_be_fp8=*/false);
  check_fp8_layer(input, first, input.sym_size(-1), settings, /*may_be_fp8=*/false);
  if (up != nullptr)
    check_fp8_layer(input, *up, input.sym_size(-1), settings, /*may_be_fp8=*/false);
  const bool packed = kind == BlockKind::kPacked;
  if (packed) check_block(block);
  check_fp8_layer(input, last, first.weight.sym_size(0) / (packed ? 2 : 1), settings,
                  /*may_be_fp8=*/false);
  check_fp8_output(input, last, or_undefined(residual), settings, /*has_input_scale=*/false);
  return settings;
}

// From the outputs of the first and the up layer.
CastResult cast_hidden(BlockKind kind, bool gate_first, const Tensor& first, const Tensor& up,
                       CastRequest request) {
  request.producer = kind == BlockKind::kMlp ? Producer::kActivation : Producer::kGate;
  if (kind == BlockKind::kMlp) return std::move(call::cast_fp8(first, request)[0]);
  const auto [gate, factor] = gate_and_up(first, up, gate_first);
  return std::move(call::cast_fp8({gate, factor}, request)[0]);
}

// With `kept`, it also makes what the tracked gradients will need.
Tensor run_forward(const Block& block, const Fp8Settings& settings, Kept* kept) {
  const bool training = kept != nullptr;
  const bool tracks_input = training && block.input.requires_grad();
  const bool tracks_hidden = training && block.tracks_hidden();
  const auto trains = [&](const Layer& layer) {
    return training && layer.trained_weight.requires_grad();
  };
  const auto gemm_of = [&](LayerSlot slot, const CastResult& input, bool passes_back) {
    return forward_gemm(block.input, input, *block.layers()[slot], {}, settings,
                        training ? &(*kept)[slot] : nullptr, passes_back);
  };

  // The weight gradients read the transposed inputs in the place of a weight.
  const bool keeps_input = trains(block.first) || trains(block.up_or_none());
  CastResult cast = std::move(call::cast_fp8(
      block.input,
      {.straight = settings.input, .transposed = keeps_input ? settings.weight : Grain::kNone})[0]);
  Tensor first = std::get<0>(call::gemm_fp8(gemm_of(kFirst, cast, tracks_input)));
  Tensor up;
  if (block.up != nullptr) up = std::get<0>(call::gemm_fp8(gemm_of(kUp, cast, tracks_input)));

  const bool keeps_hidden = trains(block.last) && !(block.recompute && tracks_hidden);
  cast = cast_hidden(block.kind, block.gate_first, first, up,
                     {.activation = settings.activation,
                      .straight = settings.input,
                      .transposed = keeps_hidden ? settings.weight : Grain::kNone});
  if (tracks_hidden) {
    (*kept)[kFirst].pre = std::move(first);
    (*kept)[kUp].pre = std::move(up);
  }
  first = up = Tensor();  // before the output is allocated

  Fp8Gemm gemm = gemm_of(kLast, cast, tracks_hidden);
  gemm.residual = or_undefined(block.residual);
  return std::get<0>(call::gemm_fp8(gemm));
}

// The casts of the first and the up layer's gradients, from the hidden layer's, which it frees.
CastResults cast_first_gradients(const Fp8Backward& backward, BlockKind kind, bool gate_first,
                                 Tensor grad) {
  const Tensor& first = backward.kept[kFirst].pre;
  const bool to_input = backward.memo.wants_input();
  if (kind == BlockKind::kMlp) return {backward.cast_derivative(grad)};
  if (kind == BlockKind::kGated) {
    return backward.cast({grad, first, backward.kept[kUp].pre}, Producer::kGateBackward, kFirst,
                         to_input);
  }
  // One GEMM reads both halves, so their scales must span both, which the two-output cast's do not.
  grad = std::get<0>(call::gate_backward(grad, first, std::nullopt,
                                         name_of(backward.memo.activation()), gate_first));
  return backward.cast({grad}, Producer::kCopy, kFirst, to_input);
}

}  // namespace

struct Fp8BlockFunction : torch::autograd::Function<Fp8BlockFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& /*first_weight*/,
                        const MaybeTensor& /*first_bias*/, const MaybeTensor& /*up_weight*/,
                        const MaybeTensor& /*up_bias*/, const Tensor& /*last_weight*/,
                        const MaybeTensor& /*last_bias*/, const MaybeTensor& residual,
                        const std::pair<const Block&, Fp8Settings>& checked) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto& [block, settings] = checked;
    Kept kept;
    Tensor out = run_forward(block, settings, &kept);
    Memo::write(ctx, input, block.layers(), residual, settings.activation);
    ctx->saved_data["kind"] = static_cast<int64_t>(block.kind);
    if (block.kind == BlockKind::kPacked) ctx->saved_data["gate_first"] = block.gate_first;
    save_for_fp8_backward(ctx, settings, kept);
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    if (!grads[0].defined()) return variable_list(9);
    Fp8Backward backward(ctx, grads[0]);
    const auto kind = static_cast<BlockKind>(ctx->saved_data["kind"].toInt());
    const bool gate_first = kind != BlockKind::kPacked || ctx->saved_data["gate_first"].toBool();
    const Memo& memo = backward.memo;
    const Tensor& first = backward.kept[kFirst].pre;
    const Tensor& up = backward.kept[kUp].pre;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;

    Quantized& hidden_t = backward.kept[kLast].input_t;
    if (memo.wants_weight(kLast) && !hidden_t.data.defined()) {
      const CastRequest request{.activation = memo.activation(),
                                .transposed = backward.settings.weight};
      hidden_t = cast_hidden(kind, gate_first, first, up, request).transposed;
    }
    const bool to_input = memo.wants_input();
    const bool to_hidden = to_input || memo.wants_either(kFirst) || memo.wants_either(kUp);
    LayerGradients of_last = backward.through(
        kLast, backward.cast({copied_in_graph(grads[0])}, Producer::kCopy, kLast, to_hidden)[0],
        to_hidden);
    if (!to_hidden) return block_gradients({}, {}, of_last, memo, grads[0]);

    const CastResults casts =
        cast_first_gradients(backward, kind, gate_first, std::move(of_last.input));
    const LayerGradients of_first = backward.through(kFirst, casts[0], to_input);
    const LayerGradients of_up = memo.has(kUp)
                                     ? backward.through(kUp, casts[1], to_input, of_first.input)
                                     : LayerGradients();
    return block_gradients(of_first, of_up, of_last, memo, grads[0]);
  }
};

Tensor fp8_block(const Block& block) {
  return run_forward(block, checked_settings(block), nullptr);
}

Tensor tracked_fp8_block(const Block& block) {
  const std::pair<const Block&, Fp8Settings> checked(block, checked_settings(block));
  check_fp8_trainable(block.input, block.layers(), block.residual);
  const Layer& up = block.up_or_none();
  return Fp8BlockFunction::apply(block.input, block.first.trained_weight, block.first.trained_bias,
                                 or_nullopt(up.trained_weight), up.trained_bias,
                                 block.last.trained_weight, block.last.trained_bias, block.residual,
                                 checked);
}

}  // namespace ltmatmul::ops
