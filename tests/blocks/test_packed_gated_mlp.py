"""What is particular to `packed_gated_mlp`: the order of its halves, and that nothing is copied."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ltmatmul as lt
from tests.support.blocks import (
    ALIGNED,
    ERRORS,
    PACKED,
    TINY,
    UNALIGNED,
    positional,
    trainable,
    usual_dtype,
)
from tests.support.fp8 import (
    BF16,
    DEFAULT_GRAD_DTYPE,
    PACKED_BLOCK,
    SCALINGS,
    Recipe,
    assert_all_near,
    each_scaling,
    eps_of,
    run,
    step_operands,
    widened,
)
from tests.support.graphs import Recorder, assert_near
from tests.support.oracle import ACTIVATIONS, DTYPES, name_of

each_order = pytest.mark.parametrize("gate_first", [True, False], ids=["gate_up", "up_gate"])
each_precision = pytest.mark.parametrize("fp8", [None, *SCALINGS])


def in_order(gate_first):
    ours, stock = (partial(fn, gate_first=gate_first) for fn in (PACKED.ours, PACKED.stock))
    return PACKED._replace(ours=ours, stock=stock)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_values_and_gradients(device, dtype, activation):
    operands = PACKED.operands(ALIGNED, dtype, device, activation, residual=True)
    PACKED.check(operands, activation)
    PACKED.check(operands, activation, backward=False)


@each_order
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("sizes", [ALIGNED, UNALIGNED, (48, 64, 12, 80), (1, 8, 1, 8)], ids=name_of)
def test_either_half_is_the_gate(device, gate_first, recompute, sizes):
    """With 12 hidden units the whole is aligned, and its second half is not."""
    operands = PACKED.operands(sizes, usual_dtype(device), device, residual=True)
    in_order(gate_first).check(operands, "silu", recompute=recompute)
    in_order(gate_first).check(operands, "silu", backward=False)


@each_order
@each_scaling
@pytest.mark.parametrize("recompute", [False, True])
def test_either_half_is_the_gate_in_fp8(device, gate_first, scaling, recompute):
    operands, grad = step_operands(PACKED_BLOCK, ALIGNED, device)
    actual = PACKED_BLOCK.run(operands, scaling, grad, gate_first=gate_first, recompute=recompute)
    emulated = partial(PACKED_BLOCK.emulated, Recipe(scaling, BF16, DEFAULT_GRAD_DTYPE))
    expected = run(emulated, widened(operands), grad, activation="silu", gate_first=gate_first)
    assert_all_near(actual, expected, eps_of(BF16, device), expected.keys() - {"residual"})


def test_the_second_half_as_the_gate_to_second_order_and_in_forward_mode():
    operands = trainable(PACKED.operands(TINY, torch.float64, "cpu", residual=True))
    fn = positional(PACKED.ours, operands, gate_first=False)
    torch.testing.assert_close(fn(*operands.values()), PACKED.stock(**operands, gate_first=False))
    assert torch.autograd.gradcheck(fn, tuple(operands.values()), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(fn, tuple(operands.values()))


@each_precision
def test_an_odd_number_of_rows_is_refused(device, fp8):
    operands = PACKED.operands((4, 16, 24, 32), torch.float32, device, bias=False)
    operands["gate_up_weight"] = torch.zeros(49, 16, device=device)
    for given in (operands, trainable(operands)):
        with pytest.raises(ERRORS, match=r"gate_up_weight \[2H, K\].*\[49, 16\].*\[32, 24\]"):
            lt.packed_gated_mlp(**given, fp8=fp8)


class Results(TorchDispatchMode):
    """Keeps what each op returned, beside the op's name."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        outputs = result if isinstance(result, (list, tuple)) else [result]
        self.tensors += [(name, t) for t in outputs if torch.is_tensor(t) and not op.is_view]
        return result


@each_precision
def test_the_only_tensor_like_the_weight_is_its_gradient_from_the_gemm(device, fp8):
    leaves = trainable(PACKED.operands(ALIGNED, torch.bfloat16, device))
    weight = leaves["gate_up_weight"]
    with Results() as seen:
        out = lt.packed_gated_mlp(**leaves, fp8=fp8)
        (grad,) = torch.autograd.grad(out, weight, torch.ones_like(out))
    sizes = weight.numel(), weight.numel() // 2
    alike = [(n, t) for n, t in seen.tensors if t.dtype == weight.dtype and t.numel() in sizes]
    ((name, made),) = alike
    assert name == ("_gemm_fp8" if fp8 else "_linear_backward")
    assert made.data_ptr() == grad.data_ptr()


@pytest.mark.gpu
@each_order
@each_precision
def test_each_way_is_one_gemm_of_both_halves(gate_first, fp8):
    m, k, hidden, n = ALIGNED
    operands = PACKED.operands(ALIGNED, torch.bfloat16, "cuda", residual=True)
    grad = torch.randn_like(operands["residual"])
    records = lt.explain(PACKED.run, operands, "silu", grad, gate_first=gate_first, fp8=fp8)
    assert [record[:4] for record in records] == [
        ("forward", m, k, 2 * hidden),
        ("forward", m, hidden, n),
        ("grad_weight", n, m, hidden),
        ("grad_input", m, n, hidden),
        ("grad_weight", 2 * hidden, m, k),
        ("grad_input", m, 2 * hidden, k),
    ]


@pytest.mark.parametrize("fp8", [None, "block"])
def test_one_compilation_serves_every_token_count(device, fp8):
    def step(fn):
        out = fn(**leaves, gate_first=False, recompute=True, fp8=fp8)
        return out, *torch.autograd.grad(out, list(leaves.values()), out.detach().cos())

    torch.compiler.reset()
    recorder = Recorder()
    compiled = torch.compile(lt.packed_gated_mlp, backend=recorder, dynamic=True, fullgraph=True)
    for tokens in (17, 32, 300):
        sizes = tokens, 40, 72, 24
        leaves = trainable(PACKED.operands(sizes, usual_dtype(device), device, residual=True))
        assert_near(step(compiled), step(lt.packed_gated_mlp), 0.02)
    assert len(recorder.forward) == len(recorder.backward) == 1
