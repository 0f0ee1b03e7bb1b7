"""`linear_fp8` on weights that are FP8 already, and on inputs that stay in 16 bits."""

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import (
    BF16,
    E4M3,
    FLOATS,
    FP16,
    FP32,
    SCALINGS,
    assert_near,
    assert_ran_in_fp8,
    check_linear,
    each_recipe,
    each_scaling,
    needs_hopper,
    random_linear,
    real,
    run,
    with_fp8,
)
from tests.support.layouts import LAYOUTS
from tests.support.oracle import ACTIVATIONS, HALF_DTYPES, assert_equal, name_of, randn

# The most rows that meet the weight unquantised in our own kernel.
DECODE_ROWS = {"tensor": 32, "row": 32, "block": 32, "weight_only": 64}

each_decode_scaling = pytest.mark.parametrize("scaling", DECODE_ROWS)
each_half = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)


def frozen_linear(m, k, n, dtype, device, scaling):
    """The rows of the weight differ in size, so that a scale from the wrong row shows."""
    operands = random_linear(m, k, n, dtype, device)
    operands["weight"] *= torch.rand(n, 1, device=device) + 0.5
    return with_fp8(operands, "weight", scaling)


def check_decode(operands, scaling, activation="none", **options):
    """On the CPU, only `weight_only` leaves the input as it is."""
    exact_input = operands["input"].is_cuda
    return check_linear(operands, scaling, activation, exact_input=exact_input, **options)


def routes_of(operands, scaling):
    gemms = lt.explain(lt.linear_fp8, **operands, scaling=scaling)
    return [gemm.route.removesuffix("+padded") for gemm in gemms]


@each_recipe
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("shape", [(80, 272, 160), (67, 259, 141)], ids=name_of)
def test_gradients_pass_a_frozen_weight_unquantised(device, scaling, dtype, shape):
    operands = frozen_linear(*shape, dtype, device, scaling)
    assert check_linear(operands, scaling).keys() == {"out", "input", "bias"}
    operands["residual"] = randn(shape[0], shape[2], dtype=dtype, device=device)
    check_linear(operands, scaling, "silu")


@each_recipe
@pytest.mark.parametrize("weight_scaling", SCALINGS)
def test_the_input_and_the_weight_may_be_scaled_differently(device, scaling, weight_scaling):
    for shape in ((80, 272, 160), (67, 259, 141)):
        check_linear(frozen_linear(*shape, BF16, device, weight_scaling), scaling, "relu")


@each_scaling
@pytest.mark.parametrize("m", [1, 80])
def test_a_static_input_scale_holds_at_every_size(device, scaling, m):
    operands = frozen_linear(m, 272, 160, BF16, device, scaling)
    operands["input_scale"] = torch.tensor([1.5 / 448], device=device)
    check_linear(operands, scaling, backward=False)


@each_scaling
@pytest.mark.parametrize("input_scaling", SCALINGS)
@pytest.mark.parametrize("m", [1, 131])
def test_both_operands_in_fp8(device, scaling, input_scaling, m):
    operands = frozen_linear(m, 259, 141, BF16, device, scaling) | {"bias": None}
    operands = with_fp8(operands, "input", input_scaling)
    check_linear(operands, scaling, backward=False)
    check_linear(operands, scaling, backward=False, out_dtype=FP32)


@each_scaling
def test_quantising_beforehand_changes_nothing(device, scaling):
    input, weight, bias = random_linear(80, 272, 160, BF16, device).values()
    data, scale = lt.quantize(weight, scaling)
    frozen = lt.linear_fp8(input, data, bias, weight_scale=scale, scaling=scaling)
    assert_equal(frozen, lt.linear_fp8(input, weight, bias, scaling=scaling))


@each_decode_scaling
@each_half
def test_decode_at_each_number_of_rows(device, scaling, dtype):
    operands = frozen_linear(64, 272, 72, dtype, device, scaling)
    for m in (1, 2, 7, 8, 9, 16, 17, 24, 25, 31, 32, 33, 48, 49, 63, 64):
        if m <= DECODE_ROWS[scaling]:
            check_decode(operands | {"input": operands["input"][:m]}, scaling, backward=False)


@pytest.mark.parametrize("stored", ["row", "block"])
@pytest.mark.parametrize("m", [3, 40])
def test_decode_at_each_length_and_width(device, m, stored):
    lengths = [(k, 40) for k in (16, 32, 48, 64, 112, 128, 144, 496, 512, 1040, 4112)]
    widths = [(80, n) for n in (1, 7, 8, 15, 16, 17, 33, 127, 129, 4099)]
    for k, n in lengths + widths:
        operands = frozen_linear(m, k, n, FP16, device, stored)
        check_decode(operands, "weight_only", backward=False)


@each_decode_scaling
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_decode_with_an_activation_a_residual_and_gradients(device, scaling, activation):
    operands = frozen_linear(6, 144, 75, BF16, device, scaling)
    operands["input"] = operands["input"].view(2, 3, 144)
    check_decode(operands | {"bias": None}, scaling, activation, backward=False)
    operands["residual"] = randn(2, 3, 75, dtype=BF16, device=device)
    check_decode(operands, scaling, activation)


