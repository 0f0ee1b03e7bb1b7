"""FP8 training, with ours in eager mode, beside PyTorch's bf16 and torchao.

torchao adds a bias outside its FP8 step, so the tables that it is in have none. It is compiled
for each shape alone, and replayed from a CUDA graph like the rest, which hides its host time.
"""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean

import torch
from torch import nn

import torch_ltmatmul as lt
from torch_ltmatmul.functional import BlockScaling

from .. import torchao_peer
from ..footprint import kept_bytes
from ..report import Report, Table
from ..timer import Timer
from ..workloads import (
    FP8_SHAPES,
    GATED_SHAPES,
    SCALINGS,
    SMALL,
    Layer,
    Shape,
    Workload,
    compile_static,
    fp8_linear,
    linear,
    module_step,
    swiglu,
)

TENSOR_GOALS = dict(zip(FP8_SHAPES[2:], (1.25, 1.45, 1.65), strict=True))
TORCHAO_GOALS: dict[BlockScaling, float] = {"tensor": 1.05, "row": 1.3}
# Compiling takes most of the suite's time, so torchao goes beyond its recipes on one shape.
FAST_BACKWARD_SHAPE = FP8_SHAPES[3]


def _torchao_layers(scaling: str, shape: Shape) -> Iterator[tuple[str, Layer]]:
    torch.compiler.reset()
    yield "torchao eager", torchao_peer.linear(scaling)
    yield "torchao compiled", compile_static(torchao_peer.linear(scaling))
    if shape == FAST_BACKWARD_SHAPE:
        yield "torchao compiled, all fast", compile_static(torchao_peer.linear(scaling, True))


def _measure_linear(
    timer: Timer, table: Table, shape: Shape, scaling: BlockScaling, peer: bool
) -> None:
    workload = fp8_linear(shape, scaling)
    rotation = workload.rotation(timer)
    variants = {"bf16": workload.step(workload.stock)}
    if peer:
        with table.attempt(f"{shape} torchao"):  # if it fails, the others are still measured
            for name, layer in _torchao_layers(scaling, shape):
                step = workload.step(layer)
                step(*rotation[0])
                variants[name] = step
    variants["fast_accum"] = workload.step(fp8_linear(shape, scaling, fast_accum=True).ours)
    variants["ours"] = workload.step(workload.ours)
    with table.case(str(shape)) as row:
        row.compare(timer.gpu_time(variants, rotation), workload.flops)


def _linears(timer: Timer, report: Report) -> None:
    peer = not timer.quick and torchao_peer.installed()
    if not peer:
        report.skip("torchao", "this is a quick run" if timer.quick else "it is not installed")
    tables = {name: report.table(f"Linear without bias, {name} scaling") for name in SCALINGS}
    for scaling, table in tables.items():
        for shape in FP8_SHAPES:
            _measure_linear(timer, table, shape, scaling, peer and scaling in torchao_peer.RECIPES)

    for scaling, goal in TORCHAO_GOALS.items():
        what = f"{scaling} scaling: geometric mean vs compiled torchao"
        report.at_least(goal, what, tables[scaling].column("vs torchao compiled"), geometric_mean)
    ratios = dict(zip(FP8_SHAPES, tables["tensor"].column("vs bf16"), strict=True))
    for shape, goal in TENSOR_GOALS.items():
        report.at_least(goal, f"tensor scaling: {shape} vs bf16", [ratios[shape]])
    what = "block scaling, two largest shapes: geometric mean vs bf16"
    report.at_least(1.2, what, tables["block"].column("vs bf16")[-2:], geometric_mean)


def _measure_scalings(timer: Timer, table: Table, make: Callable[[BlockScaling], Workload]) -> None:
    workload = make(SCALINGS[0])
    layers = {"bf16": workload.stock} | {scaling: make(scaling).ours for scaling in SCALINGS}
    with table.case(str(workload.shape)) as row:
        variants = {name: workload.step(layer) for name, layer in layers.items()}
        row.compare_with_first(timer.gpu_time(variants, workload.rotation(timer)))


def _biases_and_blocks(timer: Timer, report: Report) -> None:
    table = report.table("Linear with bias")
    for shape in FP8_SHAPES:
        _measure_scalings(timer, table, partial(fp8_linear, shape, bias=True))
    table = report.table("SwiGLU block")
    for shape in GATED_SHAPES:
        _measure_scalings(timer, table, partial(swiglu, shape, False))
    for scaling in SCALINGS:
        what = f"{scaling} scaling: SwiGLU at {GATED_SHAPES[-1]} vs bf16"
        report.at_least(1.6, what, table.column(f"{scaling} vs bf16")[-1:])


def _host_time(timer: Timer, report: Report) -> None:
    table = report.table("Wall time of lt.Float8Linear with bias, against nn.Linear")
    with table.case(str(SMALL)) as row:
        input, weight, bias, grad = linear(SMALL).training().operands(timer)
        variants = {"bf16": module_step(nn.Linear, weight, bias)}
        for scaling in SCALINGS:
            variants[scaling] = module_step(partial(lt.Float8Linear, scaling=scaling), weight, bias)
        row.compare_with_first(timer.wall_time(variants, [(input, grad)]))
    ratios = [ratio for scaling in SCALINGS for ratio in table.column(f"{scaling} vs bf16")]
    report.at_least(1 / 1.5, "host time: worst vs bf16", ratios)


def _measure_memory(timer: Timer, table: Table, label: str, workload: Workload) -> None:
    with table.case(f"{workload.shape} {label}") as row:
        operands = workload.operands(timer)
        bf16 = kept_bytes(workload, workload.stock, operands)
        ours = kept_bytes(workload, workload.ours, operands)
        row.cells.update({"bf16 MiB": bf16 / 2**20, "ours MiB": ours / 2**20})
        row.cells["ours / bf16"] = ours / bf16


def _memory(timer: Timer, report: Report) -> None:
    layer = report.table("Kept for backward, input included: linear")
    block = report.table("Kept for backward, input included: SwiGLU block")
    for scaling in SCALINGS:
        _measure_memory(timer, layer, scaling, fp8_linear(FP8_SHAPES[1], scaling, bias=True))
        _measure_memory(timer, block, scaling, swiglu(GATED_SHAPES[0], fp8=scaling))
    report.at_most(0.55, "linear: most kept, over bf16's", layer.column("ours / bf16"))


def run(timer: Timer, report: Report) -> None:
    _host_time(timer, report)  # before the compiler's workers compete for the host
    _memory(timer, report)
    _biases_and_blocks(timer, report)
    _linears(timer, report)
