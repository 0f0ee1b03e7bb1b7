"""One layer."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._library import ops
from .._torch_private import without_python_frame
from ..activations import STOCK, Activation, checked_name
from . import _traced
from ._subclasses import PLAIN, has_foreign, has_subclass

# Naming the overload saves a microsecond of resolution on every call.
_linear: Callable[..., Tensor] = ops.lt_linear.default
_linear_builtin: Callable[..., Tensor] = without_python_frame(_linear)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = "none",
    *,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(input @ weight.T + bias) + residual`, for whatever `F.linear` accepts.

    Args:
        input: `[..., K]`.
        weight: `[N, K]`.
        bias: `[N]`.
        activation: its name. `"gelu"` is the exact form.
        residual: broadcasts to the output, which is `[..., N]` and contiguous.

    Example:
        >>> x, weight = torch.randn(4, 16), torch.randn(32, 16)
        >>> lt.linear(x, weight, activation="relu").shape
        torch.Size([4, 32])
    """
    if (
        residual is None
        and activation == "none"
        and type(input) is Tensor
        and type(weight) in PLAIN
        and type(bias) in PLAIN
        and not is_dynamo_compiling()
    ):
        return _linear_builtin(input, weight, bias)  # the common call, with nothing to spare
    if has_subclass(input, weight, bias, residual):
        if not has_foreign(input, weight, bias, residual):
            return _linear(input, weight, bias, activation, residual)
        out = STOCK[checked_name(activation)](F.linear(input, weight, bias))
        return out if residual is None else out + residual.expand_as(out)
    if is_dynamo_compiling():
        return _traced.linear(input, weight, bias, activation, residual)
    return _linear(input, weight, bias, activation, residual)
