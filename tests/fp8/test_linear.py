"""The values and gradients of `linear_fp8` on float operands."""

import itertools

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import (
    BF16,
    E5M2,
    FLOATS,
    FORMATS,
    FP16,
    FP32,
    INPUT_GROUPS,
    SCALINGS,
    WEIGHT_GROUPS,
    assert_near,
    assert_same,
    check_linear,
    each_recipe,
    each_scaling,
    lossless_linear,
    quantized,
    random_linear,
    run,
    ternary,
    widened,
    with_fp8,
)
from tests.support.oracle import (
    ACTIVATIONS,
    HALF_DTYPES,
    assert_equal,
    name_of,
    randn,
    stock_linear,
)

ALIGNED, UNALIGNED = (144, 272, 160), (133, 259, 141)
each_shape = pytest.mark.parametrize("shape", [ALIGNED, UNALIGNED], ids=name_of)
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)


@each_scaling
@each_float
@each_shape
@pytest.mark.parametrize("grad_dtype", FORMATS, ids=name_of)
def test_all_three_products(device, scaling, dtype, shape, grad_dtype):
    check_linear(random_linear(*shape, dtype, device), scaling, grad_dtype=grad_dtype)


@each_recipe
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("shape", "dtype"), [(ALIGNED, BF16), (UNALIGNED, FP16), (ALIGNED, FP32)], ids=name_of
)
def test_activations_with_a_residual(device, scaling, activation, shape, dtype):
    operands = random_linear(*shape, dtype, device)
    residual = randn(shape[0], shape[2], dtype=dtype, device=device)
    check_linear(operands | {"residual": residual}, scaling, activation)


@each_scaling
@pytest.mark.parametrize("activation", ["none", "relu", "gelu_tanh"])
@pytest.mark.parametrize("route", ["fused", "unfused", "dequantized"])
def test_inference_and_training_on_every_route(device, scaling, activation, route):
    operands = random_linear(*ALIGNED, BF16, device)
    with lt.force_route(route):
        check_linear(operands, scaling, activation, backward=False)
        check_linear(operands | {"bias": None}, scaling, activation)


@each_scaling
@each_float
def test_the_dequantized_route_at_odd_sizes(device, scaling, dtype):
    with lt.force_route("dequantized"):
        check_linear(random_linear(*UNALIGNED, dtype, device), scaling, grad_dtype=E5M2)


@each_scaling
@pytest.mark.parametrize("dim", range(3), ids=list("mkn"))
def test_sizes_around_the_padding_and_the_tile(device, scaling, dim):
    for size in (1, 2, 8, 15, 16, 17, 127, 128, 129, 257):
        shape = [48, 80, 64]
        shape[dim] = size
        check_linear(random_linear(*shape, BF16, device), scaling)


@each_recipe
def test_sizes_of_one(device, scaling):
    for shape in itertools.product((1, 19), repeat=3):
        check_linear(random_linear(*shape, FP16, device), scaling, "relu")


@each_recipe
@pytest.mark.parametrize("leading", [(3, 7), (), (1,), (2, 1, 5)], ids=str)
def test_leading_dimensions(device, scaling, leading):
    operands = random_linear(1, 64, 24, BF16, device)
    operands["input"] = randn(*leading, 64, dtype=BF16, device=device)
    check_linear(operands | {"residual": randn(24, dtype=BF16, device=device)}, scaling)


