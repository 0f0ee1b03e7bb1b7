"""`pack_scales` puts each scale at the address where cuBLASLt reads it."""

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import BF16, E4M3, FP32, assert_refused
from tests.support.layouts import LAYOUTS
from tests.support.oracle import assert_equal, name_of

TILED = {"mxfp8": torch.float8_e8m0fnu, "nvfp4": E4M3}
SHAPES = [(1, 1), (5, 3), (128, 4), (130, 5), (300, 9)]

each_shape = pytest.mark.parametrize("shape", SHAPES, ids=name_of)


def round_up(size, multiple):
    return size + -size % multiple


def addresses(layout, rows, blocks):
    """The offset of each scale as cuBLASLt's manual gives it, and the length of the buffer."""
    r, s = torch.meshgrid(torch.arange(rows), torch.arange(blocks), indexing="ij")
    if layout == "1x128":
        return s * rows + r, rows * blocks
    if layout == "128x128":
        return r * round_up(blocks, 4) + s, rows * round_up(blocks, 4)
    tile = r // 128 * (round_up(blocks, 4) // 4) + s // 4
    inside = r % 32 * 16 + r % 128 // 32 * 4 + s % 4
    return tile * 512 + inside, round_up(rows, 128) * round_up(blocks, 4)


def memory_of(packed):
    assert packed.is_contiguous()
    assert packed.data_ptr() % 16 == 0
    return packed.cpu().flatten()


@each_shape
@pytest.mark.parametrize("layout", ["1x128", "128x128"])
def test_the_layouts_of_hopper(device, layout, shape):
    scale = torch.rand(shape) + 1
    packed = lt.pack_scales(scale.to(device), layout)
    assert packed.device.type == device
    offsets, length = addresses(layout, *shape)
    assert packed.numel() == length
    assert_equal(memory_of(packed)[offsets], scale)


@each_shape
@pytest.mark.parametrize("layout", TILED)
def test_the_tiles_of_blackwell(device, layout, shape):
    codes = torch.randint(1, 127, shape, dtype=torch.uint8)
    scale = codes.view(TILED[layout])
    offsets, length = addresses(layout, *shape)
    expected = codes.new_zeros(length)
    expected[offsets] = codes
    for given in (scale, scale.float()):
        packed = lt.pack_scales(given.to(device), layout)
        assert packed.dtype == TILED[layout]
        assert_equal(memory_of(packed.view(torch.uint8)), expected)


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)], ids=str)
def test_a_tensor_scale_of_any_shape(device, shape):
    packed = lt.pack_scales(torch.full(shape, 0.75, dtype=BF16, device=device), "tensor")
    assert_equal(memory_of(packed), torch.tensor([0.75], dtype=FP32))


def test_row_scales_are_copied_to_aligned_memory(device):
    scale = torch.rand(37, 1, device=device)
    for layout in LAYOUTS.values():
        assert_equal(memory_of(lt.pack_scales(layout(scale), "row")), scale.cpu().flatten())


@pytest.mark.parametrize("layout", ["1x128", "128x128", *TILED])
def test_the_strides_of_the_given_scales_do_not_matter(device, layout):
    scale = 2.0 ** torch.randint(-4, 4, (130, 5), device=device)
    expected = memory_of(lt.pack_scales(scale, layout)).view(torch.uint8)
    for strided in LAYOUTS.values():
        assert_equal(memory_of(lt.pack_scales(strided(scale), layout)).view(torch.uint8), expected)


@pytest.mark.parametrize("layout", ["tensor", "row", "1x128", "128x128", *TILED])
def test_each_batch_is_packed_alone_and_starts_on_16_bytes(device, layout):
    shape = {"tensor": (1, 1), "row": (37, 1)}.get(layout, (37, 3))
    scales = 2.0 ** torch.randint(-4, 4, (3, *shape), device=device)
    for packed, scale in zip(lt.pack_scales(scales, layout), scales, strict=True):
        alone = lt.pack_scales(scale, layout)
        assert_equal(memory_of(packed).view(torch.uint8), memory_of(alone).view(torch.uint8))


def test_bad_arguments():
    assert_refused(lambda: lt.pack_scales(torch.ones(4, 4), "1x64"), "1x64", "1x128", "mxfp8")
    assert_refused(lambda: lt.pack_scales(torch.ones(17, 1), "tensor"), "17")
    assert_refused(lambda: lt.pack_scales(torch.ones(4, 17), "row"), "17")
    assert_refused(lambda: lt.pack_scales(torch.ones(17), "1x128"), "17")
    assert_refused(lambda: lt.pack_scales(torch.ones(4, 4, dtype=torch.int32), "1x128"), "int32")
