"""`convert` and `compile_options` make the same ops of the same code."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ltmatmul as lt
from tests.support.stock_models import (
    WIDTH,
    assert_same_function,
    assert_treated_alike,
    block_of,
    blocks_run,
    converted_copy,
    module_of,
    records,
    sequential,
)
from torch_ltmatmul._activation_table import FORMULAS
from torch_ltmatmul._matching import activations as matching
from torch_ltmatmul.activations import STOCK


def stack(*activations):
    return nn.Sequential(*(m for act in activations for m in (nn.Linear(WIDTH, WIDTH), act)))


def swish():
    return module_of(lambda s, x: x * s.sigmoid(x), sigmoid=nn.Sigmoid())


def rest(x):
    return F.dropout(x, 0.5, training=False)


def gated_in_place(s, x):
    hidden = s.b(x)
    hidden *= s.act(s.a(x))
    return s.c(hidden)


MLP, GATED, PLAIN = "mlp gelu", "gated_mlp gelu", "linear none"
CASES = {
    "stack": (lambda: stack(nn.GELU(), nn.ReLU()), ["linear gelu", "linear relu"]),
    "stack_of_three": (lambda: stack(nn.ReLU(), nn.GELU(), nn.Tanh()), ["linear relu", MLP]),
    "identity_before": (lambda: sequential(nn.Identity(), nn.GELU()), [MLP]),
    "dropout_before": (lambda: sequential(nn.Dropout(0.5), nn.GELU()), [MLP]),
    "functional_dropout_before": (lambda: block_of(lambda s, x: s.c(s.act(rest(s.a(x))))), [MLP]),
    "own_dropout": (lambda: sequential(nn.GELU(), module_of(lambda s, x: rest(x))), [MLP]),
    "dropout_on_the_gate": (
        lambda: block_of(lambda s, x: s.c(s.drop(s.act(s.a(x))) * s.b(x))),
        [GATED],
    ),
    "dropout_on_up": (lambda: block_of(lambda s, x: s.c(s.act(s.a(x)) * rest(s.b(x)))), [GATED]),
    "nested_activation": (lambda: sequential(swish()), ["mlp silu"]),
    "module_in_a_formula": (
        lambda: block_of(lambda s, x: s.c((h := s.a(x)) * s.act(h)), act=nn.Sigmoid()),
        ["mlp silu"],
    ),
    "gated_in_place": (lambda: block_of(gated_in_place), [GATED]),
    "activation_after_a_gated_block": (
        lambda: block_of(lambda s, x: s.act(s.c(s.act(s.a(x)) * s.b(x)))),
        [GATED],
    ),
    "unknown_activation": (lambda: sequential(nn.Tanh()), [PLAIN] * 2),
    "gate_of_another_width": (
        lambda: block_of(lambda s, x: s.c(s.narrow(x) * s.b(x))),
        [PLAIN] * 3,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_both_make_the_same_ops(name):
    make, expected = CASES[name]
    assert_treated_alike(make().eval(), expected)


@pytest.mark.parametrize("name", [name for name in FORMULAS if name != "none"])
def test_every_formula_of_the_table_is_right_and_known(name):
    x = torch.linspace(-8, 8, 65, dtype=torch.float64)
    for formula in FORMULAS[name]:
        torch.testing.assert_close(formula(x), STOCK[name](x))
        assert lt.activation_name(formula) == name
        block = block_of(lambda s, x: s.c(s.function(s.a(x))), function=formula)
        assert_treated_alike(block, [f"mlp {name}"])


def test_a_new_row_is_all_that_recognition_needs(monkeypatch):
    monkeypatch.setitem(FORMULAS, "lisht", (lambda x: x * torch.tanh(x),))
    monkeypatch.setattr(matching, "_traced_formulas", matching._traced_formulas.__wrapped__)
    model = lt.convert(sequential(module_of(lambda s, x: x.tanh() * x)))
    assert records(model)[""].reason == "mlp(0, 2) with lisht"


def test_activation_name_goes_by_what_is_computed():
    assert lt.activation_name(swish()) == "silu"
    unknown = [
        module_of(lambda s, x: F.dropout(x.relu(), 0.5, s.training)),
        nn.Sequential(nn.ReLU(), nn.Tanh()),
        lambda x: 2 * x.relu(),
        lambda x: (x.relu(), x)[1],
        lambda x, y: x.relu(),
    ]
    assert [*map(lt.activation_name, unknown)] == [None] * len(unknown)


def test_a_module_that_does_more_than_an_activation_is_called():
    stock = nn.Sequential(*sequential(module_of(lambda s, x: 2 * F.gelu(x))), *sequential())
    model = converted_copy(stock)
    assert records(model)[""].reason == "mlp(3, 5) with gelu"
    assert_same_function(model, stock)


def test_an_activation_whose_result_is_dropped_is_not_fused():
    stock = sequential(module_of(lambda s, x: (F.gelu(x), x)[1]))
    model = converted_copy(stock)
    assert records(model)[""].status == "skipped"
    assert_same_function(model, stock)


@pytest.mark.parametrize(
    "change",
    [
        lambda act: act.sigmoid.register_forward_hook(lambda _, args, out: -out),
        lambda act: setattr(act, "sigmoid", nn.Tanh()),
    ],
)
def test_a_change_inside_an_activation_takes_effect(change):
    stock = sequential(swish())
    model = converted_copy(stock)
    change(stock[1]), change(model[1])
    assert records(model)[""].status == "unfused"
    assert_same_function(model, stock)


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.c(s.act(s.a(s.drop(x))) * s.b(x)),
        lambda s, x: s.c(s.act(s.a(x)) * s.b(s.drop(x))),
        lambda s, x: s.c(s.act(s.drop(s.a(x)))),
        lambda s, x: s.c(s.drop(s.act(s.a(x))) * s.b(x)),
    ],
)
def test_a_live_dropout_is_applied_where_it_stands(forward):
    stock = block_of(forward, drop=nn.Dropout(0.5)).eval()
    model = converted_copy(stock)
    assert_same_function(model, stock)
    assert blocks_run(model.train()) == 0
    assert_same_function(model, stock.train())


def test_the_rewrite_leaves_a_residual_to_inductor():
    """Inductor folds the sum into the next norm, so only `convert` gives it to the op."""
    stock = block_of(lambda s, x: x + s.c(s.act(s.a(x))))
    rewritten, converted = assert_treated_alike(stock, [MLP])
    assert (" + " in rewritten.code, " + " in converted.code) == (True, False)
