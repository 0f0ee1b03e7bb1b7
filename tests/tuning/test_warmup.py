"""`warmup`: which calls it makes, and that it leaves no trace but plans."""

import contextlib
import copy
from functools import partial

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.blocks import assert_all_equal
from torch_ltmatmul._library import ops
from torch_ltmatmul._ops import OPS
from torch_ltmatmul._switches import switched_on


def one_of_each(**options):
    return nn.Sequential(
        lt.Linear(16, 32, **options),
        lt.LinearActivation(32, 24, "relu", bias=False, **options),
        nn.Sequential(lt.MLP(24, 64, activation="gelu_tanh", **options)),
        lt.GatedMLP(24, 48, **options),
    )


@pytest.fixture
def calls(monkeypatch):
    """The function's name and the output of each call that `warmup` makes."""
    made = []

    def spy_on(name):
        def spy(*args, **kwargs):
            made.append((name, getattr(lt, name)(*args, **kwargs)))
            return made[-1][1]

        monkeypatch.setitem(OPS, name, OPS[name]._replace(function=spy))

    for name in ("linear", "mlp", "gated_mlp"):
        spy_on(name)
    return made


@pytest.mark.parametrize("max_tokens", [1, 17, 1000, 100_000])
def test_edges_ascend_and_just_cover_the_count(max_tokens):
    edges = lt.warmup(nn.Identity(), max_tokens)
    assert edges == sorted(set(edges))
    assert [edge for edge in edges if edge >= max_tokens] == edges[-1:]


@pytest.mark.parametrize("max_tokens", [0, -977, 2**31, 97.5, "many"])
def test_a_bad_count_is_shown(max_tokens):
    with pytest.raises(ValueError, match=str(max_tokens)):
        lt.warmup(lt.Linear(4, 4), max_tokens)


def test_a_model_must_be_a_module():
    with pytest.raises(TypeError, match="list"):
        lt.warmup([lt.Linear(4, 4)], 8)


def test_each_distinct_module_runs_once_at_each_edge(calls):
    model = nn.Sequential(one_of_each(), one_of_each(), nn.Linear(3, 5)).eval()
    edges = lt.warmup(model, 40)
    modules = [("linear", 32), ("linear", 24), ("mlp", 24), ("gated_mlp", 24)]
    expected = [(name, edge, n) for name, n in modules for edge in edges]
    assert [(name, *out.shape) for name, out in calls] == expected


def test_modules_that_need_other_plans_are_distinct(calls):
    model = nn.Sequential(
        lt.MLP(8, 16),
        lt.MLP(8, 16, activation="relu"),
        lt.MLP(8, 16, bias=False),
        lt.MLP(8, 16, recompute=True),
        lt.MLP(8, 16, dtype=torch.float64),
        lt.MLP(8, 16).requires_grad_(False),
    )
    assert len(lt.warmup(model.eval(), 8)) * len(model) == len(calls)


@pytest.mark.parametrize(
    ("prepare", "mode", "trains"),
    [
        pytest.param(nn.Module.train, contextlib.nullcontext, True, id="training"),
        pytest.param(nn.Module.eval, contextlib.nullcontext, False, id="eval"),
        pytest.param(lambda m: m.requires_grad_(False), contextlib.nullcontext, False, id="frozen"),
        pytest.param(nn.Module.train, torch.no_grad, False, id="no_grad"),
        pytest.param(nn.Module.train, torch.inference_mode, False, id="inference_mode"),
    ],
)
def test_backward_is_rehearsed_only_for_training(calls, prepare, mode, trains):
    model = prepare(one_of_each())
    with mode():
        count = len(lt.warmup(model, 20)) * len(model)
    tracked = [out.requires_grad for _, out in calls]
    assert (tracked.count(False), tracked.count(True)) == (count, count if trains else 0)


def test_the_callers_autocast_applies(device, calls):
    model = one_of_each(device=device)
    with torch.autocast(device, torch.bfloat16):
        lt.warmup(model, 20)
        out = model(torch.randn(4, 16, device=device))
    assert {out.dtype for _, out in calls} == {torch.bfloat16}
    out.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_block_that_cannot_fuse_counts_as_its_layers(calls):
    model = lt.MLP(8, 16).eval()
    model.fc1 = nn.Sequential(model.fc1)
    lt.warmup(model, 1)
    assert {(name, out.shape[1]) for name, out in calls} == {("linear", 16), ("linear", 8)}


def test_a_model_on_the_meta_device_is_left_alone(calls):
    assert lt.warmup(one_of_each(device="meta"), 20)[-1] >= 20
    assert calls == []


def test_no_hook_gradient_or_random_state_is_touched(device):
    model, fired = one_of_each(device=device), []
    model[0].weight.grad = torch.ones_like(model[0].weight)
    for module in model:
        module.register_forward_hook(lambda *_: fired.append("module"))
    for parameter in model.parameters():
        parameter.register_hook(lambda _: fired.append("parameter"))

    def state():
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        random = torch.cuda.get_rng_state() if device == "cuda" else torch.get_rng_state()
        return copy.deepcopy([model.state_dict(), gradients, random])

    before = state()
    lt.warmup(model, 20)
    assert fired == []
    assert_all_equal(state(), before)


def train_and_infer(model, tokens, dtype, width=16):
    input = torch.randn(tokens, width, dtype=dtype, device="cuda", requires_grad=True)
    out = model(input)
    out.backward(torch.randn_like(out))
    with torch.no_grad():
        model(input)


@pytest.mark.gpu
def test_no_plan_is_built_afterwards():
    model = one_of_each(device="cuda", dtype=torch.bfloat16)
    lt.cache_clear()
    edges = lt.warmup(model, 100)
    misses = lt.cache_info().misses
    for tokens in edges:
        train_and_infer(model, tokens, torch.bfloat16)
    assert lt.cache_info().misses == misses > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "build",
    [
        partial(lt.GatedMLP, bias=True),
        partial(lt.GatedMLP, bias=False),
        partial(lt.MLP, activation="gelu"),
        partial(lt.LinearActivation, activation="silu"),
    ],
)
def test_counts_that_our_own_gemm_leaves_to_the_library_are_planned(build):
    model = build(1024, 4096, device="cuda", dtype=torch.bfloat16)
    lt.cache_clear()
    edges = lt.warmup(model, 2048)
    misses = lt.cache_info().misses
    with switched_on("library_only"):
        for tokens in edges:
            train_and_infer(model, tokens, torch.bfloat16, 1024)
    assert lt.cache_info().misses == misses


@pytest.mark.gpu
def test_inside_autotune_it_tunes_every_bucket(request):
    request.addfinalizer(lt.cache_clear)
    lt.cache_clear()
    model = lt.Linear(16, 32, bias=False, device="cuda", dtype=torch.bfloat16)
    start, random_state = ops._tuning_progress()[0], torch.cuda.get_rng_state()
    with lt.autotune(progress=False):
        edges = lt.warmup(model, 12)
        tuned = ops._tuning_progress()[0]
        assert torch.equal(torch.cuda.get_rng_state(), random_state)
        for tokens in edges:
            train_and_infer(model, tokens, torch.bfloat16)
    assert ops._tuning_progress()[0] == tuned > start
