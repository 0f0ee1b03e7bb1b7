"""`MLP` and `GatedMLP`: their parameters, and hooks and adapters on their inner layers."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import torch_ltmatmul as lt
from tests.support.blocks import GATED, MLP, assert_all_equal, each_unpacked_block


def build(block, device, **options):
    return block.module(16, 40, 24, bias=True, device=device, dtype=torch.float64, **options)


def inputs(device):
    """An input and a residual."""
    return [torch.randn(5, size, dtype=torch.float64, device=device) for size in (16, 24)]


def parameters_of(block, model):
    layers = [model.get_submodule(name) for name in block.layers]
    weights = zip(block.weights, [layer.weight for layer in layers], strict=True)
    biases = zip(block.biases, [layer.bias for layer in layers], strict=True)
    return dict([*weights, *biases])


def is_fused(block, model, *arguments):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        model(*arguments)
    return f"torch_ltmatmul::lt_{block.name}" in {event.name for event in profile.events()}


class LoRA(nn.Module):
    """Like the adapters of PEFT, it shows its base layer's parameters as its own."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn_like(base.weight[:2]))
        self.up = nn.Parameter(torch.randn_like(base.weight[:, :2]))

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, input):
        return self.base(input) + input @ self.down.T @ self.up.T


def test_defaults_and_state_dict():
    def shapes(model):
        return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

    mlp, gated = lt.MLP(4, 6), lt.GatedMLP(4, 6)
    assert (mlp.activation, gated.activation) == ("gelu", "silu")
    assert shapes(mlp) == {
        "fc1.weight": (6, 4),
        "fc1.bias": (6,),
        "fc2.weight": (4, 6),
        "fc2.bias": (4,),
    }
    assert shapes(gated) == {
        "gate_proj.weight": (6, 4),
        "up_proj.weight": (6, 4),
        "down_proj.weight": (4, 6),
    }


@each_unpacked_block
def test_layers_start_as_stock_ones_do(block):
    torch.manual_seed(1)
    model = block.module(4, 6, 3, bias=True)
    torch.manual_seed(1)
    stock = {name: nn.Linear(4, 6) for name in block.layers[:-1]}
    stock[block.layers[-1]] = nn.Linear(6, 3)
    assert_all_equal(model.state_dict(), nn.ModuleDict(stock).state_dict())


@each_unpacked_block
def test_an_unknown_activation_is_refused_at_once(block):
    with pytest.raises(ValueError, match="swoosh"):
        block.module(4, 6, activation="swoosh")


@each_unpacked_block
@pytest.mark.parametrize("recompute", [False, True])
def test_forward_and_backward(device, block, recompute):
    model = build(block, device, activation="gelu_tanh", recompute=recompute)
    input, residual = inputs(device)
    parameters = parameters_of(block, model)
    expected = block.stock(input, **parameters, activation="gelu_tanh", residual=residual)
    out = model(input, residual)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, list(parameters.values()), residual) for y in (out, expected))
    )


@each_unpacked_block
def test_recompute_reaches_the_op(block):
    def hidden_tensors_saved(recompute):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape), id):
            build(block, "cpu", recompute=recompute)(*inputs("cpu"))
        return shapes.count((5, 40))

    assert hidden_tensors_saved(True) == hidden_tensors_saved(False) - 1


@each_unpacked_block
def test_copies_and_pickles(block):
    model = build(block, "cpu", activation="relu", recompute=True)
    arguments = inputs("cpu")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert "activation='relu', recompute=True" in repr(twin)
        assert torch.equal(twin(*arguments), model(*arguments))


@each_unpacked_block
def test_built_on_the_meta_device(device, block):
    source, model = build(block, device), build(block, "meta")
    model.load_state_dict(source.state_dict(), assign=True)
    arguments = inputs(device)
    assert torch.equal(model(*arguments), source(*arguments))


@each_unpacked_block
@pytest.mark.parametrize(
    "register",
    [
        "register_forward_pre_hook",
        "register_forward_hook",
        "register_full_backward_pre_hook",
        "register_full_backward_hook",
    ],
)
def test_a_hook_on_any_layer_runs(block, register):
    model = build(block, "cpu")
    input, residual = inputs("cpu")
    expected, called = model(input.requires_grad_(), residual), []
    for layer in model.children():
        with getattr(layer, register)(lambda module, *_: called.append(module)):
            out = model(input, residual)
            out.sum().backward()
        torch.testing.assert_close(out, expected)
    assert called == list(model.children())


@each_unpacked_block
def test_fusion_returns_when_the_hook_is_removed(block):
    model, arguments = build(block, "cpu"), inputs("cpu")
    with next(model.children()).register_forward_hook(lambda *_: None):
        assert not is_fused(block, model, *arguments)
    assert is_fused(block, model, *arguments)


@each_unpacked_block
def test_a_global_hook_sees_the_layers(block):
    model, called = build(block, "cpu"), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        model(*inputs("cpu"))
    assert called == [*model.children(), model]


@pytest.mark.parametrize(
    ("block", "index"), [(MLP, 0), (MLP, 1), (GATED, 0), (GATED, 1), (GATED, 2)]
)
def test_an_adapter_acts_on_its_own_layer(device, block, index):
    """On the first layer, that is before the activation."""
    model, (input, residual) = build(block, device), inputs(device)
    adapter = LoRA(model.get_submodule(block.layers[index]))
    setattr(model, block.layers[index], adapter)
    merged = {block.weights[index]: adapter.weight + adapter.up @ adapter.down}
    expected = block.stock(input, **parameters_of(block, model) | merged, residual=residual)
    out = model(input, residual)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, [adapter.up, adapter.down], residual) for y in (out, expected))
    )


@each_unpacked_block
def test_a_replaced_forward_is_called(block):
    model, (input, residual) = build(block, "cpu"), inputs("cpu")
    model.get_submodule(block.layers[-1]).forward = lambda hidden: torch.ones_like(residual)
    assert torch.equal(model(input, residual), residual + 1)


@each_unpacked_block
def test_a_parametrized_weight_is_used(block):
    model, (input, _) = build(block, "cpu"), inputs("cpu")
    parametrize.register_parametrization(next(model.children()), "weight", nn.Tanh())
    torch.testing.assert_close(model(input), block.stock(input, **parameters_of(block, model)))


@each_unpacked_block
def test_training_follows_stock_pytorch(device, block):
    ours, (input, target) = build(block, device), inputs(device)
    twin = copy.deepcopy(ours)
    runs = {ours: ours, twin: lambda x: block.stock(x, **parameters_of(block, twin))}
    for model, forward in runs.items():
        for _ in range(5):
            model.zero_grad()
            (forward(input) - target).square().mean().backward()
            for parameter in model.parameters():
                parameter.data.sub_(parameter.grad)  # leaves the version counter alone
    torch.testing.assert_close(ours.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", [lt.MLP, lt.GatedMLP])
def test_a_hook_does_not_let_a_residual_widen_the_output(kind):
    block = kind(8, 16)
    next(block.children()).register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match=r"3, 4, 8"):
        block(torch.randn(4, 8), torch.randn(3, 4, 8))
