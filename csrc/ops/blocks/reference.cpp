#include "ops/blocks/composed.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linear.h>
#include <torch/library.h>

#include "ops/core/activations.h"
#include "ops/core/dispatch.h"
#include "ops/fp8/network.h"
#include "ops/matmul/matmul.h"

namespace ltmatmul::ops {
namespace {

Tensor activate_and_add(const Tensor& pre, std::string_view activation,
                        const MaybeTensor& residual) {
  const Tensor out = apply_activation(pre, parse_activation(activation));
  const Tensor& addend = or_undefined(residual);
  return addend.defined() ? out + addend : out;
}

Tensor stock_linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                    std::string_view activation, const MaybeTensor& residual) {
  return activate_and_add(at::linear(input, weight, bias), activation, residual);
}

// F.linear also takes a weight [K], and any bias that broadcasts to the output.
Tensor general_linear(const Tensor& input, const Tensor& weight, const Tensor& bias,
                      std::string_view activation, const MaybeTensor& residual) {
  Tensor out = weight.dim() == 1 ? call::linear(input, weight.unsqueeze(0)).squeeze(-1)
                                 : call::linear(input, weight);
  for (const auto& [name, addend] :
       {std::pair{"bias", bias}, std::pair{"residual", or_undefined(residual)}}) {
    check_same_kind(name, addend, "input", input);
    check_broadcasts(name, addend, out.sym_sizes());
  }
  return activate_and_add(bias.defined() ? out + bias : out, activation, residual);
}

Tensor mlp_by_layers(const Tensor& input, const Tensor& weight1, const MaybeTensor& bias1,
                     const Tensor& weight2, const MaybeTensor& bias2, std::string_view activation,
                     const MaybeTensor& residual, bool recompute,
                     std::optional<std::string_view> fp8) {
  if (fp8)
    return run_forward(block_network(input, {{weight1, bias1}, {weight2, bias2}},
                                     {activation, residual, recompute, fp8}));
  return call::linear(call::linear(input, weight1, bias1, activation), weight2, bias2, "none",
                      residual);
}

Tensor gated_mlp_by_layers(const Tensor& input, const Tensor& gate_weight, const Tensor& up_weight,
                           const Tensor& down_weight, std::string_view activation,
                           const MaybeTensor& residual, const MaybeTensor& gate_bias,
                           const MaybeTensor& up_bias, const MaybeTensor& down_bias, bool recompute,
                           std::optional<std::string_view> fp8) {
  if (fp8)
    return run_forward(block_network(
        input, {{gate_weight, gate_bias}, {up_weight, up_bias}, {down_weight, down_bias}},
        {activation, residual, recompute, fp8}));
  const Activation function = parse_activation(activation);
  check_same_sizes("up_weight", up_weight, "gate_weight", gate_weight);
  const auto hidden = [&] {  // gate and up are freed before the output is allocated
    const Tensor gate = call::linear(input, gate_weight, gate_bias);
    const Tensor up = call::linear(input, up_weight, up_bias);
    const bool untracked = !gate.requires_grad() && !up.requires_grad();
    return untracked && is_native(gate) && is_native(up) && gate.dim() > 0
               ? call::activate(gate, activation, up)
               : apply_activation(gate, function) * up;
  };
  return call::linear(hidden(), down_weight, down_bias, "none", residual);
}

void register_compositions(torch::Library& m) {
  m.impl("lt_linear", stock_linear);
  m.impl("lt_mlp", mlp_by_layers);
  m.impl("lt_gated_mlp", gated_mlp_by_layers);
  m.impl("lt_matmul_epilogue", matmul_op<stock_matmul_epilogue>);
}

}  // namespace

bool is_transformed(const Tensor& tensor) {
  constexpr c10::DispatchKeySet kTransforms({c10::DispatchKey::Batched,
                                             c10::DispatchKey::FuncTorchBatched,
                                             c10::DispatchKey::FuncTorchGradWrapper});
  return tensor.key_set().has_any(kTransforms);
}

bool is_native(const Tensor& tensor) {
  if (!tensor.defined()) return true;
  return (tensor.is_cuda() || tensor.is_cpu() || tensor.is_meta()) &&
         is_served(tensor.scalar_type()) && !tensor.is_nested() &&
         tensor.layout() == at::kStrided && !is_transformed(tensor) &&
         !tensor._fw_grad(0).defined();
}

bool is_ordinary_layer(const Tensor& weight, const Tensor& bias) {
  return is_native(weight) && is_native(bias) && weight.dim() == 2 &&
         (!bias.defined() || (bias.dim() == 1 && bias.sym_size(0) == weight.sym_size(0)));
}

Tensor linear_detour(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
                     std::string_view activation, const MaybeTensor& residual) {
  const Tensor& given_bias = or_undefined(bias);
  const bool native_data = is_native(input) && is_native(or_undefined(residual));
  if (native_data && is_ordinary_layer(weight, given_bias)) return {};
  if (!native_data || !is_native(weight) || !is_native(given_bias)) {
    check_same_kind("weight", weight, "input", input);
    return stock_linear(input, weight, bias, activation, residual);
  }
  TORCH_CHECK(weight.dim() == 1 || weight.dim() == 2, "weight must be [N, K] or [K], but got ",
              describe(weight));
  return general_linear(input, weight, given_bias, activation, residual);
}

// Backends without kernels of ours, nested tensors, torch.func and the older vmap.
TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeExplicitAutograd, m) { register_compositions(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, CompositeImplicitAutogradNestedTensor, m) {
  register_compositions(m);
}
TORCH_LIBRARY_IMPL(torch_ltmatmul, FuncTorchDynamicLayerFrontMode, m) { register_compositions(m); }
TORCH_LIBRARY_IMPL(torch_ltmatmul, Batched, m) { register_compositions(m); }

}  // namespace ltmatmul::ops
