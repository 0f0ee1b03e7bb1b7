"""A weight's two forms: its real values, and FP8 values with a scale."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._unscaled import WEIGHT_DTYPE
from ..functional import BLOCK, Scaling, dequantize, quantize

GRANULARITIES: tuple[Scaling, ...] = ("tensor", "row", "block")

_CPU_ELEMENTS = 1 << 19  # at a time: the CPU's cast holds several float32 copies


class Scales(NamedTuple):
    """All that a `QuantizedLinear` holds beside its parameters."""

    weight_scale: Tensor
    scaling: Scaling
    input_scale: Tensor | None = None
    input_limit: float | None = None


class FrozenWeight(NamedTuple):
    weight: nn.Parameter
    scales: Scales


def weight_granularity(scaling: Scaling) -> Scaling:
    """What one of a weight's scales covers, where the weight is quantised for `scaling`."""
    return "row" if scaling == "weight_only" else scaling


def scale_shape(granularity: Scaling, rows: int, columns: int) -> tuple[int, ...]:
    """The shape of the scale of a weight `[rows, columns]`."""
    blocks = (-(-rows // BLOCK), -(-columns // BLOCK))
    return {"tensor": (1,), "row": (rows, 1), "block": blocks}[granularity]


def _quantized_in_slices(
    weight: Tensor, granularity: Scaling, largest: Tensor
) -> tuple[Tensor, Tensor]:
    rows = max(_CPU_ELEMENTS // weight.shape[1] // BLOCK, 1) * BLOCK
    data, scales = weight.new_empty(weight.shape, dtype=WEIGHT_DTYPE), []
    for source, target in zip(torch.split(weight, rows), torch.split(data, rows), strict=True):
        if granularity == "tensor":  # a row of the largest value gives each slice the same scale
            source = torch.cat([source, largest.expand(1, weight.shape[1])])
        values, scale = quantize(source, granularity)
        target.copy_(values[: len(target)])
        scales.append(scale)
    return data, scales[0] if granularity == "tensor" else torch.cat(scales)


def quantized(name: str, weight: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """The FP8 values of `weight [N, K]` and their scale, with little memory beside the result."""
    if weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise TypeError(f"{name} must be bfloat16, float16 or float32, but got {weight.dtype}")
    granularity = weight_granularity(scaling)
    if weight.is_meta or weight.numel() == 0:
        return quantize(weight, granularity)
    largest = torch.maximum(weight.amax(), -weight.amin())
    if not largest.isfinite():
        raise ValueError(f"{name} holds an infinity or a NaN, so it has no scale")
    if weight.is_cpu and weight.numel() > _CPU_ELEMENTS:
        return _quantized_in_slices(weight, granularity, largest)
    return quantize(weight, granularity)


def spread(scale: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The scale of each element of a weight."""
    ones = torch.ones(shape, dtype=WEIGHT_DTYPE, device=scale.device)
    return dequantize(ones, scale, torch.float32)


def narrowed(real: Tensor, scale: Tensor) -> Tensor:
    """The FP8 values that gave `real`. Rounding to bfloat16 on the way has lost none of them."""
    scales = spread(scale.to(real.device), real.shape)
    return torch.where(scales == 0, 0, real / scales).to(WEIGHT_DTYPE).contiguous()
