"""`Linear`, `LinearActivation` and `activation_name`."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ltmatmul as lt
from tests.support.oracle import ACTIVATIONS, assert_equal, stock_linear

LAYERS = {"Linear": lt.Linear, "LinearActivation": partial(lt.LinearActivation, activation="silu")}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@each_layer
@pytest.mark.parametrize("bias", [True, False])
def test_initialisation_and_state_are_those_of_nn_linear(device, make, bias):
    def states(make):
        torch.manual_seed(1)
        layer = make(16, 24, bias=bias, device=device, dtype=torch.float16)
        first = copy.deepcopy(layer.state_dict())
        layer.reset_parameters()
        return first, layer.state_dict()

    assert_equal(states(make), states(nn.Linear))


def test_only_the_plain_layer_passes_for_nn_linear():
    assert isinstance(lt.Linear(4, 4), nn.Linear)
    assert not isinstance(lt.LinearActivation(4, 4, "relu"), nn.Linear)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("bias", [True, False])
def test_linear_activation(device, activation, bias):
    layer = lt.LinearActivation(16, 16, activation, bias, device=device)
    x = torch.randn(3, 5, 16, device=device)
    expected = stock_linear(x, layer.weight, layer.bias, activation)
    torch.testing.assert_close(layer(x), expected)
    torch.testing.assert_close(layer(x, residual=x), expected + x)
    assert f"activation='{activation}', bias={bias}" in repr(layer)


@each_layer
def test_copies_and_pickles_compute_the_same(device, make):
    layer, x = make(16, 24, device=device), torch.randn(8, 16, device=device)
    expected = layer(x)
    for clone in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(clone) is type(layer)
        assert_equal(clone(x), expected)


@each_layer
def test_building_on_the_meta_device(device, make):
    source, x = make(16, 24, device=device), torch.randn(8, 16, device=device)
    with torch.device("meta"):
        layer = make(16, 24)
    assert layer(x.to("meta")).shape == (8, 24)
    layer.to_empty(device=device).load_state_dict(source.state_dict())
    assert_equal(layer(x), source(x))


def test_a_changed_weight_is_seen_by_the_next_call(device):
    layer, x = lt.Linear(16, 24, bias=False, device=device), torch.randn(8, 16, device=device)
    before = layer(x)
    layer.weight.data.mul_(2)
    assert_equal(layer(x), 2 * before)


def test_a_parametrised_weight(device):
    layer = nn.utils.parametrizations.weight_norm(lt.Linear(16, 24, device=device))
    x, parameters = torch.randn(8, 16, device=device), list(layer.parameters())
    ours, stock = (
        torch.autograd.grad(out.square().mean(), parameters)
        for out in (layer(x), F.linear(x, layer.weight, layer.bias))
    )
    torch.testing.assert_close(ours, stock)


def test_training_follows_stock_pytorch(device):
    stock = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 3))
    ours = nn.Sequential(lt.LinearActivation(8, 32, "gelu"), nn.Identity(), lt.Linear(32, 3))
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(64, 8, dtype=torch.float64, device=device)

    def losses(model):
        model.to(device, torch.float64)
        for _ in range(30):
            model.zero_grad()
            loss = F.mse_loss(model(x), x[:, :3])
            loss.backward()
            for parameter in model.parameters():
                parameter.data -= 0.3 * parameter.grad
            yield loss.item()

    curve = list(losses(ours))
    assert curve == pytest.approx(list(losses(stock)), rel=1e-9)
    assert curve[-1] < curve[0] / 5


class ClampedReLU(nn.ReLU):
    def forward(self, input):
        return input.clamp(0, 6)


NAMED = {
    "none": [nn.Identity()],
    "relu": [F.relu, torch.relu, nn.ReLU(), nn.ReLU(inplace=True), partial(F.relu, inplace=True)],
    "gelu": [F.gelu, nn.GELU(), partial(F.gelu, approximate="none")],
    "gelu_tanh": [nn.GELU("tanh"), partial(F.gelu, approximate="tanh")],
    "silu": [F.silu, nn.SiLU()],
}


@pytest.mark.parametrize("name", NAMED)
def test_activation_name_gives_the_name_of_the_same_function(name):
    x = torch.linspace(-8, 8, 65)
    for fn in NAMED[name]:
        assert lt.activation_name(fn) == name
        assert_equal(fn(x.clone()), ACTIVATIONS[name](x))


def test_activation_name_does_not_guess():
    unknown = [torch.tanh, nn.ReLU6(), nn.LeakyReLU(), ClampedReLU(), nn.ReLU, lambda x: x, None]
    unknown += [partial(F.gelu, approximate="sigmoid"), partial(F.relu, torch.ones(1)), "relu"]
    assert [lt.activation_name(fn) for fn in unknown] == [None] * len(unknown)
