"""Reads a layer, with the LoRA adapter that PEFT has put around it, as our ops' arguments.

All of this runs on each call, under Dynamo too, and is written for the host's time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._libraries import is_hooked, is_offloaded, moves_input
from .._torch_private import is_intercepted, is_under_fsdp, without_subclasses
from .._unscaled import WEIGHT_DTYPE
from ..activations import Activation
from ..functional import lora_block, lora_linear
from ..nn import Float8Linear, Linear
from ..quantized import QuantizedLinear
from .layers import conv1d_forward, operands

REPLACES = "_lt_replaces"  # an attribute of the forward that `convert` gives PEFT's layer
COPIES = "_lt_copies"  # in the __dict__ of a layer or block whose input the model may overwrite

# The fields of a `LoraLayer`. A plain tuple is quicker to make.
Operands = tuple[Any, ...]
LORA_A, WEIGHT_SCALE, SCALING = 2, 6, 8

UNKNOWN = "has code of PEFT's that is patched or unknown"
_NO_ADAPTER = None, None, 1.0, 0.0


class Replaced(NamedTuple):
    """PEFT's class with the two methods that were checked, and our forward in their place."""

    stock: Any
    forward: Any
    cast: Any
    ours: Any


def is_taken(module: nn.Module) -> bool:
    """Whether `module` is a LoRA layer that `convert` has taken over, and nobody has since."""
    forward = type(module).forward
    replaced = getattr(forward, REPLACES, None)  # a patch made with functools.wraps has it too
    return replaced is not None and replaced.ours is forward


def device_of(module: nn.Module, input: Any = None) -> torch.device:
    """That of `input`. Without one, an input is taken to lie with the module's first parameter."""
    return (input if isinstance(input, Tensor) else next(module.parameters())).device


def _interception(module: nn.Module, device: torch.device) -> str | None:
    """What would be lost if a module that `is_intercepted` were not called."""
    if is_offloaded(module):
        return "has its weights offloaded"
    if is_hooked(module):
        return "has a hook"
    return "has a hook that moves its input" if moves_input(module, device) else None


def _frozen(layer: Any, adapter: Operands) -> Operands | str:
    """What `QuantizedLinear.forward` refuses is left to it."""
    if layer.input_limit is not None:
        return "clamps its input"
    with without_subclasses():
        weight, bias = operands(layer)
        if weight.requires_grad or not (weight.dtype is WEIGHT_DTYPE or is_under_fsdp(layer)):
            return "has a weight that is no longer frozen"
        if weight.dtype is not WEIGHT_DTYPE:  # FSDP's mixed precision widens it, with no loss
            weight = weight.to(WEIGHT_DTYPE)
    buffers = layer._buffers
    return weight, bias, *adapter, buffers["weight_scale"], buffers["input_scale"], layer.scaling


def _base(layer: Any, adapter: Operands, device: torch.device) -> Operands | str:
    kind = type(layer)
    if is_intercepted(layer) and (reason := _interception(layer, device)):
        return reason
    if kind is Linear:
        scaling = None
    elif kind is QuantizedLinear:
        return _frozen(layer, adapter)
    elif kind is Float8Linear and layer.grad_dtype is None and layer.fast_accum is None:
        scaling = layer.scaling
    elif kind.forward is conv1d_forward:
        scaling = layer._lt_scaling
    elif "lora_A" in layer._modules and adapter is _NO_ADAPTER:
        return "has an adapter that convert has not taken over"
    else:
        return "is wrapped, replaced or not converted"
    return *operands(layer), *adapter, None, None, scaling


