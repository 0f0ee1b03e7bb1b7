"""Converted LoRA models in the trainers, in `generate`, and under compilers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.kinds.test_libraries import TOKENS, TRAINING, transformers
from tests.support.adapters import config, layer_of, lora_calls, pair, peft, with_lora
from tests.support.frozen import relative_error
from tests.support.kinds import counted
from tests.support.stock_models import (
    assert_same_function,
    input_for,
    llama,
    output_of,
    results,
    sequential,
    traced,
)

pytestmark = pytest.mark.filterwarnings("ignore")  # of other libraries, about such tiny models


def assert_same_weights(model, stock):
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)


def test_the_trainer_without_logits(tmp_path):
    stock = with_lora(llama(), task_type="CAUSAL_LM")
    model, untrained = lt.convert(copy.deepcopy(stock), logits=False), output_of(stock, TOKENS)
    rows = [{"input_ids": ids, "labels": ids} for ids in TOKENS]

    def train(model):
        arguments = transformers.TrainingArguments(tmp_path, **TRAINING)
        return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss

    with counted() as calls:
        assert train(model) == pytest.approx(train(stock), rel=1e-4)
    assert (*lora_calls(calls), calls["linear_cross_entropy"]) == (32, 8, 4)
    assert_same_weights(model, stock)

    model.save_pretrained(tmp_path)
    trained = output_of(model.eval(), TOKENS)
    loaded = peft.PeftModel.from_pretrained(stock.unload(), tmp_path)
    assert relative_error(output_of(loaded, TOKENS), trained) < 1e-5
    assert relative_error(untrained, trained) > 1e-2


def test_trls_trainer_which_adds_the_adapters_itself(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(96)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="2", pad_token="0"
    )

    def trainer_of(model):
        torch.manual_seed(0)
        return trl.SFTTrainer(
            model,
            trl.SFTConfig(tmp_path, **TRAINING),
            train_dataset=datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()}),
            processing_class=tokenizer,
            peft_config=config(),
        )

    base = llama()
    ours, stock = trainer_of(lt.convert(copy.deepcopy(base))), trainer_of(base)
    assert "Call convert now" in repr(lt.report(ours.model))
    lt.convert(ours.model)
    with counted() as calls:
        assert ours.train().training_loss == pytest.approx(stock.train().training_loss, rel=1e-4)
    assert lora_calls(calls) == (32, 8)
    assert_same_weights(ours.model, stock.model)


def test_an_adapter_that_transformers_has_loaded_generates(device):
    pytest.importorskip("peft", transformers.integrations.peft.MIN_PEFT_VERSION)
    stock = llama().to(device)
    stock.add_adapter(config())
    model, prompt = lt.convert(copy.deepcopy(stock)), TOKENS[:2].to(device)
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "do_sample": False}
    with counted() as calls:
        assert torch.equal(model.generate(prompt, **options), stock.generate(prompt, **options))
    assert lora_calls(calls) == (12, 3)


def lora_ops(graph):
    return sum("lora" in str(node.target) for node in graph.graph.nodes if node.op != "placeholder")


def of_every_kind():
    conv1d = transformers.pytorch_utils.Conv1D(32, 32)
    return nn.Sequential(conv1d, llama().model.layers[0].mlp, lt.MLP(32, 64))


def test_dynamo_traces_one_graph():
    model, stock = pair(of_every_kind)
    compiled, graphs = traced(model, rewrite=False)
    assert_same_function(compiled, stock)
    assert [*map(lora_ops, graphs)] == [3]


def test_layers_that_are_compiled_one_by_one_share_their_graphs():
    model, stock = pair(partial(llama, num_hidden_layers=3, use_cache=False))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in model.get_base_model().model.layers:
        layer.compile(backend=backend, fullgraph=True)
    assert_same_function(model, stock)
    assert [*map(lora_ops, graphs)] == [5, 5]  # the first layer's input needs no gradient


def chain():
    return nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), sequential())


def test_a_compiled_model_follows_the_present_state():
    model, stock = pair(chain, lora_dropout=0.5)
    compiled, graphs = traced(model, rewrite=False)
    changes = (
        lambda each: None,
        lambda each: layer_of(each, "2.0").set_scale("default", 3),
        lambda each: layer_of(each, "2.2").merge(),
        lambda each: each.add_adapter("second", config(r=5)) or each.set_adapter("second"),
        lambda each: each.base_model.disable_adapter_layers(),
    )
    for change in changes:
        for each in (model, stock):
            torch.manual_seed(0)
            change(each)
            layer_of(each, "model.1").requires_grad_()
        assert_same_function(compiled, stock)
    assert lora_ops(graphs[0]) == 2 and lora_ops(graphs[-1]) == 0


@pytest.mark.parametrize("frozen", [False, True])
def test_compiled_with_backward_and_dropout(device, frozen):
    model = with_lora(chain().to(device), lora_dropout=0.5)
    lt.convert(lt.quantize_weights(model) if frozen else model)
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled, input = torch.compile(model, backend=backend, fullgraph=True), input_for(model)
    at_rest = results(model, input)
    assert max(map(relative_error, results(compiled, input), at_rest)) < 0.02
    spreads = [relative_error(results(m, input)[0], at_rest[0]) for m in (model.train(), compiled)]
    assert spreads[0] > 0.05 and 0.5 < spreads[1] / spreads[0] < 2


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model, stock = pair(chain)
    input = input_for(model)
    exported = torch.export.export(model, (input,), strict=strict).module()
    assert relative_error(exported(input), stock(input)) < 1e-5
