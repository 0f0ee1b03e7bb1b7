"""Layers that read one input in a row, as q, k and v do, share its casts and its gradient.

That ties their backwards together, so it is only for layers whose outputs meet again.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._library import ops
from .._torch_private import version_of, without_python_frame

_sibling_linear = without_python_frame(ops._sibling_linear.default)
_PARAMETERS = nn.Parameter, Tensor, type(None)


class _Scope(threading.local):
    # The last layer's input, what else the next must have in common, and what it hands on.
    last: tuple[Tensor | None, object, Sequence[Tensor]] | None = None


scope = _Scope()


def as_siblings(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`, in which our layers may be siblings."""
    if not torch.is_grad_enabled() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return function(*args, **kwargs)
    outer, scope.last = scope.last, (None, None, ())
    try:
        return function(*args, **kwargs)
    finally:
        scope.last = outer


def sibling_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, scaling: str | None = None
) -> Tensor | None:
    """The layer's output, or `None` where it has to run by itself."""
    last = scope.last
    if last is None or type(input) is not Tensor or not input.requires_grad:
        return None
    if type(weight) not in _PARAMETERS or type(bias) not in _PARAMETERS:
        return None
    key = version_of(input), input.grad_fn, scaling
    handed = last[2] if last[0] is input and last[1] == key else ()
    results: list[Tensor] = _sibling_linear(input, weight, bias, scaling, handed)
    if not results:
        return None
    scope.last = input, key, results[1:]
    return results[0]
