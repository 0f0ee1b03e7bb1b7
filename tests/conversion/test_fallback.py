"""A fused block steps aside for hooks, adapters, wrappers and other later changes."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import torch_ltmatmul as lt
from tests.support.stock_models import (
    WIDTH,
    assert_same_function,
    bert,
    blocks_run,
    converted_copy,
    gpt2,
    input_for,
    llama,
    ops_run,
    records,
    sequential,
    vit,
)

BYPASSED = [
    *((gpt2, f"transformer.h.0.mlp.{name}") for name in ("c_fc", "act", "c_proj", "dropout")),
    *((llama, f"model.layers.0.mlp.{name}") for name in ("gate_proj", "up_proj", "act_fn")),
    *((vit, f"blocks.0.mlp.{name}") for name in ("drop1", "norm", "fc2")),
    *(
        (bert, f"bert.encoder.layer.0.{name}")
        for name in ("intermediate", "intermediate.dense", "output", "output.dropout")
    ),
]


@pytest.mark.parametrize(("make", "name"), BYPASSED)
def test_a_hook_on_any_inner_module_takes_effect(make, name):
    stock = make()
    model = converted_copy(stock)
    for each in (stock, model):
        handle = each.get_submodule(name).register_forward_hook(lambda _, args, out: out.sin())
    assert blocks_run(model) == name.endswith(".dropout")  # that one follows the fused op
    assert_same_function(model, stock)
    handle.remove()
    assert blocks_run(model) == 1


class Adapter(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x) + x.sum(-1, keepdim=True)


CHANGES = {
    "pre_hook": lambda m: m[3].register_forward_pre_hook(lambda _, args: -args[0]),
    "backward_hook": lambda m: m[1].register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "backward_pre_hook": lambda m: m[3].register_full_backward_pre_hook(lambda _, g: (2 * g[0],)),
    "adapter": lambda m: m.__setitem__(0, Adapter(m[0])),
    "activation": lambda m: m.__setitem__(1, nn.ReLU()),
    "attribute": lambda m: setattr(m[1], "approximate", "tanh"),
    "own_forward": lambda m: setattr(m[1], "forward", torch.tanh),
    "live_dropout": lambda m: m[2].train(),
    "pruning": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
    "parametrization": lambda m: parametrize.register_parametrization(m[0], "weight", nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_block_calls_its_layers_one_by_one(change):
    stock = sequential(nn.GELU(), nn.Dropout(0.5)).eval()
    model = converted_copy(stock)
    assert blocks_run(model) == 1
    change(stock), change(model)
    assert records(model)[""].status == "unfused"
    assert ops_run(model)["lt_linear"] == 2
    assert_same_function(model, stock)
    assert not any(isinstance(module, lt.Linear) for module in lt.revert(model).modules())
    assert_same_function(model, stock)


def test_global_hooks_see_every_layer():
    model, seen = lt.convert(sequential()), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        model(input_for(model))
    assert seen == [*model, model]


def test_accelerates_hooks_work_after_convert_and_after_revert():
    hooks = pytest.importorskip("accelerate.hooks")
    stock = gpt2()
    model = converted_copy(stock)
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    assert_same_function(model, stock)
    assert ops_run(lt.revert(model))["lt_linear"] == 0
    assert_same_function(model, stock)


@contextlib.contextmanager
def one_rank():
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield dist.device_mesh.init_device_mesh("cpu", (1,))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("order", ["convert_first", "shard_first"])
def test_fully_shard_before_or_after(order):
    from torch.distributed.fsdp import FSDPModule, fully_shard

    stock = nn.Sequential(sequential(), nn.Linear(WIDTH, WIDTH))
    model, x = converted_copy(stock), input_for(stock)
    with one_rank() as mesh:
        if order == "shard_first":
            lt.revert(model)
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        statuses = [records(lt.convert(model))[name] for name in ("0", "1")]
        if order == "shard_first":
            assert all("convert first" in record.reason for record in statuses)
        else:
            assert [record.status for record in statuses] == ["fused", "converted"]
        with torch.no_grad():
            torch.testing.assert_close(model(x), stock(x))
            torch.testing.assert_close(lt.revert(model)(x), stock(x))
        assert {record.status for record in lt.report(model)} == {"skipped"}
        assert all(isinstance(module, FSDPModule) for module in model)
