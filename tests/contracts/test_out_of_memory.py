"""Running out of memory at each point of an op raises PyTorch's error, and harms nothing."""

import contextlib
import gc
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.forms import FORMS, PLANS, QUANTIZED, results_of
from tests.support.oracle import assert_equal, linear_operands

pytestmark = pytest.mark.gpu

MIB = 2**20

# Matrices of over 10 MiB each get memory of their own from the driver, and so each can fail.
ALIGNED, UNALIGNED = (2560, 2304, 2432), (2563, 2305, 2433)
NAMES = ("linear", "mlp", "gated_mlp", "matmul_epilogue", "matmul_epilogue-row", "Plan")
NAMES += ("linear_fp8-tensor", "linear_fp8-weight_only", "mlp-row", "gated_mlp-block")
CHOSEN = [form for form in FORMS + PLANS if form.name in NAMES] + QUANTIZED[1:2]


@pytest.fixture(autouse=True)
def unused_stream():
    """Its pool has no free blocks. Backward stays on this thread, which frees memory at once."""
    gc.collect()
    stream = torch.cuda.Stream(priority=-1)
    with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
        yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


@contextlib.contextmanager
def spare_memory(size):
    """Limits this process alone."""
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def runs_out(fn, size):
    with spare_memory(size):
        try:
            fn()
        except torch.OutOfMemoryError:
            return True
    return False


@pytest.mark.parametrize("form", CHOSEN, ids=lambda form: form.name)
def test_every_budget_either_suffices_or_raises(form):
    m, k, n = ALIGNED if form in PLANS else UNALIGNED
    if form not in QUANTIZED:
        form = form._replace(build=partial(form.build, activation="gelu_tanh"))
    operands = linear_operands(m, k, n, torch.bfloat16, "cuda")
    step = partial(results_of, form, *operands, torch.randn(m, n, device="cuda").bfloat16())
    with lt.force_route("padded"):
        expected = step()
        # These fill the gaps in the memory that the allocator holds already.
        fillers = []
        while not runs_out(lambda: fillers.append(operands[0].new_empty(2 * MIB)), 0):
            pass
        before, size = torch.cuda.memory_allocated(), 0
        while runs_out(step, size):
            assert torch.cuda.memory_allocated() <= before, f"memory leaked with {size} to spare"
            assert all(map(torch.equal, step().values(), expected.values()))
            size += 10 * MIB
            assert size < 1024 * MIB
        assert size > 0
        assert_equal(step(), expected)


def test_no_memory_for_the_workspace():
    input, weight, _ = linear_operands(16, 16384, 64, torch.bfloat16, "cuda")
    plan = lt.Plan(input, weight.T)
    sizes = [candidate.workspace_size for candidate in plan.candidates(32)]
    plan.select(sizes.index(max(sizes)))
    expected = plan(input, weight.T).out
    out = torch.zeros_like(expected)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(priority=-1)):
        assert runs_out(partial(plan, input, weight.T, out=out), 0)
        assert_equal(plan(input, weight.T, out=out).out, expected)
