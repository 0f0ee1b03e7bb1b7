"""SwiGLU blocks, forward + backward."""

import torch
from torch import Tensor

from ..report import Report
from ..timer import Timer
from ..workloads import GATED_SHAPES, Shape, swiglu

# The blocks of Qwen3-0.6B, Llama-3.2-1B and Llama 8B, each with the most that it may take over its
# GEMMs alone.
OVER_BARE = {
    Shape(8192, 1024, 3072): 1.10,
    Shape(8192, 2048, 8192): 1.06,
    Shape(8192, 4096, 14336): 1.03,
}

# Around the sizes at which the default route changes.
SMALLER = (
    Shape(128, 4096, 14336),
    Shape(256, 1024, 3072),
    Shape(512, 2048, 8192),
    Shape(640, 4096, 14336),
    Shape(1024, 1024, 3072),
    Shape(1100, 3584, 18944),
    Shape(2048, 512, 1408),
    Shape(4096, 2048, 768),
)


@torch.no_grad()
def _bare_gemms(input: Tensor, gate: Tensor, up: Tensor, down: Tensor, grad: Tensor) -> object:
    """The block's nine products and nothing else. Other results stand in for the gate's."""
    first, second = input @ gate.T, input @ up.T
    out, of_down, third = second @ down.T, grad.T @ first, grad @ down
    return out, of_down, third @ gate, third.T @ input, second @ up, second.T @ input


def _against_peers(timer: Timer, report: Report) -> None:
    table = report.table("SwiGLU")
    for shape in GATED_SHAPES:
        with table.case(str(shape)) as row:
            workload = swiglu(shape)
            recomputing = swiglu(shape, recompute=True).ours
            variants = workload.variants({**workload.compiled(timer), "recompute": recomputing})
            timing = timer.gpu_time(variants, workload.rotation(timer), patience=3)
            row.compare(timing, workload.flops)
    report.at_least(1.03, "SwiGLU: worst vs eager", table.column("vs eager"))
    report.at_least(1.0, "SwiGLU: worst vs compiled", table.column("vs compiled"))


def _by_route(timer: Timer, report: Report) -> None:
    table = report.table("SwiGLU by route, beside its bare GEMMs")
    for shape in (*OVER_BARE, *SMALLER):
        with table.case(str(shape)) as row:
            workload = swiglu(shape)
            variants = {
                "bare GEMMs": _bare_gemms,
                "unfused": workload.step(workload.routed("unfused")),
                "fused_gate": workload.step(workload.routed("fused_gate")),
                "default": workload.step(workload.ours),
            }
            timing = timer.gpu_time(variants, workload.rotation(timer), patience=3)
            times = timing.microseconds
            row.add_times(timing)
            row.cells["vs unfused"] = times["unfused"] / times["default"]
            row.cells["over bare"] = times["default"] / times["bare GEMMs"]
    for shape, goal in OVER_BARE.items():
        what = f"SwiGLU at {shape}, over its bare GEMMs"
        report.at_most(goal, what, [table.cell(str(shape), "over bare")])
    report.at_least(0.98, "SwiGLU: worst vs unfused", table.column("vs unfused"))


def run(timer: Timer, report: Report) -> None:
    _against_peers(timer, report)
    _by_route(timer, report)
