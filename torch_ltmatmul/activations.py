"""The activations' names, and what each computes."""

import math
from collections.abc import Callable
from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu", "relu2", "quick_gelu"]

# The first formula defines an activation. `convert`, `compile_options` and `activation_name` know
# it by any of them, however the sums and factors are arranged.
FORMULAS: dict[Activation, tuple[Callable[[Tensor], Tensor], ...]] = {
    "none": (lambda x: x,),
    "relu": (F.relu,),
    "gelu": (F.gelu, lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf())),
    "gelu_tanh": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    ),
    "silu": (F.silu, lambda x: x * x.sigmoid()),
    "relu2": (lambda x: F.relu(x) ** 2, lambda x: x * F.relu(x)),
    "quick_gelu": (lambda x: x * (1.702 * x).sigmoid(),),
}

STOCK: dict[str, Callable[[Tensor], Tensor]] = {name: row[0] for name, row in FORMULAS.items()}


def checked_name(activation: Activation) -> Activation:
    """Returns `activation`, or raises if it is not one of the names."""
    if not isinstance(activation, str) or activation not in FORMULAS:
        raise ValueError(f"activation must be one of {', '.join(STOCK)}, but got {activation!r}")
    return activation


def activation_name(fn: object) -> Activation | None:
    """Our name for the activation that `fn` computes, or `None` if that is another or in doubt.

    Args:
        fn: a function, `functools.partial` or module of one tensor, from any library. It is traced
            on stand-ins, as in `convert`, and its hooks are not looked at.

    Example:
        >>> lt.activation_name(nn.GELU("tanh"))
        'gelu_tanh'
        >>> lt.activation_name(lambda x: x * torch.sigmoid(x))
        'silu'
        >>> print(lt.activation_name(nn.ReLU6()))
        None
    """
    from .conversion.formulas import name_of  # which needs this module

    return "none" if type(fn) is nn.Identity else name_of(fn)
