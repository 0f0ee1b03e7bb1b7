"""A LoRA training step of a language model: converted and eager, against PEFT and its speed-ups.

The compiled peer is layer-wise, which the `language` suite finds faster than compiling it whole.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from ..contenders import (
    FROZEN_BLOCK,
    FROZEN_ROW,
    LAYERWISE,
    LIGER,
    NO_LOGITS,
    OURS_LAYERWISE,
    STOCK,
    Contender,
)
from ..environment import installed_version
from ..model_tables import ModelTables, label
from ..models import ADAPTED_MODELS, AdaptedModel, FromCheckpoint, Model
from ..races import race, started
from ..report import Report, Table
from ..timer import Timer
from ..worker import Worker

OVER_COMPILE = {16: 1.08, 64: 1.0}  # by rank
OVER_LIGER = 1.5
GRADIENT_TOLERANCE = 0.05
SMALL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
FROZEN = FROZEN_ROW, FROZEN_BLOCK
PROFILED = LAYERWISE, NO_LOGITS, *FROZEN

Workers = Mapping[str, Worker]


def _race(timer: Timer, report: Report, model: Model, workers: Workers, *names: str) -> Table:
    table = report.table(f"{model.title} against {names[0]}, wall time", live=True)
    race(timer, table, model, workers, [name for name in names if name in workers])
    return table


def _examine(tables: ModelTables, model: Model, workers: Workers) -> None:
    for variant, worker in workers.items():
        if worker.alive:
            tables.add_step(model, variant, partial(worker.call, "examine"))


def _against_compile(timer: Timer, tables: ModelTables, rank: int, workers: Workers) -> None:
    model, report = ADAPTED_MODELS[rank], tables.report
    table = _race(timer, report, model, workers, LAYERWISE, NO_LOGITS, OURS_LAYERWISE)
    for variant, goal in (NO_LOGITS, OVER_COMPILE[rank]), (OURS_LAYERWISE, 1.0):
        if variant in workers:
            case = label(model, variant)
            report.at_least(goal, f"{case} vs {LAYERWISE}", [table.cell(case, f"vs {LAYERWISE}")])
    own, other = (tables.steps.cell(label(model, v), "peak GiB") for v in (NO_LOGITS, LAYERWISE))
    what = f"{label(model, NO_LOGITS)}: peak memory, over {LAYERWISE}'s"
    report.at_most(1.0, what, [own and other and own / other])


def _against_eager(timer: Timer, report: Report, model: Model, workers: Workers) -> None:
    table = _race(timer, report, model, workers, STOCK, LIGER, NO_LOGITS)
    if LIGER in workers:
        case = label(model, NO_LOGITS)
        report.at_least(OVER_LIGER, f"{case} vs {LIGER}", [table.cell(case, f"vs {LIGER}")])


def _frozen(timer: Timer, report: Report, model: Model, workers: Workers) -> None:
    table = _race(timer, report, model, workers, NO_LOGITS, *FROZEN)
    bf16 = table.cell(label(model, NO_LOGITS), "ms")
    for case in (label(model, variant) for variant in FROZEN):
        own = table.cell(case, "ms")
        report.at_least(1.0, f"{case} vs ours on bf16", [bf16 and own and bf16 / own])


def _gradient_norm(model: AdaptedModel) -> float:
    small = replace(model, config={**model.config, **SMALL}, size=(2, 32))
    return Contender(small, STOCK, torch.device("cpu")).loss_and_gradient_norm()[1]


def _checkpoint(timer: Timer, tables: ModelTables, model: AdaptedModel, workers: Workers) -> None:
    """transformers' own layers on the frozen weights. They are timed if their gradient is right."""
    report, what = tables.report, "the time of transformers' training on the FP8 checkpoint"
    if installed_version("compressed-tensors") is None:
        report.skip(what, "compressed-tensors is not installed")
        return
    loaded = replace(FromCheckpoint(**vars(model)), title=f"{model.title}, FP8 checkpoint")
    ratio = _gradient_norm(loaded) / _gradient_norm(model)
    if abs(ratio - 1) > GRADIENT_TOLERANCE:
        report.skip(what, f"on a small model, its gradient's norm is {ratio:.2f} of that on bf16")
        return
    with started(timer, tables, {"": loaded}, {"": {STOCK: False}}) as new:
        _examine(tables, loaded, new[""])
        _race(timer, report, loaded, {**workers, **new[""]}, STOCK, FROZEN_ROW)


def _close(workers: Workers, *names: str) -> None:
    for name in set(names) & set(workers):
        workers[name].close()


def run(timer: Timer, report: Report, kernels: bool = False) -> None:
    if timer.quick or not all(map(installed_version, ("transformers", "peft"))):
        report.skip("LoRA models", "they need transformers, PEFT, and a run that is not quick")
        return
    names = [STOCK, LAYERWISE, NO_LOGITS, OURS_LAYERWISE, *FROZEN]
    if installed_version("liger-kernel") is None:
        report.skip(LIGER, "it is not installed")
    else:
        names.append(LIGER)
    variants = {"16": dict.fromkeys(names, False), "64": {LAYERWISE: False, NO_LOGITS: False}}
    models = {str(rank): model for rank, model in ADAPTED_MODELS.items()}
    tables = ModelTables(report)
    report.tables.remove(tables.wall)  # each race has a table of its own
    with started(timer, tables, models, variants) as workers:
        model, all_of_16 = models["16"], workers["16"]
        # Each worker holds 6 GiB of weights, so one is closed once it has run its last race.
        _examine(tables, model, all_of_16)
        _against_compile(timer, tables, 16, all_of_16)
        _close(all_of_16, OURS_LAYERWISE)
        _frozen(timer, report, model, all_of_16)
        _against_eager(timer, report, model, all_of_16)
        _close(all_of_16, STOCK, LIGER)
        _examine(tables, models["64"], workers["64"])
        _against_compile(timer, tables, 64, workers["64"])
        with tables.steps.attempt("the FP8 checkpoint"):
            _checkpoint(timer, tables, model, all_of_16)
        for rank, group in workers.items():  # last, since launches stay slower after a profile
            for variant in PROFILED:
                if variant in group and group[variant].alive:
                    profile = partial(group[variant].call, "kernels")
                    tables.add_kernels(models[rank], variant, profile, kernels)
                    group[variant].close()
