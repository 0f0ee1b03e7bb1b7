"""The FP8 ops as registered operators, and under `torch.compile`."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import torch_ltmatmul as lt
from tests.support.blocks import trainable
from tests.support.fp8 import (
    BF16,
    BLOCKS,
    FP32,
    LINEAR,
    SMALL,
    assert_all_near,
    each_op,
    each_scaling,
    eps_of,
    id_of,
    run,
    step_operands,
    with_fp8,
)
from tests.support.layouts import column_major
from tests.support.oracle import assert_equal

MLP, GATED = BLOCKS
PADDED = (21, 40, 72, 100)

# Tracing is slow, so each op is paired with some of the scalings.
PAIRS = [(LINEAR, "tensor"), (LINEAR, "row"), (LINEAR, "block"), (MLP, "row"), (GATED, "block")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def opcheck(op, scaling, leaves):
    """Passes the operands in the order of the schema.

    The schema test of PyTorch 2.11 cannot compare FP8 tensors, which the steps of training
    exchange, so it runs on the op in inference.
    """
    overload = getattr(torch.ops.torch_ltmatmul, f"lt_{op.name}").default
    names = [argument.name for argument in overload._schema.arguments if not argument.kwarg_only]
    tracing = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    for operands, tests in ((trainable(leaves, []), ("test_schema",)), (leaves, tracing)):
        arguments = tuple((operands | {"activation": "gelu_tanh"}).get(name) for name in names)
        results = torch.library.opcheck(overload, arguments, op.option(scaling), test_utils=tests)
        assert results == dict.fromkeys(tests, "SUCCESS")


@pytest.mark.parametrize(("op", "scaling"), [*PAIRS, (LINEAR, "weight_only")], ids=id_of)
def test_opcheck(device, op, scaling):
    """With a transposed weight and sizes that get padded, strides must still match the meta's."""
    operands = op.operands(PADDED, BF16, device)
    operands[op.weights[0]] = column_major(operands[op.weights[0]])
    opcheck(op, scaling, trainable(operands))


@pytest.mark.parametrize("scaling", ["block", "weight_only"])
def test_a_frozen_weight_compiles(device, scaling):
    operands, grad = step_operands(LINEAR, (21, 144, 0, 100), device)
    operands = with_fp8(operands, "weight", scaling)
    compiled = torch.compile(lt.linear_fp8, backend="aot_eager", fullgraph=True)
    actual, expected = (
        run(fn, operands, grad, scaling=scaling) for fn in (compiled, lt.linear_fp8)
    )
    assert_all_near(actual, expected, eps_of(BF16, device))


@pytest.mark.parametrize(("op", "scaling"), PAIRS, ids=id_of)
def test_one_compilation_serves_every_token_count(device, op, scaling):
    operands = op.operands((1, 40, 72, 24), BF16, device)
    parameters = {name: torch.nn.Parameter(operands[name]) for name in (*op.weights, *op.biases)}
    eager = partial(op.ours, activation="silu", **parameters, **op.option(scaling))
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda x: eager(x), backend=counter, dynamic=True, fullgraph=True)

    def step(fn, input):
        out = fn(input)
        gradients = torch.autograd.grad(out, [input, *parameters.values()], out.detach().cos())
        return dict(zip(["out", "input", *parameters], [out, *gradients], strict=True))

    for tokens in (17, 32, 100, 4099):
        input = torch.randn(tokens, 40, dtype=BF16, device=device, requires_grad=True)
        assert_all_near(step(compiled, input), step(eager, input), eps_of(BF16, device))
    assert counter.frame_count == 1
    assert f"lt_{op.name}" in counter.graphs[0].code


@each_op
def test_compiled_inference(device, op):
    operands = op.operands(PADDED, BF16, device)
    options = {"activation": "gelu_tanh", **op.option("tensor")}
    compiled = torch.compile(op.ours, backend="aot_eager", fullgraph=True)
    assert_equal(compiled(**operands, **options), op.ours(**operands, **options))


@each_scaling
def test_quantize_compiles(device, scaling):
    def round_trip(matrix):
        return lt.dequantize(*lt.quantize(matrix, scaling), BF16)

    matrix = torch.randn(130, 260, device=device)
    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True)
    assert_equal(compiled(matrix), round_trip(matrix))


@each_op
@each_scaling
def test_meta_tensors_train(op, scaling):
    operands, grad = step_operands(op, SMALL, "meta")
    shapes = {name: result.shape for name, result in op.run(operands, scaling, grad).items()}
    assert shapes == {name: tensor.shape for name, tensor in (operands | {"out": grad}).items()}


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "scaling"), [PAIRS[2], (MLP, "tensor"), (GATED, "row")], ids=id_of)
def test_inductor_under_autocast(op, scaling):
    """Inductor checks each op's real sizes and strides against those that it traced."""
    options = {"activation": "silu", **op.option(scaling)}
    autocast = torch.autocast("cuda", BF16)
    compiled = torch.compile(op.ours, dynamic=True, fullgraph=True)
    for tokens in (17, 300):
        operands, grad = step_operands(op, (tokens, *PADDED[1:]), "cuda", FP32)
        actual, expected = (
            run(autocast(fn), operands, grad, **options) for fn in (compiled, op.ours)
        )
        assert_all_near(actual, expected, eps_of(BF16, "cuda"))
