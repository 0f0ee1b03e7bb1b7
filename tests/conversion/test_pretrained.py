"""Converted against stock on published weights.

The models come from the Hugging Face Hub or its cache. `LT_TEST_GPT2` and `LT_TEST_MINILM` name
local folders to use instead.
"""

import copy
import os
import warnings

import pytest
import torch
import torch.nn.functional as F

import torch_ltmatmul as lt
from tests.support.oracle import assert_accurate
from tests.support.stock_models import blocks_run

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")

FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
SENTENCES = [
    "A cat sleeps on the warm windowsill.",
    "The kitten is napping in the sun by the window.",
    "Interest rates rose again in the third quarter.",
    "Borrowing became more expensive this autumn, as the central bank had warned that it would.",
]


def folder_of(name, variable):
    if folder := os.environ.get(variable):
        return folder
    try:
        for file in FILES:
            if not isinstance(hub.try_to_load_from_cache(name, file), str):
                # Unlike a download, this gives up at once where there is no network.
                hub.get_hf_file_metadata(hub.hf_hub_url(name, file), timeout=20)
                hub.hf_hub_download(name, file)
    except Exception as error:  # each version of the hub's HTTP client has its own
        message = f"{name} was NOT tested: set {variable} to a copy of it ({error!r})"
        warnings.warn(message, stacklevel=1)
        pytest.skip(message)
    return os.path.dirname(hub.try_to_load_from_cache(name, FILES[0]))


def load(auto, name, variable, dtype):
    folder = folder_of(name, variable)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return auto.from_pretrained(folder, dtype=dtype).eval(), tokenizer


@torch.no_grad()
def test_gpt2_gives_the_same_logits_and_greedy_text():
    auto = transformers.AutoModelForCausalLM
    model, tokenizer = load(auto, "openai-community/gpt2", "LT_TEST_GPT2", torch.float32)
    prompt = tokenizer("The days of the week are Monday, Tuesday,", return_tensors="pt")

    def run():
        text = model.generate(**prompt, max_new_tokens=12, do_sample=False, pad_token_id=0)
        return model(text).logits, text

    stock_logits, stock_text = run()
    assert "Wednesday" in tokenizer.decode(stock_text[0])
    assert blocks_run(lt.convert(model), prompt.input_ids) == 12
    logits, text = run()
    assert tokenizer.decode(text[0]) == tokenizer.decode(stock_text[0])
    exact = lt.revert(model).double()(text).logits
    assert_accurate(logits, stock_logits, exact, terms=3072)


@torch.no_grad()
def test_minilm_gives_the_same_embeddings(device):
    dtype = torch.float16 if device == "cuda" else torch.float32
    name = "sentence-transformers/all-MiniLM-L6-v2"
    stock, tokenizer = load(transformers.AutoModel, name, "LT_TEST_MINILM", dtype)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(device)

    def embed(model):
        states = model(**batch).last_hidden_state
        return F.normalize((states * batch.attention_mask[..., None]).sum(1), dim=-1)

    model = lt.convert(copy.deepcopy(stock.to(device)))
    assert blocks_run(model, batch.input_ids) == 6
    embeddings = embed(model)
    assert_accurate(embeddings, embed(stock), embed(stock.double()), terms=1536)
    nearest = (embeddings @ embeddings.T).fill_diagonal_(-1).argmax(1)
    assert nearest.tolist() == [1, 0, 3, 2]
