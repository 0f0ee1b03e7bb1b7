"""Converted language models in the trainers, in `generate`, and beside other libraries' patches."""

import copy
from types import MethodType

import pytest
import torch

import torch_ltmatmul as lt
from tests.support import zoo
from tests.support.kinds import assert_same_step, counted, step
from torch_ltmatmul.conversion.kinds import running

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore")  # of other libraries, about such tiny models

TOKENS = torch.randint(8, 96, (8, 12), generator=torch.Generator().manual_seed(0))
TRAINING = {
    "max_steps": 2,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": True,
    "optim": "sgd",
    "learning_rate": 0.1,
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "save_strategy": "no",
}


def assert_trained_alike(model, stock, train):
    start = copy.deepcopy(stock.state_dict())
    with counted() as calls:
        expected = train(stock)
        assert not calls
        assert train(model) == pytest.approx(expected, rel=1e-4)
    assert not torch.equal(stock.model.norm.weight, start["model.norm.weight"])
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-5)
    return calls


@pytest.mark.parametrize("logits", [True, False])
def test_the_trainer_with_accumulation_and_checkpointing(logits, tmp_path):
    pytest.importorskip("accelerate")
    # Unequal counts of labels, so that a mean of means would show.
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < row, -100)}
        for row, ids in enumerate(TOKENS)
    ]

    def train(model):
        arguments = transformers.TrainingArguments(tmp_path, **TRAINING)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        assert trainer.predict(rows).predictions.shape[:2] == TOKENS.shape
        return loss

    stock = zoo.language_model("llama")
    calls = assert_trained_alike(lt.convert(copy.deepcopy(stock), logits=logits), stock, train)
    assert calls["linear_cross_entropy"] == (0 if logits else 4)
    assert calls["cross_entropy"] and calls["rms_norm"] and calls["rotary"]


@pytest.mark.parametrize("logits", [True, False])
def test_trls_trainer(logits, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(96)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="2", pad_token="0"
    )

    def train(model):
        rows = datasets.Dataset.from_dict({"input_ids": TOKENS.tolist()})
        config = trl.SFTConfig(tmp_path, **TRAINING)
        trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
        return trainer.train().training_loss

    stock = zoo.language_model("llama")
    calls = assert_trained_alike(lt.convert(copy.deepcopy(stock), logits=logits), stock, train)
    assert calls["rms_norm"] and calls["rotary"]


def test_lora_around_a_fused_head():
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
        )
        return peft.get_peft_model(model, config).train()

    stock = adapted(zoo.language_model("llama"))
    before = adapted(lt.convert(zoo.language_model("llama"), logits=False))
    for model in (before, lt.convert(copy.deepcopy(stock), logits=False)):
        with counted() as calls:
            assert_same_step(step(model), step(stock))
        assert calls["linear_cross_entropy"] == 1


def test_generate(device):
    stock = zoo.language_model("qwen3").to(device)
    model = lt.convert(copy.deepcopy(stock), logits=False)
    prompt = TOKENS[:2].to(device)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    with counted() as calls:
        assert torch.equal(model.generate(prompt, **options), stock.generate(prompt, **options))
    layers = model.config.num_hidden_layers
    assert calls == {"rms_norm": 4 * (4 * layers + 1), "rotary": 4 * 2 * layers}


def test_a_rotary_function_that_the_kernels_package_wraps_keeps_its_patches(monkeypatch):
    model = lt.convert(zoo.language_model("llama").train())
    wrapped = transformers.models.llama.modeling_llama.apply_rotary_pos_emb
    if not isinstance(wrapped, torch.nn.Module):
        pytest.skip("needs the kernels package")
    monkeypatch.setitem(vars(wrapped), "forward", lambda q, k, cos, sin: (q, k))
    with counted() as calls:
        assert_same_step(step(model), step(zoo.language_model("llama").train()))
    assert not calls["rotary"] and "rotary" not in running(model).values()


@pytest.mark.parametrize("converts_first", [False, True])
def test_patches_in_the_manner_of_liger_all_run(converts_first, monkeypatch):
    """It replaces the module's rotary function, and `forward` on norms and on the model."""
    llama, ran = transformers.models.llama.modeling_llama, set()

    def noting(name, function):
        return lambda *args, **kwargs: ran.add(name) or function(*args, **kwargs)

    model = zoo.language_model("llama").train()
    expected = step(copy.deepcopy(model))
    if converts_first:
        lt.convert(model, logits=False)
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", noting("rotary", llama.apply_rotary_pos_emb))
    model.forward = MethodType(noting("model", llama.LlamaForCausalLM.forward), model)
    for norm in (each for each in model.modules() if isinstance(each, llama.LlamaRMSNorm)):
        norm.forward = MethodType(noting("norm", llama.LlamaRMSNorm.forward), norm)
    if not converts_first:
        lt.convert(model, logits=False)
    with counted() as calls:
        assert_same_step(step(model), expected)
    assert ran == {"rotary", "norm", "model"} and calls == {"cross_entropy": 1}
    assert running(model) == {model: "loss"}


def test_accelerates_wrapper_of_forward_follows_convert_and_revert():
    accelerate = pytest.importorskip("accelerate")
    model = lt.convert(zoo.language_model("llama").train(), logits=False)
    autocast = torch.autocast("cpu", torch.bfloat16)
    model.forward = accelerate.utils.convert_outputs_to_fp32(autocast(model.forward))
    assert step(model)[0].logits is None and running(model)[model] == "head with loss"
    assert step(lt.revert(model))[0].logits is not None


@pytest.mark.gpu
@pytest.mark.parametrize("converts_first", [False, True])
def test_beside_liger(converts_first, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    llama = transformers.models.llama.modeling_llama
    for name in ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP"):  # to get them back afterwards
        monkeypatch.setattr(llama, name, getattr(llama, name))
    model = zoo.language_model("llama").cuda().train()
    expected = step(copy.deepcopy(model))
    if converts_first:
        lt.convert(model, logits=False)
    liger.apply_liger_kernel_to_llama(model=model)
    if not converts_first:
        lt.convert(model, logits=False)
    with counted() as calls:
        assert_same_step(step(model), expected, 1e-2)
    assert not calls
