"""DDP and FSDP2, against one process that takes each rank's batch in turn."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

import torch_ltmatmul as lt
from tests.distributed.test_styles import Layer, assert_like, plan_for
from tests.support.ranks import Cases, Ranks, Recorder, gradients, id_of, submesh, two_ranks, whole  # noqa: F401

cases = Cases()
FP8 = [None, "tensor", "row", "block"]


class Transposed(nn.Module):
    """Stores its weight as GPT-2 does."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 32) / 6)

    def forward(self, input):
        return lt.linear(input, self.weight.t())


class Adapted(nn.Module):
    """A frozen FP8 layer with a low-rank adapter."""

    def __init__(self, scaling):
        super().__init__()
        self.base = lt.quantize_weights(nn.Linear(32, 32), scaling)
        self.down, self.up = lt.Linear(32, 4, bias=False), lt.Linear(4, 32, bias=False)

    def forward(self, input):
        return self.base(input) + self.up(self.down(input))


def build(mesh, fp8):
    first = lt.Float8Linear(32, 32, scaling=fp8) if fp8 else lt.Linear(32, 32)
    blocks = lt.MLP(32, 47, fp8=fp8), lt.GatedMLP(32, 48, fp8=fp8)
    return nn.Sequential(first, *blocks, Transposed()).to(mesh.device_type)


def loss_of(model, input):
    return model(input).float().square().mean()


