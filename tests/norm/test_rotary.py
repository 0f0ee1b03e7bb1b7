"""The values and strides of `rotary`."""

import math
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.layouts import LAYOUTS
from tests.support.norms import check_rotary, heads, stock_rotary, tables
from tests.support.oracle import (
    DTYPES,
    assert_equal,
    check,
    name_of,
    offset_copy,
    output_and_gradients,
    randn,
)

BF16, FP32 = torch.bfloat16, torch.float32

both_pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])

# A head's width and its rotated part: first those that are read 16 bytes at a time.
WIDTHS = ((16, 16), (64, 64), (80, 80), (80, 32), (256, 64), (2048, 2048), (32, 0))
RAGGED_WIDTHS = ((2, 2), (72, 72), (96, 24), (37, 10), (2064, 2064))


@both_pairings
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("widths", WIDTHS + RAGGED_WIDTHS, ids=name_of)
def test_widths(device, widths, dtype, interleaved):
    cos, sin = tables(2, 1, 7, widths[1], dtype=dtype, device=device)
    check_rotary(heads(2, 7, 5, widths[0], dtype, device), cos, sin, interleaved=interleaved)


def test_known_values(device):
    input = torch.arange(1.0, 6.0, device=device)
    cos, sin = torch.tensor([[1.0, 0, 0, 2], [10, 20, 30, 40]], device=device)
    assert lt.rotary(input, cos, sin).tolist() == [-29, -80, 30, 88, 5]
    assert lt.rotary(input, cos, sin, interleaved=True).tolist() == [-19, 20, -120, 128, 5]


@pytest.mark.parametrize("count", [1, 2, 4, 7])
@pytest.mark.parametrize("dense", [False, True], ids=["view", "contiguous"])
@pytest.mark.parametrize(
    "leading", [(), (67,), (1, 1, 67), (3, 1, 67), (3, 1, 1), (3, -1, 67), (-1, 1)], ids=name_of
)
def test_tables_broadcast(device, leading, dense, count):
    input = heads(3, 67, count, 64, BF16, device)
    shape = [count if size == -1 else size for size in leading]
    check_rotary(
        input.contiguous() if dense else input, *tables(*shape, 64, dtype=BF16, device=device)
    )


def test_tables_of_different_shapes(device):
    cos, sin = (
        randn(2, 1, 7, 32, dtype=BF16, device=device),
        randn(5, 1, 32, dtype=BF16, device=device),
    )
    check_rotary(heads(2, 7, 5, 32, BF16, device), cos, sin)


@both_pairings
@pytest.mark.parametrize("width", [64, 10])
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("table_dtypes", [(FP32, FP32), (BF16, BF16), (BF16, FP32)], ids=name_of)
def test_tables_of_any_dtype(device, table_dtypes, dtype, width, interleaved):
    cos, sin = (randn(7, width, dtype=kind, device=device) for kind in table_dtypes)
    check_rotary(heads(2, 7, 5, width, dtype, device), cos, sin, interleaved=interleaved)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("operand", range(4), ids=["input", "cos", "sin", "grad"])
def test_layouts(device, operand, layout):
    input, grad = tables(2, 3, 5, 32, dtype=BF16, device=device)
    given = [input, *tables(2, 1, 5, 32, dtype=BF16, device=device), grad]
    given[operand] = layout(given[operand])
    check_rotary(*given[:3], grad=given[3])


@pytest.mark.parametrize("grad_layout", ["contiguous", "like the input", "expanded"])
def test_results_go_back_to_the_projection_as_views(device, grad_layout):
    packed = randn(2, 9, 7 * 64, dtype=BF16, device=device)
    input = packed[..., 64 : 4 * 64].unflatten(-1, (3, 64)).transpose(1, 2)
    grad = {
        "contiguous": randn(*input.shape, dtype=BF16, device=device),
        "like the input": heads(2, 9, 3, 64, BF16, device),
        "expanded": input.new_ones(()).expand(input.shape),
    }[grad_layout]
    for result in check_rotary(input, *tables(9, 64, dtype=BF16, device=device), grad=grad):
        assert result.transpose(1, 2).is_contiguous()


def test_more_strides_than_the_kernel_follows(device):
    input = randn(2, 3, 2, 3, 2, 16, dtype=BF16, device=device)
    cos, sin = tables(2, 1, 2, 1, 2, 16, dtype=BF16, device=device)
    check_rotary(input, cos, sin)
    check_rotary(input.transpose(0, 4), cos, sin)


@pytest.mark.parametrize("shape", [(16,), (0, 16), (2, 0, 16), (3, 0)], ids=name_of)
def test_small_and_empty_shapes(device, shape):
    check_rotary(
        randn(*shape, dtype=FP32, device=device), *tables(shape[-1], dtype=FP32, device=device)
    )


@both_pairings
@pytest.mark.parametrize("width", [32, 12])
def test_a_nan_reaches_only_its_pair(device, width, interleaved):
    input = randn(2 * width, dtype=BF16, device=device)
    input[[2, width + 2]] = math.nan
    out = lt.rotary(input, *tables(width, dtype=BF16, device=device), interleaved=interleaved)
    partner = 3 if interleaved else 2 + width // 2
    assert out.isnan().nonzero().flatten().tolist() == [2, partner, width + 2]


@both_pairings
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
def test_alignment_changes_no_bit(device, dtype, interleaved):
    input, grad = tables(9, 5, 64, dtype=dtype, device=device)
    cos, sin = tables(9, 1, 64, dtype=dtype, device=device)
    fn = partial(lt.rotary, cos=cos, sin=sin, interleaved=interleaved)
    shifted = output_and_gradients(fn, [offset_copy(input, 1)], offset_copy(grad, 1))
    assert_equal(shifted, output_and_gradients(fn, [input], grad))


@both_pairings
def test_tables_that_learn(device, interleaved):
    input = heads(2, 7, 5, 24, FP32, device)
    ours, stock = (partial(fn, interleaved=interleaved) for fn in (lt.rotary, stock_rotary))
    out, *_ = check(ours, stock, input, *tables(7, 16, dtype=FP32, device=device))
    assert out.stride() == input.stride()


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=name_of)
def test_autocast_changes_nothing(device, dtype):
    given = heads(2, 7, 5, 24, dtype, device), *tables(7, 16, dtype=FP32, device=device)
    with torch.autocast(device, BF16):
        out = lt.rotary(*given)
    assert_equal(out, lt.rotary(*given))


@pytest.mark.parametrize("on", ["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_errors_show_the_values(on):
    ones = partial(torch.ones, device=on)
    for cos, sin, message in (
        (ones(3), ones(3), r"must be even, .* but got float32 \[3\]"),
        (ones(10), ones(10), r"at most the input's, but got float32 \[10\] .* float32 \[3, 8\]"),
        (ones(8), ones(4), r"one last size, but got float32 \[8\] .* float32 \[4\]"),
        (ones(2, 4), ones(4), r"cos must broadcast to \[3, 4\], but got float32 \[2, 4\]"),
        (ones(8), ones(2, 3, 8), r"sin must broadcast to \[3, 8\]"),
        (ones(8).long(), ones(8), r"cos must be .* but got int64 \[8\]"),
    ):
        with pytest.raises(RuntimeError, match=message):
            lt.rotary(ones(3, 8), cos, sin)
    if on != "cpu":
        with pytest.raises(RuntimeError, match=r"one device, but got float32 \[8\] on cpu"):
            lt.rotary(ones(3, 8), ones(8), torch.ones(8))
