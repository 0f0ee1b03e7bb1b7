"""Inputs on which a block's result is known exactly, and on which GEMM libraries have failed."""

import itertools
import math

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import (
    ALIGNED,
    MLP,
    assert_all_equal,
    each_block,
    each_unpacked_block,
    usual_dtype,
)
from tests.support.oracle import ACTIVATIONS, HALF_DTYPES, name_of, to_float64

FAULTY_K = 11528  # cuBLASLt's split of this many terms can drop the last 8


@pytest.mark.gpu
@each_block
@pytest.mark.parametrize("long", range(4), ids=["tokens", "inputs", "hidden", "outputs"])
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
def test_the_end_of_a_long_sum_is_kept(block, long, dtype):
    """Only the last 8 entries along one dimension count, and all results are powers of two."""

    def tail(like, value):
        tensor = torch.full_like(like, value)
        if FAULTY_K in tensor.shape:
            tensor.narrow(tensor.shape.index(FAULTY_K), 0, FAULTY_K - 8).zero_()
        return tensor

    sizes = [FAULTY_K if i == long else 64 for i in range(4)]
    operands = block.operands(sizes, dtype, "cuda")
    operands["input"] = tail(operands["input"], 1)
    operands |= {name: tail(operands[name], 1 / 8) for name in block.weights}
    operands |= {name: torch.zeros_like(operands[name]) for name in block.biases}
    grad = tail(operands["input"].new_empty(sizes[0], sizes[3]), 1)

    wide = dict(zip(operands, to_float64(*operands.values()), strict=True))
    exact = block.run(wide, "relu", grad, fn=block.stock)
    for routes in (["fused", "drelu", "bgradb"], ["unfused", "column_sum"]):
        with lt.force_route(*routes):
            results = block.run(operands, "relu", grad)
        assert_all_equal({name: result.double() for name, result in results.items()}, exact)


@pytest.mark.gpu
@each_block
def test_reduced_precision_reduction_can_be_switched_off(block):
    """Each half of the sum overflows float16, and the whole is zero."""
    operands = block.operands((16, 16384, 64, 32), torch.float16, "cuda", bias=False)
    operands["input"][:, :8192], operands["input"][:, 8192:] = 16, -16
    for name in block.weights:
        operands[name].fill_(16)
    for allowed in (True, False):
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = allowed
        out = block.ours(**operands, activation="none")
    assert not out.any()


@each_block
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_nan_stays_in_its_row(device, block, activation):
    for dtype, route in itertools.product([torch.bfloat16, torch.float32], ["fused", "unfused"]):
        operands = block.operands(ALIGNED, dtype, device)
        operands["input"][5, 3] = math.nan
        grad = operands["input"].new_ones(ALIGNED[0], ALIGNED[3])
        with lt.force_route(route):
            inference = block.run(operands, activation)
            training = block.run(operands, activation, grad)
        expected = torch.zeros_like(grad, dtype=torch.bool)
        expected[5] = True
        assert torch.equal(inference["out"].isnan(), expected), (dtype, route)
        assert torch.equal(training["out"].isnan(), expected), (dtype, route)
        assert training[block.weights[-1]].isnan().all(), (dtype, route)


@each_block
@pytest.mark.parametrize(
    ("activation", "route"), [("relu", "drelu"), ("gelu_tanh", "dgelu"), ("silu", "unfused")]
)
def test_an_overflowed_gradient_stays_visible(device, block, activation, route):
    """Loss scaling finds an overflow by looking at the parameters' gradients."""
    operands = block.operands(ALIGNED, torch.float16, device, activation)
    grad = operands["input"].new_ones(ALIGNED[0], ALIGNED[3])
    grad[7, 2] = math.inf
    with lt.force_route(route):
        results = block.run(operands, activation, grad)
    assert not [name for name in block.weights + block.biases if results[name].isfinite().all()]


@each_unpacked_block
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_each_gelu_keeps_its_own_form(device, block, activation):
    """The two forms differ by up to 4.7e-4, and their slopes by more."""
    operands = block.operands((64, 64, 64, 64), torch.float32, device, bias=False)
    operands["input"] = torch.linspace(-6, 6, 64 * 64, device=device).view(64, 64)
    operands |= dict.fromkeys(block.weights, torch.eye(64, device=device))
    if "up_weight" in operands:  # a constant 1, which leaves the gate alone
        operands["up_weight"] = torch.zeros(64, 64, device=device)
        operands["up_bias"] = torch.ones(64, device=device)
    grad = torch.ones(64, 64, device=device)
    expected = block.run(operands, activation, grad, fn=block.stock)
    for routes in ([], ["unfused"], ["fused", "dgelu"], ["fused", "dgelu_bgrad"]):
        with lt.force_route(*routes):
            results = block.run(operands, activation, grad)
        for name in ("out", "input"):
            torch.testing.assert_close(results[name], expected[name], rtol=0, atol=1e-4)


@each_unpacked_block
def test_biases_run_along_the_columns(device, block):
    """With square operands, a bias on the wrong axis would still fit."""
    dtype = usual_dtype(device)
    columns = torch.arange(8, dtype=dtype, device=device)
    names = ("input", *block.weights)
    for transposes in itertools.product([False, True], repeat=len(names)):
        matrices = [columns.new_zeros(8, 8)] + [columns.new_ones(8).diag()] * len(block.weights)
        operands = {
            name: matrix.T if transposed else matrix
            for name, matrix, transposed in zip(names, matrices, transposes, strict=True)
        }
        out = block.ours(**operands, **dict.fromkeys(block.biases, columns), activation="relu")
        hidden = columns if block is MLP else columns * columns
        assert torch.equal(out, (hidden + columns).expand(8, 8)), transposes


@each_block
def test_bias_gradient_of_one_output_counts_every_token(device, block):
    operands = block.operands((13824, 400, 8, 1), torch.float32, device)
    bias = operands[block.biases[-1]].requires_grad_()
    block.ours(**operands).sum().backward()
    assert bias.grad.tolist() == [13824]


@pytest.mark.gpu
@each_block
@pytest.mark.parametrize("route", ["unfused", "dgelu"])
def test_sums_have_a_fixed_order(block, route):
    operands = block.operands((20000, 64, 264, 72), torch.float32, "cuda")
    grad = torch.randn(20000, 72, device="cuda")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with lt.force_route(route, "column_sum"):
        first, *others = [block.run(operands, "gelu_tanh", grad) for _ in range(3)]
    for other in others:
        assert_all_equal(other, first)
