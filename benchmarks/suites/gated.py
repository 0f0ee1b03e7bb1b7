"""SwiGLU blocks, forward + backward."""

from functools import partial

import torch
from torch import Tensor

from .. import quack_peer
from ..report import Report, Table
from ..timer import Operands, Timer, Variant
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


def _measure_quack(timer: Timer, table: Table, tiles: Table, shape: Shape) -> None:
    workload, block = swiglu(shape), quack_peer.Block(timer)
    ours = workload.step(workload.ours)

    def operands() -> Operands:
        """Ours, and then quack's weight, which it gets ready-made."""
        own = workload.operands(timer)
        return *own, quack_peer.interleave(*own[1:3])

    def theirs(form: str, *operands: Tensor) -> Operands:
        input, _, _, down, grad, gate_up = operands
        return block.step(form, input, gate_up, down, grad)

    with table.case(str(shape)) as row:
        rotation = timer.rotation(operands)
        *leaves, grad, _ = rotation[0]
        out = workload.ours(*leaves)
        of_input, of_gate, of_up, of_down = torch.autograd.grad(out, leaves, grad)
        expected = out.detach(), of_input, quack_peer.interleave(of_gate, of_up), of_down
        variants: dict[str, Variant] = {"ours": lambda *operands: ours(*operands[:-1])}
        for form in quack_peer.FORMS:
            with table.attempt(f"{shape}, {form}"):
                quack_peer.check(theirs(form, *rotation[0]), expected)
                variants[form] = partial(theirs, form)
        row.compare(timer.gpu_time(variants, rotation, patience=3))
    with tiles.case(str(shape)) as row:
        row.cells.update({gemm: next(iter(ranked)) for gemm, ranked in block.ranked.items()})


def against_quack(timer: Timer, report: Report) -> None:
    if not quack_peer.available(timer, report):
        return
    table = report.table("SwiGLU beside quack, tuned", live=True)
    tiles = report.table("The fastest of quack's tiles and cuBLAS, for each GEMM")
    for shape in OVER_BARE:
        _measure_quack(timer, table, tiles, shape)
    for form in quack_peer.FORMS:
        report.at_least(1.0, f"SwiGLU: worst vs {form}", table.column(f"vs {form}"))


def run(timer: Timer, report: Report) -> None:
    _against_peers(timer, report)
    _by_route(timer, report)
    against_quack(timer, report)
