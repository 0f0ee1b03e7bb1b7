"""Ways to hold the same values in memory. Each is differentiable, and fills its gaps with NaN."""

import math
from functools import partial

from tests.support.oracle import offset_copy


def column_major(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() > 1 else tensor


def wide_rows(tensor, extra):
    columns = tensor.shape[-1]
    buffer = tensor.new_full((*tensor.shape[:-1], columns + extra), math.nan)
    return buffer[..., :columns].copy_(tensor)


def tall_columns(tensor):
    return wide_rows(tensor.mT, 3).mT if tensor.dim() > 1 else tensor


def every_other(tensor):
    buffer = tensor.new_full((*tensor.shape[:-1], 2 * tensor.shape[-1]), math.nan)
    return buffer[..., ::2].copy_(tensor)


def leading_swapped(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1) if tensor.dim() > 1 else tensor


def contiguous(tensor):
    return tensor.contiguous()


TRANSPOSES = {"row_major": contiguous, "column_major": column_major}

LAYOUTS = {
    "column_major": column_major,
    "leading_swapped": leading_swapped,
    "rows_longer_by_1": partial(wide_rows, extra=1),
    "rows_longer_by_64": partial(wide_rows, extra=64),
    "tall_columns": tall_columns,
    "every_other": every_other,
    **{f"offset_{offset}": partial(offset_copy, offset=offset) for offset in (1, 2, 4, 8)},
}
