"""Two-layer blocks, forward + backward.

`torch.compile` runs in its default mode. What `mode="reduce-overhead"` adds is a CUDA graph, and
the tables of GPU time give every variant one.
"""

from statistics import geometric_mean

import torch
from torch import Tensor

from torch_ltmatmul.activations import Activation

from ..report import Report, Table
from ..timer import Timer
from ..workloads import MLP_SHAPES, Shape, mlp

HOST_BOUND_SHAPES = MLP_SHAPES[:2]
OTHER_ACTIVATIONS: tuple[Activation, ...] = ("relu2", "quick_gelu")


@torch.no_grad()
def _six_gemms(input: Tensor, w1: Tensor, _1: Tensor, w2: Tensor, _2: Tensor, dy: Tensor) -> object:
    """The floor: PyTorch's GEMMs of the block, without biases or an activation."""
    hidden = input @ w1.T
    out = hidden @ w2.T
    grad_hidden = dy @ w2
    return out, dy.T @ hidden, grad_hidden @ w1, grad_hidden.T @ input


def _measure(
    timer: Timer, shape: Shape, activation: Activation, table: Table, wall: Table | None = None
) -> None:
    workload = mlp(shape, activation)
    # Compiling takes most of a run's time, so ReLU, which has no target, gets it on two shapes.
    compile_it = activation != "relu" or shape in HOST_BOUND_SHAPES
    variants = workload.variants(workload.compiled(timer) if compile_it else None)
    with table.case(str(shape)) as row:
        with_floor = {**variants, "six GEMMs": _six_gemms}
        timing = timer.gpu_time(with_floor, workload.rotation(timer), patience=3)
        row.compare(timing, workload.flops)
        del row.cells["vs six GEMMs"]
        row.cells["ours / floor"] = timing.microseconds["ours"] / timing.microseconds["six GEMMs"]
    if wall is not None and shape in HOST_BOUND_SHAPES:
        with wall.case(str(shape)) as row:
            row.compare(timer.wall_time(variants, workload.rotation(timer)), workload.flops)


def run(timer: Timer, report: Report) -> None:
    tanh = report.table("tanh-GELU MLP")
    wall = report.table("tanh-GELU MLP, wall time with the host in the loop")
    exact = report.table("Exact-GELU MLP")
    relu = report.table("ReLU MLP")
    for shape in MLP_SHAPES:
        _measure(timer, shape, "gelu_tanh", tanh, wall)
        _measure(timer, shape, "gelu", exact)
        _measure(timer, shape, "relu", relu)
    for activation in OTHER_ACTIVATIONS:
        table = report.table(f"{activation} MLP")
        for shape in MLP_SHAPES[1:3]:
            _measure(timer, shape, activation, table)

    for peer, tanh_goal, exact_goal in (("vs eager", 1.12, 1.03), ("vs compiled", 1.05, 1.0)):
        ratios = tanh.column(peer)
        what = f"tanh GELU, first three shapes: geometric mean {peer}"
        report.at_least(tanh_goal, what, ratios[:3], geometric_mean)
        report.at_least(0.98, f"tanh GELU: worst {peer}", ratios)
        report.at_least(1.3, f"tanh GELU, host in the loop: worst {peer}", wall.column(peer))
        report.at_least(exact_goal, f"exact GELU: worst {peer}", exact.column(peer))
    report.at_most(1.1, "tanh GELU: highest time over the six GEMMs'", tanh.column("ours / floor"))
