"""The route for a GEMM with one small size."""

import itertools
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.hopper import on_hopper, routes_in
from tests.support.layouts import LAYOUTS
from tests.support.oracle import (
    HALF_DTYPES,
    assert_equal,
    check_linear,
    integers,
    linear_operands,
    name_of,
    output_and_gradients,
    randn,
    stock_linear,
    to_float64,
)

pytestmark = pytest.mark.gpu

each_dtype = pytest.mark.parametrize("dtype", [*HALF_DTYPES, torch.float32], ids=name_of)


def routes_of_training(shape, dtype=torch.bfloat16):
    grad = randn(shape[0], shape[2], dtype=dtype, device="cuda")
    return routes_in(output_and_gradients, lt.linear, linear_operands(*shape, dtype, "cuda"), grad)


def assert_rounded_once(operands, grad):
    actual = output_and_gradients(lt.linear, operands, grad)
    exact = output_and_gradients(stock_linear, to_float64(*operands), grad.double())
    for result, value in zip(actual, exact, strict=True):
        assert_equal(result, value.to(result.dtype))


@each_dtype
@pytest.mark.parametrize("n", range(1, 8))
def test_whole_numbers_are_exact_at_every_edge(dtype, n):
    """The sizes reach each number of threads for a row, and sums in one slab and in several."""
    make = partial(integers, dtype=dtype, device="cuda")
    sizes = [*itertools.product((1, 5, 37, 513), (8, 40, 264, 520, 4104)), (70001, 264)]
    with lt.force_route("narrow"):
        for m, k in sizes:
            assert routes_of_training((m, k, n), dtype) == ["narrow"] * 3
            assert_rounded_once((make(m, k), make(n, k), make(n)), make(m, n))


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
@pytest.mark.parametrize("few", [1, 8, 9, 16, 17, 32])
def test_a_16_bit_forward_takes_up_to_32_outputs_or_tokens(dtype, few):
    """The sizes reach each number of warps for a row, and blocks of one tile and of two."""
    make = partial(integers, dtype=dtype, device="cuda")
    sizes = [*itertools.product((33, 1001, 2203), (8, 136, 264, 520, 4104)), (70001, 264)]
    for many, k in sizes:
        for m, n in (many, few), (few, many):
            x, w, b = make(m, k), make(n, k), make(n)
            with lt.force_route("narrow"):
                assert routes_in(lt.linear, x, w, b) == ["narrow"]
                actual, bare = lt.linear(x, w, b), lt.linear(x, w)
            assert_equal(actual, stock_linear(*to_float64(x, w, b)).to(dtype))
            assert_equal(bare, stock_linear(*to_float64(x, w)).to(dtype))


@pytest.mark.parametrize(("m", "n"), [(301, 19), (19, 301)])
def test_a_float32_output_is_not_rounded(m, n):
    make = partial(integers, dtype=torch.bfloat16, device="cuda", bound=9)
    x, w = make(m, 520), make(n, 520)
    multiply = partial(lt.matmul_epilogue, x, w.T, out_dtype=torch.float32)
    with lt.force_route("narrow"):
        assert routes_in(multiply) == ["narrow"]
        assert_equal(multiply().out, (x.double() @ w.double().T).float())


def test_more_than_32_or_float32_operands_are_left_to_the_library():
    with lt.force_route("narrow"):
        assert "narrow" not in routes_of_training((33, 64, 33))
        assert "narrow" not in routes_of_training((33, 64, 9), torch.float32)


@each_dtype
@pytest.mark.parametrize("m", [1, 3, 7])
def test_a_few_tokens_can_be_the_narrow_size_of_the_gradients(dtype, m):
    make = partial(integers, dtype=dtype, device="cuda")
    with lt.force_route("narrow", "column_sum"):
        assert routes_of_training((m, 136, 1032), dtype)[1:] == ["narrow"] * 2
        assert_rounded_once((make(m, 136), make(1032, 136), make(1032)), make(m, 1032))


@each_dtype
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("m", "n"), [(600, 3), (600, 21), (2, 601)])
def test_it_is_accurate_in_every_layout(dtype, layout, m, n):
    x, w, b = linear_operands(m, 264, n, dtype, "cuda")
    grad = randn(m, n, dtype=dtype, device="cuda")
    with lt.force_route("narrow"):
        check_linear(layout(x), w, b, "silu")
        check_linear(x, layout(w), b)
        check_linear(x, w, grad=layout(grad))


@pytest.mark.parametrize("n", [2, 3, 41])
def test_a_nan_stays_in_its_row_and_its_output(n):
    x, w, b = linear_operands(9, 64, n, torch.bfloat16, "cuda")
    x[-1, 5] = w[-1, 7] = torch.nan
    with lt.force_route("narrow"):
        assert_equal(lt.linear(x, w, b).isnan(), stock_linear(x, w, b).isnan())


@pytest.mark.parametrize("m", [100, 3000])
def test_a_float32_weights_gradient_is_not_rounded_under_autocast(m):
    make = partial(integers, dtype=torch.float32, device="cuda", bound=9)
    x, w, grad = make(m, 72), make(3, 72).requires_grad_(), make(m, 3)
    with lt.force_route("narrow"), torch.autocast("cuda", torch.bfloat16):
        out = lt.linear(x, w)
    assert routes_in(out.backward, grad.bfloat16()) == ["narrow"]
    assert_equal(w.grad, (grad.double().T @ x.double()).float())


def test_it_yields_to_batch_invariance():
    with lt.force_route("narrow"), lt.batch_invariant():
        assert "narrow" not in routes_of_training((100, 64, 2))


def test_explain_still_shows_that_operands_were_dequantized():
    input, weight, _ = linear_operands(100, 64, 2, torch.bfloat16, "cuda")
    with lt.force_route("narrow", "dequantized"):
        assert routes_in(lt.linear_fp8, input, weight) == ["dequantized"]


class TestOnHopper:
    pytestmark = on_hopper

    def test_a_head_takes_it_and_a_few_tokens_do_not(self):
        assert routes_of_training((1188, 5120, 1)) == ["narrow"] * 3
        assert "narrow" not in routes_of_training((1188, 5120, 8))
        assert "narrow" not in routes_of_training((3, 1024, 1024))

    def test_two_tokens_take_it_where_the_outputs_are_unaligned(self):
        assert routes_of_training((2, 256, 5001)) == ["narrow"] * 3

    @pytest.mark.parametrize("shape", [(8192, 4096, 4), (600, 264, 30), (24, 512, 20001)], ids=str)
    def test_its_forward_serves_more_layers_than_its_gradients(self, shape):
        forward, *gradients = routes_of_training(shape)
        assert forward == "narrow"
        assert "narrow" not in gradients

    @pytest.mark.parametrize(
        "shape", [(1, 8192, 4), (600, 64, 10), (24, 512, 20002), (20001, 512, 21)], ids=str
    )
    def test_these_forwards_are_left_to_the_library(self, shape):
        assert routes_of_training(shape)[0] != "narrow"

    @pytest.mark.parametrize("shape", [(1, 1024, 4), (1, 16384, 1), (1, 4096, 2049)], ids=str)
    def test_one_token_takes_it_unless_a_few_outputs_have_a_long_sum(self, shape):
        assert routes_of_training(shape)[0] == "narrow"
