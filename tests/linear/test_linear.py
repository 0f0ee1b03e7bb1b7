"""The values of `linear` and its gradients, over dtypes, activations and sizes."""

import itertools
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.oracle import (
    ACTIVATIONS,
    DTYPES,
    assert_equal,
    check_exact,
    check_linear,
    integers,
    linear_operands,
    name_of,
    output_and_gradients,
    randn,
    stock_linear,
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


@each_dtype
@each_activation
@pytest.mark.parametrize("shape", [(48, 64, 80), (37, 63, 45)], ids=name_of)
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_with_and_without_bias_and_residual(device, dtype, activation, shape, training):
    x, w, b = linear_operands(*shape, dtype, device)
    r = randn(shape[0], shape[2], dtype=dtype, device=device)
    for bias, residual in itertools.product((None, b), (None, r)):
        check_linear(x, w, bias, activation, residual, backward=training)


@each_dtype
@pytest.mark.parametrize("routes", [(), ("unpadded",)], ids=["default", "library"])
def test_sizes_around_the_vector_width(device, dtype, routes):
    for m, k, n in itertools.product((1, 2, 17), (1, 7, 8, 9), (1, 3, 8, 33)):
        make = partial(integers, dtype=dtype, device=device)
        operands = make(m, k), make(n, k), make(n)
        for activation in ("none", "relu"):
            ours, stock = (partial(fn, activation=activation) for fn in (lt.linear, stock_linear))
            with lt.force_route(*routes):
                check_exact(ours, stock, *operands, grad=make(m, n))
                check_exact(ours, stock, *operands)


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize(
    "shape",
    [(1, 4096, 1024), (17, 768, 2304), (2049, 1024, 1536), (1025, 1023, 2047), (192, 256, 50257)],
    ids=name_of,
)
def test_sizes_of_real_models(dtype, shape):
    x, w, b = linear_operands(*shape, dtype, "cuda")
    for activation in ("none", "relu", "gelu_tanh"):
        check_linear(x, w, b, activation)
        check_linear(x, w, b, activation, backward=False)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize("m", [65535, 65536, 655360])
def test_more_rows_than_a_grid_dimension_holds(dtype, m):
    x, w, b = linear_operands(m, 10, 10, dtype, "cuda")
    for route, activation in itertools.product(("padded", "unpadded"), ("none", "silu")):
        with lt.force_route(route):
            check_linear(x, w, b, activation)


@each_activation
@pytest.mark.parametrize("leading", [(), (1,), (3, 7), (2, 1, 3, 4)], ids=str)
def test_leading_dimensions(device, activation, leading):
    make = partial(randn, dtype=torch.bfloat16, device=device)
    _, w, b = linear_operands(1, 24, 40, torch.bfloat16, device)
    check_linear(make(*leading, 24), w, b, activation)
    check_linear(make(*leading, 24), w, b, activation, make(*leading, 40))


@pytest.mark.parametrize("activation", ["none", "gelu"])
@pytest.mark.parametrize("shape", [(), (16,), (5, 1), (5, 16), (3, 1, 16), (1, 1, 1)], ids=str)
def test_residual_broadcasts(device, activation, shape):
    x, w, b = linear_operands(15, 24, 16, torch.float32, device)
    residual = randn(*shape, dtype=torch.float32, device=device)
    check_linear(x.view(3, 5, 24), w, b, activation, residual)


@each_activation
def test_operands_are_left_unchanged(device, activation):
    operands = [*linear_operands(32, 32, 32, torch.float16, device)]
    operands += [torch.randn_like(operands[0]), torch.randn_like(operands[0])]
    before = [tensor.clone() for tensor in operands]

    def fn(x, w, b, r):
        return lt.linear(x, w, b, activation, residual=r)

    fn(*operands[:4])
    output_and_gradients(fn, operands[:4], grad=operands[4])
    assert_equal(operands, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=name_of)
@each_activation
@pytest.mark.parametrize("shape", [(0, 16, 24), (8, 0, 24), (8, 16, 0), (0, 0, 0)], ids=name_of)
def test_empty_sizes(device, dtype, activation, shape):
    x, w, b = linear_operands(*shape, dtype, device)
    residual = randn(shape[0], shape[2], dtype=dtype, device=device)
    check_linear(x, w, b, activation)
    check_linear(x, w, None, activation, residual)
    check_linear(x, w, b, activation, residual, backward=False)


def test_no_tokens_give_zero_gradients(device):
    x, w, b = linear_operands(0, 16, 24, torch.bfloat16, device)
    _, _, dw, db = output_and_gradients(lt.linear, (x.view(3, 0, 16), w, b), x.new_ones(3, 0, 24))
    assert_equal([dw, db], [torch.zeros_like(w), torch.zeros_like(b)])


def test_no_input_features_give_the_activated_bias(device):
    x, w, b = linear_operands(5, 0, 24, torch.bfloat16, device)
    assert_equal(lt.linear(x, w, b, "relu"), b.relu().expand(5, 24))


@pytest.mark.parametrize("route", ["bgradb", "column_sum"])
@pytest.mark.parametrize(("m", "k"), [(13824, 400), (13824, 1), (1, 400), (1, 1)])
def test_bias_gradient_of_a_single_output_counts_the_rows(device, route, m, k):
    x, w, b = (t.requires_grad_() for t in linear_operands(m, k, 1, torch.float32, device))
    with lt.force_route(route):
        lt.linear(x, w, b).sum().backward()
    assert b.grad.tolist() == [m]


@each_dtype
@pytest.mark.parametrize("route", [(), ("fused",), ("unfused",)], ids=str)
@pytest.mark.parametrize(("form", "other"), [("gelu", "gelu_tanh"), ("gelu_tanh", "gelu")])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_each_gelu_is_its_own_form(device, dtype, route, form, other, training):
    x = torch.linspace(-6, 6, 64 * 64, device=device).to(dtype).view(64, 64)
    identity = torch.eye(64, dtype=dtype, device=device, requires_grad=training)
    with lt.force_route(*route):
        out = lt.linear(x, identity, None, form).detach().double()
    # Here the forms differ by 4e-4, and the values are small enough for 16 bits to show that.
    tail = (x > -3.2) & (x < -2.4)
    own, foreign = ((out - ACTIVATIONS[name](x.double())).abs() for name in (form, other))
    assert own[tail].mean() < foreign[tail].mean() / 3
    assert (own <= 2e-5 + torch.finfo(dtype).eps * x.abs()).all()


@each_dtype
@each_activation
def test_activations_far_from_zero(device, dtype, activation):
    values = torch.tensor([-6e4, -1e3, -100, -20, 20, 100, 1e3, 6e4], device=device)
    power = 2 if activation == "relu2" else 1
    x = values.clamp(max=6e4 ** (1 / power)).to(dtype).repeat(8, 1)  # float16 must hold the result
    identity = torch.eye(8, dtype=dtype, device=device)

    def fn(x):
        return lt.linear(x, identity, None, activation)

    out, dx = output_and_gradients(fn, [x], torch.ones_like(x))
    slope = torch.ones_like(x) if activation == "none" else (x > 0).to(dtype)
    value, slope = (x * slope) ** power, power * (x * slope) ** (power - 1) * slope
    for result, expected in ((out, value), (fn(x), value), (dx, slope)):
        torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-6)


def test_the_op_takes_its_documented_arguments(device):
    x, w, b = linear_operands(8, 16, 16, torch.float32, device)
    op = torch.ops.torch_ltmatmul.lt_linear
    expected = lt.linear(x, w, b, "silu", residual=x)
    assert_equal(op(x, w, b, "silu", x), expected)
    assert_equal(op(input=x, weight=w, bias=b, activation="silu", residual=x), expected)
    assert_equal(op(x, w), lt.linear(x, w))


@each_activation
def test_meta_tensors_give_shapes_and_dtypes(activation):
    x, w, b = linear_operands(6, 24, 10, torch.bfloat16, "meta")
    fn = partial(lt.linear, activation=activation)
    results = output_and_gradients(fn, (x.view(2, 3, 24), w, b), x.new_empty(2, 3, 10))
    assert [result.shape for result in results] == [(2, 3, 10), (2, 3, 24), (10, 24), (10,)]
    assert all(result.is_meta and result.dtype == torch.bfloat16 for result in results)
