"""Our memory-bound kernels, against the bandwidth of a copy in the same rounds."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ..bandwidth import SIZES, Kernel
from ..report import Report
from ..timer import Timer

TOKENS, VOCABULARY = 8192, 50257
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "relu2", "quick_gelu")

ops = torch.ops.torch_ltmatmul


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


def run(timer: Timer, report: Report) -> None:
    table = report.table("Memory-bound kernels, counting bytes read and written")
    for kernel in _kernels():
        kernel.measure(timer, table)
    report.at_least(0.85, "lowest share of the copy bandwidth", table.column("share of copy"))
