"""SwiGLU blocks whose gate and up are one weight, forward + backward, beside PyTorch's bf16."""

from ..report import Report
from ..timer import Timer
from ..workloads import GATED_SHAPES, SCALINGS, Shape, packed_swiglu

SHAPES = (Shape(16384, 768, 1152), *GATED_SHAPES)  # the first has ModernBERT's widths


def run(timer: Timer, report: Report) -> None:
    table = report.table("Packed SwiGLU")
    in_fp8 = report.table("Packed SwiGLU in FP8")
    for shape in SHAPES:
        workload = packed_swiglu(shape)
        compiled = workload.compiled(timer)
        workload.measure(timer, table, extra=compiled)
        for scaling in SCALINGS:
            packed_swiglu(shape, scaling).measure(timer, in_fp8, scaling, compiled)
    report.at_least(1.03, "packed SwiGLU: worst vs eager", table.column("vs eager"))
    report.at_least(1.0, "packed SwiGLU: worst vs compiled", table.column("vs compiled"))
