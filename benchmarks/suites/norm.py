"""The RMS norm and the rotary embedding, against a copy's bandwidth and against Inductor."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ltmatmul as lt
from torch_ltmatmul.functional._norm import stock_rms_norm, stock_rotary

from ..bandwidth import COPIES
from ..report import Report, Table
from ..timer import Operands, Timer, Variant
from ..workloads import Layer, compile_static

EPS = 1e-6
ELEMENTS = 2**26  # 128 MiB in bf16, which no L2 holds
WIDTHS = (64, 128, 256, 1024, 2048, 3584, 4096, 4608, 5120, 8192, 12288, 16384)
HEADS = ((4, 4096, 32, 128), (8, 4096, 32, 64), (16, 4096, 8, 128))  # batch, tokens, heads, width
COMPILED_NORMS = ((8192, 2048), (8192, 4096), (131072, 128))
COMPILED_HEADS = ((4, 2048, 32, 64), (4, 2048, 16, 128))

ops = torch.ops.torch_ltmatmul


def _norm_operands(
    timer: Timer, rows: int, width: int, dtype: torch.dtype = torch.bfloat16
) -> Operands:
    return tuple(
        timer.randn(*size, dtype=dtype) for size in ((rows, width), (width,), (rows, width))
    )


def _rotary_operands(timer: Timer, size: tuple[int, ...], dtype: torch.dtype) -> Operands:
    """Heads as a view of a projection, and their gradient in the order that attention may give."""
    batch, tokens, heads, width = size
    input = timer.randn(*size).transpose(1, 2)
    even = input.shape[-1] // 2 * 2
    cos, sin = (timer.randn(1, tokens, width, dtype=dtype)[..., :even] for _ in range(2))
    return input, cos[:1, None], sin[:1, None], timer.randn(batch, heads, tokens, width)


def _norm_passes() -> dict[str, tuple[int, Variant]]:
    """How many whole tensors each pass moves, and the pass."""
    return {
        "forward": (2, lambda x, w, _: lt.rms_norm(x, w, eps=EPS)),
        "backward": (3, lambda x, w, g: ops._rms_norm_backward(g, x, w, EPS, 0.0, True, True)),
    }


def _rotary_passes(interleaved: bool) -> dict[str, tuple[int, Variant]]:
    order = (0, 2, 1, 3)
    return {
        "forward": (2, lambda x, cos, sin, _: lt.rotary(x, cos, sin, interleaved=interleaved)),
        "backward": (
            2,
            lambda _, cos, sin, g: ops._rotary_backward(g, cos, sin, interleaved, order),
        ),
    }


def _bandwidth(
    timer: Timer,
    table: Table,
    label: str,
    operands: Callable[[], Operands],
    passes: dict[str, tuple[int, Variant]],
) -> None:
    with table.case(label) as row:
        variants = COPIES | {name: run for name, (_, run) in passes.items()}
        timing = timer.gpu_time(variants, timer.rotation(operands))
        row.add_times(timing)
        per_tensor = min(timing.microseconds[name] for name in COPIES) / 2
        for name, (tensors, _) in passes.items():
            row.cells[f"{name} share of copy"] = tensors * per_tensor / timing.microseconds[name]


def _against_peers(
    timer: Timer,
    table: Table,
    label: str,
    operands: Callable[[], Operands],
    layers: dict[str, Layer],
    trained: int,
) -> None:
    """The first `trained` operands get gradients. `layers["stock"]` is also compiled."""

    def step(layer: Layer, *given: Tensor) -> object:
        *inputs, grad = given
        leaves = [tensor.requires_grad_() for tensor in inputs[:trained]]
        return torch.autograd.grad(layer(*inputs), leaves, grad)

    with table.case(label) as row:
        if not timer.quick:
            torch.compiler.reset()
            layers = layers | {"compiled": compile_static(layers["stock"])}
        variants: dict[str, Variant] = {name: partial(step, fn) for name, fn in layers.items()}
        row.compare(timer.gpu_time(variants, timer.rotation(operands)))


def _label(size: tuple[int, ...]) -> str:
    return "x".join(map(str, size))


def run(timer: Timer, report: Report) -> None:
    shares = report.table("Bandwidth, counting the bytes of inputs, outputs and their gradients")
    for width in WIDTHS:
        rows = ELEMENTS // width
        operands = partial(_norm_operands, timer, rows, width)
        _bandwidth(timer, shares, f"norm {rows}x{width}", operands, _norm_passes())
    operands = partial(_norm_operands, timer, 16384, 2048, torch.float32)
    _bandwidth(timer, shares, "norm 16384x2048 fp32", operands, _norm_passes())
    for size, note, dtype in (
        *((size, "", torch.bfloat16) for size in HEADS),
        (HEADS[0], " interleaved", torch.bfloat16),
        (HEADS[0], " fp32 tables", torch.float32),
    ):
        operands = partial(_rotary_operands, timer, size, dtype)
        passes = _rotary_passes(note == " interleaved")
        _bandwidth(timer, shares, f"rotary {_label(size)}{note}", operands, passes)

    peers = report.table("Forward + backward")
    norms: dict[str, Layer] = {
        "stock": lambda x, w: stock_rms_norm(x, w, EPS, 0.0),
        "F.rms_norm": lambda x, w: F.rms_norm(x, w.shape, w, EPS),
        "ours": partial(lt.rms_norm, eps=EPS),
    }
    for rows, width in COMPILED_NORMS:
        operands = partial(_norm_operands, timer, rows, width)
        _against_peers(timer, peers, f"norm {rows}x{width}", operands, norms, trained=2)
    rotaries: dict[str, Layer] = {
        "stock": lambda x, cos, sin: stock_rotary(x, cos, sin, False),
        "ours": lt.rotary,
    }
    for size in COMPILED_HEADS:
        operands = partial(_rotary_operands, timer, size, torch.bfloat16)
        _against_peers(timer, peers, f"rotary {_label(size)}", operands, rotaries, trained=1)

    for name in ("forward", "backward"):
        column = shares.column(f"{name} share of copy")
        report.at_least(0.85, f"{name}: lowest share of the copy bandwidth", column)
    report.at_least(1.0, "forward + backward: worst vs compiled", peers.column("vs compiled"))
