"""Converted causal language models have stock's loss and gradients, with and without logits.

With `LTMATMUL_SWEEP=1` that is all of transformers', and otherwise a sample.
"""

import copy
import os

import pytest
import torch

import torch_ltmatmul as lt
from tests.support import zoo
from tests.support.kinds import assert_same_step, batch_for, counted, step
from torch_ltmatmul.conversion.kinds import running

pytestmark = pytest.mark.filterwarnings("ignore")  # of other libraries, about such tiny models

WHOLE = os.environ.get("LTMATMUL_SWEEP") == "1"
ALL = "rms_norm rotary cross_entropy linear_cross_entropy"
NO_NORM = ALL.removeprefix("rms_norm ")
REACHED = {
    **dict.fromkeys(("llama", "qwen3", "gemma2", "granite", "olmo2", "phi3", "glm4"), ALL),
    **dict.fromkeys(("mixtral", "gpt_oss"), f"{ALL} experts"),
    **dict.fromkeys(("cohere", "gpt_neox", "gptj"), NO_NORM),
    "gpt2": "cross_entropy linear_cross_entropy",
    "bart": "",
}
# Reformer trains only on as many tokens as it has positions, and seeds its dropouts itself.
DROPOUTS = ("hidden", "local_attention_probs", "lsh_attention_probs")
TRAINABLE = {
    "reformer": {"axial_pos_shape": [4, 4]} | {f"{each}_dropout_prob": 0.0 for each in DROPOUTS}
}


def with_loss_from_logits(stock):
    """For models that have no loss of their own, or want other labels: a way to a gradient."""

    def run(model):
        model.zero_grad()
        torch.manual_seed(0)
        output = model(**zoo.tokens_for(stock))
        output.loss = output.logits.float().logsumexp(-1).mean()
        output.loss.backward()
        return output, {n: p.grad for n, p in model.named_parameters() if p.grad is not None}

    return run


@pytest.mark.parametrize("name", [n for n in zoo.LANGUAGE_MODELS if WHOLE or n in REACHED])
def test_a_training_step(name, device, record_property):
    stock, run = zoo.language_model(name, **TRAINABLE.get(name, {})).to(device).train(), step
    first, model = copy.deepcopy(stock), copy.deepcopy(stock)  # a step changes some models
    try:
        expected = run(stock)
    except Exception:
        assert name not in REACHED
        run = with_loss_from_logits(stock)
        expected = run(stock)
    with counted() as calls:
        kept = run(lt.convert(first))
        assert_same_step(kept, expected, 1e-3)
        torch.testing.assert_close(kept[0].logits, expected[0].logits, rtol=1e-3, atol=1e-3)
        dropped = run(lt.convert(model, logits=False))
        assert_same_step(dropped, expected, 1e-3)
    if calls["cross_entropy"]:
        assert dropped[0].logits is None
    if name in REACHED:
        assert set(calls) == set(REACHED[name].split())
        assert ("norm" in running(model).values()) == ("rms_norm" in calls)
        assert ("rotary" in running(model).values()) == ("rotary" in calls)
    if WHOLE:
        reached = ["as stock does", *(f"with {op}" for op in calls)]
        record_property("tally", [f"language models train on {device} {each}" for each in reached])


@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("name", [n for n in zoo.LANGUAGE_MODELS if n in REACHED])
@torch.no_grad()
def test_each_module_keeps_its_dtype(name, autocast, device):
    stock = zoo.language_model(name).to(device, torch.float32 if autocast else torch.bfloat16)
    model = lt.convert(copy.deepcopy(stock))
    watched = [path for path, each in model.named_modules() if each in running(model)]

    def run(model):
        dtypes = []
        for path in watched:
            model.get_submodule(path).register_forward_hook(
                lambda _, args, out: dtypes.append((out if torch.is_tensor(out) else out[0]).dtype)
            )
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return dtypes, model(**batch_for(model))

    (dtypes, output), (stock_dtypes, expected) = run(model), run(stock)
    assert dtypes == stock_dtypes and output.logits.dtype == expected.logits.dtype
    torch.testing.assert_close(output.loss, expected.loss, rtol=0.02, atol=0)