def active_adapter(layer: Any, device: torch.device) -> Operands | str:
    """The two matrices, the scale and the dropout of what PEFT's forward would add now."""
    if layer.merged:
        return "is to be unmerged by its next call" if layer.disable_adapters else _NO_ADAPTER
    if layer.disable_adapters:
        return _NO_ADAPTER
    children, name = layer._modules, None
    downs = children["lora_A"]._modules
    for each in layer.active_adapters:
        if each in downs:
            if name is not None:
                return "has several active adapters"
            name = each
    if name is None:
        return _NO_ADAPTER
    if name in layer.lora_variant:
        return "has a variant of LoRA, such as DoRA"
    down, up = downs[name], children["lora_B"]._modules[name]
    dropout, alpha = children["lora_dropout"]._modules[name], layer.scaling[name]
    if type(down) is not nn.Linear or type(up) is not nn.Linear:
        return "has an adapter with a replaced part"
    if isinstance(alpha, Tensor):
        return "has an adapter whose scale is a tensor"
    if type(dropout) is nn.Identity:
        rate = 0.0
    elif type(dropout) is nn.Dropout and not dropout.inplace:
        rate = dropout.p if dropout.training else 0.0
    else:
        return "has an adapter with a replaced part"
    for part in down, up, dropout:
        if is_intercepted(part) and (reason := _interception(part, device)):
            return reason
    (lora_a, down_bias), (lora_b, up_bias) = operands(down), operands(up)
    if down_bias is not None or up_bias is not None:
        return "has an adapter with a bias"
    if lora_a.dtype is not lora_b.dtype or not lora_a.dtype.is_floating_point:
        return "has an adapter whose matrices are complex or differ in dtype"
    return lora_a, lora_b, alpha, rate


def inside(layer: Any, device: torch.device, replaced: Any = None) -> Operands | str:
    """What PEFT's forward computes for an input on `device`, or else why only that can tell."""
    stock, forward, cast, _ = replaced or getattr(type(layer).forward, REPLACES)
    is_cast_own = (
        type(layer)._cast_input_dtype is cast and "_cast_input_dtype" not in layer.__dict__
    )
    if stock.forward is not forward or not is_cast_own:
        return UNKNOWN
    adapter = active_adapter(layer, device)
    if isinstance(adapter, str):
        return adapter
    return _base(layer._modules["base_layer"], adapter, device)


def bypassing(layer: nn.Module, device: torch.device) -> Operands | str:
    """What a call of `layer` computes, with or without an adapter, or why it must be called."""
    if not is_taken(layer):
        return _base(layer, _NO_ADAPTER, device)
    if is_intercepted(layer) and (reason := _interception(layer, device)):
        return reason
    return inside(layer, device)


def can_take(input: Any) -> bool:
    """The layers know what to do with other inputs, or what to say of them."""
    return type(input) is Tensor and input.dtype is not WEIGHT_DTYPE and not input.is_nested


def safe_to_keep(input: Tensor, module: nn.Module | None) -> Tensor:
    """Our ops keep their input for backward, where PEFT mostly keeps a copy of it."""
    if not torch.is_grad_enabled():
        return input
    is_exposed = module is not None and COPIES in module.__dict__
    return input.clone() if is_exposed or (not is_compiling() and input.is_inference()) else input


def needs_lora_block(layers: Sequence[Operands]) -> bool:
    """False where the op that a block has without adapters computes the same."""
    scaling: str | None = layers[0][SCALING]
    for layer in layers:
        if layer[LORA_A] is not None or layer[WEIGHT_SCALE] is not None:
            return True
        if layer[SCALING] != scaling:
            return True
    return scaling == "weight_only"


def run_layer(input: Tensor, layer: Operands) -> Tensor:
    weight, bias, lora_a, lora_b, alpha, dropout, weight_scale, input_scale, scaling = layer
    if weight_scale is None:
        return lora_linear(
            input, weight, bias, lora_a, lora_b, alpha=alpha, dropout=dropout, scaling=scaling
        )
    with without_subclasses():
        return lora_linear(
            input,
            weight,
            bias,
            lora_a,
            lora_b,
            alpha=alpha,
            dropout=dropout,
            weight_scale=weight_scale,
            input_scale=input_scale,
            scaling=scaling,
        )


def run_block(
    op: Any,
    input: Tensor,
    layers: Any,
    activation: Activation,
    residual: Tensor | None,
    gate_first: bool = True,
) -> Tensor:
    for layer in layers:
        if layer[WEIGHT_SCALE] is None:
            return lora_block(
                op, input, layers, activation, residual=residual, gate_first=gate_first
            )
    with without_subclasses():  # which only saves time, and would hide another layer's subclass
        return lora_block(op, input, layers, activation, residual=residual, gate_first=gate_first)
