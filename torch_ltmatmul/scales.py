"""cuBLASLt's own layouts for scales, which only `Plan` takes."""

from typing import Literal, get_args

import torch
from torch import Tensor

from ._choices import check_choice

ScaleLayout = Literal["tensor", "row", "1x128", "128x128", "mxfp8", "nvfp4"]

_DTYPES = {"mxfp8": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}


def _padded(scale: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    *batch, rows, columns = scale.shape
    padded = scale.new_zeros(
        (*batch, rows + -rows % row_multiple, columns + -columns % column_multiple)
    )
    padded[..., :rows, :columns] = scale
    return padded


def _tiled(scale: Tensor) -> Tensor:
    """Tiles of 128 rows by 4 scales, in which (r, s) lies at r % 32 * 16 + r // 32 * 4 + s."""
    padded = _padded(scale.view(torch.uint8), 128, 4)
    *batch, rows, columns = padded.shape
    tiles = padded.view(*batch, rows // 128, 4, 32, columns // 4, 4)
    return tiles.transpose(-2, -4).reshape(padded.shape).view(scale.dtype)


def _aligned(scale: Tensor) -> Tensor:
    """A copy in which each batch is contiguous and starts on 16 bytes."""
    if scale.dim() == 2:
        return scale.clone(memory_format=torch.contiguous_format)
    count = scale.shape[1] * scale.shape[2]
    buffer = scale.new_empty((scale.shape[0], count + -count % (16 // scale.element_size())))
    return buffer[:, :count].view(scale.shape).copy_(scale)


def pack_scales(scale: Tensor, layout: ScaleLayout) -> Tensor:
    """Scales in one of cuBLASLt's layouts, for `Plan`.

    | layout | one scale for | dtype | GPUs |
    |---|---|---|---|
    | `"tensor"` | the matrix | float32 | Ada and later |
    | `"row"` | a row | float32 | Hopper |
    | `"1x128"`, `"128x128"` | a block | float32 | Hopper |
    | `"mxfp8"` | 32 values of a row | float8_e8m0fnu | Blackwell; not run on hardware |
    | `"nvfp4"` | 16 values of a row | float8_e4m3fn | Blackwell; not run on hardware |

    Args:
        scale: `[rows, blocks along K]`, for the rows of `a` or the columns of `b`, so a weight's
            scales go in as `quantize` gives them. A leading dimension makes them per-batch.
        layout: one of the above.

    Example:
        >>> data, scale = lt.quantize(torch.randn(8, 256), "block", block_shape=(1, 128))
        >>> lt.pack_scales(scale, "1x128").shape
        torch.Size([2, 8])
    """
    check_choice("layout", layout, get_args(ScaleLayout))
    given = f"{scale.dtype} {list(scale.shape)}"
    if layout == "tensor" and scale.numel() == 1:
        scale = scale.reshape(1, 1)
    whole = {"tensor": (-2, -1), "row": (-1,)}.get(layout, ())
    if (
        not scale.is_floating_point()
        or scale.dim() not in (2, 3)
        or any(scale.shape[dim] != 1 for dim in whole)
    ):
        shape = {"tensor": "1, 1", "row": "rows, 1"}.get(layout, "rows, blocks")
        raise ValueError(
            f"{layout} scales must be floating point, [{shape}] or [batch, {shape}], "
            f"but got {given}"
        )
    scale = scale.detach().to(_DTYPES.get(layout, torch.float32))
    if layout == "1x128":
        return _aligned(scale.mT)
    if layout == "128x128":
        # The last block fills the padding. With four rows and one block the shape is also that of
        # "1x128", and then both readings agree.
        columns = scale.shape[-1]
        return torch.cat([scale, *[scale[..., -1:]] * (-columns % 4)], -1).contiguous()
    return _aligned(scale) if scale.dtype == torch.float32 else _tiled(scale)
