"""Variants of whole models in processes of their own: starting them, and timing them in turns."""

import gc
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import cuda

from .compiled_contender import CompiledContender
from .gpu_lock import GpuLock
from .model_tables import ModelTables, add_times, label
from .models import Model
from .report import Table
from .timer import Timer
from .worker import Worker

COMPILE_SECONDS = float(os.environ.get("LTMATMUL_COMPILE_SECONDS", "600"))


def _environment(folder: str, workers: int) -> dict[str, str]:
    # A process spends most of its time tracing on one core, so the pools may overlap.
    threads = max(1, 3 * len(os.sched_getaffinity(0)) // workers)
    return {
        "TORCHINDUCTOR_COMPILE_THREADS": str(min(threads, 8)),
        "TORCHINDUCTOR_CACHE_DIR": folder,  # an old cache could hold an old backward of ours
        "OMP_NUM_THREADS": "1",
    }


def _free_memory() -> None:
    """The workers need what this process has left in the allocator's cache."""
    gc.collect()
    cuda.empty_cache()


def race(
    timer: Timer, table: Table, model: Model, workers: Mapping[str, Worker], names: Sequence[str]
) -> None:
    """Times the variants against each other, and starts again without any that fails."""

    def alive() -> list[str]:
        return [name for name in names if workers[name].alive]

    entered: list[str] = []
    while alive() and alive() != entered:
        entered = alive()
        with table.attempt(model.title):
            turns = {name: partial(workers[name].call, "time_steps") for name in entered}
            add_times(table, model, timer.reported_time(turns))
    for name in alive():
        with table.attempt(label(model, name)):
            workers[name].call("rest")


@contextmanager
def in_workers(
    table: Table,
    factories: Mapping[str, Callable[..., object]],
    meanwhile: Callable[[], None] | None = None,
) -> Iterator[dict[str, Worker]]:
    """A worker for each factory, once all are ready. A factory is given the GPU's `lock`.

    `meanwhile` has the GPU to itself while the workers import their modules.
    """
    _free_memory()
    workers = {}
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        environment, lock = _environment(folder, len(factories)), Path(folder, "gpu.lock")
        for name, factory in factories.items():
            workers[name] = Worker(partial(factory, lock=lock), environment)
            stack.callback(workers[name].close)
        if meanwhile:
            with GpuLock(lock).held():
                meanwhile()
                _free_memory()
        deadline = time.perf_counter() + COMPILE_SECONDS
        for name, worker in workers.items():
            with table.attempt(f"compiling {name}"):
                worker.result(deadline - time.perf_counter())
        yield workers


@contextmanager
def started(
    timer: Timer,
    tables: ModelTables,
    models: Mapping[str, Model],
    variants: Mapping[str, Mapping[str, bool]],
) -> Iterator[dict[str, dict[str, Worker]]]:
    """A worker for each variant, once all are ready. One marked true is compiled whole."""
    factories = {
        label(model, variant): partial(CompiledContender, model, variant, timer.device, whole=whole)
        for name, model in models.items()
        for variant, whole in variants[name].items()
    }
    with in_workers(tables.steps, factories) as workers:
        yield {
            name: {variant: workers[label(model, variant)] for variant in variants[name]}
            for name, model in models.items()
        }
