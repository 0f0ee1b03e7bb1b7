"""One layer's experts: a training step beside transformers' and Liger-Kernel's, and decoding.

Liger-Kernel keeps to its default tiles, because its search for others takes minutes. Set
`LIGER_FUSED_MOE_AUTOTUNE=1` to allow it.
"""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

import torch_ltmatmul as lt

from ..bandwidth import COPIES
from ..footprint import peak_bytes
from ..report import Report, Table
from ..timer import Operands, Timer, Variant
from ..workloads import compile_static


class Mixture(NamedTuple):
    tokens: int
    width: int
    hidden: int
    top: int
    experts: int

    def __str__(self) -> str:
        return f"{self.tokens}x{self.width}x{self.hidden}, {self.top} of {self.experts}"


# The layers of Qwen3-30B-A3B, OLMoE and Mixtral, each with its least speed-up over transformers.
MIXTURES = {
    Mixture(8192, 2048, 768, 8, 128): 2.4,
    Mixture(8192, 2048, 1024, 8, 64): 2.3,
    Mixture(4096, 4096, 14336, 2, 8): 1.4,
}
DECODED_TOKENS = (1, 8, 32, 128)
ROUTINGS = 16  # for decoding, so that the chosen experts have left L2

# Here, because another suite may be the first to import Liger-Kernel.
os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")

Experts = Callable[..., Tensor]  # of the input, the index, the routing weights and both stacks


def _routing(timer: Timer, size: Mixture) -> tuple[Tensor, Tensor]:
    """Some experts are chosen about twice as often as others."""
    preference = 0.3 * timer.randn(size.experts, dtype=torch.float32)
    scores = timer.randn(size.tokens, size.experts, dtype=torch.float32) + preference
    weights, index = scores.softmax(-1).topk(size.top)
    return index, weights.bfloat16()


def _stacks(timer: Timer, size: Mixture) -> tuple[Tensor, Tensor]:
    gate_up = timer.randn(size.experts, 2 * size.hidden, size.width).mul_(size.width**-0.5)
    return gate_up, timer.randn(size.experts, size.width, size.hidden).mul_(size.hidden**-0.5)


def _transformers(gate_up: Tensor, down: Tensor) -> Experts:
    """Its module holds these stacks, and passes over those of a call."""
    qwen = import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = qwen.Qwen3MoeConfig(num_experts=len(down), experts_implementation="grouped_mm")
    with torch.device("meta"):
        module = qwen.Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = gate_up, down
    return lambda input, index, weights, *_: module(input, index, weights)


def _liger(input: Tensor, index: Tensor, weights: Tensor, *stacks: Tensor) -> Tensor:
    function = import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    out: Tensor = function.apply(input, *stacks, index.int(), weights)
    return out


def _routed(*operands: Tensor) -> Tensor:
    with lt.force_route("grouped_mm"):
        return lt.experts(*operands)  # type: ignore[arg-type]


def _step(experts: Experts) -> Variant:
    def step(input: Tensor, index: Tensor, *rest: Tensor) -> object:
        return torch.autograd.grad(experts(input, index, *rest), (input, *rest), input.detach())

    return step


@torch.no_grad()
def _dense_gemms(rows: Tensor, gate_up: Tensor, down: Tensor, *_: Tensor) -> object:
    """The six products, with every row at one expert."""
    pre = rows @ gate_up.T
    hidden = rows @ down
    return hidden @ down.T, rows.T @ hidden, pre @ gate_up, pre.T @ rows


