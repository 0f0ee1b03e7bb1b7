"""The passes on either side of attention's projections: the RMS norm and the rotary embedding.

A tensor subclass, such as a `DTensor`, gets the same formulas from stock ops, which it knows.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._library import ops
from .._torch_private import without_python_frame
from ._subclasses import PLAIN, has_subclass

_rms_norm: Callable[..., Tensor] = ops.lt_rms_norm.default
_rms_norm_builtin: Callable[..., Tensor] = without_python_frame(_rms_norm)
_rotary: Callable[..., Tensor] = ops.lt_rotary.default
_rotary_builtin: Callable[..., Tensor] = without_python_frame(_rotary)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def stock_rms_norm(input: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    if weight is not None and weight.shape != input.shape[-1:]:
        raise RuntimeError(
            "input [..., K] and weight [K] do not match: "
            f"got {list(input.shape)} and {list(weight.shape)}"
        )
    x = _widened(input)
    out = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + eps)
    if weight is not None:
        out = out * (weight.to(x.dtype) + offset)
    return out.to(input.dtype)


def stock_rotary(input: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = cos.shape[-1]
    if width % 2 != 0 or width != sin.shape[-1] or width > input.shape[-1]:
        raise RuntimeError(
            "cos and sin must have one even last size, of at most the input's, "
            f"but got {list(cos.shape)}, {list(sin.shape)} and {list(input.shape)}"
        )
    whole = width == input.shape[-1]
    x = _widened(input if whole else input[..., :width])
    if interleaved:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    else:
        turned = torch.cat((-x[..., width // 2 :], x[..., : width // 2]), -1)
    out = x * cos.to(x.dtype) + turned * sin.to(x.dtype)
    return (out if whole else torch.cat((out, _widened(input[..., width:])), -1)).to(input.dtype)


def rms_norm(
    input: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, offset: float = 0.0
) -> Tensor:
    """`input * rsqrt(mean(input²) + eps) * (offset + weight)`, over the last dimension.

    It is computed in float32, or in float64 for float64, and rounded once. The output has the
    input's dtype, also under autocast, and is dense in the input's memory order. Backward keeps
    only the input and the weight.

    Args:
        input: `[..., K]`.
        weight: `[K]`, of any floating-point dtype. Without it, nothing multiplies the result.
        eps: added to the mean of the squares.
        offset: added to the weight. Gemma's norms have 1.

    Example:
        >>> lt.rms_norm(torch.tensor([1.0, 7.0]), torch.tensor([0.0, 1.0]), offset=1.0)
        tensor([0.2000, 2.8000])
    """
    if type(input) is Tensor and type(weight) in PLAIN and not is_dynamo_compiling():
        return _rms_norm_builtin(input, weight, eps, offset)
    if has_subclass(input, weight):
        return stock_rms_norm(input, weight, eps, offset)
    return _rms_norm(input, weight, eps, offset)


def rotary(input: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """`x * cos + turned(x) * sin` for the first R features `x`; the others pass through.

    `turned` takes each pair of features `(a, b)` to `(-b, a)`. The sum is computed in float32, or
    in float64 for float64, and rounded once. The output has the input's dtype, also under autocast.
    It and the input's gradient are dense in the input's memory order. Backward keeps only `cos` and
    `sin`; if they need gradients themselves, stock ops run.

    Args:
        input: `[..., D]`.
        cos, sin: `[..., R]` for an even R of at most D, with a value for each feature, and of any
            floating-point dtype. Their other dimensions broadcast to the input's.
        interleaved: whether pairs are neighbours, as in GPT-J. Otherwise they lie R / 2 apart, as
            in Llama.

    Example:
        >>> lt.rotary(torch.tensor([1.0, 2.0, 3.0, 4.0, 5.0]), torch.zeros(4), torch.ones(4))
        tensor([-3., -4.,  1.,  2.,  5.])
    """
    if type(input) is type(cos) is type(sin) is Tensor and not is_dynamo_compiling():
        return _rotary_builtin(input, cos, sin, interleaved)
    if has_subclass(input, cos, sin):
        return stock_rotary(input, cos, sin, interleaved)
    return _rotary(input, cos, sin, interleaved)
