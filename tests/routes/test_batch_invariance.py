"""Inside `batch_invariant`, a row has the same bits in every batch and at every position."""

import contextlib

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import ALIGNED, GATED, MLP, each_block, usual_dtype
from tests.support.oracle import (
    DTYPES,
    NONLINEAR,
    check_linear,
    linear_operands,
    name_of,
    output_and_gradients,
)
from torch_ltmatmul.testing import unmeasured_gpu

gpu = pytest.mark.gpu

ROWS = 8192
# The first row and the number of rows of each batch.
BATCHES = [(0, 1), (ROWS - 1, 1), (5, 2), (3, 7), (64, 16), (9, 17), (1, 64), (77, 129), (8, 333)]
BATCHES += [(1000, 1024), (31, 2049), (4093, 4099), (1, ROWS - 1)]
each_rule_set = pytest.mark.parametrize(
    "rules", [contextlib.nullcontext, unmeasured_gpu], ids=["own_rules", "unmeasured_gpu"]
)


def differing_batches(fn, input, *per_row):
    """The batches in which a row of some result differs from that row of the whole batch's.

    The results are `fn`'s output in inference and in training, and the input's gradient.
    `per_row` is the output's gradient, followed by any further arguments that have rows.
    """

    def results(input, grad, *others):
        with lt.batch_invariant():
            training = output_and_gradients(lambda x: fn(x, *others), [input], grad)
            return torch.cat([fn(input, *others), *training], dim=1)

    tensors = (input, *per_row)
    whole = results(*tensors)
    selections = {batch: slice(batch[0], sum(batch)) for batch in BATCHES}
    selections["shuffled"] = torch.randperm(ROWS, device="cuda")[:1500]
    same = [
        results(*(tensor[rows] for tensor in tensors)).eq(whole[rows]).all()
        for rows in selections.values()
    ]
    return [name for name, ok in zip(selections, torch.stack(same).tolist(), strict=True) if not ok]


def differing_linear_batches(k, n, dtype, activation="none"):
    input, weight, bias = linear_operands(ROWS, k, n, dtype, "cuda")
    grad = torch.randn(ROWS, n, dtype=dtype, device="cuda")
    return differing_batches(lambda x: lt.linear(x, weight, bias, activation), input, grad)


@gpu
def test_every_batch_size():
    input, weight, bias = linear_operands(ROWS, 2048, 128, torch.bfloat16, "cuda")
    with lt.batch_invariant():
        whole = lt.linear(input, weight, bias)
        same = [lt.linear(input[-m:], weight, bias).eq(whole[-m:]).all() for m in range(1, ROWS)]
    assert (torch.stack(same).logical_not().nonzero().flatten() + 1).tolist() == []


@gpu
@each_rule_set
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("sizes", [(2048, 256), (256, 2048), (1023, 131), (520, 1)], ids=name_of)
def test_linear(sizes, dtype, rules):
    with rules():
        assert differing_linear_batches(*sizes, dtype) == []


@gpu
@pytest.mark.parametrize("sizes", [(4096, 4096), (14336, 1024)], ids=name_of)
def test_large_weights(sizes):
    assert differing_linear_batches(*sizes, torch.bfloat16) == []


@gpu
@pytest.mark.parametrize("activation", NONLINEAR)
@pytest.mark.parametrize("sizes", [(1024, 512), (1023, 131)], ids=name_of)
def test_activations(sizes, activation):
    assert differing_linear_batches(*sizes, torch.bfloat16, activation) == []


@gpu
def test_tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert differing_linear_batches(2048, 256, torch.float32, "gelu_tanh") == []


def differing_block_batches(block, activation, sizes, dtype):
    operands = block.operands((ROWS, *sizes), dtype, "cuda", residual=True)
    input, residual = operands.pop("input"), operands.pop("residual")

    def fn(input, residual):
        return block.ours(input, **operands, activation=activation, residual=residual)

    return differing_batches(fn, input, torch.randn_like(residual), residual)


@gpu
@each_rule_set
@pytest.mark.parametrize("sizes", [(512, 2048, 512), (255, 1021, 131)], ids=name_of)
@pytest.mark.parametrize(
    ("block", "activation"),
    [(MLP, "gelu_tanh"), (MLP, "relu"), (MLP, "gelu"), (GATED, "silu")],
    ids=["gelu_tanh", "relu", "gelu", "swiglu"],
)
def test_blocks(block, activation, sizes, rules):
    with rules():
        assert differing_block_batches(block, activation, sizes, torch.bfloat16) == []


@gpu
@each_block
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=name_of)
def test_blocks_in_other_dtypes(block, dtype):
    assert differing_block_batches(block, "gelu_tanh", (256, 1024, 131), dtype) == []


@gpu
def test_backward_after_the_block_stays_invariant():
    input, weight, _ = linear_operands(2048, 256, 16384, torch.bfloat16, "cuda")
    grad = torch.randn(2048, 16384, dtype=torch.bfloat16, device="cuda")
    forward = lt.batch_invariant()(lambda x: lt.linear(x, weight))
    _, whole = output_and_gradients(forward, [input], grad)
    for m in (1, 16, 100):
        assert torch.equal(output_and_gradients(forward, [input[:m]], grad[:m])[1], whole[:m])


@gpu
def test_bits_do_not_depend_on_earlier_calls_or_tuning(request):
    request.addfinalizer(lt.cache_clear)
    input, weight, bias = linear_operands(16, 8192, 256, torch.bfloat16, "cuda")
    invariant = lt.batch_invariant()(lambda: lt.linear(input, weight, bias))
    lt.cache_clear()
    first = invariant()
    lt.cache_clear()
    with lt.autotune(progress=False):
        lt.linear(input, weight, bias)
    assert torch.equal(invariant(), first)


@gpu
def test_the_default_returns_after_the_outermost_block():
    operands = linear_operands(16, 8192, 256, torch.bfloat16, "cuda")
    default = lt.explain(lt.linear, *operands)
    with lt.batch_invariant():
        with lt.batch_invariant():
            inner = lt.explain(lt.linear, *operands)
        assert lt.explain(lt.linear, *operands) == inner
    assert lt.explain(lt.linear, *operands) == default


@each_block
def test_values_stay_right(device, block):
    dtype = usual_dtype(device)
    with lt.batch_invariant():
        block.check(block.operands(ALIGNED, dtype, device, residual=True), "gelu_tanh")
        check_linear(*linear_operands(1, 1023, 131, dtype, device), "gelu_tanh")
