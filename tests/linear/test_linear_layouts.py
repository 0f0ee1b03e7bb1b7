"""`linear` on operands and incoming gradients with any strides and alignment."""

import itertools
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.layouts import LAYOUTS, TRANSPOSES
from tests.support.oracle import DTYPES, assert_equal, check_linear, linear_operands, name_of, randn

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
OPERANDS = ("input", "weight", "bias", "residual", "grad")


def linear_with(layouts):
    """`lt.linear` with the named operands laid out anew. The reference keeps the plain ones."""

    def fn(input, weight, bias, activation, *, residual):
        operands = {"input": input, "weight": weight, "bias": bias, "residual": residual}
        for name, layout in layouts.items():
            if operands.get(name) is not None:
                operands[name] = layout(operands[name])
        out = lt.linear(**operands, activation=activation)
        if out.requires_grad and "grad" in layouts:
            out.register_hook(layouts["grad"])
        return out

    return fn


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_odd_operand_after_a_plain_call_of_the_same_shape(device, dtype, layout):
    x, w, b = linear_operands(32, 128, 64, dtype, device)
    x, r = x.view(4, 8, 128), randn(4, 8, 64, dtype=dtype, device=device)
    for activation, residual in (("none", r), ("gelu", r), ("relu", None)):
        check_linear(x, w, b, activation, residual)
        for operand in OPERANDS:
            fn = linear_with({operand: LAYOUTS[layout]})
            check_linear(x, w, b, activation, residual, fn=fn)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("route", ["padded", "unpadded"])
@pytest.mark.parametrize("shape", [(40, 64, 48), (37, 63, 45)], ids=name_of)
def test_all_operands_odd(device, dtype, layout, route, shape):
    x, w, b = linear_operands(*shape, dtype, device)
    r = randn(shape[0], shape[2], dtype=dtype, device=device)
    fn = linear_with(dict.fromkeys(OPERANDS, LAYOUTS[layout]))
    with lt.force_route(route):
        check_linear(x, w, b, "none", r, fn=fn)
        check_linear(x, w, b, "silu", r, fn=fn)
        check_linear(x, w, b, "relu", fn=fn, backward=False)
        with lt.force_route("bgradb"):
            check_linear(x, w, b, fn=fn)


@each_dtype
@pytest.mark.parametrize("route", ["bgradb", "column_sum"])
def test_every_combination_of_transposes(device, dtype, route):
    x, w, b = linear_operands(40, 64, 48, dtype, device)
    for layouts in itertools.product(TRANSPOSES.values(), repeat=3):
        fn = linear_with(dict(zip(("input", "weight", "grad"), layouts, strict=True)))
        with lt.force_route(route):
            check_linear(x, w, b, fn=fn)


@each_dtype
def test_bias_runs_along_the_rows_of_a_square_output(device, dtype):
    x, w, _ = linear_operands(8, 8, 8, dtype, device)
    b = torch.arange(8, device=device).to(dtype)
    for of_input, of_weight in itertools.product(TRANSPOSES.values(), repeat=2):
        assert_equal(lt.linear(of_input(torch.zeros_like(x)), of_weight(w), b), b.expand(8, 8))


@each_dtype
@pytest.mark.parametrize("activation", ["none", "gelu"])
def test_expanded_operands(device, dtype, activation):
    make = partial(randn, dtype=dtype, device=device)
    x, w, b = linear_operands(16, 32, 24, dtype, device)
    for shape in ((1, 32), (16, 1), (1, 1)):
        check_linear(make(*shape).expand(16, 32), w, b, activation)
    for shape in ((1, 32), (24, 1)):
        check_linear(x, make(*shape, scale=0.2).expand(24, 32), b, activation)
    check_linear(x.expand(3, 16, 32), w, b, activation)
    check_linear(x, w, make(1).expand(24), activation, make(16, 1).expand(16, 24))


def test_overlapping_rows(device):
    _, w, b = linear_operands(1, 32, 24, torch.float16, device)
    windows = randn(160, dtype=torch.float16, device=device).unfold(0, 32, 8)
    check_linear(windows, w, b)


@pytest.mark.parametrize("stride", [0, 1, 3, 2**33])
@pytest.mark.parametrize("shape", [(1, 32, 24), (16, 1, 24), (16, 32, 1)], ids=name_of)
def test_the_stride_of_a_dimension_of_one_means_nothing(device, stride, shape):
    def restride(tensor):
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        return tensor.as_strided(tensor.shape, [stride if n == 1 else old for n, old in pairs])

    x, w, b = linear_operands(*shape, torch.bfloat16, device)
    r = randn(shape[0], shape[2], dtype=torch.bfloat16, device=device)
    check_linear(x, w, b, "none", r, fn=linear_with(dict.fromkeys(OPERANDS, restride)))


@each_dtype
@pytest.mark.parametrize("activation", ["none", "silu"])
@pytest.mark.parametrize("route", ["bgradb", "column_sum"])
def test_gradients_as_sums_and_cat_deliver_them(device, dtype, activation, route):
    make = partial(randn, dtype=dtype, device=device)
    x, w, b = linear_operands(32, 64, 24, dtype, device)
    expanded = [make(*shape).expand(32, 24) for shape in ((1, 1), (32, 1), (1, 24))]
    for grad in (*expanded, make(32, 3 + 24 + 2)[:, 3:-2], make(5 + 32, 24)[5:]):
        with lt.force_route(route):
            check_linear(x, w, b, activation, grad=grad)


def test_lazily_negated_operands(device):
    def negated_view(tensor):
        return torch._neg_view(-tensor)

    x, w, b = linear_operands(16, 32, 32, torch.float32, device)
    for operand in OPERANDS:
        check_linear(x, w, b, "silu", x, fn=linear_with({operand: negated_view}))
