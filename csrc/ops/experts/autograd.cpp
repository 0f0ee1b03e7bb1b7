// Autograd and autocast for lt_grouped_linear and lt_experts.
#include "ops/core/autograd.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <algorithm>
#include <bit>

#include "ops/core/autocast.h"
#include "ops/core/policy.h"
#include "ops/experts/experts.h"
#include "ops/linear/linear.h"

namespace ltmatmul::ops::experts {
namespace {

bool is_traced(const Tensor& tensor) { return tensor.key_set().has(c10::DispatchKey::Python); }

// A traced graph outlives the blocks that it was traced in, so it must not keep their policy.
int64_t policy_to_keep(const Tensor& input) {
  return std::bit_cast<int64_t>(is_traced(input) ? Policy() : current_policy());
}

// The layer whose product is this one's input gradient.
Stack transposed(const Stack& layer) {
  return {layer.weight.mT(), {}, layer.scale.defined() ? layer.scale.mT() : Tensor()};
}

// A row for each slot: the tensor's own, or with sources, those that a product gathers from it.
struct SlotRows {
  Tensor tensor, sources, places;
};

Tensor input_gradient(const SlotRows& grad, const Stack& layer, const Tensor& offsets,
                      int64_t policy) {
  const Stack back = transposed(layer);
  return call::product(
      {grad.tensor, back.weight, offsets, {}, back.scale, grad.sources, grad.places, policy});
}

// In the weight's own layout, so that autograd need not copy it. At most one operand has sources.
Tensor weight_gradient(const SlotRows& grad, const SlotRows& input, const Tensor& weight,
                       const Tensor& offsets, int64_t policy) {
  const auto outer = [&](const SlotRows& left, const SlotRows& right) {
    const bool gathers_left = left.sources.defined();
    const SlotRows& gathered = gathers_left ? left : right;
    return call::outer_products({left.tensor, right.tensor, offsets, policy, gathered.sources,
                                 gathered.places, gathers_left});
  };
  if (TORCH_STATICALLY_KNOWN_TRUE(weight.sym_stride(1).sym_eq(1))) return outer(input, grad).mT();
  return outer(grad, input);
}

// Which of the first saved tensors need gradients. Autograd numbers only those that were given.
template <size_t kCount>
std::array<bool, kCount> wanted_of(AutogradContext* ctx, const variable_list& saved) {
  std::array<bool, kCount> wanted{};
  size_t edge = 0;
  for (size_t i = 0; i < kCount; ++i)
    wanted[i] = saved[i].defined() && ctx->needs_input_grad(edge++);
  return wanted;
}

// What the down layer's bias adds to the routing weights' gradient. float16 lacks the range for it.
Tensor bias_terms(const Tensor& grad, const Tensor& bias, const Tensor& index, const Tensor& places,
                  int64_t policy) {
  const ScalarType dtype = grad.scalar_type() == at::kHalf ? at::kFloat : grad.scalar_type();
  const Tensor of_experts = std::get<0>(
      ops::call::linear_backward(grad.to(dtype), std::nullopt, bias.to(dtype).t(), std::nullopt,
                                 "none", false, dtype, std::nullopt, std::nullopt, false, policy));
  const Tensor absent = places.lt(0);
  return of_experts.gather(1, index.to(at::kLong).masked_fill(absent, 0)).masked_fill(absent, 0);
}

// The places of ExpertsFunction's arguments that can have gradients.
enum Trained : uint8_t {
  kInput,
  kRouting,
  kFirstWeight,
  kDownWeight,
  kFirstBias,
  kDownBias,
  kTrained
};
using Wanted = std::array<bool, kTrained>;

// Autograd holds a saved tensor until backward returns, so this empties it where no other backward
// can follow. It stays whole for a third owner, such as a dispatch mode. Under saved-tensor hooks
// autograd is no owner, and the second may be the user.
void release(Tensor& held, bool hooked) {
  const Tensor saved = std::move(held);
  if (hooked || saved.use_count() != 2 || is_traced(saved) ||
      torch::autograd::get_current_graph_task_keep_graph()) {
    return;
  }
  saved.set_data(saved.new_empty({0}));
}

// By an earlier backward, which then failed.
bool was_released(const Tensor& pre) { return pre.dim() != 2; }

// The first layer's gradients are made beside either down's gradient or the hidden layer.
bool defers_down(const Tensor& hidden, const Tensor& weight) {
  return TORCH_STATICALLY_KNOWN_TRUE(hidden.sym_numel().sym_lt(weight.sym_numel()));
}

// Each tensor of a row for each slot is dropped after its last use.
variable_list gradients(const Tensor& grad, const Arguments& args, Kept kept, const Wanted& wanted,
                        int64_t policy, bool hooked) {
  const auto& [input, index, routing_weights, first, down, gate] = args;
  const auto& [offsets, tokens, slots, places] = kept.sorted;
  const Tensor slot_places = places.reshape_symint({places.sym_numel(), 1});
  const Tensor factors = call::gather_rows(
      routing_weights.to(summed_in(input)).reshape_symint(slot_places.sym_sizes()), slots,
      slot_places);
  variable_list grads(kTrained);

  const SlotRows grad_of_slots{grad, tokens, places};
  SlotRows rows = grad_of_slots;
  if (wanted[kDownBias]) {
    rows = {call::gather_rows(grad, tokens, places)};
    grads[kDownBias] = call::group_sums(rows.tensor, offsets, factors);
  }
  Tensor grad_hidden = input_gradient(rows, down, offsets, policy);
  rows = {};
  auto [grad_pre, hidden, grad_factors] =
      call::gate_backward(grad_hidden, kept.pre, factors, wanted[kDownWeight], gate);
  grad_hidden.reset();
  release(kept.pre, hooked);
  if (wanted[kRouting]) {
    Tensor sums =
        call::combine_rows(grad_factors, slots, slot_places).view_symint(index.sym_sizes());
    if (down.bias.defined()) sums = sums + bias_terms(grad, down.bias, index, places, policy);
    grads[kRouting] = sums.to(routing_weights.scalar_type());
  }
  if (wanted[kDownWeight] && !defers_down(hidden, down.weight)) {
    grads[kDownWeight] = weight_gradient(grad_of_slots, {hidden}, down.weight, offsets, policy);
    hidden.reset();
  }

  if (wanted[kInput]) {
    grads[kInput] =
        call::combine_rows(input_gradient({grad_pre}, first, offsets, policy), tokens, places);
  }
  if (wanted[kFirstBias]) grads[kFirstBias] = call::group_sums(grad_pre, offsets, std::nullopt);
  if (wanted[kFirstWeight]) {
    grads[kFirstWeight] =
        weight_gradient({grad_pre}, {input, tokens, places}, first.weight, offsets, policy);
  }
  grad_pre.reset();

  if (wanted[kDownWeight] && !grads[kDownWeight].defined()) {
    grads[kDownWeight] = weight_gradient(grad_of_slots, {hidden}, down.weight, offsets, policy);
  }
  return grads;
}

// Runs forward again from differentiable ops. It takes aliases, because the routing weights are
// usually computed from the input, and that path is not ours to follow.
variable_list composed_gradients(const Tensor& grad, Arguments args, const Wanted& wanted) {
  const bool create_graph = at::GradMode::is_enabled();
  const at::AutoGradMode with_graph(true);
  const std::array trained{&args.input,       &args.routing_weights, &args.first.weight,
                           &args.down.weight, &args.first.bias,      &args.down.bias};
  variable_list aliases;
  for (size_t i = 0; i < kTrained; ++i) {
    if (wanted[i]) aliases.push_back(*trained[i] = trained[i]->alias());
  }
  const variable_list found =
      torch::autograd::grad({composed_forward(args)}, aliases, {grad}, create_graph, create_graph);
  variable_list grads(kTrained);
  for (size_t i = 0, next = 0; i < kTrained; ++i) {
    if (wanted[i]) grads[i] = found[next++];
  }
  return grads;
}

}  // namespace

struct ExpertsFunction : torch::autograd::Function<ExpertsFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& routing_weights,
                        const Tensor& first_weight, const Tensor& down_weight,
                        const MaybeTensor& first_bias, const MaybeTensor& down_bias,
                        const Arguments* args) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    Kept kept;
    Tensor out = experts::forward(*args, &kept);
    const auto& [offsets, tokens, slots, places] = kept.sorted;
    ctx->save_for_backward({input, routing_weights, first_weight, down_weight,
                            or_undefined(first_bias), or_undefined(down_bias), args->first.scale,
                            args->down.scale, args->index, offsets, tokens, slots, places,
                            kept.pre});
    ctx->saved_data["activation"] = args->gate.activation;
    ctx->saved_data["layout"] = args->gate.layout;
    ctx->saved_data["limit"] = args->gate.limit;
    ctx->saved_data["up_offset"] = args->gate.up_offset;
    ctx->saved_data["hooked"] = at::SavedTensorDefaultHooks::get_hooks().has_value();
    ctx->saved_data["policy"] = policy_to_keep(input);
    return out;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& incoming) {
    variable_list saved = ctx->get_saved_variables();
    auto& notes = ctx->saved_data;
    const Arguments args{saved[kInput],
                         saved[8],
                         saved[kRouting],
                         {saved[kFirstWeight], saved[kFirstBias], saved[6]},
                         {saved[kDownWeight], saved[kDownBias], saved[7]},
                         {notes["activation"].toInt(), notes["layout"].toInt(),
                          notes["limit"].toOptional<double>(), notes["up_offset"].toDouble()}};
    const Wanted wanted = wanted_of<kTrained>(ctx, saved);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    Kept kept{{saved[9], saved[10], saved[11], saved[12]}, std::move(saved[13])};
    variable_list grads;
    if (needs_composition(incoming) || was_released(kept.pre)) {
      grads = composed_gradients(incoming[0], args, wanted);
    } else {
      grads = gradients(incoming[0], args, std::move(kept), wanted, notes["policy"].toInt(),
                        notes["hooked"].toBool());
    }
    grads.emplace_back();
    return grads;
  }
};

