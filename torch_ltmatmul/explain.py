"""Shows which GEMMs a piece of code runs."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ._library import ops
from ._switches import fork_safe_lock
from ._table import table


class GemmRecord(NamedTuple):
    """One GEMM, `[m, k] @ [k, n]`, with its sizes before any padding.

    `op` is `forward`, `grad_input`, `grad_weight`, `grad_hidden`, `matmul_epilogue` or `plan`.
    `route` is a name that `force_route` takes, or `plain` where there is nothing to choose; it
    ends in `+padded` where operands were padded. `epilogue` is named as for `matmul_epilogue`;
    that of `fused_gate` starts with `gate` or `act`, and in backward with `dgate` or `dact`.
    `algorithm` describes cuBLASLt's choice, or is `ours` for a kernel of our own, or `PyTorch's`.
    A grouped product is one record with all its rows, except on the route `looped`.
    """

    op: str
    m: int
    k: int
    n: int
    dtype: torch.dtype
    route: str
    epilogue: str
    algorithm: str


class Explanation(list[GemmRecord]):
    """A list of records that prints as a table."""

    def __repr__(self) -> str:
        return (
            table(GemmRecord._fields, self) if self else "no cuBLASLt GEMM ran, and none of our own"
        )


def _take_records(keep_recording: bool) -> list[GemmRecord]:
    return [
        GemmRecord(op, m, k, n, getattr(torch, dtype), route + "+padded" * padded, *rest)
        for op, m, k, n, dtype, route, padded, *rest in ops._take_records(keep_recording)
    ]


_lock = fork_safe_lock()
_open: dict[object, Explanation] = {}


def _hand_out(keep_recording: bool) -> None:
    """Gives what was recorded so far to every `explain` that is running."""
    records = _take_records(keep_recording)
    for explanation in _open.values():
        explanation.extend(records)


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Explanation:
    """Runs `fn(*args, **kwargs)` once and lists the GEMMs that were launched meanwhile.

    All threads are recorded, so a backward inside `fn` shows. CPU tensors give an empty list.

    Args:
        fn: a function or a module. Its result is dropped.
        args, kwargs: what it is called with.

    Example:
        >>> block, x = lt.MLP(16, 64), torch.randn(4, 16)
        >>> gemms = lt.explain(lambda: block(x).sum().backward())
        >>> padded = [gemm for gemm in gemms if gemm.route.endswith("+padded")]
    """
    call, explanation = object(), Explanation()
    with _lock:
        _hand_out(keep_recording=True)
        _open[call] = explanation
    try:
        fn(*args, **kwargs)
    finally:
        with _lock:
            _hand_out(keep_recording=len(_open) > 1)
            del _open[call]
    return explanation
