"""Which blocks `convert` fuses, and which layers and blocks it leaves alone."""

import copy
import math
import random
from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import torch_ltmatmul as lt
from tests.support.stock_models import (
    HIDDEN,
    WIDTH,
    assert_same_function,
    block_of,
    blocks_run,
    converted_copy,
    fingerprint,
    input_for,
    llama,
    ops_run,
    records,
    sequential,
)
from torch_ltmatmul._matching.activations import match_activation

FLAG = True
SEEN = []


def erf_gelu(x):
    return x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))


def tanh_gelu(x, cube=0.044715):
    return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + cube * x**3)).tanh())


def halved_in_place(x):
    alias = x
    alias *= 0.5
    return alias * (1 + torch.erf(x / math.sqrt(2)))


SPELLINGS = [
    ("relu", lambda x: F.relu(x, inplace=True)),
    ("relu", lambda x: x.relu_()),
    ("relu", lambda x: torch.relu(x)),
    ("gelu", lambda x: torch._C._nn.gelu(x)),
    ("gelu", erf_gelu),
    ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh")),
    ("gelu_tanh", lambda x: tanh_gelu(x)),
    ("silu", lambda x: F.silu(x, True)),
    ("silu", lambda x: x.sigmoid() * x),
    ("quick_gelu", lambda x: x * torch.sigmoid(1.702 * x)),
    (None, lambda x: x * torch.sigmoid(1.7 * x)),
    (None, lambda x: tanh_gelu(x, 0.0447)),
    (None, lambda x: F.relu6(x)),
    (None, lambda x: F.relu(x) + x),
    (None, lambda x: F.relu(x + 1e9 + -1e9)),
    (None, lambda x: torch.add(x, x, alpha=0).relu()),
    (None, lambda x: x * x.sigmoid_()),
]


@pytest.mark.parametrize(("name", "function"), SPELLINGS)
def test_an_activation_is_known_by_what_it_computes(name, function):
    match = match_activation(next(iter(fx.symbolic_trace(function).graph.nodes)))
    assert (match and match.activation) == name
    stock = block_of(lambda self, x: self.c(function(self.a(x))))
    model = converted_copy(stock)
    assert blocks_run(model) == (name is not None)
    if name is not None:
        assert records(model)[""].reason == f"mlp(a, c) with {name}"
        assert_same_function(model, stock)


def test_each_activation_of_transformers_is_fused_as_itself_or_not_at_all():
    table = pytest.importorskip("transformers.activations").ACT2FN
    expected = {
        "gelu": ["gelu", "gelu_python"],
        "gelu_tanh": ["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"],
        "relu": ["relu"],
        "silu": ["silu", "swish"],
        "quick_gelu": ["quick_gelu"],
        "relu2": ["relu2"],
        None: ["gelu_10", "relu6", "mish", "laplace", "prelu", "linear"],
    }
    for name, keys in expected.items():
        for key in keys:
            stock = sequential(table[key])
            model = converted_copy(stock)
            record = records(model)[""]
            assert (record.reason.split()[-1] if record.status == "fused" else None) == name, key
            assert_same_function(model, stock)


def test_dynamo_sees_that_a_partial_is_unchanged():
    stock = block_of(lambda self, x: self.c(self.function(self.a(x))))
    stock.function = partial(F.gelu, approximate="tanh")
    program = torch.export.export(lt.convert(stock), (input_for(stock),), strict=True)
    assert "lt_mlp" in program.graph_module.code


CHAINS = {
    "module": lambda s, x: s.c(s.act(s.a(x))),
    "attribute": lambda s, x: s.c(s.function(s.a(x))),
    "dropouts": lambda s, x: s.drop(s.c(s.drop(s.act(s.a(x))))),
    "residual": lambda s, x: x + s.c(s.act(s.a(x))),
    "pre_norm": lambda s, x: s.c(s.act(s.a(s.norm(x)))) + x,
    "post_norm": lambda s, x: s.norm(s.drop(s.c(s.act(s.a(x)))) + x),
    "gate_first": lambda s, x: s.c(s.act(s.a(x)) * s.b(x)),
    "gate_last": lambda s, x: s.c(s.a(x) * F.silu(s.b(x))),
    "no_dropout": lambda s, x: s.c(F.dropout(s.act(s.a(x)), 0.0)),
    "gated_residual": lambda s, x: x + s.c(torch.mul(s.a(x), s.b(x).relu())),
}


@pytest.mark.parametrize("forward", CHAINS.values(), ids=CHAINS)
def test_a_block_is_known_by_what_it_computes(forward):
    stock = block_of(forward)
    model = converted_copy(stock)
    assert blocks_run(model) == 1
    assert_same_function(model, stock)


