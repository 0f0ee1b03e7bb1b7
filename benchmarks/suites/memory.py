"""Memory kept for backward, and memory left behind by a call."""

from torch import cuda

import torch_ltmatmul as lt

from ..report import Report, Table
from ..timer import Operands, Timer
from ..workloads import GATED_SHAPES, MLP_SHAPES, Layer, Workload, linear, mlp, swiglu

SHAPE = MLP_SHAPES[1]


def _live_bytes() -> int:
    """As requested, before the allocator rounds them up."""
    cuda.synchronize()
    return int(cuda.memory_stats()["requested_bytes.all.current"])


def _kept_bytes(workload: Workload, layer: Layer, operands: Operands) -> int:
    """The input, and all that a forward leaves allocated other than its output."""
    workload.step(layer)(*operands)  # PyTorch allocates its cuBLAS workspaces once
    before = _live_bytes()
    out = layer(*operands[:-1])
    return _live_bytes() - before - out.nbytes + operands[0].nbytes


def _measure(timer: Timer, table: Table, label: str, workload: Workload) -> None:
    with table.case(f"{workload.shape} {label}") as row:
        operands = workload.operands(timer)
        lt.cache_clear()
        before = _live_bytes()
        workload.step(workload.ours)(*operands)
        left = _live_bytes() - before
        eager = _kept_bytes(workload, workload.stock, operands)
        ours = _kept_bytes(workload, workload.ours, operands)
        row.cells.update({"eager MiB": eager / 2**20, "ours MiB": ours / 2**20})
        row.cells.update({"ours / eager": ours / eager, "bytes left after a step": left})


def run(timer: Timer, report: Report) -> None:
    plain = report.table("Kept for backward, input included: linear")
    _measure(timer, plain, "with bias", linear(SHAPE).training())
    report.at_most(1.0, "linear: kept, over eager's", plain.column("ours / eager"))

    for recompute, goal in ((False, 1.0), (True, 0.65)):
        title = f"GELU and SiLU blocks {'with' if recompute else 'without'} recomputation"
        table = report.table(f"Kept for backward, input included: {title}")
        for activation in ("gelu_tanh", "gelu", "silu"):
            _measure(timer, table, activation, mlp(SHAPE, activation, recompute))
        _measure(timer, table, "SwiGLU", swiglu(GATED_SHAPES[0], recompute))
        report.at_most(goal, f"{title}: most kept, over eager's", table.column("ours / eager"))

    relu = report.table("Kept for backward, input included: ReLU block, which may add its mask")
    _measure(timer, relu, "relu", mlp(SHAPE, "relu"))
    left = [size for table in report.tables for size in table.column("bytes left after a step")]
    report.at_most(0, "bytes left allocated between calls", left)
