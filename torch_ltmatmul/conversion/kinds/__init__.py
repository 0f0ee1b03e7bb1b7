"""What `convert` reaches beside linear layers and blocks: norms, rotary, loss, LoRA, experts.

Each kind gives a module a subclass that replaces one method. `probing` tells what code computes,
and `patches` whether it is still that code.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from inspect import getattr_static
from typing import Any, Literal, get_args

from torch import nn

from ..._choices import check_choice
from ..._classes import Override, can_subclass, override_of, replace_class, subclass
from ..._libraries import (
    has_foreign_forward,
    is_lora_linear,
    is_peft_model,
    is_transformers_model,
    trains_its_layers,
)
from ..._stacked import gate_of
from ...quantized import QuantizedLinear
from ..adapters import COPIES, UNKNOWN, is_taken
from . import attention, experts, head, lora, loss, norm
from .patches import WATCH, is_unpatched, writes_in_place

Kind = Literal["norm", "rotary", "loss", "lora", "experts"]
KINDS: tuple[Kind, ...] = get_args(Kind)

STATE = norm.NORM, head.HEAD, COPIES, experts.GATE  # what the kinds keep in a module's __dict__

_MAKERS = (
    *(norm.make_forward, attention.make_method, head.make_forward, loss.make_property),
    *(lora.make_forward, lora.make_block_forward, experts.make_forward),
)


def checked_kinds(skip: Any) -> frozenset[Kind]:
    if isinstance(skip, str) or not isinstance(skip, Collection):
        raise TypeError(f"skip must be a collection of names, such as ('norm',), but got {skip!r}")
    for name in skip:
        check_choice("each name in skip", name, KINDS)
    return frozenset(skip)


def _overrides(module: nn.Module) -> dict[Any, tuple[type, Override]]:
    """By their makers, from the top down. Others may have put their classes on top since."""
    found = ((kind, override_of(kind)) for kind in type(module).__mro__)
    return {each.make: (kind, each) for kind, each in found if each and not each.lasting}


def _give(module: nn.Module, name: str, make: Any) -> bool:
    kind = type(module)
    is_replaced = has_foreign_forward(module) if name == "forward" else name in vars(module)
    if can_subclass(kind) and not is_replaced:
        with suppress(Exception):  # from the class's own __init_subclass__
            replace_class(module, kind, subclass(Override(kind, name, make)))
    return type(module) is not kind


def _take(module: nn.Module, make: Any) -> None:
    if found := _overrides(module).get(make):
        replace_class(module, found[0], found[1].stock)


def _exposed(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """The modules whose input the code of `modules` may overwrite.

    A whole model of transformers or PEFT adds up losses and lists, so it counts for its children
    only.
    """
    found: set[nn.Module] = set()
    for module in modules:
        if module._modules and writes_in_place(getattr_static(type(module), "forward")):
            is_whole = is_transformers_model(module) or is_peft_model(module)
            found.update(module.children() if is_whole else module.modules())
    return found


def _convert_norm(module: nn.Module, known: dict[Any, Any], copies: bool) -> None:
    """One that is in doubt now keeps any earlier verdict, which is checked on each call."""
    given = _overrides(module).get(norm.make_forward)
    found = norm.recognise(module, given[1].stock if given else type(module), known)
    if found is not None and (given or _give(module, "forward", norm.make_forward)):
        made = _overrides(module)[norm.make_forward][0]
        # The class may have been made earlier, for code that has been patched since.
        if is_unpatched(getattr(vars(made)["forward"], WATCH)):
            vars(module)[norm.NORM] = found._replace(copies=copies)


def _convert_experts(module: nn.Module) -> None:
    is_given = experts.make_forward in _overrides(module)
    if is_given or _give(module, "forward", experts.make_forward):
        vars(module)[experts.GATE] = gate_of(module)


def _convert_loss(model: nn.Module, logits: bool) -> None:
    if not _overrides(model) and loss.has_causal_loss(model):
        _give(model, "loss_function", loss.make_property)
    given = _overrides(model)
    if logits:
        _take(model, head.make_forward)
        vars(model).pop(head.HEAD, None)
    elif loss.make_property in given and (
        head.make_forward in given or _give(model, "forward", head.make_forward)
    ):
        vars(model)[head.HEAD] = head.head_name(model)


def why_not_adaptable(layer: Any, usable: Callable[[nn.Module], bool]) -> str | None:
    """What keeps `convert` from one of PEFT's LoRA layers that it has not taken over."""
    if not lora.is_known_class(type(layer)):
        return UNKNOWN
    if not can_subclass(type(layer)) or has_foreign_forward(layer):
        return "has had its class or its forward replaced"
    if not is_lora_linear(type(layer)):
        return "is a subclass, which may compute something else"
    is_served = usable(layer.base_layer) or type(layer.base_layer) is QuantizedLinear
    return None if is_served else "has a base layer that is not converted"


