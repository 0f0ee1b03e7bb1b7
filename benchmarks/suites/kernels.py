"""Our memory-bound kernels, against the bandwidth of a copy in the same rounds."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..report import Report, Row
from ..timer import Operands, Timer, Variant

SIZES = ((16384, 4096), (8192, 14336))
TOKENS, VOCABULARY = 8192, 50257
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")

# The driver's copy and an element-wise kernel differ a little. The faster one is the ceiling.
COPIES: dict[str, Variant] = {
    "clone": lambda tensor, *_: tensor.clone(),
    "neg": lambda tensor, *_: tensor.neg(),
}

ops = torch.ops.torch_ltmatmul


class Kernel(NamedTuple):
    """It reads and writes whole tensors of `size`; a row of sums is too small to count."""

    name: str
    size: tuple[int, int]
    reads: int
    writes: int
    run: Variant


def _activate(activation: str, pre: Tensor, up: Tensor | None = None) -> object:
    return ops._activate(pre, activation, up)


def _gate_backward(activation: str, grad: Tensor, gate: Tensor, up: Tensor) -> object:
    return ops._gate_backward(grad, gate, up, activation)


def _bias_gradient(activation: str, grad: Tensor, pre: Tensor | None = None) -> object:
    return ops._linear_backward(grad, None, None, pre, activation, True, grad.dtype)


def _resize(extra_columns: int, tensor: Tensor) -> object:
    return ops._pad(tensor, tensor.shape[0], tensor.shape[1] + extra_columns)


def _kernels() -> Iterator[Kernel]:
    for size in SIZES:
        yield Kernel("column sum", size, 1, 0, partial(_bias_gradient, "none"))
        for name in ACTIVATIONS:
            yield Kernel(name, size, 1, 1, partial(_activate, name))
            yield Kernel(f"{name} derivative + sum", size, 2, 1, partial(_bias_gradient, name))
        for name in ("silu", "gelu"):
            yield Kernel(f"{name} gate", size, 2, 1, partial(_activate, name))
            yield Kernel(f"{name} gate backward", size, 3, 2, partial(_gate_backward, name))
    padding = -VOCABULARY % 8
    yield Kernel("pad", (TOKENS, VOCABULARY), 1, 1, partial(_resize, padding))
    yield Kernel("crop", (TOKENS, VOCABULARY + padding), 1, 1, partial(_resize, -padding))


def _measure(timer: Timer, row: Row, kernel: Kernel) -> None:
    def operands() -> Operands:
        return tuple(timer.randn(*kernel.size) for _ in range(kernel.reads))

    rotation = timer.rotation(operands)
    timing = timer.gpu_time({**COPIES, "ours": kernel.run}, rotation)
    kilobytes = rotation[0][0].nbytes / 1e3  # per microsecond, these are GB/s
    copy = 2 * kilobytes / min(timing.microseconds[name] for name in COPIES)
    ours = (kernel.reads + kernel.writes) * kilobytes / timing.microseconds["ours"]
    row.add_times(timing)
    row.cells.update({"copy GB/s": copy, "ours GB/s": ours, "share of copy": ours / copy})


def run(timer: Timer, report: Report) -> None:
    table = report.table("Memory-bound kernels, counting bytes read and written")
    for kernel in _kernels():
        with table.case(f"{kernel.size[0]}x{kernel.size[1]} {kernel.name}") as row:
            _measure(timer, row, kernel)
    report.at_least(0.85, "lowest share of the copy bandwidth", table.column("share of copy"))
