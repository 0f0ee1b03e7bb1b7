#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <bit>

#include "ops/core/autocast.h"
#include "ops/core/policy.h"
#include "ops/lora/passes.h"

namespace ltmatmul::ops {
namespace {

// Visits the input and the factors, each with the place of its gradient.
template <typename Call, typename Visitor>
void for_each_argument(Call& call, LoraGradients& grads, Visitor visit) {
  visit(call.input, grads.input);
  for (const LayerSlot slot : kSlots) {
    auto& adapter = call.layers[slot].adapter;  // NOLINT(misc-const-correctness): some change it
    if (!adapter) continue;
    visit(adapter.a, grads.a[slot]);
    visit(adapter.b, grads.b[slot]);
  }
}

// Everything but the tensors is kept in lists of numbers, on which compiled autograd can key.
void save(AutogradContext* ctx, const LoraCall& call, KeptAdapters& kept) {
  // A traced graph outlives the blocks that it was traced in, so it must not keep their policy.
  const bool is_traced = call.input.key_set().has(c10::DispatchKey::Python);
  std::vector<int64_t> notes{std::bit_cast<int64_t>(is_traced ? Policy() : current_policy()),
                             static_cast<int64_t>(call.kind),
                             static_cast<int64_t>(call.activation),
                             static_cast<int64_t>(call.gate_first),
                             static_cast<int64_t>(call.autocast),
                             static_cast<int64_t>(call.residual.defined())};
  std::vector<double> numbers;
  variable_list tensors{call.input, call.seed};
  for (const LayerSlot slot : kSlots) {
    const auto& [weight, bias, weight_scale, input_scale, scaling, adapter] = call.layers[slot];
    if (!weight.defined()) continue;
    auto& [a, b, low, pre] = kept[slot];
    notes.insert(notes.end(), {slot, scaling});
    numbers.insert(numbers.end(), {adapter.alpha, adapter.dropout});
    tensors.insert(tensors.end(),
                   {weight, or_undefined(bias), or_undefined(weight_scale),
                    or_undefined(input_scale), adapter.a, adapter.b, a, b, low, pre});
  }
  ctx->saved_data["notes"] = std::move(notes);
  ctx->saved_data["numbers"] = std::move(numbers);
  ctx->save_for_backward(std::move(tensors));
}

// The call has no residual.
struct Saved {
  explicit Saved(AutogradContext* ctx) {
    const std::vector<int64_t> notes = ctx->saved_data["notes"].toIntVector();
    const std::vector<double> numbers = ctx->saved_data["numbers"].toDoubleVector();
    variable_list tensors = ctx->get_saved_variables();
    auto note = notes.begin();
    auto number = numbers.begin();
    auto tensor = std::make_move_iterator(tensors.begin());
    policy = *note++;
    call.kind = static_cast<LoraKind>(*note++);
    call.activation = static_cast<Activation>(*note++);
    call.gate_first = *note++ != 0;
    call.autocast = *note++ != 0;
    had_residual = *note++ != 0;
    call.input = *tensor++;
    call.seed = *tensor++;
    while (note != notes.end()) {
      const int64_t slot = *note++;
      call.layers.at(slot) = {*tensor++,
                              or_nullopt(*tensor++),
                              or_nullopt(*tensor++),
                              or_nullopt(*tensor++),
                              *note++,
                              {*tensor++, *tensor++, *number++, *number++}};
      kept.at(slot) = {*tensor++, *tensor++, *tensor++, *tensor++};
    }
  }

