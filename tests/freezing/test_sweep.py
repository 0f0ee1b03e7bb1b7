"""Frozen forms of other libraries' models compute what stock does with the same real weights.

With `LTMATMUL_SWEEP=1` that is every causal language model and timm family, and otherwise a sample.
"""

import copy
import os
import warnings
from importlib.metadata import version

import pytest
import torch

import torch_ltmatmul as lt
from tests.support import zoo
from tests.support.frozen import (
    assert_same_model,
    relative_error,
    with_real_weights,
)
from torch_ltmatmul.quantized.experts import frozen_stacks

pytestmark = pytest.mark.filterwarnings("ignore")  # of other libraries, about such tiny models

WHOLE = os.environ.get("LTMATMUL_SWEEP") == "1"
LANGUAGE = (
    "bloom deepseek_v3 falcon gemma3 gpt2 gpt_neox granitemoe inkling2_text jamba llama4_text"
)
LANGUAGE += " mamba mamba2 mixtral phi3 rwkv"
VISION = ("eva02", "beit", "swinv2", "vit_tiny")


def sample(attribute, wanted):
    return [name for name in getattr(zoo, attribute) if WHOLE or wanted(name)]


each_language_model = pytest.mark.parametrize(
    "name", sample("LANGUAGE_MODELS", lambda name: name in LANGUAGE.split())
)


def typical_error(actual, expected):
    """The median row's. In 16 bits, a router's near ties send a few tokens to other experts."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


@torch.no_grad()
def assert_as_stock(stock, run, device):
    """Unquantised inputs keep FP8's noise out, so that a weight without its scale must show."""
    model = lt.quantize_weights(copy.deepcopy(stock.to(device)), "weight_only")
    expected = run(with_real_weights(stock, model))
    assert relative_error(run(model), expected) < 2e-3
    with torch.autocast(device, torch.bfloat16):
        try:
            noise = typical_error(run(stock), expected)
        except RuntimeError as error:
            pytest.skip(f"right in float32, and stock fails under autocast: {error}")
        assert typical_error(run(model), expected) < 3 * noise + 0.02


@each_language_model
def test_a_language_model(name, device):
    def run(model):
        torch.manual_seed(0)  # Reformer hashes at random
        return model(**zoo.tokens_for(model)).logits

    assert_as_stock(zoo.language_model(name), run, device)


@pytest.mark.parametrize("name", sample("VISION_MODELS", lambda name: name.startswith(VISION)))
def test_a_vision_model(name, device):
    assert_as_stock(zoo.vision_model(name), lambda m: m(zoo.images_for(m)), device)


@each_language_model
@torch.no_grad()
def test_a_language_model_comes_back_from_its_folder(name, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = zoo.language_model(name)
    kind, inputs = type(model), zoo.tokens_for(model)

    def logits(model):
        torch.manual_seed(0)
        return model.eval()(**inputs).logits

    with pytest.importorskip("accelerate").init_empty_weights():
        empty = kind(copy.deepcopy(model.config))
    model.save_pretrained(tmp_path / "wide")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lt.quantize_weights(model, "weight_only").save_pretrained(tmp_path / "frozen")
    for folder in ("frozen", "wide"):
        assert_same_model(lt.from_pretrained(kind, tmp_path / folder, scaling="weight_only"), model)
    assert_same_model(lt.load_fp8_checkpoint(empty, tmp_path / "frozen"), model)
    is_ours_alone = any("only torch_ltmatmul" in str(each.message) for each in caught)
    assert is_ours_alone == name.startswith("llama4")
    if not is_ours_alone:
        pair = logits(kind.from_pretrained(tmp_path / "frozen")), logits(model)
        # transformers 5.17 rounds the real weights of experts to bfloat16.
        is_rounded = frozen_stacks(model) and version("transformers").startswith("5.17.")
        assert typical_error(*pair) < 0.02 if is_rounded else relative_error(*pair) < 2e-3
