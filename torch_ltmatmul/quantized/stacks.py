"""The two forms of a stack of experts' weights. Stacks are `[E, N, K]` here, and scales 3-D."""

import torch
from torch import Tensor

from .._stacked import Stack
from .._unscaled import WEIGHT_DTYPE
from ..functional import BLOCK, Scaling, dequantize
from .weights import GRANULARITIES, narrowed, quantized, scale_shape, weight_granularity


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


def quantized_stack(name: str, weight: Tensor, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """Each expert is quantised as a linear layer's weight would be."""
    shape = stack_scale_shape(weight_granularity(scaling), weight.shape)
    data = weight.new_empty(weight.shape, dtype=WEIGHT_DTYPE)
    scale = weight.new_empty(shape, dtype=torch.float32)
    for index, expert in enumerate(weight[:1] if weight.is_meta else weight):
        data[index], scale[index] = quantized(f"{name}[{index}]", expert.contiguous(), scaling)
    return data, scale


def real_stack(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    scale = by_rows(scale.to(data.device), data.shape[1]).contiguous()
    if not data.is_cpu:
        return dequantize(data.flatten(0, 1), scale.flatten(0, 1), dtype).view(data.shape)
    real = data.new_empty(data.shape, dtype=dtype)
    for index in range(len(data)):  # the CPU's cast holds several float32 copies
        real[index] = dequantize(data[index], scale[index], dtype)
    return real


def narrowed_stack(real: Tensor, scale: Tensor) -> Tensor:
    """The FP8 values that gave `real`."""
    data = real.new_empty(real.shape, dtype=WEIGHT_DTYPE)
    for index, own in enumerate(by_rows(scale, real.shape[1])):
        data[index] = narrowed(real[index].float(), own.contiguous())
    return data
