"""PEFT's LoRA on converted models and on FP8 checkpoints."""

import copy

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.frozen import contents, quantized_names, relative_error
from tests.support.stock_models import (
    assert_same_function,
    bert,
    blocks_run,
    everything,
    gpt2,
    input_for,
    llama,
    output_of,
    records,
)

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

TARGETS = ["c_fc", "c_attn", "gate_proj", "q_proj", "intermediate.dense", "query"]
each_model = pytest.mark.parametrize("make", [gpt2, bert, llama])
each_order = pytest.mark.parametrize("order", ["convert_first", "adapt_first"])


def adapted(model, order=None, conversion=None, targets=TARGETS, **options):
    """A copy of `model` with adapters that are the same for every call, and are not zero."""
    model = copy.deepcopy(model)
    if order == "convert_first":
        lt.convert(model, **conversion or {})
    torch.manual_seed(2)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config).eval()
    return lt.convert(model, **conversion or {}) if order == "adapt_first" else model


def train(model, tokens, steps, lr=0.02):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=lr)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@each_model
@each_order
@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_is_added_before_the_activation(make, order, use_dora):
    base = make()
    model, stock = adapted(base, order, use_dora=use_dora), adapted(base, use_dora=use_dora)
    tokens = input_for(base)
    assert relative_error(output_of(stock, tokens), output_of(base, tokens)) > 0.05
    assert blocks_run(model) == 0
    assert_same_function(model, stock, tokens)


@each_model
@each_order
def test_lora_trains_merges_and_unmerges(device, make, order):
    base = make().to(device)
    model, stock, tokens = adapted(base, order), adapted(base), input_for(base)
    losses = train(model, tokens, 5)
    assert losses == pytest.approx(train(stock, tokens, 5), rel=1e-2)
    assert losses[-1] < losses[0] - 0.05
    trained, untrained = output_of(model, tokens), output_of(base, tokens)

    model.merge_adapter()
    assert relative_error(output_of(model, tokens), trained) < 1e-4
    model.unmerge_adapter()
    assert relative_error(output_of(model, tokens), trained) < 1e-4
    with model.disable_adapter():
        assert relative_error(output_of(model, tokens), untrained) < 1e-4

    merged = model.merge_and_unload()
    assert blocks_run(merged) == 1
    assert relative_error(output_of(merged, tokens), trained) < 1e-4
    assert relative_error(output_of(lt.revert(merged), tokens), trained) < 1e-4


@pytest.mark.parametrize("make", [gpt2, llama])
def test_ia3_scales_before_the_activation_and_merges(make):
    stock, targets = make(), ["c_fc", "gate_proj"]
    config = peft.IA3Config(target_modules=targets, feedforward_modules=[], init_ia3_weights=False)
    model, tokens = lt.convert(copy.deepcopy(stock)), input_for(stock)
    model, stock = (peft.get_peft_model(each, config).eval() for each in (model, stock))
    model.load_state_dict(stock.state_dict())
    assert_same_function(model, stock, tokens)
    merged = model.merge_and_unload()
    assert blocks_run(merged) == 1
    assert relative_error(output_of(merged, tokens), output_of(stock, tokens)) < 1e-4


def test_dora_keeps_the_weights_that_it_reads_unquantised():
    stock = adapted(llama(), use_dora=True)
    model, tokens = lt.quantize_weights(copy.deepcopy(stock)), input_for(stock)
    assert relative_error(output_of(model, tokens), output_of(stock, tokens)) < 0.2
    assert [name for name in quantized_names(model) if "base_layer" in name] == []
    assert len(quantized_names(model)) == 5


def test_adapters_on_attention_alone_leave_the_mlp_fused():
    base = llama()
    model = adapted(base, "convert_first", targets=["q_proj", "v_proj"])
    assert blocks_run(model) == 1
    assert_same_function(model, adapted(base, targets=["q_proj", "v_proj"]))


@pytest.mark.parametrize("make", [gpt2, llama])
def test_an_adapter_saved_from_a_converted_model_loads_into_a_stock_one(make, tmp_path):
    base = make()
    model, tokens = adapted(base, "convert_first", targets="all-linear"), input_for(base)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert relative_error(output_of(loaded, tokens), output_of(model, tokens)) < 1e-4


@pytest.mark.parametrize("make", [gpt2, llama])
@each_order
def test_lora_trains_over_fp8_layers_and_stays_out_of_fp8(device, make, order):
    base = make().to(device, torch.bfloat16)
    model = adapted(base, order, {"fp8": "row", "filter": everything})
    matrices = [name for name in records(model) if ".lora_" in name]
    assert len(matrices) == 4
    assert {type(model.get_submodule(name)) for name in matrices} == {nn.Linear}
    assert {r.fp8 for name, r in records(model).items() if name.endswith("base_layer")} == {"row"}
    losses = train(model, input_for(base), 10)
    assert losses[-1] < losses[0] - 0.2


@pytest.mark.parametrize("make", [gpt2, llama])
@each_order
def test_lora_trains_on_an_fp8_checkpoint(device, make, order, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    state = lt.quantize_weights(make().bfloat16()).state_dict()
    safetensors.save_file({k: t.clone() for k, t in state.items()}, tmp_path / "model.safetensors")
    with torch.device("meta"):
        base = make().bfloat16()
    model = adapted(lt.load_fp8_checkpoint(base, tmp_path, device=device), order)
    frozen = [model.get_submodule(name) for name in quantized_names(model)]
    assert len(frozen) == len(quantized_names(base)) >= 4

    before, losses = list(map(contents, frozen)), train(model, input_for(base), 10)
    assert losses[-1] < losses[0] - 0.2
    assert list(map(contents, frozen)) == before
