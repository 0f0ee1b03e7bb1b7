"""The route that widens FP8 weights inside our Hopper GEMM."""

import json
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support import lora
from tests.support.fp8 import BF16, E4M3, FP32, SCALINGS, check_linear, real, spread
from tests.support.hopper import (
    assert_chain_is_ordered,
    carved_out,
    count_changed_repeats,
    on_hopper,
    routes_in,
)
from tests.support.layouts import LAYOUTS
from tests.support.oracle import (
    HALF_DTYPES,
    assert_accurate,
    assert_equal,
    integers,
    linear_operands,
    name_of,
    randn,
    stock_linear,
)
from torch_ltmatmul._library import ops
from torch_ltmatmul.testing import unmeasured_gpu

pytestmark = on_hopper

each_half = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
each_stored = pytest.mark.parametrize("stored", SCALINGS)


@pytest.fixture
def forced():
    with lt.force_route("widened"):
        yield


def frozen(m, k, n, stored, dtype=BF16):
    """Rows and columns differ in size, so that a scale from the wrong place shows."""
    input, weight, bias = linear_operands(m, k, n, dtype, "cuda")
    weight *= (torch.rand(n, 1, device="cuda") + 0.5) * (torch.rand(k, device="cuda") + 0.5)
    data, scale = lt.quantize(weight, stored)
    return {"input": input, "weight": data, "bias": bias, "weight_scale": scale}


def weight_only(operands):
    return lt.linear_fp8(**operands, scaling="weight_only")


def passed_back(grad, operands, addend=None):
    return ops._weight_only_backward(grad, operands["weight"], operands["weight_scale"], addend, 0)


