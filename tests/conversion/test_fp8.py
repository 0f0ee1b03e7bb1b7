"""`convert` with `fp8` and `filter`, its report, and the package's other tools on its models."""

import copy

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.frozen import contents, quantized_names, relative_error
from tests.support.oracle import assert_equal
from tests.support.stock_models import (
    WIDTH,
    assert_same_function,
    bert,
    blocks_run,
    converted_copy,
    each_family,
    everything,
    gpt2,
    input_for,
    llama,
    ops_run,
    output_of,
    records,
    results,
    sequential,
    vit,
)
from torch_ltmatmul._ops import OPS
from torch_ltmatmul.conversion import selection


def fp8_layers(model):
    return [r.name for r in lt.report(model) if r.status == "converted" and r.fp8]


@each_family
@pytest.mark.parametrize("fp8", ["tensor", "row", "block"])
def test_fp8_follows_the_stock_model(device, make, fp8):
    stock = make().to(device, torch.bfloat16)
    model, input = converted_copy(stock, fp8=fp8, filter=everything), input_for(stock)
    assert {record.fp8 for record in lt.report(model) if record.status != "skipped"} == {fp8}
    assert (blocks_run(model), ops_run(model)["lt_linear"]) == (1, 0)
    for actual, expected in zip(results(model, input), results(stock, input), strict=True):
        assert 0.005 < relative_error(actual, expected) < 0.35  # FP8 has three bits


@pytest.mark.parametrize("fp8", ["tensor", "row", "block"])
def test_conv1d_runs_the_op_on_its_transposed_weight(device, fp8):
    block = lt.convert(gpt2().transformer.h[0].mlp, fp8=fp8, filter=everything)
    block.to(device, torch.bfloat16)
    x = input_for(block)
    first, second = ((c.weight.t().contiguous(), c.bias) for c in (block.c_fc, block.c_proj))
    assert relative_error(block.c_fc(x), lt.linear_fp8(x, *first, scaling=fp8)) < 2e-3
    assert relative_error(block(x), lt.mlp(x, *first, *second, "gelu_tanh", fp8=fp8)) < 1e-2


