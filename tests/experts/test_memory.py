"""The peak of a training step, and what must survive a backward that frees a saved tensor early."""

import gc
from functools import partial
from itertools import accumulate

import pytest
import torch
from torch.autograd.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.support.experts import operands, our_experts, routing
from tests.support.fp8 import BF16, FP32, needs_hopper
from tests.support.oracle import assert_equal, output_and_gradients

TOKENS, TOP, WIDTH, HIDDEN = 512, 4, 128, 64
SLOTS = TOKENS * TOP

# In bytes: a row for each token, a row for each slot, and each slot's hidden layer.
OUT, ROWS, UNITS = 2 * TOKENS * WIDTH, 2 * SLOTS * WIDTH, 2 * SLOTS * HIDDEN
PRE = 2 * UNITS
NUMBERS = 32 * SLOTS  # the sort's results, and the routing weights and their gradients

# The routes of other GPUs add a workspace.
without_workspace = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_hopper])]
)


def peak_between_ops(step):
    """The CPU's ops have temporaries of their own, so this looks only where one of ours ends."""
    with profile(profile_memory=True, use_kineto=True) as profiler:
        step()
    events = profiler.kineto_results.events()
    changes = [(e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]"]
    ends = [(e.end_ns(), None) for e in events if e.name().startswith("torch_ltmatmul::")]
    sizes = [size for _, size in sorted(changes + ends, key=lambda event: event[0])]
    live = accumulate(size or 0 for size in sizes)
    return max(total for total, size in zip(live, sizes, strict=True) if size is None)


def peak_on_gpu(step):
    with torch.autograd.set_multithreading_enabled(False):  # its thread lets go of results late
        step()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def assert_peak(device, experts, expected, trained=4, run=our_experts, hidden=HIDDEN):
    index = routing(TOKENS, TOP, experts).to(device)
    given = operands(index, experts, WIDTH, hidden, BF16, device)
    leaves = [tensor.requires_grad_() for tensor in given[:trained]]
    measure = peak_between_ops if device == "cpu" else peak_on_gpu
    peak = measure(lambda: torch.autograd.grad(run(index, *given), leaves, given[0].detach()))
    assert 0 <= peak - OUT - expected <= NUMBERS


def stacks_of(experts):
    return 2 * experts * 3 * HIDDEN * WIDTH


@without_workspace
@pytest.mark.parametrize(
    "run",
    [our_experts, partial(checkpoint, our_experts, use_reentrant=False)],
    ids=["plain", "checkpointed"],
)
def test_small_stacks_peak_at_the_gradient_of_the_input(device, run):
    down = 2 * 4 * WIDTH * HIDDEN // 2
    assert_peak(device, 4, down + PRE // 2 + ROWS + OUT, run=run, hidden=HIDDEN // 2)


@without_workspace
def test_large_stacks_peak_beside_the_hidden_layer_and_no_gathered_copy(device):
    assert_peak(device, 128, stacks_of(128) + UNITS + OUT)


@without_workspace
def test_stacks_that_do_not_train_peak_at_the_gate(device):
    assert_peak(device, 32, 2 * PRE + UNITS, trained=2)


class Case:
    def __init__(self, device):
        index = routing(12, 2, 3)
        self.fn = partial(our_experts, index)
        given = operands(index, 3, 16, 8, FP32, device)
        self.grad = torch.randn_like(given[0])
        self.expected = output_and_gradients(self.fn, given, self.grad)[1:]
        self.leaves = [tensor.requires_grad_() for tensor in given]

    def forward(self):
        return self.fn(*self.leaves)

    def backward(self, out, **options):
        return list(torch.autograd.grad(out, self.leaves, self.grad, **options))


@pytest.fixture
def case(device):
    return Case(device)


def test_a_retained_graph_gives_the_same_bits_again(case):
    out = case.forward()
    for retain in (True, True, False):
        assert_equal(case.backward(out, retain_graph=retain), case.expected)
    with pytest.raises(RuntimeError, match="a second time"):
        case.backward(out)


def test_a_backward_that_failed_can_run_again(case):
    def fail(*_):
        raise MemoryError

    out = case.forward()
    with out.grad_fn.register_hook(fail), pytest.raises(MemoryError):
        case.backward(out)
    torch.testing.assert_close(case.backward(out), case.expected)


class Keeper(TorchDispatchMode):
    """Holds tensors beside copies of them: those that it is given, and those that products make."""

    def __init__(self):
        super().__init__()
        self.tensors, self.copies = [], []

    def keep(self, tensor):
        self.tensors.append(tensor)
        self.copies.append(tensor.detach().clone())
        return tensor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return self.keep(result) if "_grouped_product" in func.name() else result


def test_tensors_that_a_hook_holds_stay_whole(case):
    keeper = Keeper()
    with torch.autograd.graph.saved_tensors_hooks(keeper.keep, lambda tensor: tensor):
        out = case.forward()
    assert_equal(case.backward(out), case.expected)
    assert (24, 16) in [tensor.shape for tensor in keeper.copies]
    assert_equal(keeper.tensors, keeper.copies)


def test_tensors_that_a_dispatch_mode_holds_stay_whole(case):
    with Keeper() as keeper:
        out = case.forward()
    assert_equal(case.backward(out), case.expected)
    assert len(keeper.copies) == 2
    assert_equal(keeper.tensors, keeper.copies)


def test_backward_in_inference_mode(case):
    out = case.forward()
    with torch.inference_mode():
        assert_equal(case.backward(out), case.expected)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_autograd_retains_the_graph(case, backend):
    torch.compiler.reset()
    out = case.forward()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
        for retain in (True, False):
            assert_equal(case.backward(out, retain_graph=retain), case.expected)
