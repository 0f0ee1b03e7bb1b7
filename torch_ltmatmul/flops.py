"""The ops that hold GEMMs, made known to `FlopCounterMode` and to selective checkpointing."""

from typing import Any

from torch.utils.flop_counter import register_flop_formula

from ._library import ops
from ._ops import OPS, PRIVATE_OPS, Formula

_FORMULAS: dict[Any, Formula] = {
    **{op.overload: op.count_flops for op in OPS.values() if op.layers or op.flops},
    **{getattr(ops, name).default: formula for name, formula in PRIVATE_OPS.items() if formula},
}

# A list, because `create_selective_checkpoint_contexts` takes no other collection.
GEMM_OPS = list(_FORMULAS)
"""Every op overload that multiplies matrices, with the private ops that training runs."""

for _overload, _formula in _FORMULAS.items():
    register_flop_formula(_overload.overloadpacket, get_raw=True)(_formula)
