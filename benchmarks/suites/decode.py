"""Frozen FP8 weights from one token to a thousand, casts included, against `F.linear` in bf16."""

from collections.abc import Iterable
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ltmatmul as lt
from torch_ltmatmul.functional import Scaling

from ..report import Reduction, Report, Table
from ..timer import Operands, Timer, Variant
from ..workloads import Layer, Shape, adopt

# Llama 8B's: the attention's output; query, key and value in one; and the block's.
WEIGHTS = OUTPUT, PACKED_QKV, UP, DOWN = (4096, 4096), (4096, 6144), (4096, 14336), (14336, 4096)
DECODE_TOKENS, MORE_TOKENS = (1, 16), (32, 64, 128, 256, 1024)
GRADIENT_TOKENS = (16, 128, 512, 1024, 2048)
OTHER_WIDTH = Shape(12, 13824, 5120)  # Llama-2-13B's down layer
SCALINGS: tuple[Scaling, ...] = ("row", "block", "weight_only")

# Token counts, and what their speed-ups over bf16 must reach on the three larger weights.
GOALS: tuple[tuple[tuple[int, ...], Reduction, float], ...] = (
    (DECODE_TOKENS, geometric_mean, 1.7),
    ((32, 64), geometric_mean, 1.5),
    ((128,), geometric_mean, 1.2),
    ((256,), min, 0.95),
    ((1024,), min, 0.85),
)


def _freeze(weight: Tensor, scaling: Scaling) -> nn.Module:
    model = nn.Sequential(adopt(nn.Linear, weight))
    lt.quantize_weights(model, scaling)
    return model[0]


def _variant(layers: dict[Tensor, nn.Module]) -> Layer:
    """Takes `F.linear`'s operands, and calls the layer that was made of that weight."""
    return lambda input, weight: layers[weight](input)


def _weights(timer: Timer, k: int, n: int) -> list[Tensor]:
    """Each variant reads only its own copies, so the one-byte weights alone must overflow L2."""
    return [timer.randn(n, k).mul_(k**-0.5) for _ in range(timer.copies_past_l2(n * k))]


def _measure(timer: Timer, k: int, n: int, times: dict[int, Table], memory: Table) -> None:
    weights = _weights(timer, k, n)
    variants: dict[str, Variant] = {"bf16": F.linear}
    for scaling in SCALINGS:
        with memory.case(f"{k}x{n} {scaling}") as row:
            layers = {weight: _freeze(weight, scaling) for weight in weights}
            variants[scaling] = _variant(layers)
            layer = layers[weights[0]]
            held = sum(tensor.nbytes for tensor in (*layer.parameters(), *layer.buffers()))
            row.cells.update({"MiB": held / 2**20, "ours / bf16": held / weights[0].nbytes})
    for m, table in times.items():
        with table.case(str(Shape(m, k, n))) as row:
            rotation = [(timer.randn(m, k), weight) for weight in weights]
            timing = timer.gpu_time(variants, rotation)
            row.compare_with_first(timing)
            for scaling in SCALINGS:
                row.cells[f"{scaling} weight GB/s"] = n * k / 1e3 / timing.microseconds[scaling]


def _backward(layer: Layer, rotation: list[Operands]) -> Variant:
    """Only the backward, which keeps the routes that are forced now."""
    outs = {weight: layer(input, weight) for input, weight in rotation}
    return lambda input, weight: torch.autograd.grad(
        outs[weight], input, outs[weight].detach(), retain_graph=True
    )


@torch.enable_grad()
def _measure_gradients(timer: Timer, k: int, n: int, table: Table) -> None:
    weights = _weights(timer, k, n)
    frozen = _variant({weight: _freeze(weight, "block") for weight in weights})
    for m in GRADIENT_TOKENS:
        with table.case(str(Shape(m, k, n))) as row:
            rotation: list[Operands] = [(timer.randn(m, k).requires_grad_(), w) for w in weights]
            variants = {"bf16": _backward(F.linear, rotation), "ours": _backward(frozen, rotation)}
            with lt.force_route("dequantized"):
                variants["dequantized"] = _backward(frozen, rotation)
            row.compare(timer.gpu_time(variants, rotation))


@torch.no_grad()
def run(timer: Timer, report: Report) -> None:
    decode = report.table("After quantize_weights, forward, at decode sizes")
    larger = report.table("After quantize_weights, forward, with more tokens")
    memory = report.table("Frozen weights with their scales")
    times = dict.fromkeys(DECODE_TOKENS, decode) | dict.fromkeys(MORE_TOKENS, larger)
    for k, n in WEIGHTS:
        _measure(timer, k, n, times, memory)
    _measure(timer, OTHER_WIDTH.k, OTHER_WIDTH.n, {OTHER_WIDTH.m: decode}, memory)
    gradients = report.table("The input's gradient through block-scaled weights")
    for k, n in (UP, DOWN):
        _measure_gradients(timer, k, n, gradients)

    def speed_ups(
        scaling: Scaling, counts: Iterable[int], *weights: tuple[int, int]
    ) -> list[float | None]:
        cases = (Shape(m, *weight) for m in counts for weight in weights)
        return [times[case.m].cell(str(case), f"{scaling} vs bf16") for case in cases]

    for scaling in ("row", "weight_only"):
        what = f"{scaling}, decode sizes: geometric mean vs bf16"
        values = speed_ups(scaling, DECODE_TOKENS, OUTPUT, UP, DOWN)
        report.at_least(1.7, what, values, geometric_mean)
    for scaling in SCALINGS:
        for counts, reduction, goal in GOALS:
            tokens = " and ".join(map(str, counts))
            what = f"{scaling}, larger weights, {tokens} tokens: {reduction.__name__} vs bf16"
            values = speed_ups(scaling, counts, PACKED_QKV, UP, DOWN)
            report.at_least(goal, what, values, reduction)
    report.at_most(0.51, "frozen weights: most bytes, over bf16's", memory.column("ours / bf16"))
