"""Hands each call that has a `DTensor` operand to the op's sharding rule.

`DTensor`'s own registry lies below autograd, where it would see our private ops: FP8 casts with
padded transposes have no sharding. `PythonTLSSnapshot` is a dispatch key above autocast and
autograd that only subclasses and dispatch modes set. A kernel there sees the public op, and plain
tensors never reach it.
"""

import sys
from typing import Any

import torch

from .._ops import OPS, Op
from .._torch_private import outside_dynamo

_KEY = "PythonTLSSnapshot"

_library = torch.library.Library("torch_ltmatmul", "IMPL")  # type: ignore[no-untyped-call]


def _register(op: Op) -> None:
    usual = torch.library.get_kernel(op.overload, _KEY)

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
        if dtensor is None or not any(isinstance(arg, dtensor) for arg in args):
            return usual.call_boxed(keys, *args, **kwargs)
        return _by_rule(op, op.bind(*args, **kwargs))

    _library.impl(op.overload, kernel, _KEY, with_keyset=True)  # type: ignore[no-untyped-call]


@outside_dynamo
def _by_rule(op: Op, arguments: dict[str, Any]) -> Any:
    from . import _rules

    return getattr(_rules, op.sharding or "refuse")(op, **arguments)


for _op in OPS.values():
    _register(_op)
