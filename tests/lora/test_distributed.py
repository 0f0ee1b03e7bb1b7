"""A block with adapters on `DTensor`s, split as tensor parallelism splits it."""

import pytest
import torch

from tests.distributed.test_ops import S0, S1, R
from tests.support.lora import FP64, Case, make_case, results
from tests.support.ranks import Cases, id_of, spread, two_ranks, whole  # noqa: F401

cases = Cases()


@cases()
def values_and_gradients_are_those_of_whole_tensors(mesh):
    case = make_case("gated_mlp", "cpu", FP64, bias=False)
    by_columns = dict.fromkeys(["weight0", "weight1", "lora_b0", "lora_b1"], S0)
    placements = by_columns | {"weight2": S1, "lora_a2": S1}
    shards = {n: spread(t, mesh, placements.get(n, R)).detach() for n, t in case.tensors().items()}
    actual = results(Case.ours, case.with_tensors(shards))
    torch.testing.assert_close({n: whole(t) for n, t in actual.items()}, results(Case.stock, case))


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    two_ranks.run(case)
