"""Whether a converted Llama trains as well as the stock one, from the same weights and batches."""

import math
from typing import Any

import torch
from torch import Tensor

from .. import demo
from ..contenders import NO_LOGITS, OURS, RECIPES, STOCK
from ..environment import installed_version
from ..models import LanguageModel
from ..report import Report
from ..timer import Timer

STEPS = 1000
GOAL_PERCENT = 0.5


def _held_out_loss(variant: str, corpus: demo.Corpus) -> float:
    sizes = {"hidden_size": demo.WIDTH, "intermediate_size": 2 * demo.WIDTH, "vocab_size": 256}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": demo.WIDTH // 64}
    torch.manual_seed(0)
    with corpus.training.device:
        model: Any = LanguageModel("", "llama", sizes, (0, 0)).build()
    RECIPES[variant].prepare(model)
    # Updates are too small for bfloat16, so the optimizer has float32 copies.
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, demo.LEARNING_RATE, fused=True)

    def loss(batch: Tensor) -> Any:
        return model(input_ids=batch.long(), labels=batch.long()).loss

    for step, batch in enumerate(corpus.training):
        rate = min((step + 1) / 50, (1 + math.cos(math.pi * step / len(corpus.training))) / 2)
        optimizer.param_groups[0]["lr"] = demo.LEARNING_RATE * rate
        for master, grad in zip(masters, torch.autograd.grad(loss(batch), weights), strict=True):
            master.grad = grad.float()
        optimizer.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.data.copy_(master)
    model.eval()
    with torch.no_grad():
        return torch.stack([loss(batch) for batch in corpus.held_out]).mean().item()


def run(timer: Timer, report: Report) -> None:
    if installed_version("transformers") is None:
        report.skip("a Llama's quality", "transformers is not installed")
        return
    corpus = demo.load_corpus(STEPS, timer.device)
    table = report.table(
        f"A bf16 Llama of 2 layers and width {demo.WIDTH}, {STEPS} steps over Python's sources"
    )
    losses = {}
    for variant in (STOCK, OURS, NO_LOGITS):
        with table.case(variant) as row:
            row.cells["held-out loss"] = losses[variant] = _held_out_loss(variant, corpus)
            row.cells["from stock's %"] = 100 * abs(losses[variant] / losses[STOCK] - 1)
    report.at_most(GOAL_PERCENT, "held-out loss, % from stock's", table.column("from stock's %"))
