#include "ops/core/autograd.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <bit>
#include <cmath>

#include "ops/core/autocast.h"
#include "ops/linear/linear.h"
#include "ops/loss/loss.h"

namespace ltmatmul::ops {
namespace {

// Kept as integers in a list, so that compiled autograd keys on them.
struct Notes {
  Criterion criterion;
  Reduction reduction = Reduction::kNone;
  bool defers = false;

  void write(AutogradContext* ctx) const {
    const auto bits = [](double value) { return std::bit_cast<int64_t>(value); };
    ctx->saved_data["notes"] = std::vector<int64_t>{criterion.ignore_index,
                                                    bits(criterion.label_smoothing),
                                                    bits(criterion.z_loss),
                                                    bits(criterion.scale),
                                                    bits(criterion.softcap.value_or(0)),
                                                    static_cast<int64_t>(reduction),
                                                    defers ? 1 : 0};
  }

  static Notes read(AutogradContext* ctx) {
    const std::vector<int64_t> notes = ctx->saved_data["notes"].toIntVector();
    const auto real = [&](size_t i) { return std::bit_cast<double>(notes[i]); };
    return {{notes[0], real(1), real(2), real(3),
             notes[4] == 0 ? std::nullopt : std::optional(real(4))},
            static_cast<Reduction>(notes[5]),
            notes[6] != 0};
  }
};

// A reduced loss works out its gradients in forward, when a loss scale is not yet known. In float16
// the logits' gradient is then raised by this power of two, as far as no logits can overflow it.
double headroom(const Criterion& criterion) {
  constexpr double kLargestHalf = 65504;
  const double slope = std::max(std::abs(criterion.scale), 1.0);
  const double log_sum_exp = criterion.softcap.value_or(slope * kLargestHalf) + 64;
  const double largest = slope * (1 + 2 * criterion.z_loss * log_sum_exp);
  return std::exp2(std::floor(std::log2(kLargestHalf / largest)));
}

// The derivative of the reduced loss by each token's. Where all are ignored, it multiplies zeros.
Tensor share_of_token(const Tensor& input, const Tensor& target, const Notes& notes) {
  const ScalarType dtype = wide(input.scalar_type());
  if (notes.reduction != Reduction::kMean) return input.new_ones({}, dtype);
  return counted(target, notes.criterion).clamp_min(1).to(dtype).reciprocal();
}

// Where the logits take no more room than the weight's wide gradient, they are kept in its place.
// That GEMM then runs once, in backward, and writes the parameter's dtype with no pass to cast it.
// It takes the incoming factor from its input, for which float16 has no range.
bool defers_weight(const Head& head) {
  const ScalarType dtype = head.input.scalar_type();
  const c10::SymInt most = head.weight.sym_size(1) * (is_16_bit(dtype) ? 2 : 1);
  return dtype != at::kHalf && !head.weight.sym_size(0).is_symbolic() &&
         TORCH_STATICALLY_KNOWN_TRUE(rows_of(head.input).sym_le(most));
}

Tensor deferred_gradient(const Tensor& grad_logits, const Tensor& input, const Tensor& tokens,
                         const Tensor& factor, const Tensor& weight) {
  const Tensor rows = tokens.defined() ? as_rows(input).index_select(0, tokens) : as_rows(input);
  const Tensor scaled = call::scale_cast(rows, factor, rows.scalar_type());
  const ScalarType dtype = weight.scalar_type() == at::kFloat ? at::kFloat : rows.scalar_type();
  const TensorTriple gradients =
      call::linear_backward(grad_logits, scaled, {}, {}, "none", /*bias_grad=*/false, dtype, {}, {},
                            /*transposed=*/false, /*policy=*/0);
  return std::get<1>(gradients).narrow_symint(0, 0, weight.sym_size(0));
}

// A gradient from forward is scaled where it lies, if no other backward can follow. A second copy
// of it would grow with the tokens.
Tensor scaled_gradient(const Tensor& kept, const Tensor& factor, ScalarType dtype) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  if (may_be_traced(kept) || kept.scalar_type() != dtype || !kept.is_contiguous() ||
      c10::impl::TorchDispatchModeTLS::any_modes_set() ||
      torch::autograd::get_current_graph_task_keep_graph()) {
    return call::scale_cast(kept, factor, dtype);
  }
  call::scale_in_place(kept, factor);
  return kept;
}

// A sum of no tokens, divided by their count, sends back an infinite gradient. Theirs stay zero.
Tensor unless_all_ignored(const Tensor& grad, const Tensor& target, const Criterion& criterion) {
  return grad.where(target.ne(criterion.ignore_index).any(), 0);
}

// Stock losses do not keep the logits, so callers may change them in place. Autograd notices that,
// but not under saved-tensor hooks. An empty tensor that shares their version counter always does.
void watch_logits(AutogradContext* ctx, const Tensor& logits) {
  if (may_be_traced(logits) || !logits.requires_grad() || logits.is_inference()) return;
  const Tensor witness = at::empty({0});
  torch::autograd::impl::set_version_counter(witness,
                                             torch::autograd::impl::version_counter(logits));
  ctx->saved_data["witness"] = witness;
  ctx->saved_data["version"] = std::vector<int64_t>{logits._version()};
}

void check_logits_unchanged(AutogradContext* ctx, const Tensor& grad) {
  const auto witness = ctx->saved_data.find("witness");
  if (witness == ctx->saved_data.end() || may_be_traced(grad)) return;
  const int64_t now = witness->second.toTensor()._version();
  const int64_t then = ctx->saved_data["version"].toIntVector()[0];
  TORCH_CHECK(now == then,
              "the backward of cross_entropy needs its logits, but they have been modified by an "
              "inplace operation: they are at version ",
              now, ", and were at ", then, ". Change a copy, or change them after backward");
}

struct CrossEntropyFunction : torch::autograd::Function<CrossEntropyFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& logits, const Tensor& target,
                        const Criterion& criterion) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [losses, statistics] = call::cross_entropy_forward(logits, target, criterion);
    Notes{criterion}.write(ctx);
    watch_logits(ctx, logits);
    ctx->save_for_backward({logits, target, std::move(statistics)});
    return std::move(losses);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    check_logits_unchanged(ctx, grads[0]);
    const Criterion criterion = Notes::read(ctx).criterion;
    const variable_list saved = ctx->get_saved_variables();
    if (needs_composition(grads)) {
      return {stock_gradient(grads[0], saved[0], saved[1], criterion), {}, {}};
    }
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return {
        call::cross_entropy_backward(grads[0], saved[0], saved[1], saved[2], criterion), {}, {}};
  }
};