@pytest.mark.parametrize(
    ("k", "n", "gains"),
    [
        (4096, 4096, True),
        (4096, 14336, True),
        (2048, 5632, True),
        (4096, 1024, False),
        (768, 3072, False),
        (0, 0, False),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_small_layers_are_converted_without_fp8(k, n, gains):
    layer = lt.convert(nn.Linear(k, n, device="meta"), fp8="tensor")
    assert type(layer) is (lt.Float8Linear if gains else lt.Linear)
    assert (f"{k} x {n} is too small" in lt.report(layer)[0].reason) != gains


@pytest.mark.parametrize("filter", [None, everything])
def test_float64_gets_no_fp8(filter):
    layer = nn.Linear(4096, 4096, device="meta", dtype=torch.float64)
    assert type(lt.convert(layer, fp8="row", filter=filter)) is lt.Linear


def test_a_full_size_llama_gets_fp8_where_it_gains():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32000}
    with torch.device("meta"):
        model = llama(**sizes, num_attention_heads=32, num_key_value_heads=8, head_dim=128)
    names = [name.split(".")[-1] for name in fp8_layers(lt.convert(model, fp8="tensor"))]
    assert names == ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    assert records(model)["model.layers.0.mlp"][2:4] == ("fused", "tensor")
    assert type(model.lm_head) is lt.Linear


def language_model(tied):
    model = nn.ModuleDict({"table": nn.Embedding(50, WIDTH), "body": sequential()})
    model["out"] = nn.Linear(WIDTH, 50)
    if tied:
        model["out"].weight = model["table"].weight
        model["after"] = nn.Linear(WIDTH, WIDTH)
    return model


@pytest.mark.parametrize(
    ("make", "head"),
    [
        (gpt2, "lm_head"),
        (llama, "lm_head"),
        (bert, "cls.predictions.decoder"),
        (vit, "head"),
        (lambda: language_model(tied=True), "out"),
        (lambda: language_model(tied=False), "out"),
    ],
)
def test_the_head_gets_no_fp8_unless_a_filter_takes_it(monkeypatch, make, head):
    monkeypatch.setattr(selection, "FP8_BREAK_EVEN", 1)
    model = lt.convert(make(), fp8="row")
    spared = [r for r in lt.report(model) if r.status == "converted" and not r.fp8]
    assert [(r.name, r.reason) for r in spared] == [(head, "no FP8 for the output head")]
    assert head in fp8_layers(lt.convert(model, fp8="row", filter=everything))


def test_a_filter_that_is_about_other_layers_leaves_the_head_out_of_fp8():
    model = lt.convert(llama(), fp8="row", filter=lambda module, name: "attn" not in name)
    names = [name.split(".")[-1] for name in fp8_layers(model)]
    assert names == ["gate_proj", "up_proj", "down_proj"]
    assert records(model)["lm_head"][2:] == ("converted", None, "no FP8 for the output head")
    lt.convert(model, fp8="row", filter=lambda module, name: name == "lm_head")
    assert fp8_layers(model)[3:] == ["lm_head"]


@pytest.mark.parametrize("options", [{"scaling": "weight_only"}, {"fast_accum": True}])
def test_layers_with_options_that_blocks_lack_are_called(options):
    first, second = (lt.Float8Linear(WIDTH, WIDTH, **options) for _ in range(2))
    stock = nn.Sequential(first, nn.GELU(), second, *sequential())
    model = converted_copy(stock)
    assert records(model)[""].reason == "mlp(3, 5) with gelu"
    torch.testing.assert_close(model(x := input_for(stock)), stock(x))


def test_the_filter_sees_each_layer_once_and_what_it_refuses_stays():
    stock, seen = llama(), []

    def not_up(module, name):
        seen.append((name, type(module)))
        return "up_proj" not in name

    model = converted_copy(stock, filter=not_up)
    assert seen == [(name, nn.Linear) for name, m in stock.named_modules() if type(m) is nn.Linear]
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear
    report = records(copy.deepcopy(model))
    assert report["model.layers.0.mlp.up_proj"][2:] == ("skipped", None, "the filter refused it")
    assert "not all converted" in report["model.layers.0.mlp"].reason
    assert_same_function(model, stock)
    assert blocks_run(lt.convert(model)) == 1


@each_family
def test_a_later_call_decides_anew(make):
    stock = make()
    model, input = converted_copy(stock), input_for(stock)
    for fp8 in ("row", "tensor", None):
        fresh = converted_copy(stock, fp8=fp8, filter=everything)
        assert lt.report(lt.convert(model, fp8=fp8, filter=everything)) == lt.report(fresh)
        assert_equal(output_of(model, input), output_of(fresh, input))


def test_a_block_with_one_fp8_layer_runs_each_layer_as_it_is():
    model = lt.convert(gpt2().transformer.h[0].mlp)
    lt.convert(model, fp8="row", filter=lambda module, name: name == "c_proj")
    x = input_for(model)
    torch.testing.assert_close(model(x), model.c_proj(model.act(model.c_fc(x))), atol=1e-4, rtol=0)
    assert [ops_run(model)[op] for op in ("lt_linear", "lt_linear_fp8", "tanh")] == [1, 1, 0]


def test_a_changed_fp8_option_takes_effect():
    model = lt.convert(sequential(), fp8="row", filter=everything)
    model[0].scaling = "tensor"
    x = input_for(model)
    assert_equal(model(x), model[2](model[1](model[0](x))))


def test_the_report_prints_as_a_table_and_follows_the_model():
    model = nn.Sequential(sequential(), nn.Tanh())
    assert {record[2:] for record in lt.report(model)} == {
        ("skipped", None, "convert has not run on it")
    }
    assert str(lt.report(lt.convert(model, fp8="row"))).splitlines() == [
        "GEMM work: 100% runs our ops, 0% in FP8",
        "Fused: 1 x mlp",
        "",
        "name  type        status     fp8  reason",
        "0     Sequential  fused           mlp(0, 2) with gelu",
        "0.0   Linear      converted       32 x 64 is too small to gain from FP8",
        "0.2   Linear      converted       64 x 32 is too small to gain from FP8",
    ]
    model[0][2].register_forward_hook(print)
    assert lt.report(model)[0] == lt.ReportRecord(
        "0", "Sequential", "unfused", None, "2 has a hook"
    )
    assert str(lt.report(nn.ReLU())) == "the model has no linear layer"
    assert [r.status for r in lt.report(lt.MLP(4, 8))] == ["fused", "converted", "converted"]


@each_family
@pytest.mark.parametrize("fp8", [None, "row"])
def test_quantize_weights_works_before_and_after(make, fp8):
    stock = make()
    expected, input = lt.quantize_weights(copy.deepcopy(stock)), input_for(stock)
    before = converted_copy(expected, fp8=fp8)
    after = lt.quantize_weights(converted_copy(stock, fp8=fp8))
    for model in (before, after, lt.revert(copy.deepcopy(after))):
        assert quantized_names(model) == quantized_names(expected)
        assert contents(model) == contents(expected)
        assert relative_error(output_of(model, input), output_of(expected, input)) < 1e-5


def test_revert_keeps_the_scaling_of_a_layer_that_was_quantised_since():
    layer = lt.quantize_weights(lt.convert(nn.Linear(8, 8), fp8="row", filter=everything), "tensor")
    assert (type(lt.revert(layer)), layer.scaling) == (lt.QuantizedLinear, "tensor")


@pytest.mark.parametrize("make", [gpt2, llama])
def test_an_fp8_checkpoint_loads_into_a_converted_meta_model(make, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    expected = lt.quantize_weights(make())
    state = {key: tensor.clone() for key, tensor in expected.state_dict().items()}
    safetensors.save_file(state, tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = lt.convert(make())
    lt.load_fp8_checkpoint(model, tmp_path)
    input = input_for(expected)
    assert quantized_names(model) == quantized_names(expected)
    assert relative_error(output_of(model, input), output_of(expected, input)) < 1e-5


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (gpt2, [("linear", 96), ("linear", 32), ("mlp", 32), ("linear", 99)]),
        (bert, [("mlp", 32, "residual"), ("linear", 32), ("linear", 32), ("linear", 99)]),
        (llama, [("linear", 32), ("gated_mlp", 32), ("linear", 99)]),
    ],
)
def test_warmup_rehearses_what_a_converted_model_runs(monkeypatch, make, expected):
    calls = []
    for name in ("linear", "mlp", "gated_mlp"):

        def spy(*args, name=name, **kwargs):
            out = getattr(lt, name)(*args, **kwargs)
            calls.append((name, out.shape[-1], *kwargs.keys() & {"residual"}))
            return out

        monkeypatch.setitem(OPS, name, OPS[name]._replace(function=spy))
    edges = lt.warmup(lt.convert(make()), 1)
    assert calls[:: len(edges)] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("make", [gpt2, bert, llama])
def test_a_converted_model_runs_its_gemms_through_cublaslt(make):
    model = lt.convert(make().to("cuda", torch.bfloat16))
    layers = [record for record in lt.report(model) if record.status == "converted"]
    lt.warmup(model, 64)
    gemms = lt.explain(model, input_for(model))
    assert len(layers) - 1 <= len(gemms) <= len(layers)  # gate and up may share one
