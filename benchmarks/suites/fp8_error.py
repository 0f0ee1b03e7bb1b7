"""The evidence for two defaults: fast accumulation, and the gradient's format.

An error is the norm of the difference from float64, in percent of the reference's norm.
"""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

import torch_ltmatmul as lt
from torch_ltmatmul.functional import BlockScaling

from .. import demo
from ..report import Cells, Report
from ..timer import Timer
from ..workloads import SCALINGS, Shape

DEPTHS = (1024, 2048, 4096, 8192, 16384)
ROWS = 1024
FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
TRAINING_STEPS = 200
HEAVY_SHAPE = Shape(4096, 1024, 1024)
SPREADS = (1, 2, 3)


class Backward(NamedTuple):
    """What a linear layer's backward starts from."""

    input: Tensor
    weight: Tensor
    grad: Tensor


def _percent(value: Tensor, reference: Tensor, dim: int | None = None) -> Tensor:
    norm = torch.linalg.vector_norm
    error: Tensor = norm(value - reference, dim=dim) / norm(reference, dim=dim).clamp_min(1e-300)
    return 100 * error


def _accumulation_errors(input: Tensor, weight: Tensor, scaling: BlockScaling) -> Cells:
    input8, input_scale = lt.quantize(input, scaling, block_shape=(1, 128))
    weight8, weight_scale = lt.quantize(weight, scaling)
    reference = (
        lt.dequantize(input8, input_scale, dtype=torch.float32).double()
        @ lt.dequantize(weight8, weight_scale, dtype=torch.float32).double().T
    )
    errors = {
        "quantisation %": _percent(reference, input.double() @ weight.double().T),
        "rounding to bf16 %": _percent(reference.bfloat16(), reference),
    }
    gemm = partial(
        lt.linear_fp8,
        input8,
        weight8,
        weight_scale=weight_scale,
        input_scale=input_scale,
        scaling=scaling,
        out_dtype=torch.float32,
    )
    for name, fast in (("GEMM %", False), ("GEMM with fast_accum %", True)):
        errors[name] = _percent(gemm(fast_accum=fast), reference)
    # A fallback to dequantised operands would show an error that FP8 GEMMs do not have.
    ran = {
        str(record.dtype) for fast in (False, True) for record in lt.explain(gemm, fast_accum=fast)
    }
    return {name: error.item() for name, error in errors.items()} | {
        "ran in": " ".join(sorted(ran))
    }


def _accumulation(timer: Timer, report: Report) -> None:
    # Terms of one sign are the worst case: the sum keeps growing, and what it drops never cancels.
    for data, prepare in (("normal", torch.positive), ("non-negative", torch.abs)):
        table = report.table(f"Forward in fp32 against its dequantised operands, {data} values")
        for scaling, k in product(SCALINGS, DEPTHS):
            with table.case(f"{scaling}, K = {k}") as row:
                input, weight = (prepare(timer.randn(ROWS, k)) for _ in range(2))
                row.cells.update(_accumulation_errors(input, weight, scaling))


def _gpt_backwards(timer: Timer) -> Iterator[tuple[str, list[Backward]]]:
    """For each kind of layer, those of all blocks, after a short training in bf16."""
    corpus = demo.load_corpus(TRAINING_STEPS, timer.device)
    trainer = demo.train(demo.STOCK, corpus.training)
    calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def record(layer: nn.Module, inputs: tuple[Tensor, ...], out: Tensor) -> None:
        out.retain_grad()
        calls[layer] = inputs[0], out

    def backward_of(layer: nn.Linear) -> Backward:
        input, out = calls[layer]
        assert out.grad is not None
        tensors = input, layer.weight, out.grad
        return Backward(*(tensor.detach().bfloat16().flatten(0, -2) for tensor in tensors))

    kinds: dict[str, list[nn.Linear]] = {}
    for block in trainer.model.blocks:
        for name, layer in block.named_modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(record)
                kinds.setdefault(name, []).append(layer)
    torch.autograd.backward(trainer.loss(corpus.held_out[0]))
    for name, layers in kinds.items():
        yield name, [backward_of(layer) for layer in layers]


def _heavy_tailed_backwards(timer: Timer) -> Iterator[tuple[str, list[Backward]]]:
    m, k, n = HEAVY_SHAPE
    input, weight, normal = timer.randn(m, k), timer.randn(n, k), timer.randn(m, n)
    for (unit, columns), spread in product((("element", None), ("token", 1)), SPREADS):
        factor = timer.randn(m, n)[:, :columns].mul(spread).exp()
        yield f"exp({spread} z) for each {unit}", [Backward(input, weight, normal * factor)]


def _gradient_errors(backward: Backward, scaling: BlockScaling) -> dict[str, float]:
    """A norm hears only the large rows. The rows' 99th percentile shows small ones vanishing."""
    input, weight, grad = (tensor.double() for tensor in backward)
    references = {"dx": grad @ weight, "dw": grad.T @ input}
    leaves = [tensor.detach().requires_grad_() for tensor in backward[:2]]
    results = {}
    for form, dtype in FORMATS.items():
        out = lt.linear_fp8(leaves[0], leaves[1], scaling=scaling, grad_dtype=dtype)
        grads = torch.autograd.grad(out, leaves, backward.grad)
        results[form] = dict(zip(references, grads, strict=True))
    errors = {}
    for (name, reference), form in product(references.items(), FORMATS):
        errors[f"{name} {form} %"] = _percent(results[form][name], reference).item()
    for (name, reference), form in product(references.items(), FORMATS):
        rows = _percent(results[form][name], reference, dim=1)
        errors[f"{name} rows p99 {form} %"] = rows.quantile(0.99).item()
    return errors


def _gradient_formats(timer: Timer, report: Report) -> None:
    sources = {
        "normal gradients times a log-normal factor": _heavy_tailed_backwards,
        f"a small GPT after {TRAINING_STEPS} steps, worst block": _gpt_backwards,
    }
    for title, source in sources.items():
        table = report.table(f"Gradients against their unquantised operands: {title}")
        for scaling, (name, backwards) in product(SCALINGS, source(timer)):
            with table.case(f"{scaling}, {name}") as row:
                errors = [_gradient_errors(backward, scaling) for backward in backwards]
                row.cells.update({key: max(error[key] for error in errors) for key in errors[0]})


def run(timer: Timer, report: Report) -> None:
    _accumulation(timer, report)
    _gradient_formats(timer, report)
