"""Whether FP8 trains a small GPT as well as bf16 does, from the same weights and batches.

A second bf16 run, on our layers, shows how far rounding alone moves the loss.
"""

import time

from .. import demo
from ..report import Report, Row
from ..timer import Timer
from ..workloads import SCALINGS

STEPS = 1000
GEMMS_IN_A_BLOCK = 4 * 3  # four linears, each with a forward and two gradients


def _measure(row: Row, layers: demo.Layers, corpus: demo.Corpus) -> float:
    start = time.perf_counter()
    trainer = demo.train(layers, corpus.training)
    row.cells["training loss"] = trainer.evaluate(corpus.training[: len(corpus.held_out)])
    row.cells["held-out loss"] = loss = trainer.evaluate(corpus.held_out)
    gemms = trainer.explain(corpus.training[0])
    row.cells["FP8 GEMMs"] = fp8 = sum(gemm.dtype.itemsize == 1 for gemm in gemms)
    row.cells["our other GEMMs"] = len(gemms) - fp8
    row.cells["seconds"] = time.perf_counter() - start
    return loss


def run(timer: Timer, report: Report) -> None:
    corpus = demo.load_corpus(STEPS, timer.device)
    table = report.table(
        f"{demo.DEPTH} blocks of width {demo.WIDTH}, {STEPS} steps of {demo.BATCH} x "
        f"{demo.CONTEXT} bytes, {corpus.passes:.2f} passes over Python's sources"
    )
    runs = {"bf16": demo.STOCK, "bf16, our layers": demo.OURS}
    runs |= {scaling: demo.float8_layers(scaling) for scaling in SCALINGS}
    losses = {}
    for name, layers in runs.items():
        with table.case(name) as row:
            losses[name] = _measure(row, layers, corpus)
            row.cells["over bf16's %"] = 100 * (losses[name] / losses["bf16"] - 1)

    fp8 = slice(-len(SCALINGS), None)
    for scaling, excess in zip(SCALINGS, table.column("over bf16's %")[fp8], strict=True):
        report.at_most(2, f"{scaling} scaling: held-out loss, % over bf16's", [excess])
    # The head is PyTorch's own layer in these runs, so every GEMM of ours belongs to a block.
    expected = GEMMS_IN_A_BLOCK * demo.DEPTH
    report.at_least(expected, "fewest FP8 GEMMs in a step", table.column("FP8 GEMMs")[fp8])
    report.at_most(0, "GEMMs of a block that are not FP8", table.column("our other GEMMs")[fp8])
