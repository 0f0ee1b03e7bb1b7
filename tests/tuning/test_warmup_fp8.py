"""`warmup` over the FP8 modules."""

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.frozen import each_scaling, unchanged
from torch_ltmatmul._ops import OPS


def one_of_each(scaling, **options):
    fp8 = None if scaling == "weight_only" else scaling
    return nn.Sequential(
        lt.Float8Linear(128, 256, scaling=scaling, **options),
        lt.MLP(256, 384, fp8=fp8, **options),
        lt.GatedMLP(256, 512, fp8=fp8, **options),
        lt.quantize_weights(lt.MLP(256, 640, bias=False, **options), scaling),
    )


@pytest.fixture
def calls(monkeypatch):
    """The scaling, the output's width and its dtype of each call, and a mark for each backward."""
    made = []

    def spy_on(name):
        def spy(*args, **kwargs):
            out = getattr(lt, name)(*args, **kwargs)
            made.append((kwargs.get("scaling") or kwargs["fp8"], out.shape[1], out.dtype))
            if out.requires_grad:
                out.register_hook(lambda _: made.append("backward"))
            return out

        monkeypatch.setitem(OPS, name, OPS[name]._replace(function=spy))

    for name in ("linear_fp8", "mlp", "gated_mlp"):
        spy_on(name)
    return made


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_each_module_runs_with_its_scaling_in_the_models_dtype(device, calls, scaling):
    model = one_of_each(scaling).to(device, torch.float16).eval()
    with unchanged(model):
        edges = lt.warmup(model, 9)
    assert calls == [(scaling, n, torch.float16) for n in (256, 256, 256, 640, 256) for _ in edges]


@pytest.mark.parametrize("training", [False, True])
def test_a_frozen_layer_rehearses_its_inputs_gradient_in_training(calls, training):
    edges = lt.warmup(lt.QuantizedLinear(16, 16, bias=False).train(training), 9)
    assert calls.count("backward") == (len(edges) if training else 0)


def test_frozen_layers_that_need_other_plans_are_distinct(calls):
    options = [{}, {"scaling": "weight_only"}, {"static": True}, {"dtype": torch.bfloat16}]
    model = nn.Sequential(*(lt.QuantizedLinear(16, 16, False, **each) for each in options * 2))
    assert len(lt.warmup(model.eval(), 9)) * len(options) == len(calls)


@pytest.mark.gpu
@each_scaling
def test_no_plan_is_built_afterwards(scaling):
    model = one_of_each(scaling, device="cuda", dtype=torch.bfloat16)
    lt.cache_clear()
    edges = lt.warmup(model, 100)
    misses = lt.cache_info().misses
    for tokens in edges:
        input = torch.randn(tokens, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        out = model(input)
        out.backward(torch.randn_like(out))
        with torch.no_grad():
            model(input)
    assert lt.cache_info().misses == misses > 0
