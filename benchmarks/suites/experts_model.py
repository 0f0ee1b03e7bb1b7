"""Qwen3-30B-A3B: a training step of four layers against compile, and all of it frozen in FP8."""

import time
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

import torch_ltmatmul as lt

from ..contenders import COMPILED, LAYERWISE, NO_LOGITS, OURS, OURS_LAYERWISE, STOCK
from ..environment import installed_version
from ..footprint import peak_bytes
from ..model_tables import ModelTables, label
from ..models import MIXTURES, LanguageModel
from ..races import race, started
from ..report import Report
from ..timer import Timer

GOALS = {OURS: 1.12, NO_LOGITS: 1.12, OURS_LAYERWISE: 1.0}  # over the faster compile
LAYERS, MOST_GB = 48, 33
PROMPT, NEW_TOKENS, STEPS = 32, 8, 4
WAYS = LAYERWISE, COMPILED
VARIANTS = STOCK, *WAYS, *GOALS


def _training(timer: Timer, report: Report, model: LanguageModel, kernels: bool) -> None:
    tables = ModelTables(report)
    variants = {"": {name: name == COMPILED for name in VARIANTS}}
    with started(timer, tables, {"": model}, variants) as groups:
        workers = groups[""]

        def examine(variant: str) -> None:
            if workers[variant].alive:
                tables.add_step(model, variant, partial(workers[variant].call, "examine"))

        # A variant holds its weights from then on, so each is closed once it has raced.
        examine(STOCK)
        workers[STOCK].close()
        for way in WAYS:
            examine(way)
        table = report.table(f"{model.title}: the two ways to compile, wall time", live=True)
        race(timer, table, model, workers, WAYS)
        best, other = sorted(WAYS, key=lambda way: table.cell(label(model, way), "ms") or 1e9)
        workers[other].close()
        for variant, goal in GOALS.items():
            examine(variant)
            case = label(model, variant)
            table = report.table(f"{case} against {best}, wall time", live=True)
            race(timer, table, model, workers, (best, variant))
            report.at_least(goal, f"{case} vs {best}", [table.cell(case, f"vs {best}")])
            if workers[variant].alive:
                profile = partial(workers[variant].call, "kernels")
                tables.add_kernels(model, variant, profile, kernels)
            workers[variant].close()
    report.tables.remove(tables.wall)  # each race has a table of its own


def _fill(part: Any, device: torch.device) -> None:
    for weight in part.to_empty(device=device).parameters():
        weight.data.normal_(std=0.02) if weight.dim() > 1 else weight.data.fill_(1)


def _frozen(model: LanguageModel, device: torch.device) -> Any:
    """Layer by layer, since the 16-bit model and the frozen one do not fit beside each other."""
    with torch.device("meta"):
        module: Any = model.build()
    body = module.model
    for part in (body.embed_tokens, body.norm, module.lm_head, *body.layers):
        _fill(part, device)
        if part in body.layers:
            lt.quantize_weights(part, "block")
    body.rotary_emb = type(body.rotary_emb)(module.config).to(device)
    return module


def full_depth(timer: Timer, report: Report) -> None:
    model = MIXTURES["qwen3"]
    model = replace(model, config={**model.config, "num_hidden_layers": LAYERS})
    table = report.table(f"{LAYERS} layers, frozen with block scales", live=True)
    with table.case("random weights") as row:
        module = _frozen(model, timer.device)
        held = sum(each.nbytes for each in module.state_dict().values())
        row.cells["GB"] = held / 1e9
        tokens = model.batch()[0][:1].to(timer.device)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        prompt = tokens[:, :PROMPT]
        text = module.eval().generate(prompt, use_cache=True, pad_token_id=0, **lengths)
        row.cells["tokens generated"] = text.shape[1] - prompt.shape[1]
        peft = import_module("peft")
        config = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
        adapted = lt.convert(peft.get_peft_model(module, config), logits=False).train()
        optimizer = torch.optim.AdamW([p for p in adapted.parameters() if p.requires_grad], 1e-4)
        losses = []

        def step() -> None:
            with torch.autocast(timer.device.type, torch.bfloat16):
                loss = model.loss(adapted, tokens, tokens)
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())

        row.cells["peak GB with LoRA"] = (held + peak_bytes(step)) / 1e9
        start = time.perf_counter()
        for _ in range(STEPS):
            step()
        row.cells["wall ms a step"] = 1e3 * (time.perf_counter() - start) / STEPS
        row.cells.update({"first loss": losses[0], "last over first": losses[-1] / losses[0]})
    report.at_most(MOST_GB, "frozen at full depth: GB", table.column("GB"))
    report.at_most(1, "its last LoRA loss, over the first", table.column("last over first"))


def run(timer: Timer, report: Report, kernels: bool = False) -> None:
    if timer.quick or not all(map(installed_version, ("transformers", "peft"))):
        report.skip("mixtures", "they need transformers, PEFT, and a run that is not quick")
        return
    _training(timer, report, MIXTURES["qwen3"], kernels)
    full_depth(timer, report)
