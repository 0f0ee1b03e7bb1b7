"""Problems for which some of cuBLASLt's algorithms give wrong answers."""

import itertools
import math
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.layouts import TRANSPOSES
from tests.support.oracle import (
    ACTIVATIONS,
    DTYPES,
    HALF_DTYPES,
    check_exact,
    integers,
    linear_operands,
    name_of,
    offset_copy,
    output_and_gradients,
    randn,
    stock_linear,
)

# With 8 more than a multiple of 64, some splits of the sum drop its last 8 terms.
LONG_SUMS = range(1032, 18000, 64)

NAN_SHAPES = [
    (512, 63, 256),
    (8, 63, 256),
    (512, 64, 256),
    (8, 64, 255),
    (1, 64, 256),
    (8, 4096, 8),
]
ROUTES = [(), ("fused", "unpadded"), ("fused", "padded"), ("unfused",)]


def ones_in_last_columns(rows, columns, dtype):
    x = torch.zeros(rows, columns, dtype=dtype, device="cuda")
    x[:, -8:] = 1
    return x


def lengths_without_all_eights(fn):
    right = torch.stack([(fn(length) == 8).all() for length in LONG_SUMS]).tolist()
    return [length for length, is_right in zip(LONG_SUMS, right, strict=True) if not is_right]


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 256, 768])
@pytest.mark.parametrize("of_input", TRANSPOSES)
@pytest.mark.parametrize("of_weight", TRANSPOSES)
def test_the_end_of_a_long_sum_is_not_dropped(size, of_input, of_weight):
    def product(k):
        x = ones_in_last_columns(size, k, torch.bfloat16)
        return lt.linear(TRANSPOSES[of_input](x), TRANSPOSES[of_weight](torch.ones_like(x)))

    assert lengths_without_all_eights(product) == []


@pytest.mark.gpu
@pytest.mark.parametrize("size", [64, 256, 768])
@pytest.mark.parametrize("route", ["bgradb", "column_sum"])
def test_the_last_tokens_reach_the_weight_and_bias_gradients(size, route):
    w = torch.zeros(size, size, dtype=torch.bfloat16, device="cuda")

    def gradients(m):
        grad = ones_in_last_columns(size, m, torch.bfloat16).t().contiguous()
        fn = partial(lt.linear, torch.ones_like(grad))
        _, dw, db = output_and_gradients(fn, (w, w[0]), grad)
        return torch.cat([dw.flatten(), db])

    with lt.force_route(route):
        assert lengths_without_all_eights(gradients) == []


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", ["none", "relu", "relu_aux", "bgrada"])
def test_matmul_epilogue_keeps_the_end_of_a_long_sum(epilogue):
    def product(k):
        a = ones_in_last_columns(64, k, torch.float16)
        return lt.matmul_epilogue(a, a.new_ones(k, 64), epilogue).out

    assert lengths_without_all_eights(product) == []


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
def test_a_plan_that_is_used_often_keeps_the_end_of_a_long_sum(dtype):
    x = ones_in_last_columns(64, 11528, dtype)
    ones = torch.ones_like(x)
    grad, tokens = x.t().contiguous(), ones.t().contiguous()
    w = x.new_zeros(64, 64, requires_grad=True)
    out = lt.linear(tokens, w)
    results = [lt.linear(x, ones) for _ in range(300)]
    results += [torch.autograd.grad(out, w, grad, retain_graph=True)[0] for _ in range(300)]
    assert torch.stack(results).unique().tolist() == [8]


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("length", [4099, 11528])
@pytest.mark.parametrize("position", [0, 1, 2], ids=["m", "k", "n"])
def test_long_sums_of_whole_numbers_are_exact(device, dtype, length, position):
    def sparse(*shape):  # sparse enough for the sums to stay below 256, where bfloat16 has gaps
        make = partial(integers, *shape, dtype=dtype, device=device, bound=1)
        return make() * make() * make() * make()

    m, k, n = (length if i == position else 16 for i in range(3))
    check_exact(lt.linear, stock_linear, sparse(m, k), sparse(n, k), sparse(n), grad=sparse(m, n))


