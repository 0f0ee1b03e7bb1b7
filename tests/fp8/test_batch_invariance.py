"""Inside `batch_invariant`, an FP8 row has the same bits in every batch, or the call is refused."""

import itertools

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import (
    BF16,
    BLOCKS,
    LINEAR,
    SMALL,
    assert_refused,
    each_op,
    each_recipe,
    id_of,
    step_operands,
    with_fp8,
)

ROWS = 2100
# The first row and the number of rows of each batch, on both sides of the limits of decode.
BATCHES = [(0, 1), (ROWS - 1, 1), (3, 7), (64, 16), (9, 32), (9, 33), (1, 64), (1, 65), (77, 129)]
BATCHES += [(8, 333), (31, 2049)]

each_width = pytest.mark.parametrize("widths", [(2048, 528, 256), (1023, 259, 131)], ids=str)


def differing_batches(op, scaling, operands, grad):
    """Those in which the output, in inference or training, or the input's gradient differs."""

    def results(rows):
        batch = operands | {name: operands[name][rows] for name in ("input", "residual")}
        with lt.batch_invariant():
            training = op.run(batch, scaling, grad[rows])
            inference = op.run(batch, scaling)
        return torch.cat([inference["out"], training["out"], training["input"]], 1)

    whole = results(slice(None))
    rows = [slice(first, first + count) for first, count in BATCHES]
    same = torch.stack([results(batch).eq(whole[batch]).all() for batch in rows]).tolist()
    return [batch for batch, ok in zip(BATCHES, same, strict=True) if not ok]


@pytest.mark.gpu
@each_width
@pytest.mark.parametrize(
    ("op", "scaling"),
    [*itertools.product([LINEAR, *BLOCKS], ["row", "block"]), (LINEAR, "weight_only")],
    ids=id_of,
)
def test_float_weights(op, widths, scaling):
    assert differing_batches(op, scaling, *step_operands(op, (ROWS, *widths), "cuda")) == []


@pytest.mark.gpu
@each_recipe
@each_width
def test_frozen_weights(scaling, widths):
    operands, grad = step_operands(LINEAR, (ROWS, *widths), "cuda")
    operands = with_fp8(operands, "weight", scaling)
    if scaling == "tensor":
        operands["input_scale"] = torch.tensor([0.01], device="cuda")
    assert differing_batches(LINEAR, scaling, operands, grad) == []


@each_op
def test_a_dynamic_scale_for_the_whole_input_is_refused(device, op):
    operands = op.operands(SMALL, BF16, device)
    with lt.batch_invariant():
        assert_refused(lambda: op("tensor", **operands), "tensor", "invarian")
    assert op("tensor", **operands).isfinite().all()


@pytest.mark.parametrize("m", [1, 80])
def test_it_is_refused_with_a_frozen_weight_at_every_size(device, m):
    operands = with_fp8(LINEAR.operands((m, 64, 0, 32), BF16, device), "weight", "tensor")
    with lt.batch_invariant():
        assert_refused(lambda: LINEAR("tensor", **operands), "tensor", "invarian")


def test_a_static_scale_for_the_whole_input_is_accepted(device):
    operands = LINEAR.operands((80, 64, 0, 32), BF16, device, lossless=True) | {"residual": None}
    operands["input_scale"] = torch.tensor([1 / 64], device=device)
    with lt.batch_invariant():
        whole = LINEAR("tensor", **operands)
        part = LINEAR("tensor", **operands | {"input": operands["input"][5:8]})
    assert torch.equal(part, whole[5:8])