// The sum of the plain losses, for a caller that divides it by `count` and whose own callers may
// then overwrite the logits. Forward works out the gradient, which backward only has to scale if
// the quotient's own gradient is not 1.
struct EarlyLossFunction : torch::autograd::Function<EarlyLossFunction> {
  static constexpr bool is_traceable = true;
  enum Saved : uint8_t { kLogits, kTarget, kExpected, kGradient };

  static Tensor forward(AutogradContext* ctx, const Tensor& logits, const Tensor& target,
                        const Tensor& count, const Criterion& criterion) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const ScalarType dtype = wide(logits.scalar_type());
    const Tensor expected = logits.scalar_type() == at::kHalf
                                ? logits.new_full({}, headroom(criterion), dtype)
                                : count.sum(dtype).clamp_min(1).reciprocal();
    const auto [losses, gradient] =
        call::losses_and_gradient(expected, logits, target, criterion.ignore_index);
    Notes{criterion}.write(ctx);
    watch_logits(ctx, logits);
    // Only a higher derivative reads the logits, so they are saved with no check of their version.
    ctx->save_for_backward({logits.variable_data(), target, expected, gradient});
    return losses.sum();
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Criterion criterion = Notes::read(ctx).criterion;
    const variable_list saved = ctx->get_saved_variables();
    if (at::GradMode::is_enabled()) {
      check_logits_unchanged(ctx, grads[0]);
      const Tensor logits = saved[kLogits].variable_data();
      torch::autograd::impl::set_gradient_edge(logits,
                                               torch::autograd::get_current_node()->next_edge(0));
      return {stock_gradient(grads[0], logits, saved[kTarget], criterion), {}, {}, {}};
    }
    const Tensor factor =
        unless_all_ignored(grads[0], saved[kTarget], criterion) / saved[kExpected];
    const auto scaled = needs_composition(grads) ? stock_scale_cast : scaled_gradient;
    return {scaled(saved[kGradient], factor, saved[kGradient].scalar_type()), {}, {}, {}};
  }
};