def _measure_training(timer: Timer, table: Table, size: Mixture, peers: dict[str, Experts]) -> None:
    with table.case(str(size)) as row:
        index, weights = _routing(timer, size)
        stacks = [torch.nn.Parameter(stack) for stack in _stacks(timer, size)]
        input = timer.randn(size.tokens, size.width)
        operands = input.requires_grad_(), index, weights.requires_grad_(), *stacks
        stock = _transformers(*stacks)
        peers = {"transformers": stock, **peers}
        if not timer.quick:
            torch.compiler.reset()
            peers["compiled"] = compile_static(stock)
        variants = {name: _step(experts) for name, experts in peers.items()}
        rows = input.detach().repeat(size.top, 1)
        variants["dense GEMMs"] = partial(_dense_gemms, rows, stacks[0][0], stacks[1][0])
        variants |= {"ours on grouped_mm": _step(_routed), "ours": _step(lt.experts)}
        timing = timer.wall_time(variants, [operands])
        times = timing.microseconds
        row.add_times(timing)
        row.cells.update({f"vs {name}": times[name] / times["ours"] for name in peers})
        row.cells["over dense"] = times["ours"] / times["dense GEMMs"]
        theirs, ours = (
            peak_bytes(partial(variants[n], *operands)) for n in ("transformers", "ours")
        )
        row.cells.update({"ours GiB": ours / 2**30, "share of memory": ours / theirs})


def _frozen(stack: Tensor) -> tuple[Tensor, Tensor]:
    data, scales = zip(*(lt.quantize(expert, "block") for expert in stack), strict=True)
    return torch.stack(data), torch.stack(scales)


def _copy_bytes_per_us(timer: Timer, tensor: Tensor) -> float:
    return 2 * tensor.nbytes / min(timer.gpu_time(COPIES, [(tensor,)]).microseconds.values())


def _measure_decoding(timer: Timer, table: Table, layer: Mixture) -> None:
    gate_up, down = _stacks(timer, layer)
    (first, first_scale), (last, last_scale) = _frozen(gate_up), _frozen(down)
    variants: dict[str, Variant] = {
        "bf16": lambda input, index, weights: lt.experts(input, index, weights, gate_up, down),
        "FP8": lambda input, index, weights: lt.experts(
            input, index, weights, first, last, gate_up_scale=first_scale, down_scale=last_scale
        ),
    }
    bandwidth = _copy_bytes_per_us(timer, gate_up)
    for tokens in DECODED_TOKENS:
        size = layer._replace(tokens=tokens)
        with table.case(str(size)) as row:
            rotation: list[Operands] = [
                (timer.randn(tokens, size.width), *_routing(timer, size)) for _ in range(ROUTINGS)
            ]
            timing = timer.gpu_time(variants, rotation)
            chosen = sum(len(set(index.flatten().tolist())) for _, index, _ in rotation) / ROUTINGS
            reading = chosen * (gate_up[0].nbytes + down[0].nbytes) / bandwidth
            row.compare_with_first(timing)
            row.cells["bf16 over its bytes"] = timing.microseconds["bf16"] / reading


def run(timer: Timer, report: Report) -> None:
    peers: dict[str, Experts] = {}
    if timer.device.type == "cuda" and find_spec("liger_kernel"):
        peers["Liger"] = _liger
    else:
        report.skip("Liger-Kernel", "it is not installed")

    decoding, layer = report.table("Experts, decoding", live=True), next(iter(MIXTURES))
    _measure_decoding(timer, decoding, layer)
    one, eight = (str(layer._replace(tokens=tokens)) for tokens in (1, 8))
    report.at_most(1.3, "8 tokens: over the bytes", [decoding.cell(eight, "bf16 over its bytes")])
    speed_ups = [decoding.cell(case, "FP8 vs bf16") for case in (one, eight)]
    report.at_least(1.5, "1 and 8 tokens: FP8 vs bf16", speed_ups)

    training = report.table("Experts, forward + backward", live=True)
    for size, goal in MIXTURES.items():
        _measure_training(timer, training, size, peers)
        measured = [training.cell(str(size), "vs transformers")]
        report.at_least(goal, f"{size}: vs transformers", measured)
    for name in ([] if timer.quick else ["compiled"]) + list(peers):
        report.at_least(1.0, f"experts: worst vs {name}", training.column(f"vs {name}"))
    report.at_most(
        0.75, "experts: share of transformers' memory", training.column("share of memory")
    )
