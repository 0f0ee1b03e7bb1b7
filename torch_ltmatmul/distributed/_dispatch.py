"""Hands each call that has a `DTensor` operand to the op's sharding rule.

`DTensor`'s own registry lies below autograd, where it would see our private steps: FP8 casts with
padded transposes have no sharding. `PythonTLSSnapshot` is a dispatch key above autocast and
autograd that only subclasses and dispatch modes set. A kernel there sees the public op, and plain
tensors never reach it.
"""

import sys
from typing import Any

import torch

from .._library import ops
from .._torch_private import outside_dynamo

_KEY = "PythonTLSSnapshot"
_NAMES = ("lt_linear", "lt_linear_fp8", "lt_mlp", "lt_gated_mlp", "lt_matmul_epilogue")

_library = torch.library.Library("torch_ltmatmul", "IMPL")  # type: ignore[no-untyped-call]


def _register(name: str) -> None:
    op = getattr(ops, name).default
    usual = torch.library.get_kernel(op, _KEY)

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
        if dtensor is None or not any(isinstance(arg, dtensor) for arg in args):
            return usual.call_boxed(keys, *args, **kwargs)
        return _by_rule(name, *args, **kwargs)

    _library.impl(op, kernel, _KEY, with_keyset=True)  # type: ignore[no-untyped-call]


@outside_dynamo
def _by_rule(name: str, *args: Any, **kwargs: Any) -> Any:
    from . import _rules

    return getattr(_rules, name)(*args, **kwargs)


for _name in _NAMES:
    _register(_name)
