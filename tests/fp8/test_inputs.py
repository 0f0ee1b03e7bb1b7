"""The FP8 ops on awkward inputs: any layout, empty, zero, tiny, non-finite and huge."""

import math

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import (
    BF16,
    BLOCKS,
    FLOATS,
    FP32,
    LINEAR,
    SCALINGS,
    SMALL,
    assert_all_near,
    assert_same,
    check_linear,
    each_op,
    each_op_and_recipe,
    each_recipe,
    each_scaling,
    eps_of,
    random_linear,
    run,
    step_operands,
    ternary,
    with_fp8,
)
from tests.support.layouts import LAYOUTS
from tests.support.oracle import ACTIVATIONS, assert_equal, name_of, offset_copy, randn

SIZES = (40, 144, 80, 48)


def assert_same_within_rounding(actual, expected):
    """Lossless operands leave a layout nothing to change but the order of sums and roundings."""
    assert_all_near(actual, expected, eps_of(BF16, actual["out"].device))


def lossless_step(op, device):
    operands = op.operands(SIZES, BF16, device, lossless=True)
    return operands, ternary(SIZES[0], SIZES[-1], dtype=BF16, device=device)


@each_recipe
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_each_operand_of_a_linear(device, scaling, layout):
    operands, grad = step_operands(LINEAR, SIZES, device)
    check_linear(operands, scaling, grad=grad)
    expected = run(lt.linear_fp8, operands, grad, scaling=scaling)
    for name, tensor in operands.items():
        changed = operands | {name: LAYOUTS[layout](tensor)}
        assert_same_within_rounding(run(lt.linear_fp8, changed, grad, scaling=scaling), expected)


@each_op
@each_scaling
def test_all_operands_and_the_gradient_in_one_layout(device, op, scaling):
    operands, grad = lossless_step(op, device)
    expected = op.run(operands, scaling, grad, activation="relu")
    for layout in LAYOUTS.values():
        changed = {name: layout(tensor) for name, tensor in operands.items()}
        actual = op.run(changed, scaling, layout(grad), activation="relu")
        assert_same_within_rounding(actual, expected)


@each_recipe
def test_sliced_transposed_and_expanded_operands(device, scaling):
    def make(*shape):
        return randn(*shape, dtype=BF16, device=device)

    operands = random_linear(1, 64, 24, BF16, device)
    inputs = make(4, 8, 128)[..., :64], make(8, 4, 64).transpose(0, 1), make(64).expand(4, 8, 64)
    for input in (*inputs, make(32, 1).expand(32, 64)):
        check_linear(operands | {"input": input}, scaling)
    expanded = {"weight": operands["weight"][0].expand(24, 64), "bias": make(1).expand(24)}
    check_linear(expanded | {"input": make(32, 64)}, scaling)


@each_scaling
@pytest.mark.parametrize("name", ["input", "weight"])
def test_static_scales_that_start_inside_a_buffer(device, scaling, name):
    operands = random_linear(48, 272, 144, BF16, device)
    scale = with_fp8(operands, name, scaling)[f"{name}_scale"]
    for given in (operands | {f"{name}_scale": scale}, with_fp8(operands, name, scaling)):
        expected = lt.linear_fp8(**given, scaling=scaling)
        for offset in (1, 2, 4):
            moved = given | {f"{name}_scale": offset_copy(scale, offset)}
            assert_equal(lt.linear_fp8(**moved, scaling=scaling), expected)


@each_op
@each_scaling
def test_gradients_that_are_expanded_or_cut_from_a_larger_one(device, op, scaling):
    operands, grad = lossless_step(op, device)
    expanded = grad.new_ones(()).expand_as(grad), grad[0].expand_as(grad)
    cut = torch.cat([grad[:, :3], grad], 1)[:, 3:], torch.cat([grad[:1], grad])[1:]
    for strided in (*expanded, *cut):
        actual = op.run(operands, scaling, strided, activation="relu")
        expected = op.run(operands, scaling, strided.contiguous(), activation="relu")
        assert_same_within_rounding(actual, expected)


