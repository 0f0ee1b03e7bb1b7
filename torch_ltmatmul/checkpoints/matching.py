"""Pairs a model's tensors with a checkpoint's, reading nothing but the scales."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._stacked import Stack, stacks_of
from .._torch_private import is_in_state_dict
from .._unscaled import WEIGHT_DTYPE
from ..quantized import QuantizedLinear
from ..quantized.experts import FrozenExperts
from ..quantized.layer import was_conv1d
from ..quantized.selection import plain_weight
from ..quantized.stack_selection import why_not_freezable
from ..quantized.weights import Scales
from .files import StoredTensor
from .formats import Schemes
from .names import Names
from .scales import joined_scales, read_scales
from .stack_scales import StackReader

_NAMES_SHOWN = 5


class Slot(NamedTuple):
    """A parameter or buffer of the model, under one of its names."""

    name: str
    module: nn.Module
    key: str
    tensor: Tensor

    @property
    def is_stored(self) -> bool:
        return is_in_state_dict(self.module, self.key)

    @property
    def stack(self) -> Stack | None:
        """The same as a stack of experts, if it is one."""
        return next((each for each in stacks_of(self.module) if each.key == self.key), None)


class Match(NamedTuple):
    """Where a slot's value is, with the scales if that is a frozen weight."""

    slot: Slot
    source: StoredTensor
    scales: Scales | None

    @property
    def is_widened(self) -> bool:
        return self.scales is not None and not self.source.is_fp8


def slots_of(model: nn.Module) -> list[Slot]:
    return [
        Slot(f"{prefix}.{key}".removeprefix("."), module, key, tensor)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for key, tensor in [*module._parameters.items(), *module._buffers.items()]
        if tensor is not None
        and not (isinstance(module, QuantizedLinear) and key in ("weight_scale", "input_scale"))
        and not (isinstance(module, FrozenExperts) and key.endswith("_proj_scale"))
    ]


def some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - _NAMES_SHOWN} more" if len(ordered) > _NAMES_SHOWN else ""
    return ", ".join(ordered[:_NAMES_SHOWN]) + more


def check_values(name: str, tensor: Tensor) -> None:
    """Raises for a NaN, without a temporary of the tensor's size."""
    if tensor.is_meta or tensor.numel() == 0 or not tensor.is_floating_point():
        return
    if tensor.dtype == WEIGHT_DTYPE:  # NaN has all bits set, with either sign
        has_nan = tensor.view(torch.int8).amax() == 0x7F or tensor.view(torch.uint8).amax() == 0xFF
    else:
        has_nan = tensor.detach().amax().isnan()
    if has_nan:
        raise ValueError(f"the checkpoint's {name} holds a NaN")


class Matcher:
    def __init__(self, model: nn.Module, names: Names, schemes: Schemes) -> None:
        self.names, self.schemes = names, schemes
        self.unused = set(names.stored)
        self.stacks = StackReader(names, schemes, self.unused)
        self.slots = [slot for slot in slots_of(model) if slot.is_stored]
        self.aliases = defaultdict(list)  # a file holds a tied tensor under any one of its names
        for slot in self.slots:
            self.aliases[id(slot.tensor)].append(slot.name)
        paths = {name for name, _ in model.named_modules()}
        paths |= {name.rpartition(".")[0] for name in names.stored}
        kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
        schemes.check_targets(paths, kinds | {"Linear"})

    def _take(self, *names: str) -> StoredTensor | None:
        """The first of `names` that the checkpoint has."""
        for name in names:
            if found := self.names.renamed.get(name):
                self.unused -= {part.name for part in found.parts or [found]}
                return found
        return None

    def source(self, slot: Slot) -> StoredTensor | None:
        return self._take(slot.name, *self.aliases[id(slot.tensor)], *self.names.tied_to(slot.name))

    def match_all(self) -> list[Match]:
        """Raises unless each of the model's tensors is stored, and each stored one has a use."""
        found = [(slot, self.source(slot)) for slot in self.slots]
        if missing := [slot.name for slot, source in found if source is None]:
            others = f" (it has {some(self.unused)})" if len(missing) == len(found) else ""
            raise ValueError(f"the checkpoint lacks {some(missing)}{others}")
        matches = [self.match(slot, source) for slot, source in found if source is not None]
        if unused := [name for name in self.unused if not self.names.is_spare(name)]:
            raise ValueError(f"the model has no use for the checkpoint's {some(unused)}")
        return matches

    def is_frozen(self, slot: Slot, source: StoredTensor) -> bool:
        if slot.stack is not None:
            return source.is_fp8 or self.stacks.is_widened(slot.name)
        is_conv1d = slot.key == "weight" and was_conv1d(slot.module)
        return source.is_fp8 or (is_conv1d and self.schemes.is_widened(_layer_names(slot, source)))

    def match(self, slot: Slot, source: StoredTensor) -> Match:
        weight = plain_weight(slot.module) if slot.key == "weight" else None
        is_frozen, stack = self.is_frozen(slot, source), slot.stack
        if is_frozen and stack is not None and (why := why_not_freezable(stack)):
            raise ValueError(f"{source.name} is FP8, but its experts cannot be frozen: {why}")
        if is_frozen and weight is None and stack is None:
            raise ValueError(
                f"{source.name} is FP8, but {slot.name} belongs to a {type(slot.module).__name__} "
                "and is not the weight of a plain linear layer"
            )
        stays_fp8 = slot.tensor.dtype == WEIGHT_DTYPE and stack is None  # a stack would thaw
        needs_fp8 = source.is_fp8 or (stays_fp8 and not is_frozen)
        if needs_fp8 and source.dtype != "F8_E4M3":
            raise ValueError(f"{source.name} must be F8_E4M3, but is {source.dtype}")
        if slot.tensor.is_floating_point() and not source.dtype.startswith(("F", "BF")):
            raise ValueError(
                f"{source.name} must hold floating-point values, but is {source.dtype}"
            )
        shape = slot.tensor.shape
        if is_frozen and weight is not None:
            shape = weight.shape if source.is_fp8 else weight.t().shape
        if source.shape != shape:
            raise ValueError(
                f"{source.name} has the shape {list(source.shape)}, but the model needs "
                f"{list(shape)}"
            )
        return Match(slot, source, self._scales(slot, source) if is_frozen else None)

    def _scales(self, slot: Slot, weight: StoredTensor) -> Scales:
        if slot.stack is not None:
            return self.stacks.scales(slot.name, slot.stack, weight)
        if weight.parts:
            return joined_scales(weight, [self._scales(slot, part) for part in weight.parts])
        own, stored = (name.removesuffix("weight") for name in (slot.name, weight.name))

        def take(keys: tuple[str, ...]) -> StoredTensor | None:
            found = [self.names.renamed.get(own + key) for key in keys]
            found += [self.names.stored.get(stored + key) for key in keys]
            # Version 0.1.0 could save a weight under a name that does not end in "weight".
            found += [self.names.stored.get(f"{weight.name}.{key}") for key in keys]
            scale = next(filter(None, found), None)
            self.unused.discard(scale.name if scale else "")
            return scale

        kinds = ["Linear", *(kind.__name__ for kind in type(slot.module).__mro__)]
        return read_scales(weight, self.schemes.of(_layer_names(slot, weight), kinds), take)


def _layer_names(slot: Slot, weight: StoredTensor) -> list[str]:
    return [name.removesuffix("weight").removesuffix(".") for name in (slot.name, weight.name)]