def strictly(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert actual[name].dtype == value.dtype
        assert (actual[name] - value).norm() <= 1e-5 * value.norm(), name


def check(mesh, model, reference, *, dtype=torch.float32, judge=strictly):
    """Two steps give the gradients that `reference` gets from all batches."""
    for _ in range(2):
        batches = torch.randn(mesh.size(), 3, 4, 32, device=mesh.device_type).to(dtype)
        expected = []
        for batch in batches:
            reference.zero_grad()
            loss_of(reference, batch).backward()
            expected.append(gradients(reference))
        model.zero_grad()
        loss_of(model, batches[mesh.get_local_rank()]).backward()
        mean = {n: torch.stack([g[n].float() for g in expected]).mean(0) for n in expected[0]}
        actual = gradients(getattr(model, "module", model))
        judge(actual, mean)


@cases(fp8=FP8, bucket_view=[False, True])
def ddp(mesh, fp8, bucket_view):
    model = build(mesh, fp8)
    model[0].weight.data = model[0].weight.data.t().contiguous().t()
    reference = copy.deepcopy(model)
    model = DistributedDataParallel(model, gradient_as_bucket_view=bucket_view)
    strides = []  # DDP warns of a gradient that lies otherwise, but only once in a process
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p: strides.append(p.grad.stride() == p.stride())
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Grad strides")
        check(mesh, model, reference)
    assert strides and all(strides)


@cases(option=["find_unused_parameters", "static_graph"])
def ddp_options(mesh, option):
    model = build(mesh, "row")
    reference = copy.deepcopy(model)
    check(mesh, DistributedDataParallel(model, **{option: True}), reference)


@cases()
def ddp_accumulates_without_a_reduction(mesh):
    model = build(mesh, None)
    reference, wrapped = copy.deepcopy(model), DistributedDataParallel(model)
    batches = torch.randn(2, mesh.size(), 4, 32, device=mesh.device_type)
    for batch in batches.flatten(0, 1):
        (loss_of(reference, batch) / mesh.size()).backward()
    first, second = batches[:, mesh.get_local_rank()]
    with wrapped.no_sync():
        loss_of(wrapped, first).backward()
    loss_of(wrapped, second).backward()
    strictly(gradients(model), gradients(reference))


@cases(scaling=["row", "weight_only"])
def ddp_with_frozen_fp8_weights(mesh, scaling):
    model = nn.Sequential(Adapted(scaling), Adapted(scaling)).to(mesh.device_type)
    reference = copy.deepcopy(model)
    model = DistributedDataParallel(model, init_sync=torch.distributed.get_backend() != "gloo")
    check(mesh, model, reference)


def shard_children(model, **options):
    for module in (*model, model):
        fully_shard(module, **options)
    return model


@cases(fp8=FP8, mixed=[False, True])
def fsdp(mesh, fp8, mixed):
    dtype = torch.bfloat16 if mixed else torch.float32
    model = build(mesh, fp8)
    reference = copy.deepcopy(model).to(dtype)
    shard_children(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    check(mesh, model, reference, dtype=dtype)
    with torch.no_grad(), Recorder() as recorder:
        model(torch.randn(4, 32, device=mesh.device_type))
    recorder.assert_only_ours()
    assert {"lt_mlp", "lt_gated_mlp"} < set(recorder.names)


@cases(fp8=FP8)
def nothing_keeps_a_weight_that_fsdp_has_resharded(mesh, fp8):
    blocks = lt.MLP(256, 256, fp8=fp8), lt.GatedMLP(256, 256, fp8=fp8)
    model = nn.Sequential(*blocks).to(mesh.device_type, torch.bfloat16)
    shard_children(model, mesh=mesh, reshard_after_forward=True)
    input = torch.randn(16, 256, device=mesh.device_type, dtype=torch.bfloat16, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = model(input)
    weights = [tensor for tensor in saved if tensor.numel() >= 256 * 256]
    assert [tensor.untyped_storage().nbytes() for tensor in weights] == [0] * 5
    out.sum().backward()
    assert input.grad.isfinite().all()


@cases(fp8=[None, "row"])
def fsdp_on_an_inner_layer_of_a_block(mesh, fp8):
    model = build(mesh, fp8)
    reference = copy.deepcopy(model)
    for layer in (reference[1].fc1, reference[2].down_proj):  # it then goes layer by layer too
        layer.register_forward_hook(lambda *_: None)
    for module in (model[1].fc1, model[2].down_proj, model):
        fully_shard(module, mesh=mesh)
    check(mesh, model, reference)


@cases(fp8=[None, "row"])
def fsdp_from_the_meta_device(mesh, fp8):
    def make():
        return nn.Sequential(lt.LinearActivation(32, 32, "gelu"), lt.GatedMLP(32, 47, fp8=fp8))

    with torch.device("meta"):
        model = shard_children(make(), mesh=mesh)
    model.to_empty(device=mesh.device_type)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    reference = make().to(mesh.device_type)
    reference.load_state_dict({name: whole(t) for name, t in model.state_dict().items()})
    torch.manual_seed(1)
    check(mesh, model, reference)


@cases(scaling=["row", "block"], mixed=[False, True])
def fsdp_with_frozen_fp8_weights(mesh, scaling, mixed):
    dtype = torch.bfloat16 if mixed else torch.float32
    model = nn.Sequential(Adapted(scaling), Adapted(scaling)).to(mesh.device_type)
    reference = copy.deepcopy(model).to(dtype)
    policy = MixedPrecisionPolicy(dtype if mixed else None, torch.float32)
    shard_children(model, mesh=mesh, mp_policy=policy)
    shard = model[0].base.weight.to_local()
    assert (shard.dtype, len(shard)) == (torch.float8_e4m3fn, 32 // mesh.size())
    check(mesh, model, reference, dtype=dtype)


@cases(style=["layers", "block"], fp8=[None, "row"])
def fsdp_over_tensor_parallelism(mesh, style, fp8):
    ways = min(2, mesh.size())
    grid = submesh(mesh, (mesh.size() // ways, ways), ("data", "tensor"))
    model = nn.Sequential(Layer("mlp", fp8), Layer("gated", fp8)).to(mesh.device_type)
    reference = copy.deepcopy(model)
    for layer in model:
        parallelize_module(layer, grid["tensor"], plan_for(layer, style))
    shard_children(model, mesh=grid["data"])
    assert model[0].block.fc1.weight.to_local().shape == (64 // mesh.size(), 32)
    check(grid["data"], model, reference, judge=partial(assert_like, fp8=fp8) if fp8 else strictly)


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    two_ranks.run(case)


def test_two_ranks_of_fsdp_by_two_of_tensor_parallelism():
    with Ranks(4) as ranks:
        for case in cases:
            if case.func is fsdp_over_tensor_parallelism:
                ranks.run(case)
