"""Converted models under `torch.func`, `torch.compile`, export and the older tracers."""

import pytest
import torch
from torch import fx, nn

import torch_ltmatmul as lt
from tests.support.stock_models import (
    WIDTH,
    assert_same_function,
    bert,
    converted_copy,
    each_family,
    input_for,
    output_of,
    sequential,
    with_and_without_fp8,
)


def test_functional_call_and_vmap_see_the_given_parameters():
    stock, other = sequential(), dict(sequential().named_parameters())
    x = input_for(stock)
    actual, expected = (
        torch.vmap(lambda row, each=each: torch.func.functional_call(each, other, row))(x)
        for each in (converted_copy(stock), stock)
    )
    torch.testing.assert_close(actual, expected)


@each_family
@with_and_without_fp8
def test_one_graph_serves_every_length(make, options):
    torch.compiler.reset()
    model, graphs = lt.convert(make(), **options), []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for length in (12, 7):
        input = input_for(model, length)
        torch.testing.assert_close(output_of(compiled, input), output_of(model, input))
    assert len(graphs) == 1
    assert "torch_ltmatmul" in graphs[0]


def test_a_compiled_block_follows_its_dropout_and_its_children():
    torch.compiler.reset()
    stock = sequential(nn.ReLU(), nn.Dropout(0.5)).eval()
    model = converted_copy(stock)
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    assert_same_function(compiled, stock)
    assert_same_function(compiled.train(), stock.train())
    model[1].forward = stock[1].forward = torch.sin
    assert_same_function(compiled.eval(), stock.eval())
    model[1] = stock[1] = nn.Tanh()
    assert_same_function(compiled.eval(), stock.eval())


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_fused_op(strict):
    model = lt.convert(bert().bert.encoder.layer[0])
    x = torch.randn(3, 5, WIDTH)
    program = torch.export.export(model, (x,), strict=strict)
    assert "lt_mlp" in program.graph_module.code
    torch.testing.assert_close(program.module()(x), model(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_jit_traces_ours():
    stock = sequential(nn.ReLU())
    assert_same_function(torch.jit.trace(converted_copy(stock), input_for(stock)), stock)


def test_fx_gets_the_stock_forward():
    stock = sequential(nn.ReLU())
    traced = fx.symbolic_trace(converted_copy(stock))
    assert "1" in [node.target for node in traced.graph.nodes]
    assert_same_function(traced, stock)
