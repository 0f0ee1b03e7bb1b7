"""Whole models under `torch.compile` in its default mode, converted against stock and torchao.

Each variant has a process of its own, so that all compile at once and torchao's patches to
Inductor reach no other. Nothing is timed until all have compiled.
"""

from collections.abc import Mapping
from functools import partial

from .. import torchao_peer
from ..contenders import FP8, OURS, REWRITTEN, STOCK, TORCHAO
from ..model_tables import ModelTables, label
from ..models import EVERYTHING, Model, Scope
from ..races import race, started
from ..report import Report
from ..timer import Timer
from ..worker import Worker

# No more than three variants take turns with each other, because each keeps its activations'
# memory meanwhile. The Llama is last, when the other models' processes have ended.
VARIANTS = {
    "gpt2": (STOCK, OURS, REWRITTEN),
    "bert": (STOCK, OURS),
    "vit": (STOCK, OURS),
    "llama": (STOCK, OURS, FP8),
}


def _against_torchao(
    timer: Timer, tables: ModelTables, model: Model, workers: Mapping[str, Worker]
) -> None:
    table = tables.report.table("Wall time of a step against torchao, tensorwise", live=True)
    race(timer, table, model, workers, (*TORCHAO, FP8))
    case = label(model, FP8)
    ratios = [table.cell(case, f"vs {peer}") for peer in TORCHAO]
    tables.report.at_least(1.0, f"{case} vs the faster torchao", ratios)


def _measure(
    timer: Timer,
    tables: ModelTables,
    name: str,
    model: Model,
    workers: Mapping[str, Worker],
    kernels: bool,
) -> None:
    for variant, worker in workers.items():
        if worker.alive:
            tables.add_step(model, variant, partial(worker.call, "examine"))
    race(timer, tables.wall, model, workers, VARIANTS[name])
    for variant in VARIANTS[name]:
        if variant in (OURS, FP8):
            tables.state_targets(model, variant, 1.0)
    if TORCHAO[0] in workers:
        _against_torchao(timer, tables, model, workers)
    for variant, worker in workers.items():
        if kernels and worker.alive:
            tables.add_kernels(model, variant, partial(worker.call, "kernels"), listed=True)
        worker.close()


def _variants(report: Report, name: str) -> tuple[str, ...]:
    if FP8 not in VARIANTS[name]:
        return VARIANTS[name]
    if not torchao_peer.installed():
        report.skip("torchao", "it is not installed")
        return VARIANTS[name]
    return (*VARIANTS[name], *TORCHAO)


def run(timer: Timer, report: Report, scope: Scope = EVERYTHING) -> None:
    if timer.quick:
        report.skip("compiled models", "this is a quick run")
        return
    models = scope.installed(report)
    if not models:
        return
    tables = ModelTables(report)
    variants = {name: dict.fromkeys(_variants(report, name), True) for name in models}
    with started(timer, tables, models, variants) as workers:
        for name, model in models.items():
            _measure(timer, tables, name, model, workers[name], scope.kernels)
