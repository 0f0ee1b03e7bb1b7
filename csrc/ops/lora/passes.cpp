// An adapter's output is written first, and the base's GEMM takes it as its addend, where the read
// hides under the products. Around a block's hidden layer, which is its widest tensor, adapters of
// a small rank go into the activation's own pass, and the layers' outputs never hold them.
#include "ops/lora/passes.h"

#include <ATen/TensorOperators.h>

#include <algorithm>

#include "common/lora.h"
#include "ops/fp8/layer.h"

namespace ltmatmul::ops {
namespace {

// Both choices follow from the operands alone, and from no switch: a checkpoint may be recomputed
// under other switches, and must keep tensors of the same meaning.
bool shares_input(const LoraCall& call) {
  const Adapter& gate = call.layers[kFirst].adapter;
  const Adapter& up = call.layers[kUp].adapter;
  return gate && up && gate.alpha == up.alpha && gate.dropout == 0 && up.dropout == 0 &&
         gate.a.scalar_type() == up.a.scalar_type();
}

bool adapts_in_activation(const LoraCall& call) {
  const ScalarType dtype = call.input.scalar_type();
  const auto is_adapted = [](const AdaptedLayer& layer) { return layer.adapter.a.defined(); };
  const auto fits = [&](const AdaptedLayer& layer) {
    const Adapter& adapter = layer.adapter;
    return !adapter || (call.dtype_of(adapter) == dtype && adapter.rank() <= kMostRankInActivation);
  };
  return call.kind != LoraKind::kLinear && is_16_bit(dtype) &&
         call.layers[kLast].weight.sym_size(1) % 8 == 0 &&
         std::ranges::any_of(call.layers, is_adapted) && std::ranges::all_of(call.layers, fits);
}

class Pass {
 public:
  Pass(const LoraCall& call, KeptAdapters& kept, int64_t policy)
      : call_(call),
        kept_(kept),
        policy_(policy),
        shares_(shares_input(call)),
        in_activation_(adapts_in_activation(call)) {}

  Tensor forward(bool keeps) {
    cast_factors();
    project(kFirst, call_.input);
    if (call_.kind == LoraKind::kLinear) return adapted(kFirst, call_.input, {});

    project(kUp, call_.input);
    for (const LayerSlot slot : {kFirst, kUp}) {
      const AdaptedLayer& layer = call_.layers[slot];
      if (!layer.weight.defined()) continue;
      kept_[slot].pre = in_activation_ ? layer.base(call_.input) : adapted(slot, call_.input, {});
    }
    Tensor hidden;
    if (in_activation_) {
      std::tie(hidden, kept_[kLast].low) = call::lora_hidden(hidden_step(), adapter(kLast).scale());
    } else {
      hidden = activated(hidden_step());
      project(kLast, hidden);
    }
    if (!keeps) kept_[kFirst].pre = kept_[kUp].pre = Tensor();  // before the output is allocated
    return adapted(kLast, hidden, call_.residual);
  }

  LoraGradients backward(const Tensor& grad, const WantedGradients& wanted) {
    wanted_ = wanted;
    if (call_.kind == LoraKind::kLinear) {
      to_input({grad, {}}, {through_b(kFirst, grad), {}});
      return std::move(grads_);
    }
    const Tensor grad_low = through_b(kLast, grad);
    const bool passes_back = wanted.input || (wanted.a | wanted.b).reset(kLast).any();
    if (wanted.a[kLast] && !(in_activation_ && passes_back)) {
      grads_.a[kLast] = gradient_of_a(kLast, grad_low, hidden_again());
    }
    if (!passes_back) return std::move(grads_);

    std::array<Tensor, 2> of_pre;
    std::array<Tensor, 2> of_low;
    if (in_activation_) {
      std::tie(of_pre[kFirst], of_pre[kUp], of_low[kFirst], grads_.b[kFirst], grads_.b[kUp],
               grads_.a[kLast]) =
          call::lora_hidden_backward({hidden_step(), through_base(kLast, grad, {}), grad_low,
                                      adapter(kFirst).scale(), adapter(kUp).scale(),
                                      std::ranges::any_of(kSlots, [&](auto i) { return wide(i); }),
                                      policy_});
      if (!shares_) of_low = {part(kFirst, of_low[kFirst], -1), part(kUp, of_low[kFirst], -1)};
    } else {
      std::tie(of_pre[kFirst], of_pre[kUp]) = through_activation(
          hidden_step(), through_base(kLast, grad, through_a(kLast, grad_low, {})));
      of_low = {through_b(kFirst, of_pre[kFirst]), through_b(kUp, of_pre[kUp])};
      if (shares_) of_low = {side_by_side(of_low[kFirst], of_low[kUp]), {}};
    }
    to_input(std::move(of_pre), of_low);
    return std::move(grads_);
  }

