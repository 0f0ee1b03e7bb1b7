#include "ops/core/checks.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/grad_mode.h>

namespace ltmatmul::ops {

std::string describe(const Tensor& tensor) {
  if (!tensor.defined()) return "None";
  return c10::str(name_of(tensor.scalar_type()), " ", tensor.sym_sizes(), " on ", tensor.device());
}

void check_same_device(const char* name, const Tensor& tensor, const char* other_name,
                       const Tensor& other) {
  TORCH_CHECK(!tensor.defined() || tensor.device() == other.device(), name, " and ", other_name,
              " must be on one device, but got ", describe(tensor), " and ", describe(other));
}

void check_same_kind(const char* name, const Tensor& tensor, const char* other_name,
                     const Tensor& other) {
  check_same_device(name, tensor, other_name, other);
  TORCH_CHECK(!tensor.defined() || tensor.scalar_type() == other.scalar_type(), name, " and ",
              other_name, " must have one dtype, but got ", describe(tensor), " and ",
              describe(other));
}

void check_broadcasts(const char* name, const Tensor& tensor, c10::SymIntArrayRef sizes) {
  TORCH_CHECK(!tensor.defined() || at::is_expandable_to(tensor.sym_sizes(), sizes), name,
              " must broadcast to ", sizes, ", but got ", describe(tensor));
}

void check_same_sizes(const char* name, const Tensor& tensor, const char* other_name,
                      const Tensor& other) {
  TORCH_CHECK(!tensor.defined() || tensor.sym_sizes() == other.sym_sizes(), name, " and ",
              other_name, " must have one shape, but got ", describe(tensor), " and ",
              describe(other));
}

void check_bias(const Tensor& bias, const Tensor& weight) {
  TORCH_CHECK(!bias.defined() || (bias.dim() == 1 && bias.sym_size(0) == weight.sym_size(0)),
              "bias [N] and weight [N, K] do not match: got ", describe(bias), " and ",
              describe(weight));
}

void check_chain(const char* name, const Tensor& weight, const char* next_name,
                 const Tensor& next) {
  TORCH_CHECK(weight.sym_size(0) == next.sym_size(1), name, " [H, K] and ", next_name,
              " [N, H] do not match: got ", describe(weight), " and ", describe(next));
}

void check_constant(const char* name, const Tensor& scale) {
  TORCH_CHECK(!scale.defined() || !(at::GradMode::is_enabled() && scale.requires_grad()),
              "scales get no gradient, but ", name, ", ", describe(scale),
              ", requires one; detach it");
}

void check_linear(const Tensor& input, const Tensor& weight, const Tensor& bias,
                  const Tensor& residual) {
  TORCH_CHECK(input.dim() >= 1 && weight.dim() == 2 && input.sym_size(-1) == weight.sym_size(1),
              "input [..., K] and weight [N, K] do not match: got ", describe(input), " and ",
              describe(weight));
  check_bias(bias, weight);
  check_same_kind("weight", weight, "input", input);
  check_same_kind("bias", bias, "input", input);
  if (!residual.defined()) return;
  check_same_kind("residual", residual, "input", input);
  check_broadcasts("residual", residual, with_last_size(input, weight.sym_size(0)));
}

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

}  // namespace ltmatmul::ops
