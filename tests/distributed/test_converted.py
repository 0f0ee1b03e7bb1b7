"""Converted models in parallel, against the stock ones in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import torch_ltmatmul as lt
from tests.distributed.test_data import check, strictly
from tests.distributed.test_styles import assert_like
from tests.support.kinds import counted
from tests.support.ranks import Cases, Recorder, gradients, id_of, two_ranks  # noqa: F401

cases, transformers_cases, lora_cases = Cases(), Cases(), Cases()


def sequential():
    block = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
    return nn.Sequential(nn.LayerNorm(32), block), "1", ["0", "2"], torch.randn(2, 8, 32)


def llama():
    from transformers import LlamaConfig, LlamaModel

    config = LlamaConfig(
        vocab_size=40,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    layers = ["gate_proj", "up_proj", "down_proj"]
    return LlamaModel(config), "layers.0.mlp", layers, torch.randint(40, (2, 8))


def gpt2():
    from transformers import GPT2Config, GPT2Model

    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = GPT2Config(vocab_size=40, n_positions=8, n_embd=32, n_layer=1, n_head=2, **dropouts)
    return GPT2Model(config), "h.0.mlp", None, torch.randint(40, (2, 8))


MODELS = {"sequential": sequential, "llama": llama, "gpt2": gpt2}


def parallel(model, mesh, way, block, layers):
    if way == "ddp":
        return DistributedDataParallel(model)
    if way == "fsdp":
        fully_shard(model.get_submodule(block), mesh=mesh)
        return fully_shard(model, mesh=mesh)
    if way == "block":
        return parallelize_module(model, mesh, {block: lt.distributed.BlockParallel()})
    *columns, row = (f"{block}.{name}" for name in layers)
    plan = dict.fromkeys(columns, ColwiseParallel()) | {row: RowwiseParallel()}
    if block.startswith("layers"):
        plan |= {f"layers.0.self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan["layers.0.self_attn.o_proj"] = RowwiseParallel()
    return parallelize_module(model, mesh, plan)


@cases(name=["sequential"], way=["ddp", "fsdp", "layers", "block"], fp8=[None, "tensor"])
@transformers_cases(name=["llama"], way=["ddp", "fsdp", "layers", "block"], fp8=[None, "tensor"])
@transformers_cases(name=["gpt2"], way=["ddp", "fsdp", "block"], fp8=[None])
def converted(mesh, name, way, fp8):
    stock, block, layers, input = MODELS[name]()
    stock, input = stock.to(mesh.device_type), input.to(mesh.device_type)
    model = lt.convert(copy.deepcopy(stock), fp8=fp8, filter=lambda *_: True)
    grad = torch.randn(2, 8, 32, device=mesh.device_type)

    def step(wrapped, model):
        out = wrapped(input)
        out = getattr(out, "last_hidden_state", out)
        out.backward(grad)
        return {"out": out.detach()} | gradients(model)

    wrapped = parallel(model, mesh, way, block, layers)
    mode = torch.inference_mode if way in ("layers", "block") else torch.no_grad
    with mode(), Recorder() as recorder:
        wrapped(input)
    assert not {"mm", "addmm", "linear"} & set(recorder.names)
    assert ("lt_linear_fp8" if fp8 else "lt_linear") in recorder.names or name == "sequential"
    assert any("mlp" in called for called in recorder.names) == (way != "layers")
    actual, expected = step(wrapped, model), step(stock, stock)
    if fp8:
        assert_like(actual, expected, fp8, error=0.15)
    else:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def adapted(mesh, frozen):
    from tests.support.adapters import with_lora  # here, because a rank is slow to import PEFT

    def part():
        block = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        return nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), block)

    model = with_lora(nn.Sequential(part(), part()).to(mesh.device_type)).get_base_model()
    return lt.quantize_weights(model) if frozen else model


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


@lora_cases(frozen=[False, True])
def lora_under_ddp(mesh, frozen):
    model = adapted(mesh, frozen)
    reference = reference_for(model, frozen)
    model = DistributedDataParallel(lt.convert(model), init_sync=False)  # Gloo lacks FP8
    assert check_fused(mesh, model, reference) == (2, 2)


@lora_cases(frozen=[False, True], mixed=[False, True])
def lora_under_fsdp(mesh, frozen, mixed):
    dtype = torch.bfloat16 if mixed else torch.float32
    model = adapted(mesh, frozen)
    reference = reference_for(model, frozen or mixed).to(dtype)
    policy = MixedPrecisionPolicy(dtype if mixed else None, torch.float32)
    for module in (*lt.convert(model), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    assert check_fused(mesh, model, reference, dtype=dtype) == (2, 2)
    assert "2 x mlp, 6 x lora" in lt.report(model).totals


@lora_cases()
def fsdp_on_an_adapters_matrix(mesh):
    model = adapted(mesh, frozen=False)
    reference = copy.deepcopy(model)
    lt.convert(model)
    for module in (model[0][0].lora_A["default"], model[0][2][0], model):
        fully_shard(module, mesh=mesh)
    assert check_fused(mesh, model, reference) == (3, 1)


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    two_ranks.run(case)


@pytest.mark.parametrize("case", transformers_cases, ids=id_of)
def test_transformers_on_two_ranks(two_ranks, case):  # noqa: F811
    pytest.importorskip("transformers")
    two_ranks.run(case)


@pytest.mark.parametrize("case", lora_cases, ids=id_of)
def test_lora_on_two_ranks(two_ranks, case):  # noqa: F811
    pytest.importorskip("peft")
    two_ranks.run(case)
