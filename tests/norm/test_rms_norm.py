"""The values of `rms_norm`, at each width that changes how its kernels share out a row."""

import math
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.layouts import LAYOUTS
from tests.support.norms import check_rms_norm, heads, stock_rms_norm
from tests.support.oracle import (
    DTYPES,
    HALF_DTYPES,
    assert_accurate,
    assert_equal,
    name_of,
    offset_copy,
    output_and_gradients,
    randn,
)

BF16, FP32 = torch.bfloat16, torch.float32

# Part of a warp, a warp, several, a block, four chunks a thread, and rows that are read twice.
WIDTHS = (8, 24, 64, 96, 128, 512, 520, 1536, 4096, 5120, 8192, 8200, 16384, 16392, 3, 100, 4099)


def operands(shape, dtype, device):
    return randn(*shape, dtype=dtype, device=device), randn(shape[-1], dtype=dtype, device=device)


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("width", WIDTHS)
def test_widths(device, dtype, width):
    check_rms_norm(*operands((37, width), dtype, device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
@pytest.mark.parametrize(
    "shape",
    [(70001, 64), (20011, 128), (2503, 1024), (701, 5120), (403, 12288), (9001, 100)],
    ids=name_of,
)
def test_more_rows_than_backward_has_threads_for(dtype, shape):
    input, weight = operands(shape, dtype, "cuda")
    grad = torch.randn_like(input)
    first = check_rms_norm(input, weight, grad=grad)
    assert_equal(output_and_gradients(lt.rms_norm, (input, weight), grad), first)


@pytest.mark.parametrize("width", [64, 100, 8200])
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("weight_dtype", [None, *DTYPES[:3]], ids=name_of)
def test_weights_of_any_dtype_with_an_offset(device, dtype, weight_dtype, width):
    input = randn(9, width, dtype=dtype, device=device)
    weight = weight_dtype and randn(width, dtype=weight_dtype, device=device)
    check_rms_norm(input, weight, eps=0.25, offset=1.0)


def test_a_known_row(device):
    input, weight = torch.tensor([[1.0, 7.0], [2.0, -1.0]], device=device)
    out = lt.rms_norm(input, weight, eps=75.0, offset=3.0)
    torch.testing.assert_close(out.tolist(), [0.5, 1.4])


@pytest.mark.parametrize("width", [64, 37])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("operand", range(3), ids=["input", "weight", "grad"])
def test_layouts(device, operand, layout, width):
    given = [*operands((3, 5, width), BF16, device), randn(3, 5, width, dtype=BF16, device=device)]
    given[operand] = layout(given[operand])
    check_rms_norm(*given[:2], grad=given[2])


def test_expanded_operands(device):
    input, weight = operands((1, 5, 64), BF16, device)
    ones = input.new_ones(())
    check_rms_norm(input.expand(4, 5, 64), weight[:1].expand(64), grad=ones.expand(4, 5, 64))


def test_heads_sliced_from_a_packed_projection(device):
    packed = randn(2, 9, 7 * 64, dtype=BF16, device=device)
    keys = packed[..., 4 * 64 : 6 * 64].unflatten(-1, (2, 64))
    out, grad_input, _ = check_rms_norm(keys, randn(64, dtype=BF16, device=device))
    assert out.is_contiguous()
    assert grad_input.is_contiguous()


def test_transposed_heads_keep_their_order(device):
    input = heads(2, 9, 3, 64, BF16, device)
    out, grad_input, _ = check_rms_norm(input, randn(64, dtype=BF16, device=device))
    assert out.stride() == grad_input.stride() == input.stride()


def test_more_strides_than_the_kernels_follow(device):
    input, weight = operands((3, 3, 3, 3, 3, 16), BF16, device)
    part = input[:2, :2, :2, :2, :2].permute(3, 0, 4, 1, 2, 5)
    check_rms_norm(part, weight)


@pytest.mark.parametrize(
    "shape", [(64,), (1, 1, 64), (5, 1), (0, 64), (2, 0, 7), (5, 0)], ids=name_of
)
def test_small_and_empty_shapes(device, shape):
    check_rms_norm(*operands(shape, FP32, device), eps=0.5)


@pytest.mark.parametrize("width", [64, 100])
def test_rows_that_do_not_exist_add_nothing_without_eps(device, width):
    check_rms_norm(*operands((3, width), BF16, device), eps=0.0)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
@pytest.mark.parametrize("scale", [0.0, 1e-4, 1e4])
def test_squares_that_16_bits_cannot_hold(device, dtype, scale):
    input, weight = operands((5, 256), dtype, device)
    check_rms_norm(input * scale, weight)


@pytest.mark.parametrize("width", [64, 100, 2048])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_value_shows_in_its_row_alone(device, value, width):
    input, weight = operands((9, width), BF16, device)
    input[4, 5] = value
    out, grad_input, grad_weight = output_and_gradients(lt.rms_norm, (input, weight), input * 0 + 1)
    for result in (out, grad_input):
        assert result.isnan().any(1).tolist() == [row == 4 for row in range(9)]
    assert grad_weight[5].isnan()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
@pytest.mark.parametrize("width", [128, 100, 4096, 12288])
def test_a_row_has_the_same_bits_in_any_batch(dtype, width):
    input, weight = operands((1031, width), dtype, "cuda")
    grad = torch.randn_like(input)
    whole = output_and_gradients(lt.rms_norm, (input, weight), grad)[:2]
    for rows in (slice(0, 1), slice(517, 518), slice(3, 40), slice(1, None, 2)):
        for place in (lambda tensor: tensor, partial(offset_copy, offset=1)):
            part = output_and_gradients(lt.rms_norm, (place(input[rows]), weight), grad[rows])
            assert_equal(part[:2], [result[rows] for result in whole])


@pytest.mark.parametrize("width", [64, 100])
@pytest.mark.parametrize("trained", range(2), ids=["input", "weight"])
def test_one_operand_frozen(device, trained, width):
    given = operands((9, width), BF16, device)
    grad = torch.randn_like(given[0])
    expected = output_and_gradients(lt.rms_norm, given, grad)[1 + trained]
    given[trained].requires_grad_()
    lt.rms_norm(*given).backward(grad)
    assert_equal(given[trained].grad, expected)
    assert given[1 - trained].grad is None


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
def test_autocast_changes_nothing(device, dtype):
    input, weight = randn(9, 64, dtype=dtype, device=device), torch.randn(64, device=device)
    with torch.autocast(device, torch.float16):
        out = lt.rms_norm(input, weight)
    assert_accurate(out, stock_rms_norm(input, weight), stock_rms_norm(input.double(), weight))


@pytest.mark.parametrize("on", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_errors_show_the_values(on):
    input, weight = torch.ones(3, 8, device=on), torch.ones(8, device=on)
    for arguments, options, message in (
        ((input, weight[:7]), {}, r"do not match: got float32 \[3, 8\] .* and float32 \[7\]"),
        ((input, input), {}, r"weight \[K\] do not match"),
        ((input.long(),), {}, r"input must be .* but got int64 \[3, 8\]"),
        ((input, weight.int()), {}, r"weight must be .* but got int32 \[8\]"),
        ((input.sum(),), {}, r"at least one dimension, but got float32 \[\]"),
        ((input,), {"eps": -0.5}, "eps must not be negative, but got -0.5"),
    ):
        with pytest.raises(RuntimeError, match=message):
            lt.rms_norm(*arguments, **options)
    if on != "cpu":
        with pytest.raises(RuntimeError, match=r"one device, but got float32 \[8\] on cpu"):
            lt.rms_norm(input, torch.ones(8))
