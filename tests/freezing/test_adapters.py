"""Frozen layers under PEFT and TRL, and `dequantize_weights`."""

import copy

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.frozen import (
    each_scaling,
    quantized_names,
    relative_error,
    tiny_gpt2,
    tiny_llama,
    unchanged,
    with_real_weights,
)
from tests.support.oracle import assert_equal
from tests.support.stock_models import ALL_FP8, blocks_run, everything

peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

TOKENS = torch.randint(96, (2, 12), generator=torch.Generator().manual_seed(0))
REMEDY = r"the layer \S+\b.*dequantize_weights\(model\)"


def logits(model):
    return model(TOKENS.to(model.device)).logits


def adapted(model, config):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, copy.deepcopy(config)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:  # or the adapter would do nothing yet
            parameter.data += 0.03 * torch.randn_like(parameter)
    return model


@each_scaling
@pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2])
@pytest.mark.parametrize("options", [None, {}, ALL_FP8], ids=["stock", "converted", "fp8"])
def test_dequantize_weights_undoes_all_but_the_rounding(device, scaling, make, options):
    stock = make().to(device) if options is None else lt.convert(make().to(device), **options)
    model = lt.quantize_weights(copy.deepcopy(stock), scaling)
    with_real_weights(stock, model)
    assert lt.dequantize_weights(model) is model
    assert [*map(type, model.modules())] == [*map(type, stock.modules())]
    assert_equal(model.state_dict(), stock.state_dict())
    assert_equal(logits(model), logits(stock))
    assert blocks_run(model, TOKENS.to(device)) == (options is not None)
    with unchanged(model), pytest.warns(UserWarning, match="no layer is frozen"):
        lt.dequantize_weights(model)


@pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2])
def test_a_model_reverted_while_frozen_comes_back_stock(make):
    model = lt.dequantize_weights(lt.revert(lt.quantize_weights(lt.convert(make(), **ALL_FP8))))
    assert [*map(type, model.modules())] == [*map(type, make().modules())]


@pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2])
@pytest.mark.parametrize("safe_merge", [False, True])
def test_lora_merges_once_the_weights_are_dequantised(device, make, safe_merge):
    model = lt.quantize_weights(make().to(device), "weight_only")
    model = adapted(model, peft.LoraConfig(target_modules=["o_proj", "up_proj", "c_proj"]))
    expected = logits(model)
    with unchanged(model), pytest.raises(RuntimeError, match=f"cannot merge.*{REMEDY}"):
        model.merge_and_unload(safe_merge=safe_merge)
    merged = lt.dequantize_weights(model).merge_and_unload(safe_merge=safe_merge)
    assert relative_error(logits(merged), expected) < 1e-4


def test_a_model_that_peft_has_cast_to_float32_merges_too():
    model = peft.prepare_model_for_kbit_training(lt.quantize_weights(tiny_llama().bfloat16()))
    model = adapted(model, peft.LoraConfig(target_modules=["up_proj"]))
    expected = logits(model)
    assert relative_error(logits(lt.dequantize_weights(model).merge_and_unload()), expected) < 0.05


def test_an_adapter_that_would_merge_into_a_conv1d_transposed_is_refused():
    model = adapted(lt.quantize_weights(tiny_gpt2()), peft.LoKrConfig(target_modules=["c_proj"]))
    with unchanged(model), pytest.raises(TypeError, match=r"c_proj, a Conv1D.*transposed"):
        lt.dequantize_weights(model)
    with pytest.raises(RuntimeError, match=REMEDY):
        logits(model.requires_grad_())


def test_a_model_with_an_adapter_is_not_saved_over_its_base(tmp_path):
    model = lt.quantize_weights(tiny_llama())
    model.add_adapter(peft.LoraConfig(target_modules=["up_proj"]))
    with pytest.raises(ValueError, match="this model has an adapter"):
        lt.save_fp8_checkpoint(model, tmp_path)


METHODS = {
    "dora": lambda **o: peft.LoraConfig(use_dora=True, **o),
    "pissa": lambda **o: peft.LoraConfig(init_lora_weights="pissa", **o),
    "olora": lambda **o: peft.LoraConfig(init_lora_weights="olora", **o),
    "ia3": lambda **o: peft.IA3Config(feedforward_modules=[], **o),
    **{
        name: getattr(peft, f"{name}Config")
        for name in ["OFT", "BOFT", "HRA", "LoHa", "LoKr", "Vera", "FourierFT", "Miss", "Road"]
    },
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", ["frozen", "adapted"])
@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_an_adapter_is_right_or_refused(method, first):
    config, stock = METHODS[method](target_modules=["o_proj", "up_proj"]), tiny_llama()
    if first == "frozen":
        model = lt.quantize_weights(copy.deepcopy(stock), "weight_only")
        stock = adapted(with_real_weights(stock, model), config)
    else:
        stock = adapted(stock, config)
        model = lt.quantize_weights(copy.deepcopy(stock), "weight_only")
        with_real_weights(stock, model)
    expected, reached = logits(stock), "creation"
    try:
        model = adapted(model, config) if first == "frozen" else model
        assert relative_error(logits(model), expected) < 1e-3
        reached = "merge"
        assert relative_error(logits(model.merge_and_unload()), expected) < 1e-3
    except (RuntimeError, TypeError) as error:
        is_peft_s_own = method in ("pissa", "olora") and isinstance(error, TypeError)
        assert is_peft_s_own or "dequantize_weights(model)" in str(error), error
        assert first == "frozen" or reached == "merge"  # a reader that is there first is spared


@pytest.mark.filterwarnings("ignore:a frozen FP8 weight was asked")
@pytest.mark.parametrize("filter", [None, everything], ids=["spared", "frozen"])
def test_a_head_in_modules_to_save_trains_and_loads(filter, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    base = lt.quantize_weights(tiny_llama(), filter=filter)
    model = adapted(copy.deepcopy(base), config)
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.get_output_embeddings().modules_to_save["default"].weight.grad.any()
    model.save_pretrained(tmp_path)
    assert_equal(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


@pytest.mark.filterwarnings("ignore:a frozen FP8 weight was asked")
@pytest.mark.parametrize("filter", [None, everything], ids=["spared", "frozen"])
def test_the_embeddings_can_be_resized(filter):
    model = lt.quantize_weights(tiny_llama(), "weight_only", filter=filter)
    expected = logits(model)
    model.resize_token_embeddings(100, mean_resizing=False)
    assert logits(model).shape[-1] == 100
    assert relative_error(logits(model)[..., :96], expected) < 1e-5
    assert type(lt.dequantize_weights(model)) is type(tiny_llama())


def sft_loss(model, folder):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(i): i for i in range(96)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="0")
    options = {"max_steps": 2, "use_cpu": True, "bf16": False, "report_to": [], "seed": 0}
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, learning_rate=0.01, save_strategy="no", **options),
        train_dataset=datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules=["q_proj", "up_proj"]),
    )
    return trainer.train().training_loss


@pytest.mark.filterwarnings("ignore")
def test_trls_trainer_which_reads_the_head_gets_stocks_loss(tmp_path):
    stock = tiny_llama()
    model = lt.quantize_weights(copy.deepcopy(stock))
    assert len(quantized_names(model)) == 7
    assert type(model.lm_head) is nn.Linear
    expected = sft_loss(with_real_weights(stock, model), tmp_path)
    assert sft_loss(model, tmp_path) == pytest.approx(expected, rel=5e-3)