struct GroupedLinearFunction : torch::autograd::Function<GroupedLinearFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& weight,
                        const MaybeTensor& bias, const GroupedArguments* args) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    ctx->save_for_backward(
        {only_if(weight.requires_grad(), input), weight, args->layer.scale, args->offsets});
    ctx->saved_data["biased"] = or_undefined(bias).defined();
    ctx->saved_data["policy"] = policy_to_keep(input);
    return call::run(*args);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& incoming) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor& grad = incoming[0];
    const Tensor& offsets = saved[3];
    const Stack layer{saved[1], {}, saved[2]};
    const int64_t policy = ctx->saved_data["policy"].toInt();
    const bool composed = needs_composition(incoming);
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    variable_list grads(4);
    if (ctx->needs_input_grad(0)) {
      grads[0] = composed ? call::run({grad, offsets, transposed(layer)})
                          : input_gradient({grad}, layer, offsets, policy);
    }
    if (ctx->needs_input_grad(1)) {
      grads[1] = composed ? stock::outer_products({grad, saved[0], offsets, policy})
                          : weight_gradient({grad}, {saved[0]}, layer.weight, offsets, policy);
    }
    if (ctx->saved_data["biased"].toBool() && ctx->needs_input_grad(2)) {
      grads[2] = (composed ? stock::group_sums : call::group_sums)(grad, offsets, std::nullopt);
    }
    return grads;
  }
};

