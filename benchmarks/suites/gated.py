"""SwiGLU blocks, forward + backward."""

from ..report import Report
from ..timer import Timer
from ..workloads import GATED_SHAPES, swiglu


def run(timer: Timer, report: Report) -> None:
    table = report.table("SwiGLU")
    for shape in GATED_SHAPES:
        with table.case(str(shape)) as row:
            workload = swiglu(shape)
            recomputing = swiglu(shape, recompute=True).ours
            variants = workload.variants({**workload.compiled(timer), "recompute": recomputing})
            timing = timer.gpu_time(variants, workload.rotation(timer), patience=3)
            row.compare(timing, workload.flops)
    report.at_least(1.03, "SwiGLU: worst vs eager", table.column("vs eager"))
    report.at_least(1.0, "SwiGLU: worst vs compiled", table.column("vs compiled"))
