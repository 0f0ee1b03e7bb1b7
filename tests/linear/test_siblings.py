"""Layers that share an input give what they give alone, with fewer passes."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_ltmatmul as lt
from tests.support import zoo
from tests.support.kinds import step
from torch_ltmatmul.nn._siblings import as_siblings


def layers(device, scaling=None, dtype=torch.float32):
    kind, options = (lt.Float8Linear, {"scaling": scaling}) if scaling else (lt.Linear, {})
    made = (kind(48, n, bias=n == 32, **options) for n in (64, 32, 16))
    return nn.ModuleList(made).to(device, dtype)


def projections(qkv, x):
    return [layer(x) for layer in qkv]


def results(body, qkv, shared, *, used=slice(None), autocast=False):
    torch.manual_seed(1)
    leaf = torch.randn(2, 9, 48).to(qkv[0].weight).requires_grad_()
    with torch.autocast(leaf.device.type, torch.bfloat16, enabled=autocast):
        x = leaf * 1
        outs = as_siblings(body, qkv, x) if shared else body(qkv, x)
    loss = sum(out.float().sin().sum() for out in outs[used])
    trained = [leaf, *(p for p in qkv.parameters() if p.requires_grad)]
    return [*outs, *torch.autograd.grad(loss, trained, allow_unused=True)]


def assert_alike(body, qkv, tolerance=1e-5, **options):
    """The input's gradient is rounded in another order."""
    pairs = zip(*(results(body, qkv, shared, **options) for shared in (True, False)), strict=True)
    for actual, expected in pairs:
        assert (actual is None) == (expected is None)
        if expected is not None:
            assert actual.dtype == expected.dtype
            assert (actual - expected).norm() <= tolerance * expected.norm()


def calls(function):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        function()
    return Counter(event.name.split("::")[-1] for event in profiler.events())


@pytest.mark.parametrize("scaling", [None, "tensor", "row", "block", "weight_only"])
@pytest.mark.parametrize("mode", ["bfloat16", "autocast", "first frozen", "float32"])
def test_values_and_gradients(mode, scaling, device):
    qkv = layers(device, scaling, torch.bfloat16 if mode == "bfloat16" else torch.float32)
    qkv[0].requires_grad_(mode != "first frozen")
    tolerance = 1e-2 if mode in ("bfloat16", "autocast") else 1e-5
    assert_alike(projections, qkv, tolerance, autocast=mode == "autocast")


@pytest.mark.parametrize("scaling", [None, "row"])
@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(2, 3), slice(0, 3, 2)])
def test_outputs_may_go_unused(used, scaling, device):
    assert_alike(projections, layers(device, scaling), used=used)


def changing_the_input(qkv, x):
    q = qkv[0](x)
    x.mul_(2)
    return [q, qkv[1](x)]


def cutting_the_history(qkv, x):
    q = qkv[0](x)
    x.detach_().requires_grad_()
    return [q, qkv[1](x)]


def leaving_autocast(qkv, x):
    q = qkv[0](x)
    with torch.autocast(x.device.type, enabled=False):
        return [q, qkv[1](x), qkv[2](x)]


def with_another_input(qkv, x):
    return [qkv[0](x), qkv[1](x.flip(0)), qkv[2](x)]


def with_a_checkpoint(qkv, x):
    return [qkv[0](x), checkpoint(qkv[1], x, use_reentrant=False), qkv[2](x)]


def without_gradients(qkv, x):
    q = qkv[0](x)
    with torch.no_grad():
        k = qkv[1](x)
    return [q, k, qkv[2](x)]


@pytest.mark.parametrize("scaling", [None, "row"])
@pytest.mark.parametrize(
    "body",
    [
        changing_the_input,
        cutting_the_history,
        leaving_autocast,
        with_another_input,
        with_a_checkpoint,
        without_gradients,
    ],
)
def test_what_comes_between_two_layers_is_heeded(body, scaling, device):
    assert_alike(body, layers(device, scaling), 1e-2, autocast=True)


def test_layers_of_different_scalings_cast_for_themselves(device):
    qkv = layers(device, "tensor")
    qkv[1].scaling = "block"
    assert_alike(projections, qkv)


def test_an_input_that_was_overwritten_is_noticed(device):
    x = torch.randn(3, 48, device=device, requires_grad=True) * 1
    qkv = layers(device)
    qkv[0].requires_grad_(False)
    outs = as_siblings(projections, qkv, x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        outs[2].sum().backward()


def test_higher_derivatives_and_transforms(device):
    qkv = layers(device, dtype=torch.float64)
    x = torch.randn(2, 48, dtype=torch.float64, device=device, requires_grad=True)

    def derivatives(run):
        def loss(x):
            return torch.cat(run(qkv, x), -1).sin().sum()

        (grad,) = torch.autograd.grad(loss(x), x, create_graph=True)
        second = torch.autograd.grad(grad.square().sum(), [x, *qkv.parameters()])
        batched = torch.autograd.grad(loss(x), x, x.new_ones(3), is_grads_batched=True)
        return second, batched, torch.vmap(torch.func.grad(loss))(x)

    assert_close(
        derivatives(lambda *args: as_siblings(projections, *args)), derivatives(projections)
    )


@pytest.mark.gpu
def test_a_cast_from_another_stream_is_not_used():
    def on_two_streams(qkv, x):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        torch.cuda._sleep(50_000_000)
        q = qkv[0](x)
        with torch.cuda.stream(side):
            k = qkv[1](x)
        torch.cuda.synchronize()
        return [q, k]

    assert_alike(on_two_streams, layers("cuda", "row"), 1e-2, autocast=True)


def test_an_fp8_input_is_cast_once(device):
    qkv = layers(device, "tensor")
    alone, shared = (calls(lambda s=s: results(projections, qkv, s)) for s in (False, True))
    assert alone["_cast_fp8"] - shared["_cast_fp8"] == 2


def test_a_converted_attention_has_siblings(device):
    pytest.importorskip("transformers")
    stock = zoo.language_model("llama").train().to(device)
    model = lt.convert(copy.deepcopy(stock))
    count = calls(lambda: step(model))["SiblingFunction>"]
    assert count >= 4 * stock.config.num_hidden_layers
