"""Freezes a model's linear layers and experts in FP8, and thaws them."""

import warnings
from typing import Any

import torch
from torch import nn

from ._changes import Model, all_or_nothing, check_filter, check_model
from ._choices import check_choice
from ._libraries import adapter_modules, unwrapped
from ._progress import with_progress
from ._stacked import Stack
from ._unscaled import WEIGHT_DTYPE, Unscaled
from .checkpoints.methods import give_methods, take_methods
from .functional import SCALINGS, Scaling
from .quantized.experts import frozen_stacks, thaw_stack
from .quantized.layer import QuantizedLinear, thaw, thawed, was_conv1d
from .quantized.offload import Offloads
from .quantized.selection import (
    Filter,
    accept_frozen_states,
    freeze_layers,
    nothing_frozen,
    quantized_layers,
    select,
)
from .quantized.stack_selection import freeze_stacks, quantized_stacks, select_stacks
from .quantized.stacks import thawed_stack


def quantize_weights(
    model: Model, scaling: Scaling = "row", *, filter: Filter | None = None
) -> Model:
    """Turns `model`'s linear layers into `QuantizedLinear`s in place, and returns it.

    It takes `nn.Linear`, `Linear`, `Float8Linear` and GPT-2's `Conv1D`, and freezes the stacked
    experts of transformers' models. It leaves alone the output head, subclasses, layers whose
    weight other code reads, PEFT's adapters, and weights tied to a module that stays unquantised.
    An error or an interrupt leaves the model as it was.

    Args:
        model: Any module. A transformers model's `save_pretrained` then writes an FP8 checkpoint.
        scaling: `"tensor"`, `"row"`, `"block"` or `"weight_only"`, as in `linear_fp8`.
        filter: `filter(layer, name)` is true for the layers to take. The head is taken only if it
            accepts every layer, or nothing but the head. For a stack of experts it gets the first
            of them as an `nn.Linear`, and the name of the stack's parameter.

    Example:
        >>> model = lt.quantize_weights(nn.Sequential(nn.Linear(32, 8)), "block")
        >>> model[0].weight.dtype, model[0].scaling
        (torch.float8_e4m3fn, 'block')
    """
    check_model(model)
    check_choice("scaling", scaling, SCALINGS)
    check_filter(filter)
    chosen, left = select(model, filter)
    chosen_stacks = select_stacks(model, filter)
    if not chosen and not chosen_stacks:
        warnings.warn(nothing_frozen("quantize_weights", left), stacklevel=2)
    layers = quantized_layers(chosen, scaling, Offloads(model))
    stacks = quantized_stacks(chosen_stacks, scaling, Offloads(model))
    with all_or_nothing(model) as undo:
        freeze_layers(model, layers, undo)
        freeze_stacks(model, stacks, undo)
        accept_frozen_states(left, scaling)
        if layers or stacks:
            give_methods(model, undo)
    return model


def _dtype_around(layer: Any, bias: Any, dtypes: list[torch.dtype]) -> Any:
    """A loop that casts parameters, as PEFT's preparation does, passes `compute_dtype` by."""
    if bias is not None:
        return bias.dtype
    return layer.compute_dtype if layer.compute_dtype in dtypes or not dtypes else dtypes[0]


def _matrix_dtypes(model: nn.Module) -> list[torch.dtype]:
    adapters = {each for parent in model.modules() for each in adapter_modules(parent)}
    own = (m for m in model.modules() if m not in adapters and not isinstance(m, QuantizedLinear))
    matrices = (p for m in own for p in m.parameters(False) if p.dim() > 1)
    return [p.dtype for p in matrices if p.is_floating_point() and p.dtype != WEIGHT_DTYPE]


def _real_stacks(
    stacks: dict[str, Stack], offloads: Offloads, dtypes: list[torch.dtype]
) -> dict[Stack, nn.Parameter]:
    done: dict[int, nn.Parameter] = {}
    for name, stack in with_progress(stacks.items(), "dequantising experts"):
        if type(stack.weight) not in (Unscaled, nn.Parameter):
            raise TypeError(
                f"cannot dequantise {name}, which is sharded or parametrized: do it before that"
            )
        if id(stack.weight) not in done:
            module, key = stack
            stored = offloads.weight(module, key), offloads.stored(module, stack.scale_key)
            dtype = _dtype_around(module, module._parameters.get(f"{key}_bias"), dtypes)
            real = thawed_stack(stack, *stored, dtype)
            done[id(stack.weight)] = nn.Parameter(real, requires_grad=False)
    return {stack: done[id(stack.weight)] for stack in stacks.values()}


def _tell_adapters(model: nn.Module) -> None:
    """An adapter that was added to a frozen `Conv1D` took it for an `nn.Linear`."""
    for name, module in model.named_modules():
        layer = unwrapped(module)
        if layer is not module and isinstance(layer, QuantizedLinear) and was_conv1d(layer):
            if "fan_in_fan_out" not in vars(module):
                raise TypeError(
                    f"cannot dequantise {name}, a Conv1D: its adapter, a {type(module).__module__}."
                    f"{type(module).__name__}, would merge into it transposed. Keep it unmerged"
                )
            vars(module)["fan_in_fan_out"] = True


def dequantize_weights(model: Model) -> Model:
    """Turns `model`'s frozen layers and experts into unquantised ones in place, and returns it.

    Each gets the class that it had before, and its real weight in the model's dtype, so that an
    adapter can be merged into it. The weights do not ask for gradients. An error or an interrupt
    leaves the model as it was.

    Args:
        model: Any module, also one that PEFT has wrapped.

    Example:
        >>> layer = lt.dequantize_weights(lt.quantize_weights(nn.Linear(32, 8)))
        >>> type(layer).__name__, layer.weight.dtype
        ('Linear', torch.float32)
    """
    check_model(model)
    layers = {name: m for name, m in model.named_modules() if isinstance(m, QuantizedLinear)}
    stacks = frozen_stacks(model)
    if not layers and not stacks:
        warnings.warn("dequantize_weights changed nothing: no layer is frozen", stacklevel=2)
        return model
    offloads, dtypes = Offloads(model), _matrix_dtypes(model)
    weights: dict[int, nn.Parameter] = {}
    ties = {layer: id(layer.weight) for layer in layers.values()}
    for name, layer in with_progress(layers.items(), "dequantising"):
        if type(layer) is not QuantizedLinear or type(layer.weight) not in (Unscaled, nn.Parameter):
            raise TypeError(
                f"cannot dequantise {name or 'the layer'}, a {type(layer).__name__} with a "
                f"{type(layer.weight).__name__} weight: do it before sharding or subclassing"
            )
        if ties[layer] not in weights:
            stored = offloads.weight(layer), offloads.stored(layer, "weight_scale")
            real = thawed(layer, *stored, _dtype_around(layer, layer.bias, dtypes))
            weights[ties[layer]] = nn.Parameter(real, requires_grad=False)
    real_stacks = _real_stacks(stacks, offloads, dtypes)
    with all_or_nothing(model) as undo:
        _tell_adapters(model)
        for layer, tie in ties.items():
            thaw(layer, weights[tie])
            offloads.put_away(layer, undo)
        for stack, weight in real_stacks.items():
            thaw_stack(stack, weight)
            offloads.put_away(stack.module, undo, stack.key)
        take_methods(model, undo)
    return model
