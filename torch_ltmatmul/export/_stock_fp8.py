"""The FP8 ops in stock ATen on symbolic sizes, with the roundings of the CPU kernels.

Those kernels cannot be traced in their place: they write into buffers and read sizes as integers.
"""

import math
from enum import IntEnum

import torch
import torch.nn.functional as F
from torch import Tensor

from .._library import ops
from ..activations import STOCK
from ..functional import BLOCK

_ROW_MULTIPLE = 16
_ACTIVATIONS = tuple(STOCK)  # in the order of csrc/kernels/activation.h

# As in csrc/kernels/fp8_types.h.
_Grain = IntEnum("_Grain", "NONE TENSOR ROW ROW_BLOCKS SQUARE_BLOCKS", start=0)
_Producer = IntEnum("_Producer", "COPY ACTIVATION GATE DERIVATIVE GATE_BACKWARD", start=0)

_GRAINS = {  # of the input and of the weight
    "tensor": (_Grain.TENSOR, _Grain.TENSOR),
    "row": (_Grain.ROW, _Grain.ROW),
    "block": (_Grain.ROW_BLOCKS, _Grain.SQUARE_BLOCKS),
    "weight_only": (_Grain.NONE, _Grain.ROW),
}


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def default_out_dtype(input: Tensor) -> torch.dtype:
    return torch.bfloat16 if is_fp8(input.dtype) else input.dtype


def as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _groups(size: int, length: int = BLOCK) -> int:
    return (size + length - 1) // length


def _filled(matrix: Tensor, height: int, width: int) -> Tensor:
    """With zeros after the last row and column, up to multiples of `height` and `width`."""
    rows, columns = matrix.shape
    extra = _groups(columns, width) * width - columns, _groups(rows, height) * height - rows
    return F.pad(matrix, (0, extra[0], 0, extra[1]))


