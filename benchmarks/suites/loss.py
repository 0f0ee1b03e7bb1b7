"""A language model's head with its loss, and the loss on given logits.

Heads are timed with the host in the loop, because ours and Liger-Kernel's wait for the GPU.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ltmatmul as lt

from .. import quack_peer
from ..footprint import peak_bytes
from ..report import Report, Table
from ..timer import Operands, Timer, Variant
from ..workloads import Shape, compile_static

# Each with the most that it may take, as a multiple of its three GEMMs.
HEADS = {
    Shape(8192, 1024, 151936): 1.22,
    Shape(8192, 2048, 128256): 1.10,
    Shape(8192, 4096, 128256): 1.06,
}
LOGITS = ((8192, 128256), (8192, 151936), (8192, 50257), (16384, 32000), (4096, 262144))
MANY_TOKENS = 81920

Loss = Callable[..., Tensor]


def _stock(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(input, weight).float(), target)


def _liger(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    functional = import_module("liger_kernel.transformers.functional")
    loss: Tensor = functional.liger_fused_linear_cross_entropy(input, weight, target)
    return loss


def _step(loss: Loss) -> Variant:
    """Forward and backward. The last operand is the target."""
    return lambda *operands: torch.autograd.grad(loss(*operands), operands[:-1])


def _three_gemms(input: Tensor, weight: Tensor, _: Tensor) -> object:
    input, weight = input.detach(), weight.detach()
    logits = input @ weight.T
    return logits @ weight, logits.T @ input


def _targets(rows: Tensor, classes: int) -> Tensor:
    return torch.arange(len(rows), device=rows.device) * 7919 % classes


def _head(timer: Timer, shape: Shape) -> Operands:
    input = timer.randn(shape.m, shape.k).requires_grad_()
    weight = timer.randn(shape.n, shape.k).mul_(shape.k**-0.5).requires_grad_()
    return input, weight, _targets(input, len(weight))


def _measure_head(timer: Timer, table: Table, shape: Shape, peers: dict[str, Loss]) -> None:
    with table.case(str(shape)) as row:
        operands = _head(timer, shape)
        fewer = operands[-1].clone()
        fewer[::2] = -100
        ours = _step(lt.linear_cross_entropy)
        variants: dict[str, Variant] = {"three GEMMs": _three_gemms, "eager": _step(_stock)}
        if not timer.quick:
            torch.compiler.reset()
            variants["compiled"] = _step(compile_static(_stock))
        variants |= {name: _step(loss) for name, loss in peers.items()}
        variants |= {"ours": ours, "half ignored": lambda x, w, _: ours(x, w, fewer)}
        timing = timer.wall_time(variants, [operands])
        times = timing.microseconds
        row.add_times(timing)
        row.cells["ours / GEMMs"] = times["ours"] / times["three GEMMs"]
        row.cells["half ignored / ours"] = times["half ignored"] / times["ours"]
        for name in [name for name in ("eager", "compiled", *peers) if name in times]:
            row.cells[f"vs {name}"] = times[name] / times["ours"]
        for name in [name for name in ("eager", "compiled", *peers, "ours") if name in times]:
            step = variants[name]
            row.cells[f"{name} GiB"] = peak_bytes(lambda step=step: step(*operands)) / 2**30  # type: ignore[misc]


def _measure_growth(timer: Timer, table: Table, shape: Shape) -> None:
    def peak_and_tokens(tokens: int) -> tuple[int, int]:
        operands = _head(timer, shape._replace(m=tokens))
        peak = peak_bytes(lambda: _step(lt.linear_cross_entropy)(*operands))
        return peak - operands[0].nbytes, len(operands[0])

    with table.case(f"{shape} and {MANY_TOKENS} tokens") as row:
        (low, few), (high, many) = peak_and_tokens(shape.m), peak_and_tokens(MANY_TOKENS)
        row.cells.update({"few tokens GiB": low / 2**30, "many tokens GiB": high / 2**30})
        row.cells["bytes a token"] = (high - low) / (many - few)


def _measure_logits(timer: Timer, table: Table, size: tuple[int, int]) -> None:
    with table.case("x".join(map(str, size))) as row:
        logits = timer.randn(*size).requires_grad_()
        variants: dict[str, Variant] = {
            "copy": lambda logits, _: logits.detach().neg(),
            "eager": _step(lambda logits, target: F.cross_entropy(logits.float(), target)),
            "ours": _step(lt.cross_entropy),
        }
        timing = timer.gpu_time(variants, [(logits, _targets(logits, logits.shape[1]))])
        times = timing.microseconds
        row.add_times(timing)
        row.cells["vs eager"] = times["eager"] / times["ours"]
        row.cells["share of copy"] = 1.5 * times["copy"] / times["ours"]  # two reads and a write


def _results(loss: Loss, operands: Operands) -> Operands:
    value = loss(*operands)
    return value.detach(), *torch.autograd.grad(value, operands[:-1])


def _measure_quack(timer: Timer, table: Table, shape: Shape) -> None:
    with table.case(str(shape)) as row:
        operands = _head(timer, shape)
        expected = _results(lt.linear_cross_entropy, operands)
        theirs = {}
        with table.attempt(f"{shape}, quack"):
            for name, loss in quack_peer.losses(shape.k).items():
                with table.attempt(f"{shape}, {name}"):
                    quack_peer.check(_results(loss, operands), expected)
                    theirs[name] = _step(loss)
        variants = {"ours": _step(lt.linear_cross_entropy), **theirs}
        timing = timer.wall_time(variants, [operands])
        times = timing.microseconds
        row.add_times(timing)
        for name, step in variants.items():
            row.cells[f"{name} GiB"] = peak_bytes(partial(step, *operands)) / 2**30
        if theirs:
            row.cells["vs quack's fastest"] = min(times[name] for name in theirs) / times["ours"]


def against_quack(timer: Timer, report: Report) -> None:
    if quack_peer.available(timer, report):
        table = report.table("The head with its loss beside quack, by way and chunk", live=True)
        for shape in HEADS:
            _measure_quack(timer, table, shape)


def run(timer: Timer, report: Report) -> None:
    peers: dict[str, Loss] = {}
    if timer.device.type == "cuda" and find_spec("liger_kernel"):
        peers["Liger"] = _liger
    else:
        report.skip("Liger-Kernel", "it is not installed")

    heads = report.table("The head with its loss, forward + backward, and its peak memory")
    for shape, goal in HEADS.items():
        _measure_head(timer, heads, shape, peers)
        report.at_most(goal, f"{shape}: over three GEMMs", [heads.cell(str(shape), "ours / GEMMs")])
    for name in ([] if timer.quick else ["compiled"]) + list(peers):
        report.at_least(1.0, f"head: worst vs {name}", heads.column(f"vs {name}"))
    report.at_most(0.62, "half the labels ignored: time", heads.column("half ignored / ours"))

    growth = report.table("The head's peak memory, less the input's gradient")
    for shape in HEADS:
        _measure_growth(timer, growth, shape)
    report.at_most(64, "head: further bytes for each token", growth.column("bytes a token"))

    given = report.table("The loss on given logits, forward + backward")
    for size in LOGITS:
        _measure_logits(timer, given, size)
    report.at_least(0.85, "given logits: lowest share of copy", given.column("share of copy"))
    against_quack(timer, report)
