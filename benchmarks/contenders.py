"""The variants of a whole model, and what is measured of each apart from its time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

import torch_ltmatmul as lt
from torch_ltmatmul.functional import BlockScaling

from . import torchao_peer
from .footprint import peak_bytes
from .models import Model
from .profiling import KernelTotal, kernel_totals
from .report import Cells

STOCK, STOCK_TANH = "stock", "stock with gelu_pytorch_tanh"
OURS, REWRITTEN = "converted", "compile_options"
FP8, FP8_ROW, FP8_BLOCK = "FP8 tensor", "FP8 row", "FP8 block"
FROZEN_ROW, FROZEN_BLOCK = "frozen row, logits=False", "frozen block, logits=False"
TORCHAO = TORCHAO_SAME, TORCHAO_ALL = "torchao on our layers", "torchao on all but the head"
COMPILED, LAYERWISE, LIGER = "compile", "layer-wise compile", "Liger-Kernel"
NO_LOGITS, OURS_COMPILED = "converted, logits=False", "converted and compiled"
OURS_LAYERWISE = "converted and compiled layer-wise"
PEERS = (STOCK, STOCK_TANH, *TORCHAO, COMPILED, LAYERWISE, LIGER)


def _convert(module: nn.Module, fp8: BlockScaling | None = None) -> None:
    lt.convert(module, fp8=fp8)


def _torchao_on_our_layers(module: nn.Module) -> None:
    lt.convert(module, fp8="tensor")
    names = {
        record.name for record in lt.report(module) if record.fp8 and record.status == "converted"
    }
    lt.revert(module)
    torchao_peer.convert(module, names)


def _torchao_on_all_but_the_head(module: nn.Module) -> None:
    names = {name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}
    torchao_peer.convert(module, names - {"lm_head"})


def _without_logits(module: nn.Module) -> None:
    lt.convert(module, logits=False)


def _compile_layers(module: Any) -> None:
    for part in (*module.model.layers, module.model.norm):
        part.compile(dynamic=False)
    module.loss_function = torch.compile(module.loss_function, dynamic=False)


def _convert_and_compile_layers(module: nn.Module) -> None:
    _compile_layers(lt.convert(module))


def _frozen(module: nn.Module, scaling: BlockScaling) -> None:
    lt.convert(lt.quantize_weights(module, scaling), logits=False)


def _patch_with_liger(module: Any) -> None:
    """This changes globals of transformers, so it is for a process of its own."""
    patches = import_module("liger_kernel.transformers")
    getattr(patches, f"apply_liger_kernel_to_{module.config.model_type}")(model=module)


@dataclass(frozen=True)
class Recipe:
    prepare: Callable[[nn.Module], None] = lambda module: None
    config: Mapping[str, Any] = field(default_factory=dict)


RECIPES = {
    STOCK: Recipe(),
    STOCK_TANH: Recipe(config={"activation_function": "gelu_pytorch_tanh"}),
    OURS: Recipe(_convert),
    REWRITTEN: Recipe(),
    COMPILED: Recipe(),
    LAYERWISE: Recipe(_compile_layers),
    LIGER: Recipe(_patch_with_liger),
    NO_LOGITS: Recipe(_without_logits),
    OURS_COMPILED: Recipe(_convert),
    OURS_LAYERWISE: Recipe(_convert_and_compile_layers),
    FP8: Recipe(partial(_convert, fp8="tensor")),
    FP8_ROW: Recipe(partial(_convert, fp8="row")),
    FP8_BLOCK: Recipe(partial(_convert, fp8="block")),
    FROZEN_ROW: Recipe(partial(_frozen, scaling="row")),
    FROZEN_BLOCK: Recipe(partial(_frozen, scaling="block")),
    TORCHAO_SAME: Recipe(_torchao_on_our_layers),
    TORCHAO_ALL: Recipe(_torchao_on_all_but_the_head),
}


class Contender:
    """One variant of a model. All variants get the same weights and the same batch."""

    def __init__(self, model: Model, variant: str, device: torch.device) -> None:
        recipe = RECIPES[variant]
        torch.manual_seed(0)
        with device:
            self.batch = model.batch()
            self.module = model.build(**recipe.config)
        recipe.prepare(self.module)
        self.forward: Callable[..., Any] = self.module
        self._model = model
        self._parameters = list(self.module.parameters())

    def _backward(self) -> Tensor:
        loss = self._model.loss(self.forward, *self.batch)
        torch.autograd.backward(loss)
        return loss.detach()

    def _drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        """Forward and backward. It leaves no gradients, so an idle variant holds only weights."""
        try:
            self._backward()
        finally:
            self._drop_gradients()

    def loss_and_gradient_norm(self) -> tuple[float, float]:
        torch.manual_seed(0)  # for dropout
        try:
            loss = self._backward().item()
            gradients = [p.grad for p in self._parameters if p.grad is not None]
            norms = [torch.linalg.vector_norm(each, dtype=torch.float32) for each in gradients]
            return loss, torch.linalg.vector_norm(torch.stack(norms)).item()
        finally:
            self._drop_gradients()

    def examine(self) -> Cells:
        """What shows that the variants compute the same, who computes it, and in what memory."""
        loss, norm = self.loss_and_gradient_norm()
        gemms = lt.explain(self.step)
        held = sum(t.nbytes for t in {*self._parameters, *self.module.buffers(), *self.batch})
        return {
            "loss": f"{loss:.4f}",
            "gradient norm": f"{norm:.4f}",
            "our GEMMs": len(gemms),
            "in FP8": sum(gemm.dtype.itemsize == 1 for gemm in gemms),
            "peak GiB": (held + peak_bytes(self.step)) / 2**30,
        }

    def kernels(self) -> list[KernelTotal]:
        return kernel_totals(self.step)