def test_a_functional_dropout_is_followed_also_when_compiled():
    torch.compiler.reset()
    stock = block_of(lambda s, x: s.c(F.dropout(s.act(s.a(x)), s.scale, training=s.training)))
    model = converted_copy(stock)
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    assert records(model)[""][2:] == ("unfused", None, "the block has a live dropout")
    for training in (False, True):
        assert blocks_run(model.train(training)) == (not training)
        assert_same_function(compiled, stock.train(training))
    model.scale = stock.scale = 0.0
    assert blocks_run(lt.convert(model)) == 1
    model.scale = stock.scale = 0.25
    assert_same_function(model, stock)


def keeps_hidden(self, x):
    self.last = self.act(self.a(x))
    return self.c(self.last)


def logs(self, x):
    SEEN.append(random.random() + torch.rand(()).item())
    return self.c(self.act(self.a(x)))


def under_a_context(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.c(self.act(self.a(x)))


def overwrites_hidden(self, x):
    hidden = self.act(self.a(x))
    hidden.mul_(2)
    return self.c(hidden)


DOUBTFUL = {
    "flag": lambda s, x: s.c(s.act(s.a(x))) if s.flag else x,
    "global_flag": lambda s, x: s.c(s.act(s.a(x))) if FLAG else x,
    "training": lambda s, x: s.c(F.relu(s.a(x), s.training)),
    "always_dropout": lambda s, x: s.c(F.dropout(s.act(s.a(x)), 0.5)),
    "constant": lambda s, x: s.c(s.act(s.a(x) * s.scale)),
    "extra_argument": lambda s, x, mask=None: s.c(s.act(s.a(x))),
    "scaled": lambda s, x: s.c(2 * s.act(s.a(x))),
    "summed": lambda s, x: s.c(s.act(s.a(x)) + s.b(x)),
    "both_activated": lambda s, x: s.c(s.act(s.a(x)) * s.act(s.b(x))),
    "broadcast_gate": lambda s, x: s.c(s.act(s.narrow(x)) * s.b(x)),
    "reads_weight": lambda s, x: F.linear(s.act(s.a(x)), s.c.weight),
    "compares": lambda s, x: s.c(s.act((h := s.a(x)) * (h != 5))),
    "alias": lambda s, x: s.c(halved_in_place(s.a(x))),
    "keeps_hidden": keeps_hidden,
    "logs": logs,
    "context": under_a_context,
    "overwrites": overwrites_hidden,
}


@pytest.mark.parametrize("forward", DOUBTFUL.values(), ids=DOUBTFUL)
def test_a_doubtful_block_is_left_alone_and_never_run(forward):
    stock = block_of(forward)
    SEEN.clear()
    model = converted_copy(stock)
    assert (type(model), vars(model).keys(), SEEN) == (type(stock), vars(stock).keys(), [])
    assert records(model)[""].status == "skipped"
    assert type(model.a) is lt.Linear
    if forward is not DOUBTFUL["alias"]:  # which has no backward
        assert_same_function(model, stock)


def test_familiar_names_and_classes_prove_nothing():
    mlp = llama().model.layers[0].mlp

    class Swapped(type(mlp)):
        def forward(self, x):
            return self.down_proj(self.gate_proj(x) * self.act_fn(self.up_proj(x)))

    class Doubled(type(mlp)):
        def forward(self, x):
            return 2 * super().forward(x)

    class Skip(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    cases = [(Swapped(mlp.config), 1), (Doubled(mlp.config), 0), (Skip(*sequential()), 0)]
    for stock, fused in cases:
        model = converted_copy(stock)
        assert blocks_run(model) == fused
        assert_same_function(model, stock)


@pytest.mark.parametrize("hider", [staticmethod(torch.tanh), property(lambda self: torch.tanh)])
@pytest.mark.parametrize(("name", "chain"), [("act", "module"), ("function", "attribute")])
def test_an_attribute_is_found_where_python_finds_it(hider, name, chain):
    stock = block_of(CHAINS[chain])
    setattr(type(stock), name, hider)
    assert_same_function(converted_copy(stock), stock)


def test_a_copied_decoder_layer_runs_the_activation_that_stock_does():
    """A copy's `activation` is `F.relu`, whatever module the original had."""
    stock = nn.TransformerDecoderLayer(WIDTH, 2, HIDDEN, 0.0, nn.GELU())
    x, copied = input_for(stock), copy.deepcopy(stock)
    expected, model = copied(x, x), lt.convert(copied)
    assert records(model)[""].status == "fused"
    for each in (model, copy.deepcopy(lt.convert(stock))):
        torch.testing.assert_close(each(x, x), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_scripted_children_are_called_as_they_are():
    stock = nn.Sequential(
        *sequential(), torch.jit.script(nn.Tanh()), torch.jit.script(sequential())
    )
    model = converted_copy(stock)
    assert records(model)[""].reason == "mlp(0, 2) with gelu"
    torch.testing.assert_close(model(x := input_for(stock)), stock(x))
    assert type(lt.quantize_weights(lt.revert(model))[0]) is lt.QuantizedLinear


def test_a_class_that_refuses_subclasses_is_left_alone():
    class Final(nn.Sequential):
        def __init_subclass__(cls):
            raise TypeError("final")

    model = Final(*sequential())
    before = fingerprint(model)
    assert records(lt.convert(model))[""].reason == "its class refuses a subclass: final"
    assert fingerprint(lt.revert(model)) == before


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_own_forward(layer):
    layer.forward = partial(Doubling.forward, Doubling(WIDTH, HIDDEN))
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(WIDTH, HIDDEN), "subclass"),
        (lambda: nn.LazyLinear(HIDDEN), "lazy"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, HIDDEN)), "parametrized"),
        (lambda: with_own_forward(nn.Linear(WIDTH, HIDDEN)), "on the instance"),
        (lambda: lt.QuantizedLinear(WIDTH, HIDDEN), "stored in FP8"),
    ],
)
def test_a_layer_in_doubt_is_left_alone(make, reason):
    model = nn.Sequential(make(), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
    before = fingerprint(model[0])
    assert reason in records(lt.convert(model))["0"].reason
    assert fingerprint(model[0]) == before
    assert (type(model), type(model[2])) == (nn.Sequential, lt.Linear)
    model[2] = make()
    assert records(lt.convert(model))[""].reason.startswith("no converted layer")


@pytest.mark.parametrize("training", [False, True])
def test_pytorchs_encoder_layer_keeps_its_fast_path(training):
    stock = nn.TransformerEncoderLayer(WIDTH, 2, HIDDEN, 0.0, batch_first=True).train(training)
    model, x = converted_copy(stock), torch.randn(3, 5, WIDTH)
    assert "never calls it" in records(model)["self_attn.out_proj"].reason
    assert_same_function(model, stock, x)
    counts = ops_run(model, x)
    assert (counts["lt_mlp"], counts["_transformer_encoder_layer_fwd"]) == (training, not training)


def test_runs_inside_a_longer_sequential_are_fused():
    square = partial(nn.Linear, WIDTH, WIDTH)
    relu = nn.ReLU(inplace=True)
    layers = [nn.LayerNorm(WIDTH), square(), relu, *sequential(nn.SiLU(), nn.Dropout(0.0))]
    stock = nn.Sequential(*layers, nn.Dropout(0.5, inplace=True), square(), relu, nn.Tanh())
    model = converted_copy(stock)
    steps = "linear(1) with relu; mlp(3, 6) with silu; linear(8) with relu"
    assert records(model)[""].reason == steps
    assert_same_function(model, stock)


def test_torchvisions_mlp_is_fused():
    stock = pytest.importorskip("torchvision.ops").MLP(WIDTH, [HIDDEN, HIDDEN, WIDTH])
    model = converted_copy(stock)
    assert blocks_run(model) == 1
    assert_same_function(model, stock)


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model[:2],
        lambda model: model.append(nn.Tanh()),
        lambda model: model.insert(1, nn.Tanh()),
        lambda model: (model.pop(1), model)[1],
        lambda model: model + model,
        lambda model: type(model)(OrderedDict(only=model[0])),
    ],
)
def test_a_sequential_can_still_be_edited(edit):
    stock = sequential()
    model, stock = edit(converted_copy(stock)), edit(stock)
    assert_same_function(model, stock)
    assert_same_function(lt.convert(model), stock)
    assert type(lt.revert(model)) is nn.Sequential


def test_a_replaced_function_or_method_takes_effect(monkeypatch):
    stock = block_of(CHAINS["attribute"])
    model = converted_copy(stock)
    model.function = stock.function = torch.tanh
    assert_same_function(model, stock)
    model.function = stock.function = F.silu
    monkeypatch.setattr(type(stock), "forward", CHAINS["residual"])
    assert_same_function(model, stock)


def test_a_helper_method_can_be_replaced_on_the_instance():
    stock = block_of(lambda s, x: s.c(s.helper(s.a(x))))
    type(stock).helper = lambda self, x: x.relu()
    model = converted_copy(stock)
    assert blocks_run(model) == 1
    model.helper = stock.helper = torch.tanh
    assert_same_function(model, stock)
