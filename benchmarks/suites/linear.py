"""A plain linear, where there is little to fuse and the aim is to lose nothing."""

from itertools import product
from statistics import geometric_mean

from ..report import Report
from ..timer import Timer
from ..workloads import Shape, linear

TOKENS = (1, 17, 257, 2049, 16384)
WEIGHTS = ((768, 2304), (4096, 4096), (4096, 14336), (14336, 4096))


def run(timer: Timer, report: Report) -> None:
    for bias, backward in product((True, False), (False, True)):
        work = "forward + backward" if backward else "forward"
        table = report.table(f"Linear {'with' if bias else 'without'} bias, {work}")
        for (k, n), m in product(WEIGHTS, TOKENS):
            workload = linear(Shape(m, k, n), bias=bias)
            (workload.training() if backward else workload).measure(timer, table)
        ratios = table.column("vs eager")
        report.at_least(1.0, f"{table.title}: geometric mean vs eager", ratios, geometric_mean)
        report.at_least(0.95, f"{table.title}: worst vs eager", ratios)