@pytest.fixture(params=[*DTYPES, "tf32"], ids=name_of)
def dtype_or_tf32(request):
    torch.backends.cuda.matmul.allow_tf32 = request.param == "tf32"
    return torch.float32 if request.param == "tf32" else request.param


def operands_with_nan(dtype, device):
    """Operands of several shapes and alignments, with one NaN in the last row of the input."""
    for shape in NAN_SHAPES if device == "cuda" else NAN_SHAPES[1:2]:
        x, w, b = linear_operands(*shape, dtype, device)
        x[-1, 5] = math.nan
        yield x, w, b
        yield offset_copy(x, 1), offset_copy(w, 2), b
        yield TRANSPOSES["column_major"](x), TRANSPOSES["column_major"](w), b


def only_the_last_row_is_nan(out):
    return bool(out[-1].isnan().all() & out[:-1].isfinite().all())


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("routes", ROUTES, ids=lambda routes: "-".join(routes) or "default")
def test_a_nan_in_the_input_stays_visible(device, dtype_or_tf32, activation, routes):
    for x, w, b in operands_with_nan(dtype_or_tf32, device):
        for bias, training in itertools.product((None, b), (False, True)):
            call = partial(lt.linear, x, w.detach().requires_grad_(training), bias, activation)
            with lt.force_route(*routes):
                assert only_the_last_row_is_nan(call()), lt.explain(call)


@pytest.mark.parametrize(
    "epilogue", ["relu", "relu_bias", "relu_aux", "relu_aux_bias", "gelu_bias"]
)
@pytest.mark.parametrize("route", ["padded", "unpadded"])
def test_a_nan_stays_visible_in_matmul_epilogue(device, dtype_or_tf32, epilogue, route):
    for x, w, b in operands_with_nan(dtype_or_tf32, device):
        bias = b if epilogue.endswith("bias") else None
        call = partial(lt.matmul_epilogue, x, w.t(), epilogue, bias=bias)
        with lt.force_route(route):
            assert only_the_last_row_is_nan(call().out), lt.explain(call)


@pytest.mark.gpu
def test_a_nan_stays_visible_in_a_plan_that_is_used_often(dtype_or_tf32):
    for m, k in itertools.product((5, 300), (63, 64)):
        x, w, b = linear_operands(m, k, 256, dtype_or_tf32, "cuda")
        x[-1, 5] = math.nan
        with lt.force_route("fused", "unpadded"):
            for _ in range(300):
                out = lt.linear(x, w, b, "relu")
        assert only_the_last_row_is_nan(out), (m, k)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("k", [63, 64])
def test_a_bias_that_is_not_finite_stays_visible(device, dtype_or_tf32, activation, value, k):
    x, w, b = linear_operands(32, k, 48, dtype_or_tf32, device)
    b[-1] = value
    with lt.force_route("fused"):
        out = lt.linear(x, w, b, activation)
    assert not out[:, -1].isfinite().any()
    assert out[:, :-1].isfinite().all()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("route", ["bgradb", "column_sum"])
def test_a_gradient_that_is_not_finite_reaches_every_operand(device, activation, value, route):
    x, w, b = linear_operands(32, 63, 48, torch.float16, device)
    b[7] = 8  # so that ReLU lets this column through
    grad = randn(32, 48, dtype=torch.float16, device=device)
    grad[3, 7] = value
    with lt.force_route(route):
        _, *grads = output_and_gradients(partial(lt.linear, activation=activation), (x, w, b), grad)
    for result, row in zip(grads, (3, 7, 7), strict=True):
        assert not result[row].isfinite().any()
        assert result.index_fill(0, torch.tensor(row, device=device), 0).isfinite().all()
