"""The values and gradients of `mlp` and `gated_mlp` in FP8."""

from functools import partial

import pytest

import torch_ltmatmul as lt
from tests.support.fp8 import (
    ALIGNED,
    BF16,
    DEFAULT_GRAD_DTYPE,
    FLOATS,
    FP16,
    FP32,
    SMALL,
    UNALIGNED,
    Recipe,
    assert_all_near,
    assert_same,
    each_block,
    each_scaling,
    eps_of,
    run,
    step_operands,
    ternary,
    widened,
)
from tests.support.oracle import SMOOTH, name_of

pytestmark = each_block
each_size = pytest.mark.parametrize("sizes", [ALIGNED, UNALIGNED], ids=name_of)


def check(op, operands, scaling, activation, grad=None, *, exact=False, **options):
    """With `exact`, the operands are such that no hidden tensor is rounded before its cast."""
    dtype, device = operands["input"].dtype, operands["input"].device
    actual = op.run(operands, scaling, grad, activation=activation, **options)
    emulated = partial(op.emulated, Recipe(scaling, dtype, DEFAULT_GRAD_DTYPE))
    expected = run(emulated, widened(operands), grad, activation=activation)
    assert all(result.dtype == dtype for result in actual.values())
    assert actual["out"].is_contiguous()
    requantized = () if exact else expected.keys() - {"residual", op.biases[-1]}
    assert_all_near(actual, expected, eps_of(dtype, device), requantized)


@each_scaling
@pytest.mark.parametrize("activation", SMOOTH)
@pytest.mark.parametrize(
    ("sizes", "dtype"), [(ALIGNED, BF16), (ALIGNED, FP16), (UNALIGNED, FP16)], ids=name_of
)
def test_smooth_activations(device, op, scaling, activation, sizes, dtype):
    operands, grad = step_operands(op, sizes, device, dtype)
    check(op, operands, scaling, activation, grad)


@each_scaling
@each_size
def test_float32_and_no_biases(device, op, scaling, sizes):
    operands, grad = step_operands(op, sizes, device, FP32)
    check(op, operands | dict.fromkeys([*op.biases, "residual"]), scaling, "silu", grad)


@each_scaling
@each_size
@pytest.mark.parametrize("activation", ["none", "relu"])
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=name_of)
def test_hidden_tensors_are_cast_exactly_as_inputs_are(
    device, op, scaling, sizes, activation, dtype
):
    operands = op.operands(sizes, dtype, device, lossless=True)
    grad = ternary(sizes[0], sizes[-1], dtype=dtype, device=device)
    with lt.force_route("unfused"):
        check(op, operands, scaling, activation, grad, exact=True)
    check(op, operands, scaling, activation, grad, exact=True)
    check(op, operands, scaling, activation, exact=True)


@each_scaling
@pytest.mark.parametrize("route", ["fused", "unfused", "dequantized"])
def test_inference_and_training_on_every_route(device, op, scaling, route):
    operands, grad = step_operands(op, ALIGNED, device, FP16)
    with lt.force_route(route):
        check(op, operands, scaling, "gelu_tanh")
        check(op, operands, scaling, "gelu_tanh", grad)


@each_scaling
@pytest.mark.parametrize("dim", [0, 2], ids=["tokens", "hidden"])
def test_sizes_around_the_padding_and_the_tile(device, op, scaling, dim):
    for size in (1, 8, 17, 120, 128, 136):
        sizes = list(SMALL)
        sizes[dim] = size
        operands = op.operands(sizes, BF16, device, lossless=True)
        grad = ternary(sizes[0], sizes[-1], dtype=BF16, device=device)
        check(op, operands, scaling, "relu", grad, exact=True)


@each_scaling
@each_size
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_recomputation_is_as_right(device, op, scaling, sizes, activation):
    lossless = activation == "relu"
    operands, grad = step_operands(op, sizes, device, FP16, lossless=lossless)
    check(op, operands, scaling, activation, grad, recompute=True)


@each_scaling
def test_leading_dimensions_change_nothing(device, op, scaling):
    operands, grad = step_operands(op, (21, 64, 80, 24), device)
    folded = {name: operands[name].view(3, 7, -1) for name in ("input", "residual")}
    results = op.run(operands | folded, scaling, grad.view(3, 7, -1))
    for name in ("out", *folded):
        assert results[name].shape[:2] == (3, 7)
        results[name] = results[name].flatten(0, 1)
    assert_same(results, op.run(operands, scaling, grad))
