"""PEFT's LoRA on converted models under DDP and FSDP2, against one process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_ltmatmul as lt
from tests.distributed.test_data import check, strictly
from tests.support.kinds import counted
from tests.support.ranks import Cases, id_of, two_ranks  # noqa: F401

cases = Cases()


def adapted(mesh, frozen):
    from tests.support.adapters import with_lora  # here, because a rank is slow to import PEFT

    def part():
        block = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        return nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), block)

    model = nn.Sequential(part(), part()).to(mesh.device_type)
    return with_lora(lt.quantize_weights(model) if frozen else model).get_base_model()


def reference_for(model, frozen):
    """Stock PEFT, but for FP8, where a last bit can round an input the other way."""
    return lt.convert(copy.deepcopy(model)) if frozen else copy.deepcopy(model)


def check_fused(mesh, model, reference, **options):
    def judge(actual, expected):
        strictly({name: grad.float() for name, grad in actual.items()}, expected)

    check(mesh, model, reference, judge=judge, **options)
    with counted() as calls:
        model(torch.randn(4, 32, device=mesh.device_type))
    return calls["lora_linear"], calls["lora_block"]


@cases(frozen=[False, True])
def ddp(mesh, frozen):
    model = adapted(mesh, frozen)
    reference = reference_for(model, frozen)
    model = DistributedDataParallel(lt.convert(model), init_sync=False)  # Gloo lacks FP8
    assert check_fused(mesh, model, reference) == (2, 2)


@cases(frozen=[False, True], mixed=[False, True])
def fsdp(mesh, frozen, mixed):
    dtype = torch.bfloat16 if mixed else torch.float32
    model = adapted(mesh, frozen)
    reference = reference_for(model, frozen or mixed).to(dtype)
    policy = MixedPrecisionPolicy(dtype if mixed else None, torch.float32)
    for module in (*lt.convert(model), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    assert check_fused(mesh, model, reference, dtype=dtype) == (2, 2)
    assert "2 x mlp, 6 x lora" in lt.report(model).totals


@cases()
def fsdp_on_an_adapters_matrix(mesh):
    model = adapted(mesh, frozen=False)
    reference = copy.deepcopy(model)
    lt.convert(model)
    for module in (model[0][0].lora_A["default"], model[0][2][0], model):
        fully_shard(module, mesh=mesh)
    assert check_fused(mesh, model, reference) == (3, 1)


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    pytest.importorskip("peft")
    two_ranks.run(case)