  LoraCall call;
  KeptAdapters kept;
  int64_t policy = 0;
  bool had_residual = false;
};

WantedGradients wanted_by(AutogradContext* ctx, const LoraCall& call) {
  size_t edge = 0;
  WantedGradients wanted{ctx->needs_input_grad(edge++)};
  for (const LayerSlot slot : kSlots) {
    if (!call.layers[slot].adapter) continue;
    wanted.a[slot] = ctx->needs_input_grad(edge++);
    wanted.b[slot] = ctx->needs_input_grad(edge++);
  }
  return wanted;
}

// Runs the composition again, with the same masks, and differentiates that.
LoraGradients composed_backward(AutogradContext* ctx, LoraCall call, const Tensor& grad) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode tracking(true);
  LoraGradients grads;
  variable_list sources;
  std::vector<Tensor*> targets;
  size_t edge = 0;
  for_each_argument(call, grads, [&](Tensor& argument, Tensor& target) {
    if (!ctx->needs_input_grad(edge++)) return;
    argument = argument.alias();  // one argument may be another, or be computed from it
    sources.push_back(argument);
    targets.push_back(&target);
  });
  if (sources.empty()) return grads;
  variable_list results = torch::autograd::grad({composed_lora(call)}, sources, {grad},
                                                /*retain_graph=*/create_graph, create_graph);
  for (size_t i = 0; i < targets.size(); ++i) *targets[i] = std::move(results[i]);
  return grads;
}

}  // namespace

// Its arguments are the input, the factors and the residual. The bases get no gradient.
struct LoraFunction : torch::autograd::Function<LoraFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, at::TensorList /*arguments*/, const LoraCall& call) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    KeptAdapters kept;
    Tensor out = lora_forward(call, &kept);
    save(ctx, call, kept);
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    Saved saved(ctx);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    LoraGradients results;
    if (needs_composition(grads)) {
      results = composed_backward(ctx, saved.call, grads[0]);
    } else {
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      results = lora_backward(saved.call, std::move(saved.kept), grads[0].contiguous(),
                              wanted_by(ctx, saved.call), saved.policy);
    }
    variable_list list;
    for_each_argument(saved.call, results, [&](const Tensor& /*argument*/, const Tensor& grad) {
      list.push_back(only_if(ctx->needs_input_grad(list.size()), grad));
    });
    if (saved.had_residual) list.push_back(only_if(ctx->needs_input_grad(list.size()), grads[0]));
    list.emplace_back();
    return list;
  }
};

namespace {

bool trains_base(const AdaptedLayer& layer) {
  return needs_tracking(layer.weight) || needs_tracking(layer.bias) ||
         needs_tracking(layer.weight_scale) || needs_tracking(layer.input_scale);
}

// Untracked calls do not go back to the op either, so that a trace sees the seed being drawn.
Tensor tracked_lora(LoraCall call) {
  if (!prepare(call) || std::ranges::any_of(call.layers, trains_base)) return composed_lora(call);
  c10::SmallVector<Tensor, 8> arguments;
  LoraGradients unused;
  for_each_argument(call, unused, [&](const Tensor& argument, Tensor& /*grad*/) {
    arguments.push_back(argument);
  });
  if (call.residual.defined()) arguments.push_back(call.residual);
  if (std::ranges::any_of(arguments, [](const Tensor& each) { return needs_tracking(each); })) {
    return LoraFunction::apply(at::TensorList(arguments), call);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return lora_forward(call);
}

template <c10::DeviceType kDevice>
Tensor cast_lora(LoraCall call) {
  const Caster cast(kDevice);
  for (AdaptedLayer& layer : call.layers) {
    if (!layer.weight.defined()) continue;
    const Layer given{layer.weight, layer.bias};
    CastLayer base = cast.layer(given, layer.in_fp8());
    layer.weight = std::move(base.weight);
    layer.bias = std::move(base.bias);
  }
  const Tensor input = call.input;
  return cast.with_residual(input, or_nullopt(call.residual),
                            [&](const Tensor& x, const MaybeTensor& addend) {
                              call.input = x;
                              call.residual = or_undefined(addend);
                              call.autocast = x.scalar_type() == cast.dtype();
                              return tracked_lora(std::move(call));
                            });
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) { impl_lora<tracked_lora>(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCPU, m) { impl_lora<cast_lora<at::kCPU>>(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCUDA, m) { impl_lora<cast_lora<at::kCUDA>>(m); }

}  // namespace ltmatmul::ops
