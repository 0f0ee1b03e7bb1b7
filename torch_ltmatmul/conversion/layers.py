"""Swaps one linear layer's class, and back."""

from typing import Any

import torch
from torch import Tensor, nn

from .._classes import Method, Override, override_of, replace_class, subclass
from .._libraries import is_conv1d
from ..functional import BLOCK_SCALINGS, linear, linear_fp8
from ..nn import Float8Linear, Linear
from ..nn._linear import is_default_float8
from ..quantized import QuantizedLinear

# In a module's __dict__: the class that it had before, and why it is as it is.
ORIGIN = "_lt_origin"
NOTE = "_lt_note"

_FLOAT8_DEFAULTS = {"grad_dtype": None, "fast_accum": None}


def transposed(weight: Tensor) -> Tensor:
    """In inference mode, PyTorch 2.11 cannot take a view of a `DTensor` made outside it."""
    if type(weight) is nn.Parameter or torch.compiler.is_compiling():
        return weight.t()
    if not torch.is_inference_mode_enabled() or weight.is_inference():
        return weight.t()
    with torch.inference_mode(False), torch.no_grad():
        return weight.t()


def operands(layer: Any) -> tuple[Tensor, Tensor | None]:
    """A layer's `[N, K]` weight and its bias."""
    parameters = layer._parameters  # several times quicker than Module.__getattr__
    if "weight" in parameters and "bias" in parameters:
        weight, bias = parameters["weight"], parameters["bias"]
    else:
        weight, bias = layer.weight, layer.bias
    return weight if isinstance(layer, nn.Linear) else transposed(weight), bias


def conv1d_forward(self: Any, x: Tensor) -> Tensor:
    if self._lt_scaling is None:
        return linear(x, transposed(self.weight), self.bias)
    return linear_fp8(x, transposed(self.weight), self.bias, scaling=self._lt_scaling)


def _make_conv1d_forward(stock: type[nn.Module], name: str) -> Method:
    return conv1d_forward


def conv1d_class(module: nn.Module) -> type[nn.Module] | None:
    """Transformers' `Conv1D`, if `module` is one or derives from one."""
    found = [kind for kind in type(module).__mro__ if is_conv1d(kind)]
    return found[-1] if found else None


def is_linear(module: nn.Module) -> bool:
    """True for subclasses too."""
    return isinstance(module, nn.Linear) or conv1d_class(module) is not None


def is_ours(module: nn.Module) -> bool:
    """Whether `module`'s forward is `linear` or `linear_fp8` on its own parameters, and no more."""
    override = override_of(type(module))
    if override is not None:
        return override.make is _make_conv1d_forward
    return type(module) in (Linear, Float8Linear)


def is_fusible(layer: nn.Module) -> bool:
    """Whether `layer` is ours, and has no option that the fused ops lack."""
    if isinstance(layer, Float8Linear):
        return layer.scaling in BLOCK_SCALINGS and is_default_float8(layer, layer.scaling)
    return is_ours(layer)


def scaling_of(layer: nn.Module) -> str | None:
    if isinstance(layer, Float8Linear | QuantizedLinear):
        return layer.scaling
    return vars(layer).get("_lt_scaling")


def settings(layer: nn.Module) -> dict[str, object]:
    """The attributes that `layer` must keep for a fused op to stand in for it."""
    if isinstance(layer, Float8Linear):
        return {"scaling": layer.scaling, **_FLOAT8_DEFAULTS}
    return {} if isinstance(layer, Linear) else {"_lt_scaling": scaling_of(layer)}


def convert_layer(layer: nn.Module, fp8: str | None) -> None:
    """`layer` is stock, converted before, or a `Linear`."""
    if scaling_of(layer) == fp8 and is_ours(layer):
        return
    revert_layer(layer)
    stock, state = type(layer), vars(layer)
    if not isinstance(layer, nn.Linear):
        state |= {ORIGIN: stock, "_lt_scaling": fp8}
        replace_class(layer, stock, subclass(Override(stock, "forward", _make_conv1d_forward)))
    elif fp8 is not None:
        state |= {ORIGIN: stock, "scaling": fp8, **_FLOAT8_DEFAULTS}
        replace_class(layer, stock, Float8Linear)
    elif stock is not Linear:
        state[ORIGIN] = stock
        replace_class(layer, stock, Linear)


def revert_layer(layer: nn.Module) -> None:
    """A layer whose weight has been quantised since stays a `QuantizedLinear`."""
    state = vars(layer)
    state.pop(NOTE, None)
    stock = state.pop(ORIGIN, None)
    if stock is None:
        return
    for name in ("_lt_scaling", *_FLOAT8_DEFAULTS):
        state.pop(name, None)
    if isinstance(layer, Float8Linear):
        del state["scaling"]
    for kind in type(layer).__mro__:
        if kind in (Linear, Float8Linear) or override_of(kind) is not None:
            replace_class(layer, kind, stock)
            return
