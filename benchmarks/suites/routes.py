"""Every route forced in turn: the evidence for the rules that choose among them.

A forced route without a kernel falls back, so the JSON lists the GEMMs that each variant ran.
"""

from collections.abc import Sequence
from itertools import product

from torch_ltmatmul.activations import Activation
from torch_ltmatmul.routes import Route

from ..report import Report, Table
from ..timer import Timer
from ..workloads import MLP_SHAPES, Shape, Workload, linear, mlp

SHAPES = (Shape(512, 1024, 4096), *MLP_SHAPES, Shape(4096, 2048, 8192), Shape(25216, 768, 3072))
FORWARD: tuple[Route, ...] = ("fused", "unfused")
HIDDEN: dict[Activation, tuple[Route, ...]] = {
    "gelu_tanh": ("dgelu_bgrad", "dgelu", "unfused"),
    "relu": ("drelu_bgrad", "drelu", "unfused"),
}
BIAS: tuple[Route, ...] = ("bgradb", "column_sum")


def _measure(timer: Timer, table: Table, workload: Workload, *steps: Sequence[Route]) -> None:
    """Adds a row with the default and every combination of the steps' routes."""
    layers = {"default": workload.ours}
    for routes in product(*steps):
        # `unfused` names a route of two steps. Put first, it yields where a later name applies.
        ordered = sorted(routes, key=lambda route: route != "unfused")
        layers[" ".join(routes)] = workload.routed(*ordered)
    with table.case(str(workload.shape)) as row:
        variants = {name: workload.step(layer) for name, layer in layers.items()}
        timing = timer.gpu_time(variants, workload.rotation(timer))
        times = timing.microseconds
        best = min(times.keys() - {"default"}, key=times.__getitem__)
        row.add_times(timing)
        row.cells.update({"best forced": best, "vs best": times[best] / times["default"]})


def run(timer: Timer, report: Report) -> None:
    for activation, hidden in HIDDEN.items():
        block = report.table(f"{activation} MLP by forward, hidden-gradient and bias route")
        layer = report.table(f"Linear + {activation}, forward")
        for shape in SHAPES:
            _measure(timer, block, mlp(shape, activation), FORWARD, hidden, BIAS)
            _measure(timer, layer, linear(shape, activation), FORWARD)
    table = report.table("Linear, forward + backward, by the bias gradient's route")
    for m, k, n in SHAPES:
        for shape in (Shape(m, k, n), Shape(m, n, k)):
            _measure(timer, table, linear(shape).training(), BIAS)
