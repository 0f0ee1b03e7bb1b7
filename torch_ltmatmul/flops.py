"""The ops that hold GEMMs, made known to `FlopCounterMode` and to selective checkpointing."""

import math
from typing import Any

from torch import Tensor
from torch.utils.flop_counter import register_flop_formula
from torch.utils.weak import WeakTensorKeyDictionary

from ._library import ops
from ._ops import OPS, STEPS, Formula

# An FP8 cast fills its rows up with zeros, and the GEMM that reads them is not told how many.
_unpadded_lengths = WeakTensorKeyDictionary()


def _note_lengths(
    operands: list[Tensor],
    producer: int,
    activation: int,
    dtype: Any,
    straight: int,
    transposed: int,
    transposed_data: bool,
    *_: Any,
    out_val: list[Tensor],
    **__: Any,
) -> int:
    lengths = [operands[0].shape[-1]] if straight else []
    if transposed and transposed_data:
        lengths.append(math.prod(operands[0].shape[:-1]))
    for i, data in enumerate(tensor for tensor in out_val if tensor.dtype == dtype):
        _unpadded_lengths[data] = lengths[i % len(lengths)]
    return 0


def _gemm_fp8(
    a: Tensor, a_scale: Tensor, b: Tensor, *_: Any, out_val: tuple[Tensor, ...], **__: Any
) -> int:
    length: int = _unpadded_lengths.get(a, a.shape[1])  # type: ignore[no-untyped-call]
    return 2 * out_val[0].numel() * length


_FORMULAS: dict[Any, Formula] = {
    **{op.overload: op.count_flops for op in OPS.values() if op.layers or op.flops},
    **{getattr(ops, name).default: formula for name, formula in STEPS.items() if formula},
    ops._gemm_fp8.default: _gemm_fp8,
}

# A list, because `create_selective_checkpoint_contexts` takes no other collection.
GEMM_OPS = list(_FORMULAS)
"""Every op overload that multiplies matrices, with the private steps that training runs."""

for _overload, _formula in {**_FORMULAS, ops._cast_fp8.default: _note_lengths}.items():
    register_flop_formula(_overload.overloadpacket, get_raw=True)(_formula)
