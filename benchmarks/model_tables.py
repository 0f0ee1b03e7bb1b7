"""The tables that the suites of whole models share, with a row for each model and variant."""

from collections.abc import Callable

from .contenders import PEERS, STOCK
from .models import Model
from .profiling import KernelTotal
from .report import Cells, Report, Table
from .timer import Timing

WALL_TIME = "Wall time of a step, forward + backward"
LISTED_KERNELS = 25
NAME_LENGTH = 160
MEMORY_GOAL = 1.05


def label(model: Model, variant: str) -> str:
    return f"{model.title}, {variant}"


def add_times(table: Table, model: Model, timing: Timing) -> None:
    """Each variant of ours is compared with each peer."""
    times = timing.microseconds
    for variant, us in times.items():
        with table.case(label(model, variant)) as row:
            row.timing = timing
            row.cells.update({"ms": us / 1e3, "control %": 100 * timing.control})
            if variant not in PEERS:
                row.cells.update({f"vs {p}": times[p] / us for p in PEERS if p in times})


def list_kernels(report: Report, case: str, totals: list[KernelTotal]) -> None:
    table = report.table(f"Costliest kernels: {case}")
    for name, launches, us in totals[:LISTED_KERNELS]:
        with table.case(name[:NAME_LENGTH]) as row:
            row.cells.update({"launches": launches, "µs": us})


class ModelTables:
    """A model's stock variant is to be added before its others."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.wall = report.table(WALL_TIME, live=True)
        self.steps = report.table("One step, with memory as if alone on the GPU", live=True)
        self._gpu: Table | None = None

    def add_step(self, model: Model, variant: str, examine: Callable[[], Cells]) -> None:
        with self.steps.case(label(model, variant)) as row:
            row.cells.update(examine())
            stock = self.steps.cell(label(model, STOCK), "peak GiB")
            if stock and variant != STOCK:
                row.cells["peak / stock"] = float(row.cells["peak GiB"]) / stock

    def add_kernels(
        self, model: Model, variant: str, profile: Callable[[], list[KernelTotal]], listed: bool
    ) -> None:
        if self._gpu is None:
            self._gpu = self.report.table("GPU time: the sum of one step's kernels", live=True)
        with self._gpu.case(label(model, variant)) as row:
            totals = profile()
            ms = sum(total.microseconds for total in totals) / 1e3
            row.cells.update({"ms": ms, "launches": sum(total.launches for total in totals)})
            stock = self._gpu.cell(label(model, STOCK), "ms")
            if stock and variant not in PEERS:
                row.cells["vs stock"] = stock / ms
            if listed:
                list_kernels(self.report, label(model, variant), totals)

    def state_targets(self, model: Model, variant: str, speed_up: float) -> None:
        case = label(model, variant)
        self.report.at_least(speed_up, f"{case} vs stock", [self.wall.cell(case, "vs stock")])
        peak = self.steps.cell(case, "peak / stock")
        self.report.at_most(MEMORY_GOAL, f"{case}: peak memory, over stock's", [peak])
