"""The benchmarks' worker processes, and the lock that shares the GPU among them."""

import fcntl
import os
import threading
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.runtime.benchmarking import benchmarker

from benchmarks.gpu_lock import GpuLock
from benchmarks.worker import Worker, WorkerError


def test_worker_keeps_its_object_until_a_call_raises():
    worker = Worker(partial(list, [3]), {})
    worker.result(60)
    assert worker.call("pop") == 3
    with pytest.raises(WorkerError, match="IndexError: pop from empty list"):
        worker.call("pop")
    assert not worker.alive
    with pytest.raises(WorkerError, match="ended"):
        worker.call("pop")


def test_worker_that_dies_is_reported():
    with pytest.raises(WorkerError, match="status 7"):
        Worker(partial(os._exit, 7), {}).result(60)


def test_worker_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr("benchmarks.worker.CALL_SECONDS", 0.1)
    worker = Worker(threading.Event, {})
    worker.result(60)
    with pytest.raises(WorkerError, match="in time"):
        worker.call("wait")
    assert not worker.alive


def test_lock_is_free_only_while_compiling(tmp_path, monkeypatch):
    path, seen = tmp_path / "lock", []

    def note(what):
        with path.open() as other:
            try:
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                seen.append(f"{what} free")
            except BlockingIOError:
                seen.append(f"{what} held")

    def compiler(graph, inputs):
        benchmarker.benchmark(lambda: None, device="cuda")
        note("compile")

        def run(*arguments):
            note("run")
            return graph(*arguments)

        return make_boxed_func(run)

    monkeypatch.setattr(benchmarker, "benchmark_gpu", lambda *_, **__: note("benchmark"))
    backend = aot_autograd(fw_compiler=compiler)
    input = torch.ones(2, requires_grad=True)
    with GpuLock(path).held_unless_compiling():
        torch.compile(lambda x: x.sin().sum(), backend=backend)(input).backward()
    note("end")
    assert seen == ["benchmark held", "compile free"] * 2 + ["run held"] * 2 + ["end free"]


def test_worker_that_hangs_with_the_lock_frees_it(tmp_path, capfd):
    hang = f"""
import pathlib, time
from benchmarks import gpu_lock
gpu_lock.HOLD_SECONDS = 0.1
with gpu_lock.GpuLock(pathlib.Path({str(tmp_path / "lock")!r})).held():
    time.sleep(600)
"""
    with pytest.raises(WorkerError, match="status 1"):
        Worker(partial(exec, hang, {}), {}).result(60)
    assert "Timeout" in capfd.readouterr().err
    with (tmp_path / "lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
