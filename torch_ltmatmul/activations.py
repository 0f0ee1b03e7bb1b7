"""The activations' names, and their counterparts in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu", "relu2", "quick_gelu"]

STOCK: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "relu2": lambda x: F.relu(x).square(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}

_GELU_FORMS = {"none": "gelu", "tanh": "gelu_tanh"}
_FUNCTIONS = ((F.relu, "relu"), (torch.relu, "relu"), (Tensor.relu, "relu"), (F.silu, "silu"))
_MODULES = {nn.Identity: "none", nn.ReLU: "relu", nn.SiLU: "silu"}


def checked_name(activation: Activation) -> Activation:
    """Returns `activation`, or raises if it is not one of the names."""
    if not isinstance(activation, str) or activation not in STOCK:
        raise ValueError(f"activation must be one of {', '.join(STOCK)}, but got {activation!r}")
    return activation


def activation_name(fn: object) -> str | None:
    """Our name for a function or module such as `F.relu` or `nn.GELU("tanh")`, else `None`.

    Subclasses give `None`, because they may compute something else.
    """
    if isinstance(fn, nn.Module):
        if type(fn) is nn.GELU:
            return _GELU_FORMS.get(fn.approximate)
        return _MODULES.get(type(fn))
    keywords = {}
    if isinstance(fn, partial) and not fn.args:
        keywords, fn = fn.keywords, fn.func
    if fn is F.gelu and keywords.keys() <= {"approximate"}:
        return _GELU_FORMS.get(keywords.get("approximate", "none"))
    if keywords.keys() <= {"inplace"}:
        return next((name for known, name in _FUNCTIONS if fn is known), None)
    return None
