"""The losses on `DTensor`s, against one process."""

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import Replicate, Shard
from torch.testing import assert_close

import torch_ltmatmul as lt
from tests.support.loss import EVERYTHING, REDUCTIONS, head_operands, stock_head_loss, stock_loss
from tests.support.oracle import output_and_gradients
from tests.support.ranks import Cases, id_of, spread, two_ranks, whole  # noqa: F401

R, S0, S1, S2 = Replicate(), Shard(0), Shard(1), Shard(2)
cases = Cases()

# The placements of the input, and of the weight.
HEADS = {
    "vocabulary": (R, S0),
    "features": (S2, S1),
    "batch": (S0, R),
    "sequence_and_vocabulary": (S1, S0),
    "replicated": (R, R),
}


def operands(mesh):
    """No size divides evenly, and the first sequence is ignored."""
    input, weight, target, bias = head_operands(15, 7, 11, torch.float64, mesh.device_type)
    target[:5] = -100
    return input.view(3, 5, 7), weight, target.view(3, 5), bias


def compare(out, shards, reference, tensors):
    grad = torch.rand(out.shape, dtype=out.dtype)
    whole(out).backward(grad)
    expected = output_and_gradients(reference, tensors, grad)
    assert_close([whole(out), *(whole(shard.grad) for shard in shards)], expected)


@cases(layout=HEADS, reduction=REDUCTIONS)
def head(mesh, layout, reduction):
    input, weight, target, bias = operands(mesh)
    of_input, of_weight = HEADS[layout]
    x, w = spread(input, mesh, of_input), spread(weight, mesh, of_weight)
    b = spread(bias, mesh, S0 if of_weight == S0 else R)
    options = {"reduction": reduction, **EVERYTHING}
    compare(
        lt.linear_cross_entropy(x, w, target, b, **options),
        (x, w, b),
        lambda x, w, b: stock_head_loss(x, w, target, b, **options),
        (input, weight, bias),
    )
    assert w.grad.placements == w.placements or of_weight == R


@cases(dim=range(3), reduction=REDUCTIONS)
def given_logits(mesh, dim, reduction):
    input, weight, target, _ = operands(mesh)
    logits = F.linear(input, weight)
    shards = spread(logits, mesh, Shard(dim))
    labels = torch.distributed.tensor.distribute_tensor(target, mesh, [S0])
    out = lt.cross_entropy(shards, labels, reduction=reduction)
    compare(out, [shards], lambda z: stock_loss(z, target, reduction=reduction), [logits])


@cases()
def every_token_ignored(mesh):
    input, weight, target, _ = operands(mesh)
    w = spread(weight, mesh, S0)
    loss = lt.linear_cross_entropy(spread(input, mesh, R), w, target.fill_(-100))
    loss.backward()
    assert whole(loss).isnan()
    assert not whole(w.grad).any()


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    two_ranks.run(case)