def _spread(scale: Tensor, matrix: Tensor) -> Tensor:
    """The scale of each element, in a shape that broadcasts to the matrix."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true as known  # loads SymPy

    def repeated(blocks: Tensor, dim: int) -> Tensor:
        index = torch.arange(matrix.shape[dim], device=matrix.device) // BLOCK
        return blocks.index_select(dim % blocks.dim(), index)

    if scale.dim() < 2:
        return scale
    given, rows = scale.shape[-2], matrix.shape[-2]
    if not known(given == 1) and (known(given == _groups(rows)) or given != rows):
        scale = repeated(scale, -2)
    return scale if known(scale.shape[-1] == 1) else repeated(scale, -1)


def largest_of(sizes: Tensor) -> Tensor:
    """The maximum of each row of magnitudes, as a column. That of an empty row is zero."""
    return F.pad(sizes, (0, 1)).amax(-1, keepdim=True)


def _scale_for(matrix: Tensor, grain: int, dtype: torch.dtype, multiple: int = 1) -> Tensor:
    """Block scales have unused columns up to a `multiple`."""
    sizes = matrix.float().abs()
    if grain == _Grain.TENSOR:
        largest = largest_of(sizes.flatten())
    elif grain == _Grain.ROW:
        largest = largest_of(sizes)
    else:
        height = 1 if grain == _Grain.ROW_BLOCKS else BLOCK
        rows, columns = matrix.shape
        width = BLOCK * multiple
        blocks = _groups(rows, height), height, _groups(columns, width) * multiple, BLOCK
        largest = _filled(sizes, height, width).reshape(blocks).amax((1, 3))
    return (largest / torch.finfo(dtype).max).clamp_min(torch.finfo(torch.float32).tiny)


def saturated(values: Tensor, scale: Tensor | float, dtype: torch.dtype) -> Tensor:
    """`values / scale` within the range of `dtype`, in float32. An infinite one becomes NaN."""
    scaled, limit = values.float() / scale, torch.finfo(dtype).max
    return scaled.clamp(-limit, limit).masked_fill(scaled.isinf(), math.nan)


def dequantize_rows(data: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    return (data.to(wide) * _spread(scale, data).to(wide)).to(dtype).contiguous()


def _real_rows(operand: Tensor, scale: Tensor | None, grain: int) -> Tensor:
    """The float32 matrix that an operand stands for once it is in FP8."""
    rows, fp8 = as_rows(operand), torch.float8_e4m3fn
    if scale is None:
        scale = _scale_for(rows, grain, fp8)
    elif scale.dim() == 1:
        scale = scale.unsqueeze(0 if operand.dim() == 1 else 1)
    elif scale.dim() > 2:
        scale = as_rows(scale)
    scale = _spread(scale.float(), rows)
    data = rows if is_fp8(rows.dtype) else saturated(rows, scale, fp8).to(fp8)
    return data.float() * scale


def linear_fp8(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    residual: Tensor | None = None,
    weight_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
    *,
    scaling: str = "row",
    out_dtype: torch.dtype | None = None,
    grad_dtype: torch.dtype | None = None,
    fast_accum: bool | None = None,
) -> Tensor:
    input_grain, weight_grain = _GRAINS[scaling]
    dtype = out_dtype or default_out_dtype(input)
    if input_grain == _Grain.NONE:
        values = input.to(torch.promote_types(input.dtype, dtype))
        bias = None if bias is None else bias.to(values.dtype)
    else:
        values = _real_rows(input, input_scale, input_grain).reshape(input.shape)
        bias = None if bias is None else bias.to(dtype).float()
    matrix = _real_rows(weight, weight_scale, weight_grain).to(values.dtype)
    out = STOCK[activation](F.linear(values, matrix, bias))
    return (out if residual is None else out + residual).to(dtype)


def _produced(operands: list[Tensor], producer: int, activation: str) -> list[Tensor]:
    first, *others = (as_rows(operand).float() for operand in operands)
    if producer == _Producer.COPY:
        return [first]
    if producer in (_Producer.ACTIVATION, _Producer.GATE):
        return [ops._activate(first, activation, *others)]
    if producer == _Producer.DERIVATIVE:
        return [ops._gate_backward(first, *others, torch.ones_like(first), activation)[0]]
    return list(ops._gate_backward(first, *others, activation))


def cast_fp8(
    operands: list[Tensor],
    producer: int,
    activation: int,
    dtype: torch.dtype,
    straight: int,
    transposed: int,
    transposed_data: bool,
    straight_scale: Tensor | None,
    transposed_scale: Tensor | None,
    sums: torch.dtype | None,
) -> list[Tensor]:
    """The tensors that csrc/ops/fp8/cast.cpp lists, in its order and shapes."""

    def data(matrix: Tensor, scale: Tensor) -> Tensor:
        values = saturated(matrix, _spread(scale, matrix), dtype)
        return _filled(values, 1, _ROW_MULTIPLE).contiguous().to(dtype)

    results = []
    shared = straight == transposed == _Grain.TENSOR and transposed_scale is None
    for wide in _produced(operands, producer, _ACTIVATIONS[activation]):
        values = wide.to(operands[0].dtype)
        if straight:
            scale = straight_scale
            scale = _scale_for(values, straight, dtype) if scale is None else scale
            results += [data(values, scale), *([scale] if straight_scale is None else [])]
        if transposed:
            given = scale if shared else transposed_scale
            scale = _scale_for(values.t(), transposed, dtype, 4) if given is None else given
            if transposed_data:
                results.append(data(values.t(), scale))
            if given is None:
                results.append(scale)
        if sums is not None:
            results.append(values.sum(0, dtype=torch.float32).to(sums))
    return results


def gemm_fp8(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    sizes: list[int],
    dtype: torch.dtype,
    role: int,
    fast_accum: bool,
    policy: int,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: int,
    keep_pre: bool,
) -> tuple[Tensor, Tensor | None]:
    left, right = (dequantize_rows(*pair, torch.float32) for pair in ((a, a_scale), (b, b_scale)))
    k = torch.sym_min(a.shape[1], b.shape[1])  # type: ignore[no-untyped-call]
    pre = (left[:, :k] @ right[:, :k].t()).reshape(sizes)
    pre = pre if bias is None else pre + bias
    out = STOCK[_ACTIVATIONS[activation]](pre)
    out = out if residual is None else out + residual
    return out.to(dtype), pre.to(dtype, copy=True) if keep_pre else None
