"""The report leads with totals, folds repeated layers, and tells what really runs."""

from types import MethodType

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.stock_models import ALL_FP8, blocks_run, llama, ops_run, records, sequential

MLP = "model.layers.0.mlp"


def test_a_deep_model_prints_no_more_lines_than_a_shallow_one():
    shallow, deep = (lt.report(lt.convert(llama(num_hidden_layers=n))) for n in (2, 32))
    assert len(deep) == 32 * 9 + 1
    assert len(str(deep).splitlines()) == len(str(shallow).splitlines()) < 15
    assert "model.layers.{0-31}.mlp.up_proj " in str(deep)
    assert "skipped" not in str(deep)
    assert "Fused: 32 x gated_mlp" in str(deep)


def test_layers_that_differ_have_rows_and_totals_of_their_own():
    model = lt.convert(llama(num_hidden_layers=4), filter=lambda _, name: "2.mlp" not in name)
    lt.convert(model, **ALL_FP8 | {"filter": lambda _, name: "attn" in name})
    text = str(lt.report(model))
    # A layer has 4 x 32 x 32 in its attention and 3 x 32 x 64 in its MLP, and the head 32 x 99.
    assert text.splitlines()[0] == "GEMM work: 86% runs our ops, 37% in FP8"
    assert "left alone: model.layers.2.mlp.gate_proj, with 5%: the filter refused it" in text
    assert "model.layers.{0-1,3}.mlp " in text


def test_stacked_experts_count_by_those_that_a_token_visits():
    model = llama("mixtral", num_local_experts=8, num_experts_per_tok=2)
    lt.convert(model, skip=("experts",))
    share = round(100 * 2 * 3 * 32 * 64 / (2 * 3 * 32 * 64 + 4 * 32 * 32 + 32 * 99))
    assert f"mlp.experts, with {share}%: convert has not run on it" in str(lt.report(model))
    first, second, *_ = str(lt.report(lt.convert(model))).splitlines()
    assert first == "GEMM work: 100% runs our ops, 0% in FP8" and "1 x experts" in second


def test_frozen_layers_run_our_op_in_fp8():
    model = lt.quantize_weights(sequential(), "block")
    assert records(model)["0"][2:4] == ("converted", "block")
    assert str(lt.report(model)).startswith("GEMM work: 100% runs our ops, 100% in FP8")


class Packed(torch.Tensor):
    """Stands for another library's quantised weight."""


def test_weights_that_another_library_has_quantised_since():
    model = lt.convert(llama())
    for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
        layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Packed))
    counts = ops_run(model)
    assert counts["lt_linear"] == counts["lt_gated_mlp"] == 0
    assert records(model)[MLP][2:] == ("unfused", None, "gate_proj's weight is a Packed")
    assert records(model)["lm_head"][2:] == ("skipped", None, "its weight is a Packed")
    assert str(lt.report(model)).startswith("GEMM work: 0% runs our ops")


@pytest.mark.parametrize("where", ["instance", "class"])
def test_a_block_that_another_library_has_patched_since(monkeypatch, where):
    def forward(self, x):
        return self.down_proj(self.up_proj(x))

    model = lt.convert(llama())
    block = model.get_submodule(MLP)
    if where == "instance":
        block.forward = MethodType(forward, block)
    else:
        monkeypatch.setattr(type(block).__base__, "forward", forward)
    assert blocks_run(model) == 0
    assert records(model)[MLP].status == "unfused"
    assert "gated_mlp" not in str(lt.report(model))