// A gather, or a combination without weights.
struct MoveFunction : torch::autograd::Function<MoveFunction> {
  static constexpr bool is_traceable = true;

  static Tensor move(bool gathers, const Tensor& rows, const Tensor& sources,
                     const Tensor& places) {
    return gathers ? call::gather_rows(rows, sources, places)
                   : call::combine_rows(rows, sources, places);
  }

  static Tensor forward(AutogradContext* ctx, const Tensor& rows, const Tensor& sources,
                        const Tensor& places, bool gathers) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    ctx->save_for_backward({sources, places});
    ctx->saved_data["gathers"] = gathers;
    return move(gathers, rows, sources, places);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& incoming) {
    const variable_list saved = ctx->get_saved_variables();
    return {
        move(!ctx->saved_data["gathers"].toBool(), incoming[0], saved[0], saved[1]), {}, {}, {}};
  }
};

namespace {

using Operands = c10::SmallVector<const Tensor*, 8>;

Operands operands_of(const GroupedArguments& args) {
  return {&args.input, &args.layer.weight, &args.layer.bias, &args.layer.scale};
}

Operands operands_of(const Arguments& args) {
  return {&args.input,       &args.routing_weights, &args.first.weight, &args.first.bias,
          &args.first.scale, &args.down.weight,     &args.down.bias,    &args.down.scale};
}

void cast(const Caster& caster, Stack& layer) {
  layer = {caster(layer.weight), caster(layer.bias), layer.scale};
}

void cast(const Caster& caster, GroupedArguments& args) {
  args.input = caster(args.input);
  cast(caster, args.layer);
}

// The routing weights keep their precision.
void cast(const Caster& caster, Arguments& args) {
  args.input = caster(args.input);
  cast(caster, args.first);
  cast(caster, args.down);
}

Tensor composed(const GroupedArguments& given) {
  const auto [input, offsets, layer] = checked(given);
  return stock::product({input, layer.weight, offsets, layer.bias, layer.scale});
}

Tensor composed(const Arguments& args) {
  return shaped_like(args.input, composed_forward(checked(args)));
}

Tensor recorded(const GroupedArguments& given) {
  const GroupedArguments args = checked(given);
  return GroupedLinearFunction::apply(args.input, args.layer.weight, or_nullopt(args.layer.bias),
                                      &args);
}

Tensor recorded(const Arguments& given) {
  const Arguments args = checked(given);
  return shaped_like(
      given.input,
      ExpertsFunction::apply(args.input, args.routing_weights, args.first.weight, args.down.weight,
                             or_nullopt(args.first.bias), or_nullopt(args.down.bias), &args));
}

template <typename Args>
Tensor with_autograd(const Args& args) {
  const Operands operands = operands_of(args);
  if (std::ranges::none_of(operands, [](const Tensor* t) { return needs_tracking(*t); })) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return call::run(args);
  }
  const auto is_ours = [](const Tensor* t) { return is_native(*t) || is_fp8(t->scalar_type()); };
  return std::ranges::all_of(operands, is_ours) ? recorded(args) : composed(args);
}

