"""`FlopCounterMode` counts as much for our layers as for the stock ones."""

import itertools
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import torch_ltmatmul as lt
from tests.support.oracle import ACTIVATIONS, stock_linear

# No size is a multiple of 16, so the zeros that FP8 casts append would show.
BATCH, K, HIDDEN, N = (3, 7), 24, 40, 10
TOKENS = 21


def flops(fn, *operands, grad_mode=True):
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(grad_mode):
        out = fn(*operands)
        forward = counter.get_total_flops()
        if out.requires_grad:
            out.sum().backward()
    return forward, counter.get_total_flops() - forward


def assert_counts_as_stock(ours, stock, shapes, device):
    """In inference, and with every choice of frozen operands."""
    for trained in itertools.product((True, False), repeat=len(shapes)):
        operands = [
            torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=trains)
            for shape, trains in zip(shapes, trained, strict=True)
        ]
        expected = flops(stock, *operands)
        assert expected[0] > 0
        assert flops(ours, *operands) == expected, trained
        if all(trained):
            assert flops(ours, *operands, grad_mode=False) == (expected[0], 0)


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
@pytest.mark.parametrize("scaling", [None, "tensor", "row", "block", "weight_only"])
def test_linear(device, activation, scaling):
    linear = partial(lt.linear_fp8, scaling=scaling) if scaling else lt.linear
    ours, stock = (partial(fn, activation=activation) for fn in (linear, stock_linear))
    assert_counts_as_stock(ours, stock, [(*BATCH, K), (N, K), (N,)], device)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("fp8", [None, "tensor", "block"])
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_mlp(device, activation, fp8, recompute):
    def ours(x, w1, b1, w2):
        return lt.mlp(x, w1, b1, w2, None, activation, recompute=recompute, fp8=fp8)

    def stock(x, w1, b1, w2):
        return F.linear(ACTIVATIONS[activation](F.linear(x, w1, b1)), w2)

    assert_counts_as_stock(ours, stock, [(*BATCH, K), (HIDDEN, K), (HIDDEN,), (N, HIDDEN)], device)


@pytest.mark.parametrize("fp8", [None, "row"])
def test_gated_mlp(device, fp8):
    def stock(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    shapes = [(*BATCH, K), (HIDDEN, K), (HIDDEN, K), (N, HIDDEN)]
    assert_counts_as_stock(partial(lt.gated_mlp, fp8=fp8), stock, shapes, device)


@pytest.mark.parametrize("fp8", [None, "row"])
def test_packed_gated_mlp(device, fp8):
    def stock(x, gate_up, down):
        gate, up = F.linear(x, gate_up).chunk(2, -1)
        return F.linear(F.silu(gate) * up, down)

    shapes = [(*BATCH, K), (2 * HIDDEN, K), (N, HIDDEN)]
    assert_counts_as_stock(partial(lt.packed_gated_mlp, fp8=fp8), stock, shapes, device)


@pytest.mark.parametrize("b_shape", [(K, N), (3, K, N), (2, 1, K, N)])
def test_matmul_epilogue(device, b_shape):
    def ours(a, b):
        return lt.matmul_epilogue(a, b, "gelu").out

    assert_counts_as_stock(ours, torch.matmul, [(*BATCH, K), b_shape], device)


@pytest.mark.parametrize("scaling", ["row", "block", "weight_only"])
def test_a_frozen_fp8_weight(device, scaling):
    model = torch.nn.Sequential(torch.nn.Linear(K, N, device=device, dtype=torch.bfloat16))
    x = torch.randn(*BATCH, K, device=device, dtype=torch.bfloat16, requires_grad=True)
    gemm = 2 * TOKENS * K * N
    assert flops(lt.quantize_weights(model, scaling), x) == (gemm, gemm)


def test_modules_under_autocast_are_counted_each_under_its_name(device):
    model = torch.nn.Sequential(lt.MLP(K, HIDDEN), lt.Linear(K, N)).to(device)
    with FlopCounterMode(display=False) as counter:
        with torch.autocast(device, torch.bfloat16):
            out = model(torch.randn(*BATCH, K, device=device, requires_grad=True))
        out.sum().backward()
    totals = {name: sum(ops.values()) for name, ops in counter.get_flop_counts().items()}
    assert totals["Sequential.0"] == 3 * 4 * TOKENS * K * HIDDEN
    assert totals["Sequential.1"] == 3 * 2 * TOKENS * K * N


def test_double_backward(device):
    def penalty(linear, x, w):
        (grad,) = torch.autograd.grad(linear(x, w, None, "gelu").sum(), x, create_graph=True)
        return grad.square()

    x, w = (torch.randn(size, K, device=device, requires_grad=True) for size in (TOKENS, N))
    assert flops(partial(penalty, lt.linear), x, w) == flops(partial(penalty, stock_linear), x, w)


def test_the_import_alone_registers_the_formulas_and_loads_no_compiler():
    script = """
import sys, torch, torch_ltmatmul as lt
print(sorted({"sympy", "torch._dynamo", "torch._inductor", "torch.onnx"} & sys.modules.keys()))
print(all(op.overloadpacket in torch.utils.flop_counter.flop_registry for op in lt.GEMM_OPS))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["[]", "True"]
