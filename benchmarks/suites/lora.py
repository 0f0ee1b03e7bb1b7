"""A SwiGLU block with adapters on its three layers, forward + backward under bf16 autocast.

The base is frozen and the factors are float32, as PEFT makes them.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ltmatmul as lt
from torch_ltmatmul.functional import LoraLayer, Scaling, lora_block

from ..report import Report, Row
from ..timer import Operands, Timer, Variant
from ..workloads import Shape, adopt, compile_static

LARGE, SMALL = Shape(4096, 4096, 14336), Shape(4096, 2048, 8192)
SCALINGS: tuple[Scaling, ...] = ("row", "block")


class Case(NamedTuple):
    shape: Shape
    rank: int
    dropout: float = 0.0

    def __str__(self) -> str:
        dropout = f", dropout {self.dropout}" if self.dropout else ""
        return f"{self.shape}, rank {self.rank}{dropout}"


PLAIN, DROPPING, ON_THE_HOST = Case(LARGE, 16), Case(LARGE, 16, 0.05), Case(SMALL, 16)
RANK_64 = (Case(LARGE, 64), Case(SMALL, 64))


class SwiGLU(nn.Module):
    def __init__(self, *weights: Tensor) -> None:
        super().__init__()
        self.gate, self.up, self.down = (adopt(nn.Linear, weight) for weight in weights)

    def forward(self, input: Tensor) -> Tensor:
        out: Tensor = self.down(F.silu(self.gate(input)) * self.up(input))
        return out


class Adapted:
    """PEFT's block, and ours on the same parameters."""

    def __init__(self, timer: Timer, case: Case) -> None:
        m, k, n = case.shape
        sizes = (n, k), (n, k), (k, n)
        block = SwiGLU(*(timer.randn(*size).mul_(size[1] ** -0.5) for size in sizes))
        peft = import_module("peft")
        config = peft.LoraConfig(
            r=case.rank,
            lora_alpha=2 * case.rank,
            lora_dropout=case.dropout,
            target_modules=["gate", "up", "down"],
            init_lora_weights=False,
        )
        self.peft: Any = peft.get_peft_model(block, config).base_model.model
        self.layers = [
            LoraLayer(
                layer.base_layer.weight,
                None,
                layer.lora_A["default"].weight,
                layer.lora_B["default"].weight,
                layer.scaling["default"],
                case.dropout,
            )
            for layer in self.peft.children()
        ]
        self.factors = [factor for factor in self.peft.parameters() if factor.requires_grad]
        self.operands: Operands = timer.randn(m, k).requires_grad_(), timer.randn(m, k)
        self._hidden = timer.randn(m, n)

    def step(self, block: Callable[[Tensor], Tensor]) -> Variant:
        def forward_and_backward(input: Tensor, grad: Tensor) -> object:
            with torch.autocast(input.device.type, torch.bfloat16):
                out = block(input)
            return torch.autograd.grad(out, [input, *self.factors], grad)

        return forward_and_backward

    def ours(self, scaling: Scaling | None = None) -> Variant:
        def frozen(layer: LoraLayer, scaling: Scaling) -> LoraLayer:
            weight, scale = lt.quantize(layer.weight, scaling)
            return layer._replace(weight=weight, weight_scale=scale, scaling=scaling)

        layers = [frozen(layer, scaling) if scaling else layer for layer in self.layers]
        return self.step(lambda input: lora_block("gated_mlp", input, layers, "silu"))

    def six_gemms(self, input: Tensor, grad: Tensor) -> object:
        input, hidden = input.detach(), self._hidden
        gate, up, down = (layer.weight for layer in self.layers)
        return (
            input @ gate.T,
            input @ up.T,
            hidden @ down.T,
            grad @ down,
            hidden @ gate,
            hidden @ up,
        )


def _against_peft(timer: Timer, case: Case, on_gpu: Row, on_wall: Row) -> None:
    adapted = Adapted(timer, case)
    variants: dict[str, Variant] = {
        "six GEMMs": adapted.six_gemms,
        "PEFT": adapted.step(adapted.peft),
    }
    if not timer.quick:
        torch.compiler.reset()
        variants["compiled"] = adapted.step(compile_static(adapted.peft))
    variants["ours"] = adapted.ours()
    for row, clock in ((on_wall, timer.wall_time), (on_gpu, timer.gpu_time)):
        timing = clock(variants, [adapted.operands])
        times = timing.microseconds
        row.add_times(timing)
        row.cells["ours / GEMMs"] = times["ours"] / times["six GEMMs"]
        for name in [name for name in ("PEFT", "compiled") if name in times]:
            row.cells[f"vs {name}"] = times[name] / times["ours"]


def run(timer: Timer, report: Report) -> None:
    if find_spec("peft") is None:
        report.skip("LoRA", "PEFT is not installed")
        return
    gpu, wall = report.table("Against PEFT, GPU time"), report.table("Against PEFT, wall time")
    for case in (PLAIN, DROPPING, ON_THE_HOST, *RANK_64):
        with gpu.case(str(case)) as on_gpu, wall.case(str(case)) as on_wall:
            _against_peft(timer, case, on_gpu, on_wall)

    frozen = report.table("Ours on frozen FP8 weights")
    for case in (PLAIN, ON_THE_HOST):
        with frozen.case(str(case)) as row:
            adapted = Adapted(timer, case)
            variants = {"bf16": adapted.ours()} | {name: adapted.ours(name) for name in SCALINGS}
            row.compare_with_first(timer.gpu_time(variants, [adapted.operands]))

    def both(column: str, *cases: Case) -> list[float | None]:
        return [table.cell(str(case), column) for table in (gpu, wall) for case in cases]

    report.at_most(1.25, f"{PLAIN}: over six GEMMs", both("ours / GEMMs", PLAIN))
    report.at_least(1.4, f"{PLAIN}: vs PEFT", both("vs PEFT", PLAIN))
    for scaling in SCALINGS:
        report.at_least(1.0, f"{scaling}: worst vs bf16", frozen.column(f"{scaling} vs bf16"))
    if timer.quick:
        return
    report.at_least(1.15, f"{PLAIN}: vs compiled", both("vs compiled", PLAIN))
    report.at_least(1.1, f"{DROPPING}: vs compiled", both("vs compiled", DROPPING))
    on_the_host = [wall.cell(str(ON_THE_HOST), f"vs {name}") for name in ("PEFT", "compiled")]
    report.at_least(1.8, f"{ON_THE_HOST}: wall time vs the faster peer", on_the_host)
    report.at_least(1.0, "rank 64: worst vs compiled", both("vs compiled", *RANK_64))