def whole_weight(n, k, stored):
    """With scales that are powers of two. Also gives the real values."""
    weight = integers(n, k, dtype=FP32, device="cuda")
    shape = {"tensor": (1,), "row": (n, 1), "block": (-(-n // 128), -(-k // 128))}[stored]
    scale = 2 ** integers(*shape, dtype=FP32, device="cuda")
    exact = weight.double() * spread(scale, weight.shape)
    return {"weight": weight.to(E4M3), "weight_scale": scale}, exact


@each_stored
@each_half
@pytest.mark.parametrize(
    ("route", "m"),
    [("widened", m) for m in (1, 16, 17, 33, 64, 65, 129, 200, 256, 701)]
    + [("weight_only", m) for m in (3, 21)],
)
def test_whole_numbers_are_exact_at_every_edge(route, stored, dtype, m):
    """The widths and lengths reach every split of the sum, here and in the other kernel."""
    lengths = [(k, 136) for k in (16, 144, 528, 784, 1040, 1296, 1552, 1808, 4240, 35088)]
    widths = [(272, 2), (272, 127), (1040, 4098), (1040, 4096), (4240, 8200), (4240, 17160)]
    for k, n in lengths + widths:
        make = partial(integers, dtype=dtype, device="cuda")
        operands, weight = whole_weight(n, k, stored)
        operands |= {"input": make(m, k, bound=1), "bias": make(n)}
        exact = operands["input"].double() @ weight.T + operands["bias"]
        with lt.force_route(route):
            assert routes_in(weight_only, operands) == [route]
            assert_equal(weight_only(operands), exact.to(dtype))


@each_stored
@each_half
@pytest.mark.parametrize("m", [1, 17, 33, 65, 129, 200, 256, 701])
def test_whole_gradients_are_exact_at_every_edge(forced, stored, dtype, m):
    lengths = [(n, 144) for n in (8, 136, 520, 1304, 4232, 35080)]
    for n, k in [*lengths, (264, 16), (1040, 4096), (4232, 8208), (1032, 17168)]:
        make = partial(integers, dtype=dtype, device="cuda")
        operands, weight = whole_weight(n, k, stored)
        grad, addend = make(m, n, bound=1), make(m, k)
        exact = grad.double() @ weight
        assert routes_in(passed_back, grad, operands) == ["widened"]
        assert_equal(passed_back(grad, operands), exact.to(dtype))
        assert_equal(passed_back(grad, operands, addend), (exact + addend).to(dtype))


@each_stored
@each_half
def test_a_gradient_meets_the_weights_of_a_dequantised_copy(forced, stored, dtype):
    operands = frozen(1, 272, 392, stored, dtype)
    copy = lt.dequantize(operands["weight"], operands["weight_scale"], dtype)
    assert_equal(passed_back(torch.eye(392, dtype=dtype, device="cuda"), operands), copy)


@each_stored
def test_a_gradient_and_its_addend_may_have_any_layout(forced, stored):
    operands = frozen(70, 272, 144, stored)
    grad, addend = randn(70, 144, dtype=BF16, device="cuda"), operands["input"]
    expected = passed_back(grad, operands, addend)
    for layout in LAYOUTS.values():
        assert_equal(passed_back(layout(grad), operands, layout(addend)), expected)


@pytest.mark.parametrize("scaling", ["row", "block", "weight_only"])
def test_it_is_the_default_for_an_input_gradient_and_follows_its_forward(scaling):
    operands = frozen(300, 2048, 2048, "block" if scaling == "block" else "row")
    check_linear(operands, scaling, exact_input=scaling == "weight_only")
    operands["input"].requires_grad_()
    for setting, route in (
        (nullcontext, "widened"),
        (lt.batch_invariant, "plain"),
        (partial(lt.force_route, "dequantized"), "plain"),
    ):
        with setting():
            out = lt.linear_fp8(**operands, scaling=scaling)
        assert routes_in(out.backward, out.detach()) == [route]


def test_the_gradient_of_many_tokens_takes_a_copy():
    operands, grad = frozen(1, 2048, 2048, "row"), randn(513, 2048, dtype=BF16, device="cuda")
    assert routes_in(passed_back, grad[:512], operands) == ["widened"]
    assert routes_in(passed_back, grad, operands) == ["plain"]


def test_an_addend_must_be_like_the_result(forced):
    operands, grad = frozen(5, 64, 48, "row"), randn(5, 48, dtype=BF16, device="cuda")
    for addend in (operands["input"][0], operands["input"].float()):
        with pytest.raises(RuntimeError, match=r"addend must be like bfloat16 \[5, 64\]"):
            passed_back(grad, operands, addend)


def test_an_adapted_block_passes_its_gradient_through_frozen_weights(forced):
    case = lora.make_case("gated_mlp", "cuda", k=144, hidden=272).frozen("weight_only")
    gemms = lt.explain(lora.results, lora.Case.ours, case)
    assert [gemm.route for gemm in gemms if gemm.op == "grad_input"].count("widened") == 3
    lora.check_case(case)


def test_a_gradient_of_unaligned_rows_takes_a_copy(forced):
    grad = randn(5, 44, dtype=BF16, device="cuda")
    assert "widened" not in routes_in(passed_back, grad, frozen(5, 64, 44, "row"))


@each_stored
def test_a_last_wave_with_a_launch_of_its_own(forced, stored):
    """On 132 multiprocessors, 33 of the weight's 49 tiles fill one wave."""
    operands = frozen(1000, 4096, 6150, stored)
    input, bias = operands["input"], operands["bias"]
    weight = real(operands["weight"], operands["weight_scale"]).cuda()
    stock = stock_linear(input, weight.to(BF16), bias)
    exact = stock_linear(input.double(), weight, bias.double())
    assert_accurate(weight_only(operands), stock, exact, terms=4096)


@each_stored
@each_half
@pytest.mark.parametrize("m", [5, 100, 300])
def test_it_is_as_accurate_as_a_dequantised_copy(forced, stored, dtype, m):
    operands = frozen(m, 2064, 456, stored, dtype)
    input, bias = operands["input"], operands["bias"]
    weight = real(operands["weight"], operands["weight_scale"]).cuda()
    stock = stock_linear(input, weight.to(dtype), bias)
    exact = stock_linear(input.double(), weight, bias.double())
    assert_accurate(weight_only(operands), stock, exact, terms=2064)


@each_stored
def test_forcing_it_spares_the_cast_of_the_input(forced, stored):
    operands = frozen(300, 272, 136, stored)
    operands["input"] = operands["input"].view(3, 100, 272)
    operands["residual"] = torch.randn(3, 100, 136, dtype=BF16, device="cuda")
    assert routes_in(check_linear, operands, stored, "silu", exact_input=True)[0] == "widened"


@each_half
@pytest.mark.parametrize("scale_shape", [(256, 1), (2, 2)], ids=["row", "block"])
def test_every_fp8_value_is_read_exactly_and_nan_stays_visible(forced, dtype, scale_shape):
    codes = torch.arange(256, dtype=torch.uint8, device="cuda")
    operands = {
        "input": torch.ones(3, 256, dtype=dtype, device="cuda"),
        "weight": codes.diag().view(E4M3),
        "weight_scale": torch.ones(scale_shape, device="cuda"),
    }
    expected = codes.view(E4M3).to(dtype).expand(3, 256)
    torch.testing.assert_close(weight_only(operands), expected, rtol=0, atol=0, equal_nan=True)


@each_stored
@pytest.mark.parametrize("name", ["input", "weight", "weight_scale", "bias"])
def test_layouts(forced, stored, name):
    operands = frozen(70, 272, 144, stored)
    expected = weight_only(operands)
    grad_input = passed_back(expected, operands)
    for label, layout in LAYOUTS.items():
        laid_out = operands | {name: layout(operands[name])}
        if name != "weight" or label == "rows_longer_by_64":
            assert routes_in(weight_only, laid_out) == ["widened"], label
            assert_equal(weight_only(laid_out), expected)
            assert_equal(passed_back(expected, laid_out), grad_input)
        else:
            check_linear(laid_out, "weight_only", backward=False)


@pytest.mark.parametrize(("m", "k", "dtype"), [(4, 72, BF16), (4, 64, FP32), (0, 64, BF16)])
def test_other_sizes_and_types_take_another_route(forced, m, k, dtype):
    assert "widened" not in routes_in(weight_only, frozen(m, k, 48, "row", dtype))


@pytest.mark.parametrize("scaling", ["row", "block", "weight_only"])
def test_it_is_the_default_for_a_serving_batch_on_a_measured_gpu(scaling):
    operands = frozen(64, 4096, 4096, "block" if scaling == "block" else "row")
    layer = partial(lt.linear_fp8, **operands, scaling=scaling)
    assert routes_in(layer) == ["widened"]
    check_linear(operands, scaling, exact_input=True, backward=False)
    for setting in (unmeasured_gpu, lt.batch_invariant, partial(lt.force_route, "dequantized")):
        with setting():
            assert "widened" not in routes_in(layer)


@pytest.mark.parametrize("route", ["widened", "weight_only"])
def test_the_step_is_tuned_and_follows_a_plan_file(request, tmp_path, route):
    request.addfinalizer(lt.cache_clear)
    lt.cache_clear()
    operands, path = frozen(24, 512, 256, "row"), tmp_path / "plans.json"
    with lt.autotune(progress=False):
        weight_only(operands)
    lt.save_plans(path)
    document = json.loads(path.read_text())
    document["steps"] = [entry | {"route": route} for entry in document["steps"]]
    path.write_text(json.dumps(document))
    lt.load_plans(path)
    assert routes_in(weight_only, operands) == [route]


@each_stored
def test_without_a_split_a_row_has_the_same_bits_in_any_batch(forced, stored):
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    operands = frozen(1100, 4240, 2184, stored)
    whole = weight_only(operands)
    for m in (1, 30, 100, 300):
        assert_equal(weight_only(operands | {"input": operands["input"][-m:]}), whole[-m:])


def test_a_graph_reads_new_values_and_a_carve_out_keeps_the_bits(forced):
    operands, graph = frozen(40, 2064, 520, "block"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = weight_only(operands)
    for name, tensor in frozen(40, 2064, 520, "block").items():
        operands[name].copy_(tensor)
    graph.replay()
    with carved_out(100):
        assert_equal(out, weight_only(operands))


@pytest.mark.parametrize(("route", "m"), [("weight_only", 8), ("widened", 40), ("widened", 200)])
@pytest.mark.parametrize("stored", ["row", "block"])
def test_a_kernel_that_starts_early_waits_for_its_operands(route, m, stored):
    weight = torch.randn(2048, 2048, dtype=BF16, device="cuda") / 45
    data, scale = lt.quantize(weight, stored)

    def step(input):
        yield (out := weight_only({"input": input, "weight": data, "weight_scale": scale}))
        yield (out := passed_back(out, {"weight": data, "weight_scale": scale}, out))
        yield lt.linear_fp8(out, weight, scaling="weight_only")  # it first casts the weight

    with lt.force_route(route):
        assert_chain_is_ordered(step, torch.randn(m, 2048, dtype=BF16, device="cuda"))


def test_more_than_two_billion_elements(forced):
    operands = frozen(524304, 16, 4096, "row")
    last = weight_only(operands)[-3:].clone()
    torch.cuda.empty_cache()
    assert_equal(last, weight_only(operands | {"input": operands["input"][-3:]}))


@pytest.mark.parametrize(
    ("m", "n"), [(3, 2184), (64, 2184), (100, 2184), (200, 8200), (400, 2184), (1000, 6150)]
)
@pytest.mark.parametrize("stored", ["row", "block"])
def test_repeats_under_load_have_the_same_bits(forced, stored, m, n):
    operands, back = frozen(m, 4240, n, stored), frozen(m, n // 16 * 16, 4240, stored)

    def both():
        return weight_only(operands), passed_back(operands["input"], back, back["input"])

    assert count_changed_repeats(both, 2500) == 0
