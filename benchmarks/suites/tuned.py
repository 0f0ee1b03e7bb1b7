"""What `lt.autotune` gains over the default choices."""

import time
from statistics import geometric_mean

from torch import Tensor

import torch_ltmatmul as lt

from ..report import Report, Row
from ..timer import Timer
from ..workloads import MLP_SHAPES, Shape, Workload, linear, mlp

# The first three make the quick run.
WORKLOADS = [
    ("linear + tanh GELU, forward", linear(MLP_SHAPES[1], "gelu_tanh")),
    ("linear, forward + backward", linear(Shape(257, 4096, 4096)).training()),
    *(("tanh-GELU MLP, forward + backward", mlp(shape, "gelu_tanh")) for shape in MLP_SHAPES),
    ("linear, forward", linear(Shape(17, 14336, 4096))),
]


def _measure(timer: Timer, row: Row, workload: Workload) -> None:
    step = workload.step(workload.ours)
    tuning_seconds = None

    def tuned_step(*operands: Tensor) -> object:
        """Tunes on its first call, which comes after the untuned graphs were captured."""
        nonlocal tuning_seconds
        if tuning_seconds is None:
            lt.cache_clear()
            start = time.perf_counter()
            with lt.autotune(progress=False):
                step(*operands)
            tuning_seconds = time.perf_counter() - start
        return step(*operands)

    try:
        variants = {"untuned": step, "tuned": tuned_step}
        timing = timer.gpu_time(variants, workload.rotation(timer), patience=3)
    finally:
        lt.cache_clear()
    row.compare(timing, workload.flops, subject="tuned")
    row.cells["seconds to tune"] = tuning_seconds or 0.0


def run(timer: Timer, report: Report) -> None:
    table = report.table("Tuned against untuned")
    for label, workload in WORKLOADS[:3] if timer.quick else WORKLOADS:
        with table.case(f"{workload.shape} {label}") as row:
            _measure(timer, row, workload)
    gains = table.column("vs untuned")
    report.at_least(1 / 1.02, "worst vs untuned", gains)
    report.at_least(1.0, "geometric mean vs untuned", gains, geometric_mean)
