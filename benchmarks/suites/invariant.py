"""Whether `lt.batch_invariant` keeps its promise, and what it costs."""

from itertools import product

import torch

import torch_ltmatmul as lt

from ..report import Report
from ..timer import Timer
from ..workloads import Shape, linear

WEIGHTS = ((768, 2304), (4096, 4096), (8192, 1024), (14336, 4096), (18944, 3584))
MAX_TOKENS = 8192
COST_GOALS = (((1, 4, 16, 18, 64), 1.5), ((100, 300, 512), None), ((2048, MAX_TOKENS), 1.05))


def _count_differences(timer: Timer, shape: Shape, counts: range) -> int:
    """How many of the batches, each the input's last rows, differ from the whole in any bit."""
    input, weight, bias = linear(shape).operands(timer)
    with lt.batch_invariant():
        whole = lt.linear(input, weight, bias).view(torch.int16)
        differs = [
            (lt.linear(input[-count:], weight, bias).view(torch.int16) != whole[-count:]).any()
            for count in reversed(counts)  # largest first, so that the allocator reuses blocks
        ]
    return int(torch.stack(differs).sum())


def run(timer: Timer, report: Report) -> None:
    bits = report.table("Batch sizes at which a row's bits change")
    for index, (k, n) in enumerate(WEIGHTS):
        # Every batch size would take many seconds on the larger weights.
        stride = 1 if index == 0 and not timer.quick else 37
        counts = range(1, MAX_TOKENS + 1, stride)
        shape = Shape(MAX_TOKENS, k, n)
        with bits.case(f"up to {shape}") as row:
            row.cells["sizes tried"] = len(counts)
            row.cells["differing"] = _count_differences(timer, shape, counts)
    report.at_most(0, "batch sizes with other bits", bits.column("differing"))

    for tokens, goal in COST_GOALS:
        table = report.table(f"Batch-invariant linear, forward, M of {', '.join(map(str, tokens))}")
        for (k, n), m in product(WEIGHTS, tokens):
            workload = linear(Shape(m, k, n))
            variants = {"default": workload.ours, "invariant": lt.batch_invariant()(workload.ours)}
            with table.case(str(workload.shape)) as row:
                timing = timer.gpu_time(variants, workload.rotation(timer))
                row.add_times(timing)
                row.cells["cost"] = (
                    timing.microseconds["invariant"] / timing.microseconds["default"]
                )
        if goal is not None:
            report.at_most(goal, f"{table.title}: highest cost", table.column("cost"))
