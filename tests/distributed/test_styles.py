"""Modules under `parallelize_module`, against the same modules in one process."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import checkpoint

import torch_ltmatmul as lt
from tests.support.ranks import Cases, Recorder, gradients, id_of, two_ranks, whole  # noqa: F401

cases = Cases()

BLOCKS = {"mlp": lt.MLP, "gated": lt.GatedMLP}


class Layer(nn.Module):
    def __init__(self, block, fp8=None):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.block = BLOCKS[block](32, 64, bias=True, fp8=fp8)

    def forward(self, input):
        return input + self.block(self.norm(input))


def plan_for(model, style, sequence=False):
    inputs, outputs = (
        {f"{end}_layouts": Shard(1)} if sequence else {} for end in ("input", "output")
    )
    plan = {"norm": SequenceParallel()} if sequence else {}
    if style == "block":
        return plan | {"block": lt.distributed.BlockParallel(**inputs, **outputs)}
    *columns, row = (f"block.{name}" for name, _ in model.block.named_children())
    return (
        plan | dict.fromkeys(columns, ColwiseParallel(**inputs)) | {row: RowwiseParallel(**outputs)}
    )


def step(model, input, grad):
    input = input.clone().requires_grad_()
    out = model(input)
    out.backward(grad)
    return {"out": out.detach(), "input": input.grad}


def assert_like(actual, expected, fp8, error=0.08):
    """Shards have their own FP8 scales, so there the two differ as two roundings do."""
    if not fp8:
        torch.testing.assert_close(actual, expected)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= error * value.norm(), name


def check(mesh, model, plan, *, sequence=False, fp8=None, wrap=None):
    """Returns the record of a step of the parallel model, unless that is wrapped."""
    model.to(mesh.device_type, torch.bfloat16 if fp8 else torch.float64)
    input, grad = torch.randn(2, 3, 8, 32).to(next(model.parameters()))
    reference = copy.deepcopy(model)
    expected = step(reference, input, grad)

    def own(tensor):
        return tensor.chunk(mesh.size(), 1)[mesh.get_rank()].contiguous() if sequence else tensor

    parallelize_module(model, mesh, plan)
    recorder = Recorder()
    if wrap:
        actual = step(wrap(model), own(input), own(grad))
    else:
        with recorder:
            actual = step(model, own(input), own(grad))
    expected = {name: own(tensor) for name, tensor in expected.items()} | gradients(reference)
    assert_like(actual | gradients(model), expected, fp8)
    return recorder


@cases(block=BLOCKS, style=["layers", "block"], sequence=[False, True], fp8=[None, "row"])
@cases(block=["gated"], style=["layers", "block"], sequence=[False], fp8=["tensor", "block"])
def transformer_layer(mesh, block, style, sequence, fp8):
    model = Layer(block, fp8)
    recorder = check(mesh, model, plan_for(model, style, sequence), sequence=sequence, fp8=fp8)
    recorder.assert_only_ours()
    assert ("_gemm_fp8" in recorder.names) == bool(fp8)
    if style == "block" and not fp8:
        assert {"mlp": "_linear_forward", "gated": "_gated_backward"}[block] in recorder.names
    if style == "block" and mesh.size() > 1:
        scattered = {"all_gather_into_tensor": 2, "reduce_scatter_tensor": 2}
        assert recorder.collectives == (scattered if sequence else {"all_reduce": 2})


@cases(fp8=[None, "row"])
def the_layer_after_a_pending_all_reduce_is_ours(mesh, fp8):
    layer = lt.Float8Linear if fp8 else lt.Linear
    model = nn.Sequential(layer(32, 64), nn.GELU(), layer(64, 32), layer(32, 32))
    check(mesh, model, {"0": ColwiseParallel(), "2": RowwiseParallel()}, fp8=fp8).assert_only_ours()


@cases()
def block_parallel_takes_a_residual_and_hooked_layers(mesh):
    block = lt.MLP(8, 7, device=mesh.device_type, dtype=torch.float64)
    input, residual = torch.randn(2, 3, 4, 8).to(block.fc1.weight)
    expected = block(input, residual)
    parallelize_module(block, mesh, lt.distributed.BlockParallel(use_local_output=False))
    torch.testing.assert_close(whole(block(input, residual)), expected)
    input.requires_grad_()
    with torch.inference_mode():
        torch.testing.assert_close(whole(block(input, residual)), expected)
    block.fc1.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(whole(block(residual=residual, input=input)), expected)


@cases()
def a_head_under_loss_parallel(mesh):
    head = lt.Linear(8, 11, device=mesh.device_type, dtype=torch.float64)
    input = torch.randn(6, 8).to(head.weight)
    target = torch.randint(11, (6,), device=mesh.device_type)
    reference = copy.deepcopy(head)
    nn.functional.cross_entropy(reference(input), target).backward()
    parallelize_module(head, mesh, ColwiseParallel(use_local_output=False))
    with loss_parallel():
        nn.functional.cross_entropy(head(input), target).backward()
    torch.testing.assert_close(gradients(head), gradients(reference))


@cases(fp8=[None, "row"])
def checkpointed(mesh, fp8):
    model = Layer("gated", fp8)
    plan = plan_for(model, "block")
    check(mesh, model, plan, fp8=fp8, wrap=lambda m: partial(checkpoint, m, use_reentrant=False))


@cases()
def block_parallel_refuses_other_modules(mesh):
    for module, options, message in [
        (nn.Linear(4, 4), {}, r"two or three linear layers.*Linear has \[\]"),
        (lt.MLP(4, 4), {"output_layer": "out"}, r"'out'.*\['fc1', 'fc2'\]"),
        (nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)), {}, "found 1.weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            parallelize_module(module, mesh, lt.distributed.BlockParallel(**options))
        assert all(type(parameter) is nn.Parameter for parameter in module.parameters())


@cases(block=["mlp"], style=["layers"], sequence=[False], fp8=[None])
@cases(block=["gated"], style=["block"], sequence=[True], fp8=[None])
@cases(block=["mlp"], style=["block"], sequence=[False], fp8=["row"])
def compiled(mesh, block, style, sequence, fp8, backend=None):
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def note(graph, _):
        graphs.append(graph.code)
        return graph

    def wrap(model):
        noting = aot_autograd(fw_compiler=note, bw_compiler=note)
        return torch.compile(model, fullgraph=True, backend=backend or noting)

    torch.compiler.reset()
    model = Layer(block, fp8)
    check(mesh, model, plan_for(model, style, sequence), sequence=sequence, fp8=fp8, wrap=wrap)
    if backend is None:
        assert len(graphs) == 2
        assert all("torch_ltmatmul" in code and "mm.default" not in code for code in graphs)


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    two_ranks.run(case)
