"""Turns a model's linear layers into `QuantizedLinear`s."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from .._choices import check_choice
from .._libraries import adapter_modules, is_conv1d
from ..functional import SCALINGS, Scaling, quantize
from ..nn import Float8Linear, Linear
from ..quantized import FrozenWeight, QuantizedLinear, weight_granularity

Model = TypeVar("Model", bound=nn.Module)


def plain_weight(module: nn.Module) -> Tensor | None:
    """The `[N, K]` weight of a module that is known to be a linear layer and no more."""
    kind = type(module)
    known = kind in (nn.Linear, Linear, Float8Linear, QuantizedLinear) or is_conv1d(kind)
    if not known or "forward" in module.__dict__:
        return None
    weight = module._parameters.get("weight")  # pruning and weight_norm take it from here
    if type(weight) is not nn.Parameter:
        return None
    return weight.detach().t() if is_conv1d(kind) else weight.detach()


def freeze(model: nn.Module, layers: dict[nn.Module, FrozenWeight]) -> None:
    """Turns `layers` into `QuantizedLinear`s. They stay the same objects, with their hooks."""
    for layer, frozen in layers.items():
        if not isinstance(layer, QuantizedLinear):
            dtype = layer.get_parameter("weight").dtype
            layer.__class__ = QuantizedLinear
            assert isinstance(layer, QuantizedLinear)
            layer.compute_dtype = dtype
        layer._hold(frozen)
    # The inference fast paths of these two read their layers' weights and would miss the scales.
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            inner in layers for inner in module.modules()
        ):
            if isinstance(module, nn.TransformerEncoder):
                module.use_nested_tensor = False
            else:
                module.activation_relu_or_gelu = 0


def _needed_unquantised(parent: nn.Module) -> Iterator[nn.Module]:
    """The layers below `parent` that would stop working with an FP8 weight."""
    if isinstance(parent, nn.MultiheadAttention):
        yield parent.out_proj  # it is never called: the parent reads its weight
    if type(parent).__name__.endswith("ActDense") and "wo" in parent._modules:
        yield parent.get_submodule("wo")  # T5 casts the input to this weight's dtype
    if getattr(parent, "lora_magnitude_vector", None):
        yield parent.get_submodule("base_layer")  # DoRA takes the weight's norm, without its scale
    yield from adapter_modules(parent)  # they are to be trained


def _chosen_layers(
    model: nn.Module, filter: Callable[[nn.Module, str], bool] | None
) -> dict[str, tuple[nn.Module, Tensor]]:
    """The layers to quantise, each with its `[N, K]` weight."""
    spared = {layer for parent in model.modules() for layer in _needed_unquantised(parent)}
    chosen = {
        name: (layer, weight)
        for name, layer in model.named_modules()
        if (weight := plain_weight(layer)) is not None
        and not isinstance(layer, QuantizedLinear)
        and layer not in spared
        and (filter is None or filter(layer, name))
    }
    # A weight that another module keeps unquantised would lose its tie, and take more memory.
    holders = Counter(id(p) for module in model.modules() for p in module._parameters.values())
    holders.subtract(id(layer.weight) for layer, _ in chosen.values())
    return {name: pair for name, pair in chosen.items() if holders[id(pair[0].weight)] == 0}


def _quantized(name: str, weight: Tensor, scaling: Scaling) -> tuple[nn.Parameter, Tensor]:
    if weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"{name} must be bfloat16, float16 or float32, but got {weight.dtype}")
    data, scale = quantize(weight, weight_granularity(scaling))
    if not weight.is_meta and not weight.isfinite().all():
        raise ValueError(f"{name} holds an infinity or a NaN, so it has no scale")
    return nn.Parameter(data, requires_grad=False), scale


def quantize_weights(
    model: Model,
    scaling: Scaling = "row",
    *,
    filter: Callable[[nn.Module, str], bool] | None = None,
) -> Model:
    """Turns `model`'s linear layers into `QuantizedLinear`s in place, and returns it.

    It takes `nn.Linear`, `Linear`, `Float8Linear` and GPT-2's `Conv1D` wherever
    `filter(module, name)` is true. It leaves alone their subclasses, layers whose parent uses the
    weight itself, PEFT's adapters, and weights tied to a module that stays unquantised, such as an
    embedding. Nothing changes until every weight is quantised, so a failure leaves no trace.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {type(model).__name__}")
    check_choice("scaling", scaling, SCALINGS)
    done: dict[tuple[int, bool], tuple[nn.Parameter, Tensor]] = {}
    layers = {}
    for name, (layer, weight) in _chosen_layers(model, filter).items():
        tie = id(layer.weight), is_conv1d(type(layer))
        if tie not in done:
            done[tie] = _quantized(f"{name}.weight".removeprefix("."), weight, scaling)
        data, scale = done[tie]
        layers[layer] = FrozenWeight(data, scale.clone(), scaling)
    freeze(model, layers)
    return model