@each_half
def test_decode_reads_every_fp8_value_exactly(device, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    codes[codes & 127 == 127] = 0  # NaN
    weight, scale = codes.view(E4M3).view(16, 16).to(device), torch.ones(16, 1, device=device)
    identity = torch.eye(16, dtype=dtype, device=device)
    out = lt.linear_fp8(identity, weight, weight_scale=scale, scaling="weight_only")
    assert_equal(out.cpu(), real(weight, scale).T.to(dtype))


@each_decode_scaling
@each_half
@pytest.mark.parametrize("m", [4, 80])
def test_a_nan_in_the_weight_stays_visible(device, scaling, dtype, m):
    operands = frozen_linear(m, 48, 32, dtype, device, scaling)
    operands["weight"].view(torch.uint8)[5, 40] = 127
    out = lt.linear_fp8(**operands, scaling=scaling)
    assert_equal(out.isnan().cpu(), (torch.arange(32) == 5).expand(m, 32))


@pytest.mark.parametrize(("dtype", "size"), [(BF16, 2.0**100), (BF16, 2.0**-100), (FP16, 2.0**12)])
@pytest.mark.parametrize("m", [4, 80])
def test_weight_only_keeps_the_range_of_its_input(device, dtype, size, m):
    operands = frozen_linear(m, 272, 48, dtype, device, "row") | {"bias": None}
    check_linear(operands | {"input": operands["input"] * size}, "weight_only", backward=False)


@each_recipe
@pytest.mark.parametrize("m", [5, 80])
@pytest.mark.parametrize("name", ["input", "weight", "weight_scale", "bias"])
def test_layouts(device, scaling, m, name):
    """A layout may decide whether the input is quantised, so it is one that survives that."""
    operands = frozen_linear(m, 272, 144, BF16, device, scaling)
    operands["input"] = operands["input"].sign()
    exact = run(lt.linear_fp8, operands, scaling=scaling)["out"]
    check_linear(operands, scaling, backward=False)
    for label, layout in LAYOUTS.items():
        out = lt.linear_fp8(**operands | {name: layout(operands[name])}, scaling=scaling)
        assert_near(out, exact, torch.finfo(BF16).eps, what=label)


@each_scaling
@pytest.mark.parametrize(("m", "k", "dtype"), [(33, 64, BF16), (4, 72, BF16), (4, 64, FP32)])
def test_past_the_limits_of_decode_the_input_is_quantised(device, scaling, m, k, dtype):
    check_linear(frozen_linear(m, k, 48, dtype, device, scaling), scaling)


@pytest.mark.parametrize(("m", "k", "dtype"), [(65, 64, BF16), (4, 72, BF16), (4, 64, FP32)])
def test_past_the_limits_of_decode_weight_only_dequantises(device, m, k, dtype):
    operands = frozen_linear(m, k, 48, dtype, device, "row")
    check_linear(operands, "weight_only")
    assert "weight_only" not in routes_of(operands, "weight_only")


@pytest.mark.gpu
@needs_hopper
@each_decode_scaling
def test_our_kernel_runs_up_to_its_limit(scaling):
    limit = DECODE_ROWS[scaling]
    for m in (1, limit):
        operands = frozen_linear(m, 272, 75, BF16, "cuda", scaling)
        assert routes_of(operands, scaling) == ["weight_only"]
    operands = frozen_linear(limit + 1, 272, 75, BF16, "cuda", scaling)
    assert "weight_only" not in routes_of(operands, scaling)


@pytest.mark.gpu
@each_decode_scaling
def test_our_kernel_can_be_forced_past_its_limit(scaling):
    operands = frozen_linear(203, 272, 75, BF16, "cuda", scaling)
    with lt.force_route("weight_only"):
        assert routes_of(operands, scaling) == ["weight_only"]
        check_decode(operands, scaling, "silu")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("k", "dtype", "scales"), [(72, BF16, 1), (64, FP32, 1), (256, BF16, 2)], ids=name_of
)
def test_our_kernel_is_not_forced_on_operands_that_it_cannot_read(k, dtype, scales):
    operands = frozen_linear(4, k, 48, dtype, "cuda", "row")
    operands["weight_scale"] = operands["weight_scale"].repeat(1, scales)
    with lt.force_route("weight_only"):
        assert "weight_only" not in routes_of(operands, "weight_only")
        check_linear(operands, "weight_only")


@pytest.mark.gpu
@each_decode_scaling
def test_the_later_of_weight_only_and_dequantized_wins(scaling):
    operands = frozen_linear(4, 272, 75, BF16, "cuda", scaling)
    with lt.force_route("weight_only", "dequantized"):
        assert "weight_only" not in routes_of(operands, scaling)
    with lt.force_route("dequantized", "weight_only"):
        assert routes_of(operands, scaling) == ["weight_only"]


@pytest.mark.gpu
@needs_hopper
@each_scaling
@pytest.mark.parametrize("shape", [(80, 272, 160), (67, 259, 141)], ids=name_of)
def test_forward_is_in_fp8_and_backward_in_16_bits(scaling, shape):
    operands = frozen_linear(*shape, BF16, "cuda", scaling)
    grad = randn(shape[0], shape[2], dtype=BF16, device="cuda")
    forward, backward = lt.explain(run, lt.linear_fp8, operands, grad, scaling=scaling)
    assert_ran_in_fp8([forward])
    assert (backward.op, backward.dtype) == ("grad_input", BF16)
