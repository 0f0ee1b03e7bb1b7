"""The kernels that a piece of code launches. Launches can stay slower once this has run."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from torch import cuda
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.profiler import ProfilerActivity, profile


class KernelTotal(NamedTuple):
    name: str
    launches: int
    microseconds: float


def _short_name(kernel: str) -> str:
    return kernel.removeprefix("void ").replace("(anonymous namespace)::", "")


def launches(step: Callable[[], object], repeats: int = 1) -> list[tuple[str, float]]:
    """Each kernel's name and microseconds, in order, after a step to warm up."""
    step()
    cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(repeats):
            step()
        cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == DeviceType.CUDA]
    events = [event for event in events if not event.is_user_annotation]  # they span kernels
    if not events:
        raise RuntimeError("the profiler recorded no kernel: CUPTI may be unavailable")
    events.sort(key=lambda event: event.time_range.start)
    return [(_short_name(event.name), float(event.time_range.elapsed_us())) for event in events]


def kernel_totals(step: Callable[[], object], skipped: int = 0) -> list[KernelTotal]:
    """One step's launches after the first `skipped`, summed by kernel, with the costliest first."""
    times = defaultdict(list)
    for name, us in launches(step)[skipped:]:
        times[name].append(us)
    totals = [KernelTotal(name, len(each), sum(each)) for name, each in times.items()]
    return sorted(totals, key=lambda total: -total.microseconds)