@each_op_and_recipe
@pytest.mark.parametrize("dim", [0, 3], ids=["tokens", "outputs"])
def test_an_empty_output_gives_zero_gradients(device, op, scaling, dim):
    sizes = list(SMALL)
    sizes[dim] = 0
    operands, grad = step_operands(op, sizes, device)
    expected = {name: torch.zeros_like(tensor) for name, tensor in operands.items()}
    assert_same(op.run(operands, scaling, grad), expected | {"out": grad})


@each_recipe
@pytest.mark.parametrize("activation", ["none", "relu", "silu"])
def test_no_inputs_give_the_activated_bias(device, scaling, activation):
    operands = random_linear(24, 0, 32, FP32, device)
    grad = randn(24, 32, dtype=FP32, device=device)
    actual = run(lt.linear_fp8, operands, grad, scaling=scaling, activation=activation)

    def stock(input, weight, bias):
        return ACTIVATIONS[activation](input @ weight.T + bias)

    torch.testing.assert_close(actual, run(stock, operands, grad))


@each_op
@each_scaling
@pytest.mark.parametrize("dim", [1, 2], ids=["inputs", "hidden"])
def test_an_empty_sum_equals_a_sum_of_zeros(device, op, scaling, dim):
    operands, grad = step_operands(op, SMALL, device)
    zeros, empty = dict(operands), dict(operands)
    for name, tensor in operands.items():
        for size in {SMALL[dim], op.stacked * SMALL[dim]} & {*tensor.shape}:  # the sizes all differ
            zeros[name] = torch.zeros_like(tensor)
            empty[name] = tensor.narrow(tensor.shape.index(size), 0, 0)
    actual, expected = (op.run(given, scaling, grad) for given in (empty, zeros))
    assert [actual[name].shape for name in empty] == [tensor.shape for tensor in empty.values()]
    names = "out", "residual", op.biases[-1]
    assert_same_within_rounding(*({k: results[k] for k in names} for results in (actual, expected)))


@each_recipe
@pytest.mark.parametrize("m", [0, 4, 80])
def test_empty_sizes_with_a_frozen_weight(device, scaling, m):
    for k, n in ((0, 32), (48, 0), (48, 32)):
        operands = random_linear(m, k, n, BF16, device)
        weight_scaling = "row" if scaling == "weight_only" else scaling
        zeros = torch.zeros_like(operands["weight"])
        operands["weight"], operands["weight_scale"] = lt.quantize(zeros, weight_scaling)
        results = run(lt.linear_fp8, operands, torch.ones(m, n), scaling=scaling)
        assert_equal(results["out"], operands["bias"].expand(m, n))
        assert_equal(results["input"], torch.zeros_like(operands["input"]))


@each_recipe
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
@pytest.mark.parametrize("name", ["input", "weight"])
def test_an_operand_of_zeros_gives_the_bias(device, scaling, dtype, name):
    operands = random_linear(40, 144, 48, dtype, device)
    operands[name].zero_()
    results = check_linear(operands, scaling)
    assert_equal(results["out"], operands["bias"].expand(40, 48))


@each_recipe
def test_zero_rows_and_columns(device, scaling):
    operands = random_linear(40, 144, 48, BF16, device)
    grad = randn(40, 48, dtype=BF16, device=device)
    for matrix in (operands["input"], operands["weight"], grad):
        matrix[3], matrix[:, 5] = 0, 0
    assert_equal(check_linear(operands, scaling, grad=grad)["out"][3], operands["bias"])


@each_op
@each_scaling
def test_a_gradient_of_zeros_gives_zeros(device, op, scaling):
    operands, grad = step_operands(op, SIZES, device)
    results = op.run(operands, scaling, grad.zero_())
    del results["out"]
    assert_same(results, {name: torch.zeros_like(tensor) for name, tensor in operands.items()})