def convert_adapters(model: nn.Module, usable: Callable[[nn.Module], bool]) -> None:
    """Takes over the LoRA layers around frozen and `usable` layers. Blocks are fused afterwards."""
    for name, module in model.named_modules():
        is_new = is_lora_linear(type(module)) and not _overrides(module)
        if is_new and why_not_adaptable(module, usable) is None:
            lora.check_matrices(module, name)
            _give(module, "forward", lora.make_forward)
    for module in model.modules():
        if lora.is_adapted_block(module):
            _give(module, "forward", lora.make_block_forward)
    for module in _exposed(each for each in model.modules() if not trains_its_layers(type(each))):
        if any(map(is_taken, module.modules())):
            vars(module)[COPIES] = True


def convert_kinds(model: nn.Module, skip: frozenset[Kind], logits: bool) -> None:
    norms: dict[Any, Any] = {}
    methods: dict[type, str | None] = {}
    exposed = _exposed(model.modules())
    for module in model.modules():
        if "norm" not in skip and _overrides(module).keys() <= {norm.make_forward}:
            _convert_norm(module, norms, module in exposed)
        if "experts" not in skip and experts.is_convertible(module):
            _convert_experts(module)
        if "loss" not in skip:
            _convert_loss(module, logits)
        if "rotary" not in skip and not _overrides(module):
            kind = type(module)
            if kind not in methods:
                methods[kind] = attention.rotating_method(kind)
            if name := methods[kind]:
                _give(module, name, attention.make_method)


def revert_kinds(module: nn.Module) -> None:
    for make in _MAKERS:
        _take(module, make)
    for key in STATE:
        vars(module).pop(key, None)


def drops_logits(model: nn.Module) -> bool:
    return any(head.HEAD in vars(module) for module in model.modules())


def _running(module: Any) -> str | None:
    given, state = _overrides(module), vars(module)
    if loss.make_property in given:
        if module.loss_function is not loss.causal_loss:
            return None
        if not head.is_bare(module._modules.get(state.get(head.HEAD))):
            return "loss"
        forward = vars(given[head.make_forward][0])["forward"]
        return "head with loss" if head.is_called(module, forward) else "loss"
    for make, (kind, override) in given.items():
        name, method = override.name, vars(kind)[override.name]
        if has_foreign_forward(module) if name == "forward" else name in state:
            continue
        if make is attention.make_method and attention.is_rotating(method):
            return "rotary"
        if make is norm.make_forward and norm.NORM in state:
            is_current = is_unpatched(getattr(method, WATCH))
            return "norm" if is_current and norm.would_run(module) else None
    return None


def running(model: nn.Module) -> dict[nn.Module, str]:
    """The modules in which an op of these kinds would run now, in an eager call.

    Each is a `"norm"`, a `"rotary"` attention, or a model with a `"loss"` or a `"head with loss"`.
    """
    return {module: kind for module in model.modules() if (kind := _running(module))}
