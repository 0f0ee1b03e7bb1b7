"""A layer in FP8, and casts to and from it."""

from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor

from .._choices import check_choice
from .._library import ops
from ..activations import Activation
from ._subclasses import refuse_dtensor, refuse_foreign

BlockScaling = Literal["tensor", "row", "block"]  # those that a fused block takes as `fp8`
Scaling = Literal[BlockScaling, "weight_only"]
BLOCK_SCALINGS: tuple[BlockScaling, ...] = get_args(BlockScaling)
SCALINGS: tuple[Scaling, ...] = get_args(Scaling)
BLOCK = 128  # the side of what a block scale covers

_linear_fp8: Callable[..., Tensor] = ops.lt_linear_fp8.default


def linear_fp8(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Activation = "none",
    *,
    residual: Tensor | None = None,
    weight_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
    scaling: Scaling = "row",
    out_dtype: torch.dtype | None = None,
    grad_dtype: torch.dtype | None = None,
    fast_accum: bool | None = None,
) -> Tensor:
    """`linear` with its GEMMs in FP8, forward and backward, at any size.

    A real value is the stored value times its scale. An operand that is already `float8_e4m3fn`
    comes with its scale: one element, `[rows, 1]`, `[rows, ceil(K / 128)]` or
    `[ceil(rows / 128), ceil(K / 128)]`. A float operand with a scale is cast with that scale.

    Args:
        input, weight, bias, activation, residual: as in `linear`.
        weight_scale, input_scale: the operands' float32 scales.
        scaling: how operands without a scale are cast. `"tensor"`: one scale each. `"row"`: one
            for each token and each output channel. `"block"`: 1x128 blocks of the input and
            128x128 of the weight. `"weight_only"`: rows of the weight, and the input not at all.
        out_dtype: by default the input's, or bfloat16 for an FP8 input.
        grad_dtype: the format that gradients are cast to; by default `float8_e4m3fn`.
        fast_accum: lets the forward GEMM keep its sums in the tensor cores' short accumulator.
            Off by default, and block scaling ignores it.

    Example:
        >>> weight, scale = lt.quantize(torch.randn(32, 16), "row")
        >>> lt.linear_fp8(torch.randn(4, 16).bfloat16(), weight, weight_scale=scale).dtype
        torch.bfloat16
    """
    refuse_foreign(input, weight, bias, residual, weight_scale, input_scale)
    if (
        residual is None
        and input_scale is None
        and out_dtype is None
        and grad_dtype is None
        and fast_accum is None
    ):  # defaults are cheaper to fill in than to parse
        return _linear_fp8(input, weight, bias, activation, None, weight_scale, scaling=scaling)
    return _linear_fp8(
        input,
        weight,
        bias,
        activation,
        residual,
        weight_scale,
        input_scale,
        scaling=scaling,
        out_dtype=out_dtype,
        grad_dtype=grad_dtype,
        fast_accum=fast_accum,
    )


_GRAINS = {"tensor": 1, "row": 2, "weight_only": 2}
_BLOCK_GRAINS: dict[tuple[int, ...], int] = {(1, 128): 3, (128, 128): 4}


def quantize(
    tensor: Tensor,
    scaling: Scaling,
    *,
    block_shape: tuple[int, int] = (128, 128),
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, Tensor]:
    """Casts a tensor to FP8, and returns the data and its float32 scale.

    Args:
        tensor: `[..., K]`. Its leading dimensions count as rows.
        scaling: what a scale covers. `"tensor"` gives `[1]`, `"row"` and `"weight_only"` give
            `[rows, 1]`, and `"block"` gives one for each block.
        block_shape: `(128, 128)`, as for weights, or `(1, 128)`, as for inputs.
        dtype: `float8_e4m3fn` or `float8_e5m2`.

    Example:
        >>> data, scale = lt.quantize(torch.randn(256, 384), "block")
        >>> data.dtype, scale.shape
        (torch.float8_e4m3fn, torch.Size([2, 3]))
    """
    check_choice("scaling", scaling, SCALINGS)
    shape = tuple(block_shape)
    if shape not in _BLOCK_GRAINS:
        raise ValueError(f"block_shape must be (128, 128) or (1, 128), but got {block_shape}")
    refuse_dtensor("quantize", tensor)
    data, scale = ops._quantize(tensor, _GRAINS.get(scaling, _BLOCK_GRAINS[shape]), dtype)
    return data, scale


def dequantize(data: Tensor, scale: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The real values of an FP8 tensor: each element times its scale.

    Args:
        data, scale: as `quantize` returns them.
        dtype: of the result, which is rounded once.

    Example:
        >>> lt.dequantize(*lt.quantize(torch.tensor([[224.0, 448.0]]), "row"), torch.float32)
        tensor([[224., 448.]])
    """
    refuse_dtensor("dequantize", data, scale)
    values: Tensor = ops._dequantize(data, scale, dtype)
    return values
