"""Activations beyond ReLU, GELU and SiLU, in the models and the spellings that use them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ltmatmul as lt
from tests.support.frozen import relative_error
from tests.support.stock_models import (
    NO_SPECIAL_TOKENS,
    SIZES,
    assert_as_accurate,
    assert_same_function,
    assert_treated_alike,
    block_of,
    blocks_run,
    converted_copy,
    everything,
    input_for,
    ops_in,
    results,
    traced,
    vit,
    with_biases,
)


def clip():
    transformers = pytest.importorskip("transformers")
    config = transformers.CLIPTextConfig(**SIZES | NO_SPECIAL_TOKENS | {"eos_token_id": 2})
    return with_biases(transformers.CLIPTextModel(config))


MODELS = {
    "clip": (clip, "quick_gelu"),
    "timm_clip": (partial(vit, act_layer="quick_gelu"), "quick_gelu"),
}
each_model = pytest.mark.parametrize(("make", "name"), MODELS.values(), ids=MODELS)


@each_model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def test_real_models_are_fused(device, make, name, dtype):
    stock = make().to(device, dtype)
    model = converted_copy(stock)
    (reason,) = (record.reason for record in lt.report(model) if record.status == "fused")
    assert reason.endswith(f"with {name}")
    assert blocks_run(model) == 1
    assert_as_accurate(model, stock)


@each_model
def test_real_models_are_fused_in_fp8(device, make, name):
    stock = make().to(device, torch.bfloat16)
    model, input = converted_copy(stock, fp8="row", filter=everything), input_for(stock)
    assert blocks_run(model) == 1
    for actual, expected in zip(results(model, input), results(stock, input), strict=True):
        assert 0.005 < relative_error(actual, expected) < 0.35  # FP8 has three bits


@each_model
@pytest.mark.parametrize("dynamic", [False, True])
def test_real_models_are_rewritten(make, name, dynamic):
    stock = make()
    compiled, graphs = traced(stock, rewrite=True, dynamic=dynamic)
    assert_same_function(compiled, stock)
    assert ops_in(graphs[0]).count(f"mlp {name}") == 1


SPELLINGS = [
    ("quick_gelu", lambda x: torch.sigmoid(x * 1.702) * x),
    ("quick_gelu", lambda x: x.mul(F.sigmoid(x.mul(1.702)))),
    (None, lambda x: 1.702 * x * torch.sigmoid(1.702 * x)),
    (None, lambda x: x * torch.sigmoid(-1.702 * x)),
]


@pytest.mark.parametrize(("name", "function"), SPELLINGS)
def test_each_spelling_is_known_everywhere(name, function):
    assert lt.activation_name(function) == name
    stock = block_of(lambda s, x: s.c(function(s.a(x)) * s.b(x)))
    assert_treated_alike(stock, [f"gated_mlp {name}"] if name else ["linear none"] * 3)


def test_a_constant_that_is_an_attribute_is_followed():
    """With `dynamic=True`, Dynamo makes it an input of the graph."""
    stock = block_of(lambda s, x: s.c((h := s.a(x)) * torch.sigmoid(s.scale * h)), scale=1.702)
    assert_treated_alike(stock, ["mlp quick_gelu"], dynamic=True)
    model, (compiled, _) = converted_copy(stock), traced(stock, rewrite=True, dynamic=True)
    for model.scale in (1.702, 1.5):
        stock.scale = model.scale
        assert_same_function(model, stock)
        assert_same_function(compiled, stock)


@pytest.mark.parametrize("name", ["quick_gelu"])
def test_activation_name_knows_the_modules_of_transformers(name):
    module = pytest.importorskip("transformers.activations").ACT2FN[name]
    assert isinstance(module, nn.Module) and lt.activation_name(module) == name
