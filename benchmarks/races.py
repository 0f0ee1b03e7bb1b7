"""Variants of whole models in processes of their own: starting them, and timing them in turns."""

import gc
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from torch import cuda

from .compiled_contender import CompiledContender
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
def started(
    timer: Timer,
    tables: ModelTables,
    models: Mapping[str, Model],
    variants: Mapping[str, Mapping[str, bool]],
) -> Iterator[dict[str, dict[str, Worker]]]:
    """A worker for each variant, once all are ready. One marked true is compiled whole."""
    gc.collect()
    cuda.empty_cache()  # the workers need what earlier suites have left
    entries = [(name, variant) for name in models for variant in variants[name]]
    workers: dict[str, dict[str, Worker]] = {name: {} for name in models}
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
        environment, lock = _environment(folder, len(entries)), Path(folder, "gpu.lock")
        for name, variant in entries:
            arguments = models[name], variant, timer.device, lock, variants[name][variant]
            workers[name][variant] = Worker(partial(CompiledContender, *arguments), environment)
            stack.callback(workers[name][variant].close)
        deadline = time.perf_counter() + COMPILE_SECONDS
        for name, variant in entries:
            with tables.steps.attempt(f"compiling {label(models[name], variant)}"):
                workers[name][variant].result(deadline - time.perf_counter())
        yield workers
