"""Which of a model's layers can be frozen, and freezing them."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._libraries import adapter_modules, has_foreign_forward, is_conv1d, spared_heads
from .._progress import with_progress
from .._unscaled import TRUSTED, WEIGHT_DTYPE, Unscaled
from ..functional import Scaling, dequantize
from ..nn import Float8Linear, Linear
from .layer import QuantizedLinear, freeze
from .offload import Offloads
from .readers import read_layers, reads
from .weights import FrozenWeight, Scales, quantized

Filter = Callable[[nn.Module, str], bool]

_SPARED = "_lt_spared"  # in a layer's __dict__: the scaling that it would have had, if a head
HEAD = "it is the output head"
READ = "other code reads its weight"


def plain_weight(module: nn.Module) -> Tensor | None:
    """The `[N, K]` weight of a module that is known to be a linear layer and no more."""
    kind = type(module)
    known = kind in (nn.Linear, Linear, Float8Linear, QuantizedLinear) or is_conv1d(kind)
    if not known or has_foreign_forward(module):
        return None
    weight = module._parameters.get("weight")  # pruning and weight_norm take it from here
    if weight is None or type(weight) not in (nn.Parameter, Unscaled):
        return None
    return as_rows(module, weight.detach())


def as_rows(layer: nn.Module, weight: Tensor) -> Tensor:
    """Turns `layer`'s own layout of a weight into `[N, K]`, and back."""
    return weight.t() if is_conv1d(type(layer)) else weight


class Selection(NamedTuple):
    """The layers to freeze by name, and the other linear layers, each with the reason."""

    chosen: dict[str, nn.Module]
    left: dict[nn.Module, str]


def select(model: nn.Module, filter: Filter | None) -> Selection:
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) or is_conv1d(type(layer))
    }
    adapters = {layer for parent in model.modules() for layer in adapter_modules(parent)}
    read = read_layers(model)
    left: dict[nn.Module, str] = {}
    for layer in layers.values():
        if isinstance(layer, QuantizedLinear):
            left[layer] = "it is frozen already"
        elif plain_weight(layer) is None:
            left[layer] = "it is a subclass, or its forward or its weight has been replaced"
        elif layer in adapters:
            left[layer] = "it is a matrix of an adapter"
    candidates = {name: layer for name, layer in layers.items() if layer not in left}
    accepted = {layer for name, layer in candidates.items() if not filter or filter(layer, name)}
    left |= dict.fromkeys(set(candidates.values()) - accepted, "the filter refused it")
    heads = spared_heads(model, candidates, accepted if filter else None)
    left |= dict.fromkeys(accepted & heads, HEAD) | dict.fromkeys(accepted & read, READ)
    chosen = {name: layer for name, layer in candidates.items() if layer not in left}
    # A weight that another module keeps unquantised would lose its tie, and take more memory.
    holders = Counter(id(p) for module in model.modules() for p in module._parameters.values())
    holders.subtract(id(layer.weight) for layer in chosen.values())
    for layer in chosen.values():
        if holders[id(layer.weight)]:
            left[layer] = "its weight is tied to a module that stays unquantised"
    return Selection({name: layer for name, layer in chosen.items() if layer not in left}, left)


def nothing_frozen(caller: str, left: dict[nn.Module, str]) -> str:
    reasons = [f"{count} because {why}" for why, count in Counter(left.values()).most_common()]
    return f"{caller} froze no linear layer: " + ("; ".join(reasons) or "the model has none")


def _take_frozen_state(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before `load_state_dict`: freezes a head, and widens the stored weight of another layer."""
    weight, own = state.get(f"{prefix}weight"), plain_weight(layer)
    is_frozen = isinstance(weight, Tensor) and weight.dtype == WEIGHT_DTYPE
    if not is_frozen or own is None or own.dtype == WEIGHT_DTYPE or weight is None:
        return
    if f"{prefix}weight_scale" not in state or weight.shape != own.shape:
        return
    if (scaling := vars(layer)[_SPARED]) is None:
        real = dequantize(weight, state.pop(f"{prefix}weight_scale"), own.dtype)
        state[f"{prefix}weight"] = as_rows(layer, real).contiguous()
    else:
        scale = state[f"{prefix}weight_scale"].to(own.device, torch.float32, copy=True)
        data = nn.Parameter(weight.to(own.device, copy=True), requires_grad=False)
        freeze(layer, FrozenWeight(data, Scales(scale, scaling)), prefix.removesuffix("."))


def accept_frozen_states(left: dict[nn.Module, str], scaling: Scaling) -> None:
    """Lets spared layers load a `state_dict` in which they are frozen, as older ones have them."""
    for layer, reason in left.items():
        if reason in (HEAD, READ):
            if _SPARED not in vars(layer):
                layer.register_load_state_dict_pre_hook(_take_frozen_state)  # type: ignore[no-untyped-call]
            vars(layer)[_SPARED] = scaling if reason == HEAD else None


def _check_names(name: str, layer: nn.Module) -> None:
    own = {QuantizedLinear: Scales._fields, Float8Linear: ("scaling",)}.get(type(layer), ())
    for key in Scales._fields:
        if key not in own and hasattr(layer, key):
            raise ValueError(
                f"{name or 'the layer'} has its own {key}, and a frozen layer needs that name: "
                "rename it, or leave the layer unquantised"
            )


def freeze_layers(model: nn.Module, layers: dict[nn.Module, FrozenWeight], undo: ExitStack) -> None:
    offloads, trusted = Offloads(model), reads(model)["weight_scale"]
    for name, module in model.named_modules():
        if module in layers:
            _check_names(name, module)
            if module in trusted:
                vars(module)[TRUSTED] = True
            freeze(module, layers[module], name)
            offloads.put_away(module, undo)
        # The inference fast paths of these two read their layers' weights, without the scales.
        elif isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            inner in layers for inner in module.modules()
        ):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0


def quantized_layers(
    layers: dict[str, nn.Module], scaling: Scaling, offloads: Offloads
) -> dict[nn.Module, FrozenWeight]:
    """What each layer will hold. Tied layers get one weight."""
    done: dict[tuple[int, bool], tuple[nn.Parameter, Tensor]] = {}
    frozen = {}
    for name, layer in with_progress(layers.items(), "quantising"):
        tie = id(layer.weight), is_conv1d(type(layer))
        if tie not in done:
            weight = as_rows(layer, offloads.weight(layer))
            data, scale = quantized(f"{name}.weight".removeprefix("."), weight, scaling)
            done[tie] = nn.Parameter(data, requires_grad=False), scale
        frozen[layer] = FrozenWeight(done[tie][0], Scales(done[tie][1].clone(), scaling))
    return frozen
