"""`report`: what each layer and block of a model runs now."""

import re
from collections import Counter
from functools import partial
from typing import NamedTuple

from torch import nn

from .._changes import check_model
from .._classes import override_of
from .._libraries import active_matrices, features, has_foreign_forward, is_lora_linear, unwrapped
from .._matching.tracing import Doubt
from .._table import table
from .._torch_private import has_global_hooks
from ..functional._subclasses import has_foreign
from ..nn import Float8Linear, Linear
from ..nn._blocks import Block, can_bypass
from ..quantized import QuantizedLinear
from .adapters import LORA_A, SCALING, Operands, active_adapter, device_of, inside, is_taken
from .changes import fused_class
from .kinds import experts, lora, running, why_not_adaptable
from .layers import NOTE, ORIGIN, is_fusible, is_linear, is_ours, scaling_of
from .recipe import RECIPE, FusedOp, Modules, Recipe, resolve
from .recognition import count_layers, recognise
from .selection import obstacles
from .summary import Work, folded, other_work, totals

_UNSEEN = "convert has not run on it"
_CONVERT_NOW = "Call convert now, with any earlier options, to take them over"
_ATTENTION = re.compile("Attention|Attn")  # it is not ours to fuse, and its layers have rows
_LORA = "lora_linear"
_LORA_PART = re.compile(r"\.(?:base_layer|lora_[AB]\.)")  # the row of its layer speaks for it
_REPLACED = "its forward has been replaced on the instance"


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
    """A list of records. It prints its `totals`, then a table with repeated layers folded."""

    totals = ""

    def __repr__(self) -> str:
        if not self:
            return "the model has no linear layer"
        adapted = {row.name for row in self if row.reason.startswith(_LORA)}
        rows = folded(
            row._replace(name=row.name or "(model)", fp8=row.fp8 or "")
            for row in self
            if not (row.status == "skipped" and _ATTENTION.search(row.type))
            and not (row.status == "converted" and _LORA_PART.split(row.name)[0] in adapted)
        )
        return f"{self.totals}\n\n{table(ReportRecord._fields, rows)}".lstrip()


_Verdict = tuple[str, str | None, str]


def _foreign_weight(layer: nn.Module) -> str | None:
    """Our functions hand a tensor subclass, such as torchao's, to stock PyTorch."""
    weight = layer._parameters.get("weight")
    is_foreign = has_foreign(weight) and not isinstance(layer, QuantizedLinear)
    return f"weight is a {type(weight).__name__}" if is_foreign else None


def _layer(layer: nn.Module, barred: dict[nn.Module, str]) -> _Verdict:
    state, fp8, obstacle = vars(layer), scaling_of(layer), barred.get(layer)
    if has_foreign_forward(layer):
        return "skipped", None, obstacle or _REPLACED
    if isinstance(layer, QuantizedLinear):
        return "converted", fp8, "its weight is stored in FP8"
    if foreign := _foreign_weight(layer):
        return "skipped", None, obstacle or f"its {foreign}"
    if ORIGIN in state:
        return "converted", fp8, state.get(NOTE, "")
    if isinstance(layer, Linear | Float8Linear) and is_ours(layer):
        return "converted", fp8, state.get(NOTE, "it was built as one of our layers")
    return "skipped", None, obstacle or state.get(NOTE, _UNSEEN)


def _adapter(layer: nn.Module, barred: dict[nn.Module, str]) -> _Verdict:
    """For one of PEFT's LoRA layers."""
    if not is_taken(layer):
        why = why_not_adaptable(layer, partial(_is_convertible, barred=barred))
        found = why or active_adapter(layer, device_of(layer))
        return "skipped", None, f"it {found}" if isinstance(found, str) else _UNSEEN
    if has_foreign_forward(layer):
        return "unfused", None, _REPLACED
    found = "has a global hook" if has_global_hooks() else inside(layer, device_of(layer))
    if isinstance(found, str):
        return "unfused", None, f"it {found}"
    if found[LORA_A] is None:
        return "unfused", None, "it has no adapter to add: none is active, or it is merged"
    if foreign := _foreign_weight(unwrapped(layer)):
        return "unfused", None, f"its {foreign}"
    return "fused", found[SCALING], f"{_LORA} of rank {len(found[LORA_A])}"


def _is_convertible(layer: nn.Module, barred: dict[nn.Module, str]) -> bool:
    return is_fusible(layer) or (is_linear(layer) and layer not in barred)


def _has_adapter(layer: nn.Module | Operands) -> bool:
    return isinstance(layer, tuple) and layer[LORA_A] is not None


def _describe(fused: FusedOp, modules: Modules) -> str:
    layers = (f"{path} + LoRA" if _has_adapter(modules[path]) else path for path in fused.layers)
    return f"{fused.op}({', '.join(layers)}) with {fused.activation}"


