"""`quantize` and `dequantize` give the same bits on every device."""

import itertools
import math

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import (
    BF16,
    BLOCK,
    E4M3,
    FLOATS,
    FORMATS,
    FP32,
    bits,
    quantized,
    real,
    spread,
)
from tests.support.layouts import LAYOUTS
from tests.support.oracle import assert_equal, name_of, randn

# The arguments of `quantize`, and the rows and columns that then share a scale.
MODES = {
    "tensor": ({"scaling": "tensor"}, (None, None)),
    "row": ({"scaling": "row"}, (1, None)),
    "128x128": ({"scaling": "block"}, (BLOCK, BLOCK)),
    "1x128": ({"scaling": "block", "block_shape": (1, BLOCK)}, (1, BLOCK)),
}

pytestmark = pytest.mark.parametrize("mode", MODES)
each_format = pytest.mark.parametrize("fp8", FORMATS, ids=name_of)
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=name_of)


def check_bits(matrix, mode, fp8=E4M3):
    options, group = MODES[mode]
    data, scale = lt.quantize(matrix, **options, dtype=fp8)
    expected_data, expected_scale = quantized(matrix.cpu(), group, fp8)
    assert (data.dtype, data.device, scale.device) == (fp8, matrix.device, matrix.device)
    assert data.is_contiguous()
    assert_equal(scale.cpu(), expected_scale)
    assert_equal(bits(data), bits(expected_data))
    return data, scale


def wide_range(rows, columns, dtype, device):
    """Values that reach the subnormals of e4m3, in rows of very different sizes."""
    exponents = torch.randint(-12, 1, (rows, columns)) + torch.randint(-4, 8, (rows, 1))
    return (torch.randn(rows, columns) * 2.0**exponents).to(device, dtype)


@each_float
@each_format
@pytest.mark.parametrize("shape", [(256, 384), (131, 259)], ids=name_of)
def test_bits(device, mode, dtype, fp8, shape):
    check_bits(wide_range(*shape, dtype, device), mode, fp8)


def test_sizes_around_the_tile_and_the_vector(device, mode):
    for shape in itertools.product((1, 127, 128, 129), (1, 7, 16, 17, 127, 128, 136)):
        check_bits(wide_range(*shape, BF16, device), mode)


@pytest.mark.parametrize("shape", [(3, 70001), (4099, 3)], ids=name_of)
def test_the_largest_element_is_found_at_either_end(device, mode, shape):
    for corner in (0, -1):
        matrix = randn(*shape, dtype=BF16, device=device)
        matrix[corner, corner] = -100
        check_bits(matrix, mode)


@each_format
def test_ties_round_to_even(device, mode, fp8):
    """With the format's largest value in every group, the scale is exactly one."""
    codes = torch.arange(128, dtype=torch.uint8).view(fp8).float()
    codes = codes[codes.isfinite()]
    ties = (codes[:-1] + codes[1:]) / 2
    rows = torch.stack([ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1]), codes[:-1]])
    matrix = torch.cat([rows, codes[-1].expand(4, 1)], dim=1)
    _, scale = check_bits(torch.cat([matrix, -matrix]).to(device), mode, fp8)
    assert scale.eq(1).all()


@each_format
@pytest.mark.parametrize("size", [0, 1e-42, 1e-38, 1e-35, 1e38])
def test_the_ends_of_the_float32_range(device, mode, fp8, size):
    matrix = ((torch.rand(5, 144, dtype=torch.float64) * 6 - 3) * size).to(device, FP32)
    _, scale = check_bits(matrix, mode, fp8)
    assert scale.ge(2.0**-126).all()
    check_bits(matrix.to(BF16), mode, fp8)


@each_format
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_a_non_finite_element_stays_visible_and_spoils_only_its_group(device, mode, fp8, value):
    options, group = MODES[mode]
    matrix = randn(130, 260, dtype=BF16, device=device)
    clean = real(*quantized(matrix, group, fp8))
    matrix[129, 130] = value
    data, scale = lt.quantize(matrix, **options, dtype=fp8)
    assert data.cpu().float()[129, 130].isnan()
    assert lt.dequantize(data, scale, FP32)[129, 130].isnan()
    _, spoiled = quantized(matrix.cpu(), group, fp8)
    elsewhere = spread(spoiled.isfinite(), matrix.shape).expand(matrix.shape)
    assert_equal(real(data, scale)[elsewhere], clean[elsewhere])


def test_layouts(device, mode):
    matrix = wide_range(130, 144, BF16, device)
    for layout in LAYOUTS.values():
        check_bits(layout(matrix), mode)
    check_bits(matrix[:1].expand(130, 144), mode)
    check_bits(matrix[:, :1].expand(130, 144), mode)


@pytest.mark.parametrize("shape", [(0, 144), (130, 0), (0, 0)], ids=name_of)
def test_empty_tensors(device, mode, shape):
    data, scale = lt.quantize(torch.empty(shape, device=device), **MODES[mode][0])
    assert (data.shape, data.dtype, scale.dtype) == (shape, E4M3, FP32)
    assert (scale.isfinite() & (scale > 0)).all()
    assert lt.dequantize(data, scale, BF16).shape == shape


def test_leading_dimensions_count_as_rows(device, mode):
    matrix = wide_range(3 * 50, 144, BF16, device)
    flat_data, flat_scale = check_bits(matrix, mode)
    data, scale = lt.quantize(matrix.view(3, 50, 144), **MODES[mode][0])
    assert_equal([bits(data), scale], [bits(flat_data).view(3, 50, 144), flat_scale])
    assert_equal(lt.dequantize(data, scale), lt.dequantize(flat_data, scale).view(3, 50, 144))


def test_meta_tensors_get_the_same_shapes(mode):
    matrix = torch.randn(130, 260)
    real_results, meta_results = (
        [(t.shape, t.stride(), t.dtype) for t in lt.quantize(tensor, **MODES[mode][0])]
        for tensor in (matrix, matrix.to("meta"))
    )
    assert meta_results == real_results


@each_float
@each_format
@pytest.mark.parametrize("shape", [(256, 384), (131, 259), (1, 1)], ids=name_of)
def test_dequantize_rounds_the_product_once(device, mode, dtype, fp8, shape):
    data, scale = quantized(wide_range(*shape, FP32, device), MODES[mode][1], fp8)
    assert_equal(lt.dequantize(data, scale, dtype).cpu(), real(data, scale).float().to(dtype))


def test_dequantize_takes_any_layout(device, mode):
    data, scale = quantized(wide_range(130, 272, FP32, device), MODES[mode][1])
    expected = real(data, scale).float()
    for layout in LAYOUTS.values():
        assert_equal(lt.dequantize(layout(data), layout(scale), FP32).cpu(), expected)