 private:
  [[nodiscard]] const Adapter& adapter(LayerSlot slot) const { return call_.layers[slot].adapter; }

  // Whether a GEMM in 16 bits is to write the factors' gradients in float32.
  [[nodiscard]] bool wide(LayerSlot slot) const {
    return adapter(slot) && adapter(slot).a.scalar_type() == at::kFloat &&
           is_16_bit(call_.dtype_of(adapter(slot)));
  }

  // The gate's or the up layer's share of a tensor that holds the ranks of both along `dim`.
  [[nodiscard]] Tensor part(LayerSlot slot, const Tensor& both, int64_t dim) const {
    if (!adapter(slot)) return {};
    if (!adapter(kFirst) || !adapter(kUp)) return both;
    return both.narrow_symint(dim, slot == kUp ? adapter(kFirst).rank() : 0, adapter(slot).rank());
  }

  [[nodiscard]] Tensor low(LayerSlot slot) const {
    return shares_ && slot != kLast ? part(slot, kept_[kFirst].low, -1) : kept_[slot].low;
  }

  [[nodiscard]] Hidden hidden_step() const {
    Hidden hidden{call_.kind, call_.activation, call_.gate_first, kept_[kFirst].pre};
    hidden.up = kept_[kUp].pre;
    if (!in_activation_) return hidden;
    hidden.first_low = low(kFirst);
    hidden.first_b = kept_[kFirst].b;
    hidden.up_low = low(kUp);
    hidden.up_b = kept_[kUp].b;
    hidden.last_a = kept_[kLast].a;
    hidden.mask = call_.mask_of(kLast);
    return hidden;
  }

  [[nodiscard]] Tensor hidden_again() const {
    Hidden hidden = hidden_step();
    hidden.last_a = Tensor();
    return in_activation_ ? std::get<0>(call::lora_hidden(hidden, 1)) : activated(hidden);
  }

  // One op makes all the copies that are needed.
  void cast_factors() {
    c10::SmallVector<Tensor, 6> sources;
    c10::SmallVector<Tensor*, 6> targets;
    if (shares_) {
      sources = {adapter(kFirst).a, adapter(kUp).a};
      targets = {&kept_[kFirst].a};
    }
    const auto add = [&](const Tensor& factor, Tensor& target) {
      if (call_.autocast && factor.scalar_type() != call_.input.scalar_type()) {
        sources.push_back(factor);
        targets.push_back(&target);
      } else {
        target = factor;
      }
    };
    for (const LayerSlot slot : kSlots) {
      if (!adapter(slot)) continue;
      if (!shares_ || slot == kLast) add(adapter(slot).a, kept_[slot].a);
      add(adapter(slot).b, kept_[slot].b);
    }
    if (sources.empty()) return;
    const ScalarType dtype = (call_.autocast ? call_.input : sources[0]).scalar_type();
    std::vector<Tensor> copies = call::lora_factors(sources, dtype, shares_);
    for (size_t i = 0; i < targets.size(); ++i) *targets[i] = std::move(copies[i]);
  }

  // The adapter's input. It lives for one GEMM.
  [[nodiscard]] Tensor dropped(LayerSlot slot, const Tensor& input) const {
    return as_dtype(call::lora_dropout(input, call_.mask_of(slot)), kept_[slot].a.scalar_type());
  }

  void project(LayerSlot slot, const Tensor& input) {
    if (!kept_[slot].a.defined()) return;
    kept_[slot].low = call::lora_product(
        {.a = dropped(slot, input), .b = kept_[slot].a, .alpha = adapter(slot).scale()});
  }

  // mask * product + addend, in the layers' dtype.
  [[nodiscard]] Tensor widened(Product product, const Mask& mask, const Tensor& addend) const {
    const ScalarType dtype = call_.input.scalar_type();
    if (!mask && product.dtype() == dtype) {
      product.addend = addend;
      return call::lora_product(product);
    }
    const Tensor out = as_dtype(call::lora_product(product), dtype);
    if (mask) return call::lora_dropout(out, mask, addend);
    return addend.defined() ? out + addend : out;
  }

  [[nodiscard]] Tensor adapted(LayerSlot slot, const Tensor& input, const Tensor& residual) const {
    return call_.layers[slot].base(
        input,
        adapter(slot) ? widened({.a = low(slot), .b = kept_[slot].b}, {}, residual) : residual);
  }

