"""Decoding with a static cache and CUDA graphs: frozen weights against bf16.

One step is captured as it runs eagerly. Whole calls of `generate` are compiled by transformers,
and their wall time includes the prompt and the host's work between two tokens.
"""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

import torch_ltmatmul as lt

from ..environment import installed_version
from ..generator import Generator
from ..model_tables import list_kernels
from ..models import MODELS, Model
from ..races import in_workers
from ..report import Report, Table
from ..timer import Timer, Variant
from ..worker import Worker

CHANGES = {"num_hidden_layers": 32, "vocab_size": 128256}  # these make it the whole of Llama 8B
BATCHES = (1, 32)
CONTEXT = 128
NEW_TOKENS = 64  # the last of the context, in `generate`
ROUNDS = 4
GOAL = 1.35
VARIANTS = STOCK, FROZEN, CONVERTED = "bf16", "block", "block, converted"


def _label(batch: int, variant: str) -> str:
    return f"batch {batch}, {variant}"


def _build(model: Model, changes: Mapping[str, int], variant: str) -> nn.Module:
    torch.manual_seed(0)
    module = model.build(**changes).eval()
    if variant != STOCK:
        lt.quantize_weights(module, "block")
    return lt.convert(module) if variant == CONVERTED else module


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
def _single_steps(timer: Timer, report: Report) -> None:
    with timer.device:
        modules = {name: _build(MODELS["llama"], CHANGES, name) for name in VARIANTS}
    table = report.table(f"Llama 8B, one token after {CONTEXT}", live=True)
    for batch in BATCHES:
        with table.case(f"batch {batch}") as row:
            prompt = torch.randint(CHANGES["vocab_size"], (batch, CONTEXT), device=timer.device)
            variants = {name: _step(module, prompt) for name, module in modules.items()}
            row.compare_with_first(timer.gpu_time(variants, [(prompt[:, -1:].clone(),)]))
    report.at_least(GOAL, "block-scaled Llama 8B: worst vs bf16", table.column("block vs bf16"))


def _race(timer: Timer, calls: Table, steps: Table, batch: int, workers: dict[str, Worker]) -> None:
    """A variant that fails before the race is left out of it."""
    with calls.case(f"batch {batch}") as row:
        for name, worker in workers.items():
            if worker.alive:
                with calls.attempt(_label(batch, name)):
                    worker.call("fill")
                    worker.call("time_calls", 1)
        turns = {
            name: partial(each.call, "time_calls") for name, each in workers.items() if each.alive
        }
        row.compare_with_first(timer.reported_time(turns, ROUNDS))
    for name, worker in workers.items():
        with steps.case(_label(batch, name)) as row:
            row.cells.update(worker.call("examine"))
            if name != STOCK and (stock := steps.cell(_label(batch, STOCK), "ms a token")):
                row.cells[f"vs {STOCK}"] = stock / float(row.cells["ms a token"])


def _profile(report: Report, table: Table, case: str, worker: Worker) -> None:
    with table.case(case) as row:
        totals = worker.call("kernels")
        row.cells["ms"] = sum(total.microseconds for total in totals) / 1e3
        row.cells["launches"] = sum(total.launches for total in totals)
        list_kernels(report, case, totals)


def whole_calls(
    timer: Timer, report: Report, kernels: bool = False, meanwhile: Callable[[], None] | None = None
) -> None:
    if timer.quick or installed_version("transformers") is None:
        report.skip("generate", "it needs transformers, and a run that is not quick")
        return
    prompt = CONTEXT - NEW_TOKENS
    calls = report.table(f"Llama 8B, `generate` of {NEW_TOKENS} tokens after {prompt}", live=True)
    steps = report.table("One token within those calls, wall time", live=True)
    profiles = report.table("GPU time: the sum of one token's kernels") if kernels else None
    factories = {
        _label(batch, name): partial(
            Generator,
            partial(_build, MODELS["llama"], CHANGES, name),
            (batch, prompt),
            NEW_TOKENS,
            timer.device,
        )
        for batch in BATCHES
        for name in VARIANTS
    }
    with in_workers(calls, factories, meanwhile) as workers:
        for batch in BATCHES:
            racers = {name: workers[_label(batch, name)] for name in VARIANTS}
            _race(timer, calls, steps, batch, racers)
            for name, worker in racers.items():
                if profiles and worker.alive:
                    _profile(report, profiles, _label(batch, name), worker)
                worker.close()
    for name in (FROZEN, CONVERTED):
        report.at_least(GOAL, f"generate, {name}: worst vs bf16", calls.column(f"{name} vs bf16"))
    report.at_least(1, "generate: fewest CUDA graphs", steps.column("CUDA graphs recorded"))
    faults = [*steps.column("graph breaks"), *steps.column("CUDA graphs refused")]
    report.at_most(0, "generate: graph breaks, and CUDA graphs refused", faults)


def run(timer: Timer, report: Report, kernels: bool = False) -> None:
    if installed_version("transformers") is None:
        report.skip("serving", "transformers is not installed")
        return
    if timer.quick:
        _single_steps(timer, report)
    whole_calls(timer, report, kernels, partial(_single_steps, timer, report))
