"""Host time, which sets the speed of small layers."""

import random

import torch
import torch.nn.functional as F
from torch import nn

import torch_ltmatmul as lt

from ..report import Report, Row
from ..timer import Timer, Variant
from ..workloads import SMALL, Shape, linear, module_step

UNSEEN_SHAPES = (Shape(8192, 256, 256), Shape(8192, 768, 2304))  # with the largest token count
UNSEEN_COUNTS = 1000
WARM_UP_COUNTS = 500


def _repeated_calls(timer: Timer, report: Report) -> None:
    table = report.table(f"Wall time per call, {SMALL} with bias")
    functions: dict[str, Variant] = {
        "lt.linear": lt.linear,
        "torch.ops": torch.ops.torch_ltmatmul.lt_linear,
    }
    for name, function in functions.items():
        with table.case(f"{name} against F.linear") as row:
            variants: dict[str, Variant] = {"eager": F.linear, "ours": function}
            row.compare(timer.wall_time(variants, [linear(SMALL).operands(timer)]))
        report.at_least(1 / 0.9, f"{name} vs F.linear", table.column("vs eager")[-1:])

    for name, backward in (("lt.Linear", False), ("lt.Linear with backward", True)):
        with table.case(f"{name} against nn.Linear") as row, torch.set_grad_enabled(backward):
            input, weight, bias, grad = linear(SMALL).training().operands(timer)
            kinds = {"eager": nn.Linear, "ours": lt.Linear}
            variants = {side: module_step(kind, weight, bias) for side, kind in kinds.items()}
            row.compare(timer.wall_time(variants, [(input, grad) if backward else (input,)]))
        report.at_least(1.0, f"{name} vs nn.Linear", table.column("vs eager")[-1:])


def _unseen_counts(timer: Timer, row: Row, shape: Shape) -> None:
    input, weight, bias = linear(shape).operands(timer)
    counts = random.Random(0).sample(range(1, shape.m), UNSEEN_COUNTS + WARM_UP_COUNTS)
    # Other counts load the kernels and fill the allocator. cuBLASLt remembers its heuristic's
    # answers, so ours warms up on another stride, or the buckets' queries would come cheap.
    strided_weight = weight.repeat(1, 2)[:, : weight.shape[1]]
    for count in (shape.m, *counts[UNSEEN_COUNTS:]):
        F.linear(input[:count], weight, bias)
        lt.linear(input[:count], strided_weight, bias)
    lt.cache_clear()
    means = timer.first_call_time(
        {"eager": F.linear, "ours": lt.linear},
        [(input[:count], weight, bias) for count in counts[:UNSEEN_COUNTS]],
    )
    row.cells.update({f"{name} µs": us for name, us in means.items()})
    row.cells["vs eager"] = means["eager"] / means["ours"]


def run(timer: Timer, report: Report) -> None:
    _repeated_calls(timer, report)
    table = report.table(f"Mean host time per call, {UNSEEN_COUNTS} token counts never seen before")
    for shape in UNSEEN_SHAPES:
        label = f"up to {shape}"
        with table.case(label) as row:
            _unseen_counts(timer, row, shape)
        report.at_least(8, f"unseen counts {label} vs eager", table.column("vs eager")[-1:])
