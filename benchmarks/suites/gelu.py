"""A linear with the tanh GELU, for inference."""

from statistics import geometric_mean

import torch
from torch import Tensor

from ..report import Report
from ..timer import Timer
from ..workloads import MLP_SHAPES, linear


def _private_fused_op(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """PyTorch's own way to the same epilogue, which is private and has no backward."""
    return torch._addmm_activation(bias, input, weight.T, use_gelu=True)


def run(timer: Timer, report: Report) -> None:
    table = report.table("Linear + tanh GELU, forward")
    for shape in MLP_SHAPES[:3]:
        workload = linear(shape, "gelu_tanh")
        workload.measure(timer, table, extra={"_addmm_activation": _private_fused_op})
    report.at_least(1.25, "geometric mean vs eager", table.column("vs eager"), geometric_mean)
