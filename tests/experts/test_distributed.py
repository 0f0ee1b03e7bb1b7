"""Experts that are split among ranks."""

import pytest
import torch
import torch.distributed as dist

from tests.distributed.test_ops import R
from tests.support.experts import operands, our_experts, routing, stock_experts
from tests.support.ranks import Cases, id_of, spread, two_ranks  # noqa: F401

cases = Cases()


@cases()
def each_ranks_experts_add_up_to_all(mesh):
    torch.manual_seed(0)
    index, first = routing(9, 3, 4), 2 * dist.get_rank()
    input, weights, *stacks = operands(index, 4, 8, 4, torch.float64, "cpu", bias=True)
    out = our_experts(index - first, input, weights, *(each[first : first + 2] for each in stacks))
    dist.all_reduce(out)
    torch.testing.assert_close(out, stock_experts(index, input, weights, *stacks))


@cases()
def dtensors_are_refused(mesh):
    index = routing(9, 3, 4)
    input, weights, *stacks = operands(index, 4, 8, 4, torch.float32, "cpu")
    stacks = [spread(each, mesh, R) for each in stacks]
    for activation in ("silu", lambda pre: pre[:, :4]):
        with pytest.raises((TypeError, NotImplementedError), match="DTensor"):
            our_experts(index, input, weights, *stacks, activation=activation)


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    two_ranks.run(case)
