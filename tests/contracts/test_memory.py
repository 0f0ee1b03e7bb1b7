"""What the ops allocate, and tensors too large for 32-bit indices."""

import gc
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.oracle import (
    assert_equal,
    check_linear,
    integers,
    linear_operands,
    name_of,
    output_and_gradients,
    randn,
)

pytestmark = pytest.mark.gpu

MIB = 2**20
make_integers = partial(integers, dtype=torch.bfloat16, device="cuda")


def requested(statistic="current"):
    """Bytes asked of the caching allocator, without its rounding."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"]


@pytest.fixture(autouse=True)
def no_garbage_collection():
    """The leftovers of other tests must not be freed in the middle of a measurement."""
    gc.disable()
    yield
    gc.enable()
    torch.cuda.empty_cache()


@pytest.mark.parametrize("shape", [(16, 16384, 64), (2048, 1023, 1025)], ids=name_of)
@pytest.mark.parametrize("activation", ["none", "gelu"])
def test_nothing_stays_allocated_between_calls(shape, activation):
    operands = linear_operands(*shape, torch.bfloat16, "cuda")
    grad = randn(shape[0], shape[2], dtype=torch.bfloat16, device="cuda")
    lt.cache_clear()
    before = requested()
    with torch.autograd.set_multithreading_enabled(False):  # its thread lets go of results late
        output_and_gradients(partial(lt.linear, activation=activation), operands, grad)
    assert requested() == before


@pytest.mark.parametrize(
    ("activation", "tensors"), [("none", 1), ("relu", 1), ("gelu", 2), ("gelu_tanh", 2)]
)
def test_training_holds_no_more_than_stock_layers_do(activation, tensors):
    operands = [t.requires_grad_() for t in linear_operands(512, 256, 384, torch.bfloat16, "cuda")]
    before = requested()
    out = lt.linear(*operands, activation)
    assert out.nbytes <= requested() - before <= tensors * out.nbytes


@pytest.mark.parametrize("large", ["input", "weight"])
@pytest.mark.parametrize("layout", ["transposed", "sliced", "three_dimensions"])
def test_strided_operands_are_not_copied(large, layout):
    buffer = torch.ones(8192, 8192 + 64, dtype=torch.bfloat16, device="cuda")
    view = buffer[:, :8192].t() if layout == "transposed" else buffer[:, :8192]
    small = buffer.new_ones(64, 8192)
    x, w = (view, small) if large == "input" else (small, view)
    x = x.unflatten(0, (4, -1)) if layout == "three_dimensions" else x
    torch.cuda.reset_peak_memory_stats()
    before = requested()
    out = lt.linear(x, w)
    assert requested("peak") - before < 64 * MIB  # the view has 128, a workspace at most 32
    assert (out == 8192).all()


def test_running_out_of_memory_raises_pytorchs_error_and_the_next_call_works():
    tall = torch.ones(2**20, 8, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        lt.linear(tall, tall)
    check_linear(*linear_operands(32, 64, 48, torch.bfloat16, "cuda"))


def check_last_row_of_many(k, n, activation, *routes):
    """With zeros in all other rows, every result is that of the last row alone."""
    row, w, b, row_grad = (make_integers(*shape) for shape in ((1, k), (n, k), (n,), (1, n)))
    row[:, 8:], row_grad[:, 8:-8] = 0, 0  # keeps every sum exact
    row[:, -1] = 1
    x, grad = row.new_zeros(524304, k), row.new_zeros(524304, n)
    x[-1:], grad[-1:] = row, row_grad
    fn = partial(lt.linear, activation=activation)
    with lt.force_route(*routes):
        out, dx, dw, db = output_and_gradients(fn, (x, w, b), grad)
        assert_equal([out[-1:], dx[-1:], dw, db], output_and_gradients(fn, (row, w, b), row_grad))
        assert_equal(out[-3:-1], fn(x[:2], w, b))


def check_row_stride(stride):
    x, w = make_integers(2, 64), make_integers(64, 64)
    spread = x.new_empty(stride + 64).as_strided((2, 64), (stride, 1)).copy_(x)
    exact = (x.double() @ w.double().t()).bfloat16()
    assert_equal(lt.linear(spread, w), exact)
    assert_equal(lt.linear(w, spread), exact.t())


def test_more_elements_than_32_bits_count():
    """One test for all these cases, so that parallel workers never run two of them at once."""
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    for check, *arguments in (
        (check_last_row_of_many, 4096, 64, "none"),
        (check_last_row_of_many, 4097, 64, "none", "padded"),
        (check_last_row_of_many, 64, 4096, "relu", "unfused"),
        (check_last_row_of_many, 64, 4097, "none", "padded", "column_sum"),
        (check_row_stride, 2**30 + 64),
        (check_row_stride, 2**31 + 64),
    ):
        check(*arguments)
        torch.cuda.empty_cache()