@each_op
@each_scaling
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
def test_values_near_the_smallest_normal_number(device, op, scaling, dtype):
    operands, grad = step_operands(op, SIZES, device, dtype)
    at_zero = op.run(operands | {"input": operands["input"] * 0}, scaling, grad)
    results = op.run(operands | {"input": operands["input"] * 1e-38}, scaling, grad * 1e-38)
    assert_equal(results.pop("out"), at_zero["out"])
    assert all(gradient.abs().max() < 1e-35 for gradient in results.values())


@each_scaling
@pytest.mark.parametrize("exponent", [-100, 100])
def test_operands_of_opposite_extremes(device, scaling, exponent):
    operands = random_linear(40, 144, 48, BF16, device)
    operands["input"] *= 2.0**exponent
    operands["weight"] *= 2.0**-exponent
    check_linear(operands, scaling)


@each_op_and_recipe
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_fills_its_row(device, op, scaling, activation):
    operands, grad = step_operands(op, SIZES, device)
    clean = op.run(operands, scaling, activation=activation)["out"]
    operands["input"][7, 130] = math.nan
    inference = op.run(operands, scaling, activation=activation)["out"]
    training = op.run(operands, scaling, grad, activation=activation)
    assert inference[7].isnan().all()
    assert training["out"][7].isnan().all()
    assert training[op.weights[0]][:, 130].isnan().all()
    if scaling != "tensor":
        assert_equal([inference[:7], inference[8:]], [clean[:7], clean[8:]])


@each_recipe
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_non_finite_operands_are_not_saturated_away(device, scaling, value, static):
    for name, line in (("input", (7, ...)), ("weight", (..., 7))):
        operands = random_linear(40, 144, 48, BF16, device)
        operands[name][7, 130] = value
        if static and (name, scaling) != ("input", "weight_only"):
            operands[f"{name}_scale"] = torch.tensor([0.01], device=device)
        assert not lt.linear_fp8(**operands, scaling=scaling)[line].isfinite().any()


@each_op
@each_scaling
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_an_overflowed_gradient_reaches_every_parameter(device, op, scaling, value):
    """A loss scaler looks for it there."""
    operands, grad = step_operands(op, SIZES, device)
    grad[7, 30] = value
    results = op.run(operands, scaling, grad)
    assert [name for name in operands if results[name].isfinite().all()] == []
    assert not results["input"][7].isfinite().any()


def check_last_row_of_many(op, sizes, scaling):
    """All other rows are zero, and with no biases so is everything that follows from them."""
    operands = op.operands((1, *sizes), BF16, "cuda", lossless=True)
    operands |= dict.fromkeys([*op.biases, "residual"])
    row_grad = ternary(1, sizes[-1], dtype=BF16, device="cuda")
    expected = op.run(operands, scaling, row_grad, activation="none")
    input, grad = (row_grad.new_zeros(524304, size) for size in (sizes[0], sizes[-1]))
    input[-1:], grad[-1:] = operands["input"], row_grad
    results = op.run(operands | {"input": input}, scaling, grad, activation="none")
    for name in ("out", "input"):
        assert not results[name][:-1].any()
        results[name] = results[name][-1:]
    assert_same_within_rounding(results, expected)


def check_quantizing_many_rows(scaling):
    matrix = torch.zeros(524304, 4096, dtype=BF16, device="cuda")
    matrix[-16:].normal_()
    restored = lt.dequantize(*lt.quantize(matrix, scaling), BF16)
    assert_equal(restored[-16:], lt.dequantize(*lt.quantize(matrix[-16:], scaling), BF16))
    assert not restored[:-16].any()


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    """One test for all these cases, so that parallel workers never run two of them at once."""
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    try:
        for scaling in SCALINGS:
            check_quantizing_many_rows(scaling)
            for sizes in ((4096, 0, 64), (64, 0, 4096)):
                torch.cuda.empty_cache()
                check_last_row_of_many(LINEAR, sizes, scaling)
            torch.cuda.empty_cache()
        check_last_row_of_many(BLOCKS[0], (64, 4096, 64), "row")
    finally:
        torch.cuda.empty_cache()
