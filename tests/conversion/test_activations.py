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
    WIDTH,
    assert_as_accurate,
    assert_same_function,
    assert_treated_alike,
    block_of,
    blocks_run,
    converted_copy,
    everything,
    input_for,
    llama,
    module_of,
    ops_in,
    records,
    results,
    traced,
    vit,
    with_biases,
)


def clip():
    transformers = pytest.importorskip("transformers")
    config = transformers.CLIPTextConfig(**SIZES | NO_SPECIAL_TOKENS | {"eos_token_id": 2})
    return with_biases(transformers.CLIPTextModel(config))


def metaformer_mlp():
    metaformer = pytest.importorskip("timm.models.metaformer")
    return vit(act_layer=metaformer.SquaredReLU)


MODELS = {
    "clip": (clip, "quick_gelu"),
    "timm_clip": (partial(vit, act_layer="quick_gelu"), "quick_gelu"),
    "nemotron": (partial(llama, "nemotron", use_cache=False), "relu2"),
    "metaformer": (metaformer_mlp, "relu2"),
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
    ("relu2", lambda x: torch.square(F.relu(x))),
    ("relu2", lambda x: x.relu().square()),
    ("relu2", lambda x: F.relu(x, inplace=True).pow(2.0)),
    ("relu2", lambda x: (y := torch.relu(x)) * y),
    ("relu2", lambda x: F.relu(x) * x),
    (None, lambda x: F.relu(x.square())),
    (None, lambda x: F.relu(x) ** 3),
    (None, lambda x: F.gelu(x).square()),
]


@pytest.mark.parametrize(("name", "function"), SPELLINGS)
def test_each_spelling_is_known_everywhere(name, function):
    assert lt.activation_name(function) == name
    stock = block_of(lambda s, x: s.c(function(s.a(x)) * s.b(x)))
    if name is not None:
        assert_treated_alike(stock, [f"gated_mlp {name}"])
    else:
        compiled, graphs = traced(stock, rewrite=True)
        assert_same_function(compiled, stock)
        assert (len(ops_in(graphs[0])), blocks_run(converted_copy(stock))) == (3, 0)


def test_a_square_may_follow_a_relu_module():
    stock = block_of(lambda s, x: s.c(s.act(s.a(x)) ** 2), act=nn.ReLU())
    assert_treated_alike(stock, ["mlp relu2"])


def squared_relu():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), module_of(lambda s, x: x.relu().square()))


def test_a_bare_square_is_not_fused_under_cudas_autocast():
    model = lt.convert(squared_relu())
    assert records(model)[""].reason == "linear(0) with relu2"
    torch.set_autocast_enabled("cuda", True)  # the context manager needs a GPU
    try:
        assert "autocast keeps in float32" in records(model)[""].reason
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.gpu
def test_a_bare_square_does_not_overflow_under_autocast():
    stock = squared_relu().cuda()
    input = 1000 * input_for(stock)
    with torch.autocast("cuda", torch.float16):
        expected = stock(input)
        for model in converted_copy(stock), traced(stock, rewrite=True)[0]:
            torch.testing.assert_close(model(input), expected, rtol=0.01, atol=100)
    assert expected.max() > torch.finfo(torch.float16).max


def test_a_constant_that_is_an_attribute_is_followed():
    """With `dynamic=True`, Dynamo makes it an input of the graph."""
    stock = block_of(lambda s, x: s.c((h := s.a(x)) * torch.sigmoid(s.scale * h)), scale=1.702)
    assert_treated_alike(stock, ["mlp quick_gelu"], dynamic=True)
    model, (compiled, _) = converted_copy(stock), traced(stock, rewrite=True, dynamic=True)
    for model.scale in (1.702, 1.5):
        stock.scale = model.scale
        assert_same_function(model, stock)
        assert_same_function(compiled, stock)


@pytest.mark.parametrize("name", ["quick_gelu", "relu2"])
def test_activation_name_knows_the_modules_of_transformers(name):
    module = pytest.importorskip("transformers.activations").ACT2FN[name]
    assert isinstance(module, nn.Module) and lt.activation_name(module) == name
