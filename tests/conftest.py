"""The `gpu` marker, the `device` fixture, and the state that every test starts from."""

import contextlib
import gc
import os
import tempfile
from collections import Counter, defaultdict

import pytest
import torch

import torch_ltmatmul as lt
from torch_ltmatmul.testing import poisoned_memory

NO_GPU = "needs a CUDA GPU"

pytest.register_assert_rewrite("tests.support")


def pytest_configure(config):
    config.addinivalue_line("markers", f"gpu: {NO_GPU}, and is skipped without one")
    # A hit in Inductor's cache would skip the tracing that the tests are about.
    cache = tempfile.TemporaryDirectory(prefix="inductor-", ignore_cleanup_errors=True)
    config.add_cleanup(cache.cleanup)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache.name
    # The tests are small, and often run in several processes: pools only get in their way.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=NO_GPU))


def summarize_reports(terminalreporter):
    """Tests put their cases and figures in their reports, which come from xdist's workers too."""
    cases, tally = defaultdict(set), Counter()
    for outcome in ("passed", "failed"):
        for report in terminalreporter.stats.get(outcome, []):
            for name, value in getattr(report, "user_properties", []):
                if name.startswith("property cases"):
                    cases[name].update(value)
                elif name == "tally":
                    tally.update(value)
                elif name == "summary":
                    terminalreporter.write_line(value)
    for name, keys in sorted(cases.items()):
        terminalreporter.write_line(f"{len(keys)} distinct {name} gave right values")
    for name, count in sorted(tally.items()):
        terminalreporter.write_line(f"{count} {name}")


def pytest_terminal_summary(terminalreporter):
    summarize_reports(terminalreporter)
    count = sum(NO_GPU in str(test.longrepr) for test in terminalreporter.stats.get("skipped", []))
    if count:
        message = f"no CUDA GPU: {count} GPU tests were skipped, so cuBLASLt was not tested"
        terminalreporter.write_sep("!", message, yellow=True, bold=True)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True, scope="module")
def settled_heap():
    """Imports and collected tests leave millions of objects, which each walk of the heap visits."""
    gc.collect()
    gc.freeze()


@contextlib.contextmanager
def restored_switches():
    matmul, cpu_matmul = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    old_style_precision = torch.get_float32_matmul_precision()
    precisions = torch.backends.fp32_precision, matmul.fp32_precision, cpu_matmul.fp32_precision
    reductions = {
        name: (getattr(matmul, name), getattr(matmul, f"{name}_split_k"))
        for name in (f"allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16"))
    }
    fp16_accumulation = matmul.allow_fp16_accumulation
    deterministic = torch.are_deterministic_algorithms_enabled()
    capacity = lt.cache_info().maxsize
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_style_precision)
        torch.backends.fp32_precision, matmul.fp32_precision, cpu_matmul.fp32_precision = precisions
        for name, value in reductions.items():
            setattr(matmul, name, value)
        matmul.allow_fp16_accumulation = fp16_accumulation
        if torch.are_deterministic_algorithms_enabled() != deterministic:  # slow: imports Inductor
            torch.use_deterministic_algorithms(deterministic)
        lt.set_cache_capacity(capacity)


@pytest.fixture(autouse=True)
def clean_state(request):
    """Seeds, and afterwards restores PyTorch's matmul switches and the cache's capacity.

    In GPU tests our buffers start as NaN, so that an element that nobody wrote cannot pass by luck.
    """
    torch.manual_seed(0)
    on_gpu = request.node.get_closest_marker("gpu")
    with restored_switches(), poisoned_memory() if on_gpu else contextlib.nullcontext():
        yield
