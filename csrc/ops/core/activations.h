// The activations in plain, differentiable ATen.
#pragma once

#include "lt/epilogue.h"
#include "ops/core/types.h"

namespace ltmatmul::ops {

Activation parse_activation(std::string_view name);
std::string_view name_of(Activation activation);

// The part of an epilogue that computes the activation, where cuBLASLt has one, and the reverse.
std::optional<lt::Function> function_of(Activation activation);
Activation activation_of(lt::Function function);

Tensor apply_activation(const Tensor& pre, Activation activation);

// grad * activation'(saved). For ReLU, saved may also be its output or its bit mask.
Tensor apply_derivative(const Tensor& grad, const Tensor& saved, Activation activation);

// Here and in the private ops, an undefined `up` means that `gate` is a packed layer's output,
// whose two halves are the gate and up, in the order that `gate_first` gives. This returns them as
// views.
TensorPair gate_and_up(const Tensor& gate, const Tensor& up, bool gate_first);

// The gradients of activation(gate) * up. A packed output gets one, and the second is undefined.
TensorPair gate_derivatives(const Tensor& grad, const Tensor& gate, const Tensor& up,
                            Activation activation, bool gate_first);

// Booleans as a ReLU mask in cuBLASLt's layout: lowest bit first, zeros after the last column.
Tensor pack_mask(const Tensor& passes);

}  // namespace ltmatmul::ops
