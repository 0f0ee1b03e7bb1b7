"""Memory kept for backward, and memory left behind by a call."""

import torch_ltmatmul as lt

from ..footprint import kept_bytes, live_bytes
from ..report import Report, Table
from ..timer import Timer
from ..workloads import GATED_SHAPES, MLP_SHAPES, Workload, linear, mlp, swiglu

SHAPE = MLP_SHAPES[1]


def _measure(timer: Timer, table: Table, label: str, workload: Workload) -> None:
    with table.case(f"{workload.shape} {label}") as row:
        operands = workload.operands(timer)
        lt.cache_clear()
        before = live_bytes()
        workload.step(workload.ours)(*operands)
        left = live_bytes() - before
        eager = kept_bytes(workload, workload.stock, operands)
        ours = kept_bytes(workload, workload.ours, operands)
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