  // Makes the gradient of b, and returns that of dropout(input) @ a.T.
  Tensor through_b(LayerSlot slot, const Tensor& given) {
    if (!adapter(slot)) return {};
    const Tensor& b = kept_[slot].b;
    const Tensor grad = as_dtype(given, b.scalar_type());
    if (wanted_.b[slot]) {
      grads_.b[slot] =
          call::lora_product({Role::kGradWeight, grad, low(slot), 1, {}, wide(slot), policy_});
    }
    return call::lora_product(
        {Role::kGradInput, grad, b, adapter(slot).scale(), {}, false, policy_});
  }

  [[nodiscard]] Tensor gradient_of_a(LayerSlot slot, const Tensor& grad_low,
                                     const Tensor& input) const {
    return call::lora_product(
        {Role::kGradWeight, grad_low, dropped(slot, input), 1, {}, wide(slot), policy_});
  }

  // The adapter's part of the input's gradient, plus the addend.
  [[nodiscard]] Tensor through_a(LayerSlot slot, const Tensor& grad_low,
                                 const Tensor& addend) const {
    if (!grad_low.defined()) return addend;
    return widened({Role::kGradInput, grad_low, kept_[slot].a, 1, {}, false, policy_},
                   call_.mask_of(slot), addend);
  }

  // The base's part, as lt_linear and lt_linear_fp8 compute it.
  [[nodiscard]] Tensor through_base(LayerSlot slot, const Tensor& grad,
                                    const Tensor& addend) const {
    const AdaptedLayer& layer = call_.layers[slot];
    const Tensor& weight = layer.weight;
    if (layer.in_fp8()) {
      const Fp8Settings settings = settings_for(grad, kBaseScalings.at(layer.scaling), "none");
      if (!is_fp8(weight.scalar_type()) && settings.input != Grain::kNone) {
        return std::get<0>(call::gemm_fp8(
            {.a = call::cast_fp8(grad, {.straight = settings.input})[0].straight,
             .b = call::cast_fp8(weight, {.transposed = settings.weight})[0].transposed,
             .sizes = with_last_size(grad, weight.sym_size(1)),
             .depth = weight.sym_size(0),
             .dtype = settings.out_dtype,
             .role = Role::kGradInput,
             .policy = policy_,
             .residual = addend}));
      }
      const Tensor given = checked_scale("weight_scale", or_undefined(layer.weight_scale), weight);
      const auto [data, scale] = stored_weight(weight, given, settings);
      return call::weight_only_backward(grad, data, scale, or_nullopt(addend), policy_);
    }
    return call::lora_product({Role::kGradInput, grad, weight, 1, addend, false, policy_});
  }

  // From the gradients of the outputs and the lows of the layers that read the input.
  void to_input(std::array<Tensor, 2> of_pre, const std::array<Tensor, 2>& of_low) {
    if (shares_ && (wanted_.a[kFirst] || wanted_.a[kUp])) {
      const Tensor both = gradient_of_a(kFirst, of_low[kFirst], call_.input);
      for (const LayerSlot slot : {kFirst, kUp}) grads_.a[slot] = part(slot, both, 0);
    }
    for (const LayerSlot slot : {kFirst, kUp}) {
      if (shares_ || !wanted_.a[slot]) continue;
      grads_.a[slot] = gradient_of_a(slot, of_low[slot], call_.input);
    }
    if (!wanted_.input) return;
    grads_.input = through_a(kUp, of_low[kUp], through_a(kFirst, of_low[kFirst], {}));
    for (const LayerSlot slot : {kFirst, kUp}) {
      const Tensor grad = std::move(of_pre[slot]);
      if (grad.defined()) grads_.input = through_base(slot, grad, grads_.input);
    }
  }

  const LoraCall& call_;
  KeptAdapters& kept_;
  int64_t policy_;
  bool shares_, in_activation_;
  WantedGradients wanted_;
  LoraGradients grads_;
};

}  // namespace

Tensor lora_forward(const LoraCall& call, KeptAdapters* kept) {
  KeptAdapters dropped;
  return Pass(call, kept != nullptr ? *kept : dropped, 0).forward(kept != nullptr);
}

LoraGradients lora_backward(const LoraCall& call, KeptAdapters kept, const Tensor& grad,
                            const WantedGradients& wanted, int64_t policy) {
  return Pass(call, kept, policy).backward(grad, wanted);
}

}  // namespace ltmatmul::ops
