"""The blocks as registered operators, and under `torch.compile`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import torch_ltmatmul as lt
from tests.support.blocks import (
    MLP,
    assert_all_equal,
    each_block,
    each_unpacked_block,
    trainable,
    usual_dtype,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same_step(compiled, eager, input, parameters):
    """A traced step may take other routes than an eager one, so the two agree within rounding."""

    def step(fn):
        out = fn(input)
        return out, *torch.autograd.grad(out, [input, *parameters], out.detach().cos())

    actual, expected = step(compiled), step(eager)
    eps = torch.finfo(expected[0].dtype).eps
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - theirs).norm() <= 8 * eps * theirs.norm()


@each_block
@pytest.mark.parametrize(("activation", "recompute"), [("relu", False), ("gelu_tanh", True)])
def test_opcheck(device, block, activation, recompute):
    """With a transposed weight and sizes that get padded, strides must still match the meta's."""
    operands = block.operands((24, 64, 40, 100), usual_dtype(device), device, residual=True)
    operands[block.weights[0]] = operands[block.weights[0]].t().contiguous().t()
    leaves = trainable(operands)
    if block is MLP:
        before, after = ["input", "weight1", "bias1", "weight2", "bias2"], ["residual"]
    else:
        before, after = ["input", *block.weights], ["residual", *block.biases]
    arguments = (*map(leaves.get, before), activation, *map(leaves.get, after))
    op = getattr(torch.ops.torch_ltmatmul, f"lt_{block.name}").default
    with lt.force_route("padded" if recompute else "unpadded"):
        results = torch.library.opcheck(op, arguments, {"recompute": recompute})
    assert set(results.values()) == {"SUCCESS"}


@each_unpacked_block
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_one_compilation_serves_every_token_count(device, block, activation):
    dtype = usual_dtype(device)
    model = block.module(40, 72, 24, activation=activation, bias=True, device=device, dtype=dtype)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, dynamic=True, fullgraph=True)
    for tokens in (17, 32, 100, 4099):
        input = torch.randn(tokens, 40, dtype=dtype, device=device, requires_grad=True)
        assert_same_step(compiled, model, input, list(model.parameters()))
    assert counter.frame_count == 1
    assert f"lt_{block.name}" in counter.graphs[0].code


@each_block
def test_compiled_inference(device, block):
    operands = block.operands((24, 64, 40, 100), usual_dtype(device), device, residual=True)
    compiled = torch.compile(block.ours, backend="aot_eager", fullgraph=True)
    assert_all_equal(compiled(**operands), block.ours(**operands))


@pytest.mark.gpu
def test_inductor_under_autocast():
    """Inductor checks each op's real sizes and strides against those that it traced."""
    model = torch.nn.Sequential(
        lt.MLP(64, 100, 40, activation="gelu_tanh"),
        lt.GatedMLP(40, 136, 100, bias=True, recompute=True),
    ).cuda()
    autocast = torch.autocast("cuda", torch.bfloat16)
    forward = autocast(model.forward)
    compiled = autocast(torch.compile(model, dynamic=True, fullgraph=True))
    for tokens in (17, 300):
        input = torch.randn(3, tokens, 64, device="cuda", requires_grad=True)
        assert_same_step(compiled, forward, input, list(model.parameters()))
