"""`convert` and `revert`."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn

from .._changes import Model, all_or_nothing, check_filter, check_model
from .._choices import check_choice
from .._classes import Override, override_of, replace_class, stock_class, subclass
from .._matching.tracing import Doubt
from ..functional import BLOCK_SCALINGS, BlockScaling
from .kinds import (
    STATE,
    Kind,
    checked_kinds,
    convert_adapters,
    convert_kinds,
    drops_logits,
    revert_kinds,
)
from .layers import (
    NOTE,
    ORIGIN,
    convert_layer,
    is_fusible,
    is_linear,
    is_ours,
    revert_layer,
    scaling_of,
)
from .recipe import RECIPE, make_method
from .recognition import Usable, recognise
from .selection import Choice, Filter, choose, obstacles


def _children_first(module: nn.Module, seen: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in seen:
        seen.add(module)
        for child in module.children():
            yield from _children_first(child, seen)
        yield module


def fused_class(block: nn.Module) -> type | None:
    """The class that `convert` gave `block`. FSDP may have put another on top since."""
    for kind in type(block).__mro__:
        override = override_of(kind)
        if override is not None and override.make is make_method:
            return kind
    return None


def _unfuse(block: nn.Module) -> None:
    vars(block).pop(NOTE, None)
    kind = fused_class(block)
    if kind is not None:
        vars(block).pop(RECIPE, None)
        replace_class(block, kind, kind.__bases__[0])


def _fuse(block: nn.Module, usable: Usable) -> None:
    """A block that is in doubt now keeps any earlier recipe, which is checked on each call."""
    try:
        method, recipe = recognise(block, usable)
    except Doubt:
        return
    try:
        kind = subclass(Override(stock_class(block), method, make_method))
    except Exception as error:  # from the class's own __init_subclass__
        vars(block)[NOTE] = f"its class refuses a subclass: {error}"
        return
    replace_class(block, type(block), kind)
    vars(block)[RECIPE] = recipe


def _what_runs(model: nn.Module) -> list[object]:
    keys = RECIPE, *STATE
    return [(type(each), scaling_of(each), *map(vars(each).get, keys)) for each in model.modules()]


def _why_unchanged(model: nn.Module, choices: dict[nn.Module, Choice]) -> str:
    reasons = Counter(reason for layer, reason in obstacles(model).items() if is_linear(layer))
    reasons.update(choice.note or "it runs our op already" for choice in choices.values())
    counted = "; ".join(f"{reason} ({count} of them)" for reason, count in reasons.most_common())
    return f"for each linear layer, {counted}" if reasons else "the model has no linear layer"


def convert(
    model: Model,
    *,
    fp8: BlockScaling | None = None,
    filter: Filter | None = None,
    logits: bool = True,
    skip: Collection[Kind] = (),
) -> Model:
    """Makes `model` run our ops, in place, and returns it.

    It reaches linear layers, MLP blocks, stacked experts, PEFT's LoRA layers, RMS norms, rotary
    embeddings and a language model's loss. Modules and parameters stay the same objects, with their
    hooks, ties and `state_dict` keys. What is in doubt is left alone: `report` says why. If
    anything fails, nothing has changed. A later call decides anew for the layers that it takes, and
    takes over adapters that have been added since. One that changes nothing warns.

    Args:
        model: any module, also on the meta device or dispatched by Accelerate.
        fp8: `"tensor"`, `"row"` or `"block"` runs the GEMMs in FP8 with that scaling. By
            default the output head and layers too small to gain are converted without FP8.
        filter: `filter(layer, name)` is true for the linear layers to convert, and the others stay
            as they are. With `fp8`, those that it accepts get FP8 whatever their size. The head
            gets FP8 only if it accepts every layer, or nothing but the head.
        logits: with `False`, a language model that is given labels in training mode returns `None`
            for its logits. Its head is then fused with the loss, and they are never held.
        skip: the kinds to leave as they are, of `"norm"`, `"rotary"`, `"loss"`, `"lora"` and
            `"experts"`.

    Example:
        >>> model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        >>> lt.report(lt.convert(model))[0].reason
        'mlp(0, 2) with gelu'
        >>> model = lt.convert(model, fp8="row", filter=lambda layer, name: name == "0")
        >>> [type(layer).__name__ for layer in model]
        ['Float8Linear', 'GELU', 'Linear']
    """
    check_model(model)
    check_choice("fp8", fp8, (None, *BLOCK_SCALINGS))
    check_filter(filter)
    if not isinstance(logits, bool):
        raise TypeError(f"logits must be True or False, but got {logits!r}")
    skipped = checked_kinds(skip)
    if not logits and "loss" in skipped:
        raise ValueError("logits=False fuses the head with the loss, but skip names 'loss'")
    choices = choose(model, fp8, filter)
    refused = {layer for layer, choice in choices.items() if not choice.convert}

    def usable(layer: nn.Module) -> bool:
        return is_fusible(layer) and (layer not in refused or ORIGIN in vars(layer))

    before = _what_runs(model)
    with all_or_nothing(model):
        for layer, choice in choices.items():
            if choice.convert:
                convert_layer(layer, choice.fp8)
                vars(layer).pop(NOTE, None)
            if choice.note and (choice.convert or not is_ours(layer)):
                vars(layer)[NOTE] = choice.note
        if "lora" not in skipped:
            convert_adapters(model, usable)
        for module in _children_first(model, set()):
            _fuse(module, usable)
        convert_kinds(model, skipped, logits)
        if not logits and not drops_logits(model):
            message = "logits=False has no effect: convert found no causal loss that it can replace"
            warnings.warn(message, stacklevel=2)
        if _what_runs(model) == before:
            warnings.warn(
                f"convert changed nothing: {_why_unchanged(model, choices)}", stacklevel=2
            )
    return model


def revert(model: Model) -> Model:
    """Undoes `convert` in place, and returns `model`.

    Our modules that it was built with stay, and so do layers that have been quantised since.

    Args:
        model: a converted model, or a part of one. If nothing in it is converted, this warns.

    Example:
        >>> model = lt.convert(nn.Sequential(nn.Linear(16, 64), nn.ReLU()))
        >>> type(lt.revert(model)[0]) is nn.Linear
        True
    """
    check_model(model)
    before = _what_runs(model)
    with all_or_nothing(model):
        for module in model.modules():
            if is_linear(module):
                revert_layer(module)
            _unfuse(module)
            revert_kinds(module)
        if _what_runs(model) == before:
            warnings.warn("revert changed nothing: no module is converted", stacklevel=2)
    return model
