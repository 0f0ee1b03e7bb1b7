"""`report`: what each layer and block of a model runs now."""

from typing import NamedTuple

from torch import nn

from .._changes import check_model
from .._libraries import unwrapped
from .._matching.tracing import Doubt
from .._table import table
from ..nn import MLP, Float8Linear, GatedMLP, Linear
from ..nn._blocks import can_bypass
from ..quantized import QuantizedLinear
from .changes import fused_class
from .layers import NOTE, ORIGIN, is_fusible, is_linear, is_ours, scaling_of
from .recipe import RECIPE, FusedOp, Recipe, resolve
from .recognition import count_layers, recognise
from .selection import obstacles

_UNSEEN = "convert has not run on it"


class ReportRecord(NamedTuple):
    """One linear layer or block.

    `status` is `converted` for a layer that runs our op, `fused` for a block that does, `unfused`
    for a fused block that calls its layers one by one at present, and otherwise `skipped`.
    """

    name: str
    type: str
    status: str
    fp8: str | None
    reason: str


class Report(list[ReportRecord]):
    """A list of records that prints as a table."""

    def __repr__(self) -> str:
        rows = (row._replace(name=row.name or "(model)", fp8=row.fp8 or "") for row in self)
        return table(ReportRecord._fields, rows) if self else "the model has no linear layer"


_Verdict = tuple[str, str | None, str]


def _layer(layer: nn.Module, barred: dict[nn.Module, str]) -> _Verdict:
    state, fp8, obstacle = vars(layer), scaling_of(layer), barred.get(layer)
    if isinstance(layer, QuantizedLinear):
        return "skipped", fp8, obstacle or ""
    if ORIGIN in state:
        return "converted", fp8, state.get(NOTE, "")
    if isinstance(layer, Linear | Float8Linear) and is_ours(layer):
        return "converted", fp8, state.get(NOTE, "it was built as one of our layers")
    return "skipped", None, obstacle or state.get(NOTE, _UNSEEN)


def _describe(fused: FusedOp) -> str:
    return f"{fused.op}({', '.join(fused.layers)}) with {fused.activation}"


def _fused_block(block: nn.Module, recipe: Recipe) -> _Verdict:
    modules = resolve(block, recipe)
    if isinstance(modules, tuple):
        return "unfused", None, " ".join(modules)
    fp8 = next((step.fp8 for step in recipe.fused() if step.fp8), None)
    reason = "; ".join(map(_describe, recipe.fused()))
    if isinstance(block, nn.TransformerEncoderLayer):
        reason += ", except on PyTorch's own inference path"
    return "fused", fp8, reason


def _block(block: nn.Module, barred: dict[nn.Module, str]) -> _Verdict | None:
    if RECIPE in vars(block):
        return _fused_block(block, vars(block)[RECIPE])
    if isinstance(block, MLP | GatedMLP):
        if can_bypass(*block.children(), fp8=block.fp8):
            return "fused", block.fp8, "it was built as one of our blocks"
        return "unfused", None, "a layer has a hook, or is wrapped, replaced or quantised"
    if isinstance(block, nn.ModuleList | nn.ModuleDict) or unwrapped(block) is not block:
        return None
    try:
        recognise(block, lambda each: is_fusible(each) or (is_linear(each) and each not in barred))
    except Doubt as doubt:
        is_candidate = count_layers(block) > 1 or fused_class(block) is not None
        return ("skipped", None, str(doubt)) if is_candidate else None
    layers = [module for module in block.modules() if is_linear(module)]
    if any(NOTE in vars(layer) or ORIGIN in vars(layer) for layer in layers):
        try:
            recognise(block, is_fusible)
        except Doubt:
            return "skipped", None, "its layers are not all converted, or differ in FP8"
    return "skipped", None, vars(block).get(NOTE, _UNSEEN)


def report(model: nn.Module) -> Report:
    """Says of each linear layer and block whether it is converted, fused or skipped now, and why.

    A block is a module that is or could be fused, or that has several linear layers as children.

    Args:
        model: converted or not. It is neither run nor changed.

    Example:
        >>> lt.report(lt.convert(nn.Sequential(nn.Linear(16, 64), nn.ReLU())))
        name     type        status     fp8  reason
        (model)  Sequential  fused           linear(0) with relu
        0        Linear      converted
    """
    check_model(model)
    barred, records = obstacles(model), Report()
    for name, module in model.named_modules():
        verdict = _layer(module, barred) if is_linear(module) else _block(module, barred)
        if verdict is not None:
            records.append(ReportRecord(name, type(module).__name__, *verdict))
    return records
