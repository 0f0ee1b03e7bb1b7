"""Layers whose weight their model's code reads stay, or become, unquantised."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ltmatmul as lt
from tests.support.frozen import quantized_names, real_weight, relative_error, with_real_weights


def project(layer, x):
    return F.linear(x, layer.weight.to(x.dtype))


def passing_on(method):
    def wrapper(self, x):
        return method(self, x)

    return wrapper


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(16, 16), nn.Linear(16, 16)
        self.stack = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
        self.slow = False


class Direct(Base):
    reads = ("a",)

    def forward(self, x):
        return self.b(x @ self.a.weight.float().T)


class Cast(Base):
    reads = ("b",)

    @passing_on
    def forward(self, x):
        return self.b(x.to(self.a.weight.device, self.b.weight.dtype))


class FirstParameter(Base):
    reads = ("stack.0",)

    def forward(self, x):
        return self.stack(x.to(next(each.dtype for each in self.stack.parameters())))


class ThroughHelpers(Base):
    reads = ("a", "stack.1")

    @property
    def last(self):
        return self.stack[-1]

    def pick(self):
        return getattr(self, "a", None)

    def forward(self, x):
        layer = self.pick()
        return project(x=project(layer, x), layer=self.last)


class Loop(Direct):
    reads = ("a", "stack.0", "stack.1")

    def forward(self, x):
        return sum(project(layer, x) for _, layer in enumerate(self.stack)) + super().forward(x)


class Branches(Base):
    reads = ("b",)

    def reset(self):
        nn.init.eye_(self.stack[0].weight)

    def forward(self, x):
        if self.slow and x.dim() > 1:
            x = project(self.a, x)
        return project(self.b, x) if self.training else self.b(x)


class KnowsTheScale(Base):
    reads = ()

    def forward(self, x):
        scale = getattr(self.a, "weight_scale", 1)
        return (F.linear(x, self.a.weight.float()).T * scale).T


each_reader = pytest.mark.parametrize(
    "kind", [Direct, Cast, FirstParameter, ThroughHelpers, Loop, Branches, KnowsTheScale]
)
LAYERS = ("a", "b", "stack.0", "stack.1")


@each_reader
def test_quantize_weights_spares_them_and_no_others(kind):
    stock, x = kind().eval(), torch.randn(3, 16)
    model = lt.quantize_weights(copy.deepcopy(stock), "weight_only")
    assert quantized_names(model) == [name for name in LAYERS if name not in kind.reads]
    assert relative_error(model.train()(x), with_real_weights(stock, model).train()(x)) < 1e-5


@each_reader
@pytest.mark.parametrize("how", ["checkpoint", "state_dict"])
def test_their_stored_fp8_weights_are_widened(kind, how, tmp_path):
    source, model = lt.quantize_weights(Base()), kind()
    if how == "checkpoint":
        pytest.importorskip("safetensors")
        lt.save_fp8_checkpoint(source, tmp_path)
        lt.load_fp8_checkpoint(model, tmp_path)
    else:
        lt.quantize_weights(model).load_state_dict(source.state_dict())
    assert quantized_names(model) == [name for name in LAYERS if name not in kind.reads]
    for name in kind.reads:
        layer = source.get_submodule(name)
        expected = real_weight(layer.weight, layer.weight_scale)
        assert relative_error(model.get_submodule(name).weight, expected) < 1e-6


def test_a_read_that_the_source_did_not_show_is_caught_when_it_runs():
    model = lt.quantize_weights(Branches())
    model.slow = True
    with pytest.raises(RuntimeError, match="weight of the layer a without its scale"):
        model(torch.randn(3, 16))


@torch.no_grad()
def test_siglip2_casts_its_patches_to_a_weights_dtype():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.Siglip2VisionConfig(
        num_hidden_layers=1, num_patches=4, patch_size=4, **sizes
    )
    stock = transformers.Siglip2VisionModel(config).eval()
    model = lt.quantize_weights(copy.deepcopy(stock), "weight_only")
    assert model.dtype == torch.float32
    inputs = torch.randn(1, 4, 48), torch.ones(1, 4, dtype=torch.int32), torch.tensor([[2, 2]])
    expected = with_real_weights(stock, model)(*inputs).pooler_output
    assert relative_error(model(*inputs).pooler_output, expected) < 1e-4