@pytest.mark.parametrize("k", [384, 640])
def test_every_block_has_its_own_scale(device, k):
    """Three or five blocks do not fill the group of four in which cuBLASLt reads their scales."""

    def blocks_of_powers(rows, columns):
        powers = 2.0 ** torch.randint(-2, 3, (rows // 128, columns // 128))
        return (torch.randn(rows, columns) * powers.kron(torch.ones(128, 128))).to(device, BF16)

    m, n = 1024 - k, 384
    operands = {"input": blocks_of_powers(m, k), "weight": blocks_of_powers(n, k)}
    check_linear(operands, "block", grad=blocks_of_powers(m, n))
    both = with_fp8(with_fp8(operands, "input", "block"), "weight", "block")
    check_linear(both, "block", backward=False, out_dtype=BF16)


@pytest.mark.parametrize("scaling", ["row", "block"])
def test_a_small_row_keeps_its_precision_beside_a_large_one(device, scaling):
    input, weight, _ = random_linear(48, 144, 32, BF16, device).values()
    powers = (2.0 ** torch.randint(-30, 31, (48, 1))).to(device, BF16)
    expected = lt.linear_fp8(input, weight, scaling=scaling) * powers
    assert_equal(lt.linear_fp8(input * powers, weight, scaling=scaling), expected)


@each_scaling
@pytest.mark.parametrize("dim", range(3), ids=list("mkn"))
def test_the_end_of_a_long_sum_is_not_dropped(device, scaling, dim):
    """Each size is the length of the sum in one of the three products."""
    m, k, n = (11528 if i == dim else 16 for i in range(3))

    def ones_at_the_end(*shape):
        matrix = torch.zeros(shape, dtype=BF16, device=device)
        matrix[-8:, -8:] = 1
        return matrix

    operands = {"input": ones_at_the_end(m, k), "weight": ones_at_the_end(n, k)}
    results = run(lt.linear_fp8, operands, ones_at_the_end(m, n), scaling=scaling)
    expected = {"out": ones_at_the_end(m, n), **operands}
    assert_same(results, {name: 8 * matrix for name, matrix in expected.items()})


@each_recipe
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_the_two_forms_of_gelu_are_kept_apart(device, scaling, activation):
    """They differ by up to 5e-4. The bias carries the arguments past the quantisation."""
    bias = torch.linspace(-6, 6, 256, device=device)
    zeros = torch.zeros(256, 16, device=device)
    out = lt.linear_fp8(zeros[:48], zeros, bias, activation, scaling=scaling)
    expected = ACTIVATIONS[activation](bias.double()).float().expand(48, -1)
    torch.testing.assert_close(out, expected, rtol=0, atol=2e-5)


@each_scaling
def test_the_bias_gradient_sums_the_unquantised_gradient(device, scaling):
    operands = random_linear(4099, 16, 24, FP32, device)
    grad = torch.randint(1, 1000, (4099, 24), device=device).float()
    assert_equal(run(lt.linear_fp8, operands, grad, scaling=scaling)["bias"], grad.sum(0))


@each_scaling
def test_fast_accumulation(device, scaling):
    for fast_accum in (False, True):
        check_linear(random_linear(48, 1024, 64, FP16, device), scaling, fast_accum=fast_accum)


@each_recipe
def test_the_defaults_stay_near_the_unquantised_layer(device, scaling):
    operands = random_linear(*ALIGNED, BF16, device)
    grad = randn(ALIGNED[0], ALIGNED[2], dtype=BF16, device=device)
    actual = run(lt.linear_fp8, operands, grad, scaling=scaling)
    for name, exact in run(stock_linear, widened(operands), grad).items():
        assert_near(actual[name], exact, 0.045 if name == "out" else 0.07, outliers=5, what=name)


def test_rows_are_the_default_scaling(device):
    operands = random_linear(48, 144, 32, BF16, device)
    assert_equal(lt.linear_fp8(**operands), lt.linear_fp8(**operands, scaling="row"))


@each_recipe
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
def test_a_float32_weight_with_a_16_bit_input(device, scaling, dtype):
    operands = random_linear(*UNALIGNED, dtype, device)
    operands["weight"] = random_linear(*UNALIGNED, FP32, device)["weight"]
    assert check_linear(operands, scaling)["weight"].dtype == FP32


@each_scaling
@pytest.mark.parametrize(("dtype", "out_dtype"), [(BF16, FP32), (FP32, BF16), (BF16, FP16)])
def test_out_dtype(device, scaling, dtype, out_dtype):
    operands = random_linear(*UNALIGNED, dtype, device) | {"bias": None}
    check_linear(operands, scaling, out_dtype=out_dtype)
    check_linear(operands, scaling, out_dtype=out_dtype, backward=False)


@each_scaling
@each_shape
@pytest.mark.parametrize("name", ["input", "weight"])
def test_a_static_scale_is_used_and_saturates(device, scaling, shape, name):
    """Half the dynamic scale clips the largest elements."""
    operands = random_linear(*shape, BF16, device)
    groups = INPUT_GROUPS if name == "input" else WEIGHT_GROUPS
    operands[f"{name}_scale"] = quantized(operands[name], groups[scaling])[1] / 2
    check_linear(operands, scaling)


@each_scaling
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_a_static_tensor_scale_of_the_input_serves_the_weight_gradient(device, scaling, shape):
    scale = torch.full(shape, 1.5 / 448, device=device)
    check_linear(random_linear(*UNALIGNED, BF16, device) | {"input_scale": scale}, scaling)


@each_scaling
@pytest.mark.parametrize("input_scaling", SCALINGS)
def test_an_fp8_input(device, scaling, input_scaling):
    operands = with_fp8(random_linear(*UNALIGNED, BF16, device), "input", input_scaling)
    check_linear(operands, scaling, "relu", backward=False)


@each_scaling
def test_an_fp8_input_trains_the_weight(device, scaling):
    operands = with_fp8(lossless_linear(*UNALIGNED, BF16, device), "input", scaling)
    grad = ternary(UNALIGNED[0], UNALIGNED[2], dtype=BF16, device=device)
    assert check_linear(operands, scaling, grad=grad).keys() == {"out", "weight", "bias"}


@pytest.mark.gpu
@each_scaling
def test_many_tiles(scaling):
    check_linear(random_linear(1031, 1160, 520, BF16, "cuda"), scaling)