def _patch(block: nn.Module) -> str | None:
    """What another library has done to `block` since, that keeps its fused op from running."""
    if has_foreign_forward(block):
        return _REPLACED
    override = override_of(fused_class(block) or object)
    if override is not None:
        own = getattr(fused_class(block), override.name)
        if override.name != "forward" and override.name in vars(block):
            return f"its {override.name} has been replaced on the instance"
        if own.__wrapped__ is not getattr(override.stock, override.name):
            return f"its class's {override.name} has been replaced"
    return None


def _fused_block(block: nn.Module, recipe: Recipe) -> _Verdict:
    if patch := _patch(block):
        return "unfused", None, patch
    modules = resolve(block, recipe)
    if isinstance(modules, tuple):
        return "unfused", None, " ".join(modules)
    for path in (path for fused in recipe.fused() for path in fused.layers):
        if foreign := _foreign_weight(unwrapped(block.get_submodule(path))):
            return "unfused", None, f"{path}'s {foreign}"
    scalings = [step.fp8 for step in recipe.fused()]
    scalings += [modules[path][SCALING] for path in recipe.adapted]
    fp8 = next(filter(None, scalings), None)
    reason = "; ".join(_describe(fused, modules) for fused in recipe.fused())
    if isinstance(block, nn.TransformerEncoderLayer):
        reason += ", except on PyTorch's own inference path"
    return "fused", fp8, reason


def _block(block: nn.Module, barred: dict[nn.Module, str]) -> _Verdict | None:
    if found := experts.verdict(block, _UNSEEN):
        return found
    if RECIPE in vars(block):
        return _fused_block(block, vars(block)[RECIPE])
    if isinstance(block, Block):
        is_patched = _patch(block) or any(map(_foreign_weight, block.children()))
        is_adapted = lora.has_block_forward(block) and lora.block_layers(block, device_of(block))
        if (is_adapted or can_bypass(*block.children(), fp8=block.fp8)) and not is_patched:
            return "fused", block.fp8, "it was built as one of our blocks"
        return "unfused", None, "a layer has a hook, or is wrapped, replaced or quantised"
    if any(map(is_lora_linear, type(block).__mro__)):
        return _adapter(block, barred)
    if isinstance(block, nn.ModuleList | nn.ModuleDict) or unwrapped(block) is not block:
        return None
    try:
        recognise(block, partial(_is_convertible, barred=barred))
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


def _totals(model: nn.Module, records: Report) -> str:
    stacked = {r.name: r for r in records if experts.verdict(model.get_submodule(r.name), _UNSEEN)}
    reasons = {name: "" if r.status == "fused" else r.reason for name, r in stacked.items()}
    work, kinds = [*other_work(model, reasons)], Counter[str]()
    adapters = waiting = 0
    for name, _, status, fp8, reason in records:
        module = model.get_submodule(name)
        if is_linear(module):
            k, n = features(module)
            work.append(Work(name, k * n, fp8 is not None, reason if status == "skipped" else ""))
        elif name in stacked:
            kinds["experts"] += status == "fused"
        elif status == "fused" and RECIPE in vars(module):
            kinds.update(fused.op for fused in vars(module)[RECIPE].fused())
        elif status == "fused" and isinstance(module, Block):
            kinds[module.op_name] += 1
        elif status == "fused":
            adapters += 1
        elif reason == _UNSEEN and is_lora_linear(type(module)):
            waiting += 1
    kinds += Counter(lora=adapters)
    kinds.update(running(model).values())
    advice = f"\nLoRA: {waiting} of its layers run PEFT's code. {_CONVERT_NOW}"
    return totals(work, kinds) + (advice if waiting else "")


def report(model: nn.Module) -> Report:
    """Says of each linear layer and block whether it is converted, fused or skipped now, and why.

    A block is a module that is or could be fused, or that has several linear layers as children.
    Printed, the report leads with totals, in which a layer counts by its multiplications a token.

    Args:
        model: converted or not. It is neither run nor changed.

    Example:
        >>> lt.report(lt.convert(nn.Sequential(nn.Linear(16, 64), nn.ReLU())))
        GEMM work: 100% runs our ops, 0% in FP8
        Fused: 1 x linear
        <BLANKLINE>
        name     type        status     fp8  reason
        (model)  Sequential  fused           linear(0) with relu
        0        Linear      converted
    """
    check_model(model)
    barred, records = obstacles(model), Report()
    in_our_ops: set[nn.Module] = set()  # the matrices of the adapters that we compute
    for name, module in model.named_modules():
        verdict = _layer(module, barred) if is_linear(module) else _block(module, barred)
        if module in in_our_ops:
            verdict = "converted", None, "it is a matrix of a fused adapter"
        if verdict is not None and verdict[0] == "fused" and is_taken(module):
            in_our_ops.update(active_matrices(module))
        if verdict is not None:
            records.append(ReportRecord(name, type(module).__name__, *verdict))
    records.totals = _totals(model, records)
    return records
