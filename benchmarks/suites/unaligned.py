"""Sizes that are not multiples of 8, for which cuBLASLt has only slow kernels."""

from itertools import product
from statistics import geometric_mean

import torch.nn.functional as F
from torch import Tensor

from ..report import Report
from ..timer import Timer
from ..workloads import Shape, linear

GOALS = {Shape(8192, 768, 50257): 3.5, Shape(4096, 1023, 4095): 2.7}
# Around the sizes at which padding starts to pay: few outputs, then wider layers.
SWEEP = (
    *product((8, 100, 700, 2157, 8000, 32000), (768, 1536, 4096), (50, 100, 250)),
    *(
        (tokens, *widths)
        for widths in ((1024, 2730), (2730, 1024), (2048, 1001), (512, 1002))
        for tokens in (64, 100, 500, 4096)
    ),
)


def _padded_by_hand(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    n, k = weight.shape
    if k % 8:
        input = F.pad(input, (0, -k % 8))
    weight, bias = F.pad(weight, (0, -k % 8, 0, -n % 8)), F.pad(bias, (0, -n % 8))
    return F.linear(input, weight, bias)[:, :n].contiguous()


def run(timer: Timer, report: Report) -> None:
    forward = report.table("Unaligned linear with bias, forward")
    training = report.table("Unaligned linear with bias, forward + backward")
    for shape, goal in GOALS.items():
        linear(shape).measure(timer, forward, extra={"F.pad": _padded_by_hand})
        report.at_least(goal, f"{shape} forward vs eager", forward.column("vs eager")[-1:])
        linear(shape).training().measure(timer, training)

    sweep = report.table("Layers with one unaligned width, forward")
    for sizes, bias in product(SWEEP, (False, True)):
        linear(Shape(*sizes), bias=bias).measure(timer, sweep, "with bias" * bias)
    report.at_least(0.95, "sweep: worst vs eager", sweep.column("vs eager"))
    report.at_least(1.0, "sweep: geometric mean vs eager", sweep.column("vs eager"), geometric_mean)