// A reduced loss saves its gradients, which lack only a factor. Losses for each token can be
// weighted in any way, so their backward makes the logits again.
struct HeadLossFunction : torch::autograd::Function<HeadLossFunction> {
  static constexpr bool is_traceable = true;
  enum Saved : uint8_t {
    kInput,
    kWeight,
    kBias,
    kTarget,
    kShare,
    kTokens,
    kGradInput,
    kGradWeight,
    kGradBias
  };

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& trained_weight,
                        const Tensor& target, const MaybeTensor& trained_bias, const Head& head,
                        Notes notes) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Tensor& bias = or_undefined(trained_bias);
    Tensor share;
    Tensor grad;
    Wanted wanted{};
    if (notes.reduction != Reduction::kNone) {
      grad = share = share_of_token(input, target, notes);
      if (input.scalar_type() == at::kHalf) grad = share.new_full({}, headroom(notes.criterion));
      wanted = {input.requires_grad(), trained_weight.requires_grad(),
                bias.defined() && bias.requires_grad()};
      notes.defers = wanted[1] && defers_weight(head);
    }
    const auto [losses, grad_input, grad_weight, grad_bias, tokens] =
        call::head_loss(head, target, notes.criterion, grad, wanted, notes.defers);
    notes.write(ctx);
    ctx->save_for_backward(
        {input, trained_weight, bias, target, share, tokens, grad_input, grad_weight, grad_bias});
    return reduced(losses, target, notes.criterion, notes.reduction);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const Notes notes = Notes::read(ctx);
    const variable_list saved = ctx->get_saved_variables();
    const ScalarType dtype = saved[kInput].scalar_type();
    const Wanted wanted{ctx->needs_input_grad(0), ctx->needs_input_grad(1),
                        saved[kBias].defined() && ctx->needs_input_grad(3)};
    const auto head = [&] {
      return Head{saved[kInput], saved[kWeight].to(dtype),
                  saved[kBias].defined() ? saved[kBias].to(dtype) : Tensor()};
    };

    auto [grad_input, grad_weight, grad_bias] = LayerGradients();
    if (needs_composition(grads)) {
      const Tensor grad = saved[kShare].defined() ? grads[0] * saved[kShare] : grads[0];
      std::tie(grad_input, grad_weight, grad_bias) =
          stock_gradients(grad, head(), saved[kTarget], notes.criterion, wanted);
    } else if (notes.reduction == Reduction::kNone) {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      std::tie(std::ignore, grad_input, grad_weight, grad_bias, std::ignore) =
          call::head_loss(head(), saved[kTarget], notes.criterion, grads[0], wanted);
    } else {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      Tensor factor = unless_all_ignored(grads[0], saved[kTarget], notes.criterion);
      if (dtype == at::kHalf) factor = factor * saved[kShare] / headroom(notes.criterion);
      const Tensor& of_weight = saved[kGradWeight];
      if (wanted[0]) grad_input = scaled_gradient(saved[kGradInput], factor, dtype);
      if (wanted[1] && notes.defers) {
        grad_weight =
            deferred_gradient(of_weight, saved[kInput], saved[kTokens], factor, saved[kWeight]);
      } else if (wanted[1]) {
        grad_weight = call::scale_cast(of_weight, factor, saved[kWeight].scalar_type());
      }
      if (wanted[2])
        grad_bias = call::scale_cast(saved[kGradBias], factor, saved[kBias].scalar_type());
    }
    return {grad_input, grad_weight, {}, grad_bias, {}, {}};  // autograd casts them where it must
  }
};

