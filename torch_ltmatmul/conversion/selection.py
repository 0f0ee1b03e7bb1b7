"""Which layers `convert` takes, and which of them get FP8."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from .._classes import can_subclass
from .._libraries import adapter_modules, features, has_foreign_forward, spared_heads, unwrapped
from ..functional._subclasses import PLAIN
from ..nn import MLP, Float8Linear, GatedMLP
from ..quantized import QuantizedLinear
from .layers import ORIGIN, conv1d_class, is_linear, is_ours

# The GEMMs' work grows with K * N and the casts' with K + N. On an H100, FP8 trains faster from
# about this ratio of the two: 4096 x 4096 and 2048 x 5632 gain, 4096 x 1024 and 768 x 3072 do not.
FP8_BREAK_EVEN = 1024

_FP8_SOURCES = (torch.bfloat16, torch.float16, torch.float32)

Filter = Callable[[nn.Module, str], bool]


class Choice(NamedTuple):
    """What is to become of a layer. `note` says why, where that is not what was asked for."""

    convert: bool
    fp8: str | None = None
    note: str = ""


def _own_obstacle(layer: nn.Module) -> str | None:
    kind = type(layer)
    if isinstance(layer, QuantizedLinear):
        return "its weight is stored in FP8"
    if isinstance(layer, Float8Linear) and ORIGIN not in vars(layer):
        return "it was built as a Float8Linear"
    if is_parametrized(layer):
        return "it is parametrized"
    if isinstance(layer, nn.LazyLinear):
        return "it is lazy: run it once first"
    if not (kind in (nn.Linear, conv1d_class(layer)) or is_ours(layer)):
        if not can_subclass(kind):
            return "a wrapper such as FSDP has replaced its class: convert first"
        return "it is a subclass, which may compute something else"
    if has_foreign_forward(layer):
        return "its forward has been replaced on the instance"
    weight = layer._parameters.get("weight")
    if weight is None and not isinstance(layer, nn.Linear):
        return "its weight is not a parameter"
    if type(weight) not in PLAIN and type(weight).__name__ != "DTensor":
        return f"its weight is a {type(weight).__name__}"
    return None


def obstacles(model: nn.Module) -> dict[nn.Module, str]:
    """The linear layers that no filter can have converted, each with the reason."""
    found = {
        layer: reason
        for layer in model.modules()
        if is_linear(layer) and (reason := _own_obstacle(layer))
    }
    for parent in model.modules():
        found |= dict.fromkeys(adapter_modules(parent), "it is a matrix of an adapter")
        if isinstance(parent, nn.MultiheadAttention):
            found[parent.out_proj] = "MultiheadAttention reads its weight and never calls it"
        if isinstance(parent, MLP | GatedMLP):
            layers = map(unwrapped, parent.children())
            found |= dict.fromkeys(layers, f"{type(parent).__name__} has its own fp8 option")
    return found


def _why_not_fp8(layer: nn.Module, heads: set[nn.Module], any_size: bool) -> str:
    k, n = features(layer)
    if layer in heads:
        return "no FP8 for the output head"
    if any(p.dtype not in _FP8_SOURCES for p in layer.parameters()):
        return "FP8 needs bfloat16, float16 or float32 parameters"
    if not any_size and k * n < FP8_BREAK_EVEN * max(k + n, 1):
        return f"{k} x {n} is too small to gain from FP8"
    return ""


def choose(model: nn.Module, fp8: str | None, filter: Filter | None) -> dict[nn.Module, Choice]:
    """The fate of each layer that could be converted. It changes nothing."""
    barred = obstacles(model)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if is_linear(layer) and layer not in barred
    }
    taken = {layer for name, layer in layers.items() if filter is None or filter(layer, name)}
    choices = dict.fromkeys(layers.values(), Choice(False, note="the filter refused it"))
    if fp8 is None:
        return choices | dict.fromkeys(taken, Choice(True))
    heads = spared_heads(model, layers, None if filter is None else taken)
    for layer in taken:
        note = _why_not_fp8(layer, heads, any_size=filter is not None)
        choices[layer] = Choice(True, None if note else fp8, note)
    return choices
