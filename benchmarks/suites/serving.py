"""One step of decoding with a static cache, as a CUDA graph: frozen weights against bf16."""

import copy
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import torch_ltmatmul as lt

from ..environment import installed_version
from ..models import MODELS
from ..report import Report
from ..timer import Timer, Variant

CHANGES = {"num_hidden_layers": 32, "vocab_size": 128256}  # these make it the whole of Llama 8B
BATCHES = (1, 32)
CONTEXT = 128
GOAL = 1.35


def _step(module: Any, prompt: Tensor) -> Variant:
    """Decodes the token after `prompt`, at the same place in every call."""
    cache = import_module("transformers").StaticCache(module.config, max_cache_len=CONTEXT + 1)
    module(prompt, past_key_values=cache, use_cache=True, logits_to_keep=1)
    lengths = [layer.cumulative_length for layer in cache.layers]
    after_prompt = [length.clone() for length in lengths]

    def step(token: Tensor) -> object:
        torch._foreach_copy_(lengths, after_prompt)
        return module(token, past_key_values=cache, use_cache=True).logits.argmax(-1)

    return step


@torch.no_grad()
def run(timer: Timer, report: Report) -> None:
    if installed_version("transformers") is None:
        report.skip("serving", "transformers is not installed")
        return
    with timer.device:
        stock = MODELS["llama"].build(**CHANGES).eval()
    frozen = lt.quantize_weights(copy.deepcopy(stock), "block")
    modules = {
        "bf16": stock,
        "block": frozen,
        "block, converted": lt.convert(copy.deepcopy(frozen)),
    }
    table = report.table(f"Llama 8B, one token after {CONTEXT}")
    for batch in BATCHES:
        with table.case(f"batch {batch}") as row:
            prompt = torch.randint(CHANGES["vocab_size"], (batch, CONTEXT), device=timer.device)
            variants = {name: _step(module, prompt) for name, module in modules.items()}
            row.compare_with_first(timer.gpu_time(variants, [(prompt[:, -1:].clone(),)]))
    report.at_least(GOAL, "block-scaled Llama 8B: worst vs bf16", table.column("block vs bf16"))