Tensor cross_entropy(const Tensor& logits, const Tensor& target, int64_t ignore_index,
                     std::string_view reduction, double label_smoothing, double z_loss,
                     double scale, std::optional<double> softcap) {
  const Criterion criterion{ignore_index, label_smoothing, z_loss, scale, softcap};
  const Reduction how = parse_reduction(reduction);
  check_loss(logits, target, criterion);
  const Tensor losses = is_native(logits) ? CrossEntropyFunction::apply(logits, target, criterion)
                                          : stock_losses(logits, target, criterion);
  return reduced(losses, target, criterion, how);
}

Tensor early_loss(const Tensor& logits, const Tensor& target, const Tensor& count,
                  int64_t ignore_index) {
  if (!needs_tracking(logits) || !is_native(logits) || logits.is_meta() ||
      c10::impl::TorchDispatchModeTLS::any_modes_set()) {
    return cross_entropy(logits, target, ignore_index, "sum", 0, 0, 1, std::nullopt);
  }
  return EarlyLossFunction::apply(logits, target, count, Criterion{ignore_index});
}

Tensor tracked_head_loss(const Tensor& input, const Layer& layer, const Tensor& target,
                         const Notes& notes) {
  const Criterion& criterion = notes.criterion;
  const Reduction reduction = notes.reduction;
  const Head head{input, layer.weight, or_undefined(layer.bias)};
  check_loss(head, target, criterion);
  if (!is_native(input) || !is_ordinary_layer(head.weight, head.bias)) {
    const Tensor logits = at::linear(input, layer.weight, layer.bias);
    return reduced(stock_losses(logits, target, criterion), target, criterion, reduction);
  }
  if (needs_tracking(input) || needs_tracking(layer)) {
    return HeadLossFunction::apply(input, layer.trained_weight, target, layer.trained_bias, head,
                                   notes);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Tensor losses = std::get<0>(call::head_loss(head, target, criterion));
  return reduced(losses, target, criterion, reduction);
}

Tensor linear_cross_entropy(const Tensor& input, const Tensor& weight, const Tensor& target,
                            const MaybeTensor& bias, int64_t ignore_index,
                            std::string_view reduction, double label_smoothing, double z_loss,
                            double scale, std::optional<double> softcap) {
  return tracked_head_loss(
      input, {weight, bias}, target,
      {{ignore_index, label_smoothing, z_loss, scale, softcap}, parse_reduction(reduction)});
}

template <c10::DeviceType kDevice>
Tensor cast_linear_cross_entropy(const Tensor& input, const Tensor& weight, const Tensor& target,
                                 const MaybeTensor& bias, int64_t ignore_index,
                                 std::string_view reduction, double label_smoothing, double z_loss,
                                 double scale, std::optional<double> softcap) {
  const Caster cast(kDevice);
  return tracked_head_loss(
      cast(input), cast.layer({weight, bias}).view(), target,
      {{ignore_index, label_smoothing, z_loss, scale, softcap}, parse_reduction(reduction)});
}

}  // namespace

// lt_cross_entropy needs no autocast: it computes in float32 as it is.
TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) {
  m.impl("lt_cross_entropy", cross_entropy);
  m.impl("lt_linear_cross_entropy", linear_cross_entropy);
  m.impl("_early_loss", early_loss);
}
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCPU, m) {
  m.impl("lt_linear_cross_entropy", cast_linear_cross_entropy<at::kCPU>);
}
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCUDA, m) {
  m.impl("lt_linear_cross_entropy", cast_linear_cross_entropy<at::kCUDA>);
}

}  // namespace ltmatmul::ops
