"""The two forms of a stack of experts' weights.

A function that takes a `Stack` takes and gives tensors in that module's own layout. Otherwise
weights are `[E, N, K]`.
"""

from typing import Any

import torch
from torch import Tensor

from .._stacked import Stack
from .._unscaled import WEIGHT_DTYPE
from ..functional import BLOCK, Scaling, dequantize
from .weights import GRANULARITIES, narrowed, quantized, scale_shape, weight_granularity

WIDENED = "scale_of_"


def widened_scale_name(name: str) -> str:
    """In a file that has a stack's real values. No rule of transformers takes it for the stack."""
    module, dot, key = name.rpartition(".")
    return f"{module}{dot}{WIDENED}{key}"


def stack_scale_shape(granularity: Scaling, shape: tuple[int, ...]) -> tuple[int, ...]:
    count, rows, columns = shape
    return (count, *scale_shape(granularity, rows, columns), 1)[:3]


def granularity_of(stack: Stack) -> Scaling:
    """That of a frozen stack. Blocks that are cut where gate and up meet count as blocks."""
    scale = stack.as_rows(stack.module._buffers[stack.scale_key])
    weight = getattr(stack.module, stack.key)
    shape = weight.shape[0], *weight.shape[1:][:: -1 if stack.module.is_transposed else 1]
    fitting = (each for each in GRANULARITIES if stack_scale_shape(each, shape) == scale.shape)
    return next(fitting, "block")


def by_rows(scale: Tensor, rows: int) -> Tensor:
    """A scale of a weight or of a stack, with a row for each of the weight's."""
    if scale.shape[-2] not in (1, rows):
        return scale.repeat_interleave(BLOCK, dim=-2)[..., :rows, :]
    return scale.expand(*scale.shape[:-2], rows, -1)


def coarsened(scale: Tensor, columns: int, granularity: Scaling) -> Tensor | None:
    """What `by_rows` gave, with one value for each tensor, row or block, if that loses nothing."""
    rows = scale.shape[-2]
    if granularity == "block":
        result = scale[..., ::BLOCK, :].expand(*scale.shape[:-2], -1, -(-columns // BLOCK))
    else:
        result = scale[..., : 1 if granularity == "tensor" else rows, :1]
    is_whole = bool((by_rows(result, rows) == scale).all())
    return result.clone(memory_format=torch.contiguous_format) if is_whole else None


def quantized_stack(
    name: str, stack: Stack, weight: Tensor, scaling: Scaling
) -> tuple[Tensor, Tensor]:
    """Each expert is quantised as a linear layer's weight would be."""
    data, rows = weight.new_empty(weight.shape, dtype=WEIGHT_DTYPE), stack.as_rows(weight)
    shape = stack_scale_shape(weight_granularity(scaling), rows.shape)
    targets, scale = stack.as_rows(data), weight.new_empty(shape, dtype=torch.float32)
    for index, expert in enumerate(rows[:1] if weight.is_meta else rows):
        targets[index], scale[index] = quantized(f"{name}[{index}]", expert.contiguous(), scaling)
    return data, stack.as_rows(scale).contiguous()


def thawed_stack(stack: Stack, stored: Tensor, scale: Any, dtype: torch.dtype) -> Tensor:
    """The real values of a stored stack."""
    data = stack.as_rows(stored)
    scale = by_rows(stack.as_rows(scale).to(data.device), data.shape[1]).contiguous()
    if data.is_cpu:
        real = data.new_empty(data.shape, dtype=dtype)
        for index in range(len(data)):  # the CPU's cast holds several float32 copies
            real[index] = dequantize(data[index], scale[index], dtype)
    else:
        real = dequantize(data.contiguous().flatten(0, 1), scale.flatten(0, 1), dtype)
    return stack.as_rows(real.view(data.shape)).contiguous()


def stored_stack(stack: Stack, values: Tensor, scale: Tensor) -> Tensor:
    """FP8 `values` as they are, and for real ones the FP8 values that gave them."""
    if values.dtype == WEIGHT_DTYPE:
        return values.contiguous()
    data, real = values.new_empty(values.shape, dtype=WEIGHT_DTYPE), stack.as_rows(values)
    for index, own in enumerate(by_rows(stack.as_rows(scale), real.shape[1])):
        stack.as_rows(data)[index] = narrowed(real[index].float(), own.contiguous())
    return data