template <typename Args, c10::DeviceType kDevice>
Tensor with_autocast(Args args) {
  const Caster caster(kDevice);
  cast(caster, args);
  return call::run(args);
}

// torch.func comes before autocast.
template <typename Args>
Tensor transformed(Args args) {
  const c10::DeviceType device = args.input.device().type();
  if (!at::autocast::is_autocast_available(device) || !at::autocast::is_autocast_enabled(device)) {
    return composed(args);
  }
  const Caster caster(device);
  cast(caster, args);
  return composed(args);
}

Tensor move_rows(bool gathers, const Tensor& rows, const Tensor& sources, const Tensor& places) {
  if (!needs_tracking(rows)) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return MoveFunction::move(gathers, rows, sources, places);
  }
  if (is_native(rows)) return MoveFunction::apply(rows, sources, places, gathers);
  return gathers ? stock::gather_rows(rows, sources, places)
                 : stock::combine_rows(rows, sources, places, std::nullopt);
}

Tensor gather_rows(const Tensor& input, const Tensor& sources, const Tensor& places) {
  return move_rows(true, input, sources, places);
}

Tensor combine_rows(const Tensor& rows, const Tensor& sources, const Tensor& places,
                    const MaybeTensor& weights) {
  if (!or_undefined(weights).defined()) return move_rows(false, rows, sources, places);
  if (needs_tracking(rows) || needs_tracking(weights)) {
    return stock::combine_rows(rows, sources, places, weights);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return call::combine_rows(rows, sources, places, weights);
}

template <c10::DeviceType kDevice>
void register_autocast(torch::Library& m) {
  m.impl("lt_grouped_linear", grouped_linear_op<with_autocast<GroupedArguments, kDevice>>);
  m.impl("lt_experts", experts_op<with_autocast<Arguments, kDevice>>);
}

void register_transformed(torch::Library& m) {
  m.impl("lt_grouped_linear", grouped_linear_op<transformed<GroupedArguments>>);
  m.impl("lt_experts", experts_op<transformed<Arguments>>);
}

}  // namespace

TORCH_LIBRARY_IMPL(torch_ltmatmul, Autograd, m) {
  m.impl("lt_grouped_linear", grouped_linear_op<with_autograd<GroupedArguments>>);
  m.impl("lt_experts", experts_op<with_autograd<Arguments>>);
  m.impl("_gather_rows", gather_rows);
  m.impl("_combine_rows", combine_rows);
}

TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCPU, m) { register_autocast<at::kCPU>(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, AutocastCUDA, m) { register_autocast<at::kCUDA>(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, FuncTorchDynamicLayerFrontMode, m) { register_transformed(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, Batched, m) { register_transformed(m); }

}  // namespace ltmatmul::ops::experts
