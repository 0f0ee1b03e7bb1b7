"""Where FP8 training spends its time: the casts' bandwidth, and every kernel of a step."""

import math
from functools import partial

from torch import cuda
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile

import torch_ltmatmul as lt

from ..bandwidth import SIZES, Kernel
from ..report import Report, Table
from ..timer import Timer
from ..workloads import FP8_SHAPES, GATED_SHAPES, SCALINGS, Workload, fp8_linear, swiglu

CASTS = {
    "tensor": partial(lt.quantize, scaling="tensor"),
    "row": partial(lt.quantize, scaling="row"),
    "1x128 blocks": partial(lt.quantize, scaling="block", block_shape=(1, 128)),
    "128x128 blocks": partial(lt.quantize, scaling="block", block_shape=(128, 128)),
}
PROFILED_STEPS = 4
NAME_LENGTH = 90


def _short_name(kernel: str) -> str:
    return kernel.removeprefix("void ").replace("(anonymous namespace)::", "")[:NAME_LENGTH]


def _launches(timer: Timer, workload: Workload) -> list[tuple[str, float]]:
    """The kernels and microseconds of the last of a few steps, by when the card is busy."""
    step, operands = workload.step(workload.ours), workload.operands(timer)
    step(*operands)
    cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(PROFILED_STEPS):
            step(*operands)
        cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    if not events:
        raise RuntimeError("the profiler recorded no kernel: CUPTI may be unavailable")
    events.sort(key=lambda event: event.time_range.start)
    last = events[-math.ceil(len(events) / PROFILED_STEPS) :]
    return [(_short_name(event.name), float(event.time_range.elapsed_us())) for event in last]


def _profile(timer: Timer, table: Table, workload: Workload) -> None:
    with table.attempt("profile"):
        launches = _launches(timer, workload)
        total = sum(us for _, us in launches)
        for name, us in (*launches, (f"all {len(launches)}", total)):
            with table.case(name) as row:
                row.cells.update({"µs": us, "share %": 100 * us / total})


def run(timer: Timer, report: Report) -> None:
    table = report.table("lt.quantize, counting one read and one write however many it makes")
    for size in SIZES:
        for name, cast in CASTS.items():
            Kernel(name, size, 1, 0.5, cast).measure(timer, table)

    for scaling in SCALINGS:
        workloads = [("linear", fp8_linear(shape, scaling)) for shape in FP8_SHAPES[2:4]]
        for name, workload in (*workloads, ("SwiGLU", swiglu(GATED_SHAPES[-1], fp8=scaling))):
            title = f"Kernels in launch order: {workload.shape} {name}, {scaling} scaling"
            _profile(timer, report.table(title), workload)
