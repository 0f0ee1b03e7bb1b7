"""A training step of today's language models: converted and eager, against compile and Liger."""

from collections.abc import Mapping
from functools import partial

from ..contenders import (
    COMPILED,
    FP8,
    LAYERWISE,
    LIGER,
    NO_LOGITS,
    OURS,
    OURS_COMPILED,
    OURS_LAYERWISE,
)
from ..environment import installed_version
from ..model_tables import ModelTables, label
from ..models import LANGUAGE_MODELS, MODELS, Model
from ..races import race, started
from ..report import Report
from ..timer import Timer
from ..worker import Worker

# Our variants with their targets over the faster compile.
GOALS = {OURS: 1.0, NO_LOGITS: 1.04, FP8: 1.18}
# Compiled, ours is held against the stock model compiled in the same way.
COMPILED_ALIKE = {LAYERWISE: OURS_LAYERWISE, COMPILED: OURS_COMPILED}
WHEN_COMPILED = 1.02
VARIANTS = (COMPILED, LAYERWISE, OURS, NO_LOGITS, OURS_COMPILED, OURS_LAYERWISE)
OVER_LIGER = 1.1
MEMORY_WITHOUT_LOGITS = 0.9
WITH_FP8 = ("llama3",)  # Qwen3's layers are too small to get it


def _measure(
    timer: Timer, tables: ModelTables, model: Model, workers: Mapping[str, Worker], listed: bool
) -> None:
    """Two variants race at a time, and one that is done makes room for the others."""
    report = tables.report

    def duel(peer: str, variant: str, goal: float) -> None:
        if peer in workers and variant in workers:
            case = label(model, variant)
            table = report.table(f"{case} against {peer}, wall time", live=True)
            race(timer, table, model, workers, (peer, variant))
            report.at_least(goal, f"{case} vs {peer}", [table.cell(case, f"vs {peer}")])

    def finish(variant: str) -> None:
        if variant in workers:
            if workers[variant].alive:
                tables.add_kernels(
                    model, variant, partial(workers[variant].call, "kernels"), listed
                )
            workers[variant].close()

    for variant, worker in workers.items():
        if worker.alive:
            tables.add_step(model, variant, partial(worker.call, "examine"))
    duel(LIGER, OURS, OVER_LIGER)
    finish(LIGER)
    ways = [way for way in COMPILED_ALIKE if way in workers]
    table = report.table(f"{model.title}: the two ways to compile, wall time", live=True)
    race(timer, table, model, workers, ways)
    best = min(ways, key=lambda way: table.cell(label(model, way), "ms") or 1e9)
    for variant, goal in GOALS.items():
        duel(best, variant, goal)
        finish(variant)
    for peer, variant in COMPILED_ALIKE.items():
        duel(peer, variant, WHEN_COMPILED)
        finish(peer)
        finish(variant)
    own, other = (tables.steps.cell(label(model, each), "peak GiB") for each in (NO_LOGITS, best))
    what = f"{label(model, NO_LOGITS)}: peak memory, over {best}'s"
    report.at_most(MEMORY_WITHOUT_LOGITS, what, [own and other and own / other])


def _measure_gpt2(timer: Timer, tables: ModelTables, workers: Mapping[str, Worker]) -> None:
    model = MODELS["gpt2"]
    table = tables.report.table(f"{model.title} against {COMPILED}, wall time", live=True)
    race(timer, table, model, workers, (COMPILED, OURS, NO_LOGITS))
    case = label(model, OURS)
    tables.report.at_least(1.0, f"{case} vs {COMPILED}", [table.cell(case, f"vs {COMPILED}")])
    for worker in workers.values():
        worker.close()


def run(timer: Timer, report: Report, kernels: bool = False) -> None:
    if timer.quick or installed_version("transformers") is None:
        report.skip("language models", "they need transformers, and a run that is not quick")
        return
    names = list(VARIANTS)
    if installed_version("liger-kernel") is None:
        report.skip(LIGER, "it is not installed")
    else:
        names.append(LIGER)
    variants = {
        name: {each: each in (COMPILED, OURS_COMPILED) for each in names}
        | ({FP8: False} if name in WITH_FP8 else {})
        for name in LANGUAGE_MODELS
    }
    tables = ModelTables(report)
    report.tables.remove(tables.wall)  # each race has a table of its own
    variants["gpt2"] = {COMPILED: True, OURS: False, NO_LOGITS: False}
    with started(timer, tables, {**LANGUAGE_MODELS, "gpt2": MODELS["gpt2"]}, variants) as workers:
        _measure_gpt2(timer, tables, workers["gpt2"])
        for name, model in LANGUAGE_MODELS.items():
            _measure(timer, tables, model, workers[name], kernels)
