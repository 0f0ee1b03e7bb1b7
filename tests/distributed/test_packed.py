"""The packed gated block on `DTensor`s."""

import itertools

import pytest
import torch

import torch_ltmatmul as lt
from tests.distributed.test_ops import S0, S1, R, compare, distributed
from tests.support.blocks import PACKED, trainable
from tests.support.ranks import Cases, Recorder, id_of, two_ranks, whole  # noqa: F401

cases = Cases()
COLUMN_THEN_ROW = {"gate_up_weight": S0, "gate_up_bias": S0, "down_weight": S1}


@cases(gate_first=[True, False], hidden=[8, 7])
def any_placements(mesh, gate_first, hidden):
    operands = PACKED.operands((5, 8, hidden, 6), torch.float64, "cpu", residual=True)
    for input, first, last in itertools.product([S0, S1], [R, S0, S1], [R, S0, S1]):
        placements = {"input": input, "gate_up_weight": first, "down_weight": last}
        shards = distributed(operands, mesh, placements)
        compare(lt.packed_gated_mlp, PACKED.stock, operands, shards, gate_first=gate_first)


@cases()
def it_stays_fused_on_split_tokens(mesh):
    shards = distributed(
        PACKED.operands((6, 8, 7, 6), torch.float64, "cpu", residual=True), mesh, {"input": S0}
    )
    with torch.inference_mode(), Recorder() as recorder:
        assert lt.packed_gated_mlp(**shards).placements == (S0,)
    assert recorder.names == ["lt_packed_gated_mlp"]


@cases()
def double_backward(mesh):
    def penalised(fn, operands):
        tensors = list(operands.values())
        first = torch.autograd.grad(fn(**operands).sin().sum(), tensors, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), tensors)
        return [whole(grad) for grad in second]

    operands = PACKED.operands((5, 8, 7, 6), torch.float64, "cpu", residual=True)
    actual = penalised(lt.packed_gated_mlp, distributed(operands, mesh, COLUMN_THEN_ROW))
    torch.testing.assert_close(actual, penalised(PACKED.stock, trainable(operands)))


@cases(scaling=["tensor", "row", "block"])
def sharded_weights_stay_in_fp8(mesh, scaling):
    operands = PACKED.operands((45, 48, 64, 40), torch.bfloat16, "cpu", residual=True)
    with Recorder() as recorder:
        out = lt.packed_gated_mlp(**distributed(operands, mesh, COLUMN_THEN_ROW), fp8=scaling)
    assert recorder.names.count("_gemm_fp8") == 2
    expected = PACKED.stock(**operands).float()
    assert (whole(out).float() - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    two_ranks.run(case)
