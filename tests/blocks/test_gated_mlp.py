"""Values and GEMMs of `gated_mlp`, forward and backward."""

from collections import Counter

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import ALIGNED, GATED, UNALIGNED, assert_all_equal, routes_of, usual_dtype
from tests.support.oracle import ACTIVATIONS, DTYPES, name_of
from torch_ltmatmul.testing import unmeasured_gpu


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_training_and_inference(device, dtype, activation):
    operands = GATED.operands(ALIGNED, dtype, device, activation, residual=True)
    GATED.check(operands, activation)
    GATED.check(operands, activation, backward=False)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
@pytest.mark.parametrize("recompute", [False, True])
def test_unaligned_sizes(device, recompute, activation):
    operands = GATED.operands(UNALIGNED, usual_dtype(device), device, activation, residual=True)
    GATED.check(operands, activation, recompute=recompute)


@pytest.mark.parametrize("kept", [None, *GATED.biases])
def test_each_bias_is_optional(device, kept):
    operands = GATED.operands(ALIGNED, usual_dtype(device), device)
    GATED.check(operands | dict.fromkeys(set(GATED.biases) - {kept}), "silu")


def test_default_activation_is_silu(device):
    operands = GATED.operands(ALIGNED, torch.float32, device)
    assert_all_equal(lt.gated_mlp(**operands), lt.gated_mlp(**operands, activation="silu"))


def test_operator_takes_its_tensors_by_position(device):
    operands = GATED.operands(ALIGNED, torch.float32, device, residual=True)
    before = [operands[name] for name in ("input", *GATED.weights)]
    after = [operands[name] for name in ("residual", *GATED.biases)]
    out = torch.ops.torch_ltmatmul.lt_gated_mlp(*before, "gelu", *after, recompute=True)
    torch.testing.assert_close(out, GATED.stock(**operands, activation="gelu"))


def test_gate_and_up_as_halves_of_one_weight(device):
    operands = GATED.operands(ALIGNED, usual_dtype(device), device)
    packed = torch.cat([operands["gate_weight"], operands["up_weight"]])
    operands["gate_weight"], operands["up_weight"] = packed.chunk(2)
    GATED.check(operands, "silu")


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_a_transformer_sized_block_runs_nine_gemms(recompute):
    operands = GATED.operands((2056, 512, 1408, 512), torch.bfloat16, "cuda", bias=False)
    with lt.force_route("unfused"):
        records = lt.explain(GATED.check, operands, "silu", recompute=recompute)
    counts = Counter(record.op for record in records)
    assert (counts["forward"], counts["grad_weight"], len(records)) == (3, 3, 9)


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["bgradb", "column_sum"])
def test_forced_bias_gradient(route):
    operands = GATED.operands(ALIGNED, torch.bfloat16, "cuda")
    with lt.force_route(route):
        records = lt.explain(GATED.check, operands, "silu")
    assert {route} <= set(routes_of(records, "grad_weight")) <= {route, "plain"}


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["padded", "unpadded"])
def test_forced_padding(route):
    operands = GATED.operands(UNALIGNED, torch.bfloat16, "cuda", residual=True)
    with lt.force_route(route):
        records = lt.explain(GATED.check, operands, "silu")
    assert {record.route.endswith("+padded") for record in records} == {route == "padded"}


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [ALIGNED, UNALIGNED], ids=name_of)
def test_rules_for_unmeasured_gpus(sizes):
    with unmeasured_gpu():
        GATED.check(GATED.operands(sizes, torch.bfloat16, "cuda", residual=True), "silu")
