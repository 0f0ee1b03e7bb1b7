"""Which of a model's stacks of experts can be frozen, and freezing them."""

import warnings
from collections import Counter
from contextlib import ExitStack

from torch import nn

from .._progress import with_progress
from .._stacked import Stack, foreign_choice, functions_of, stacks_of, why_not_served
from .._unscaled import Unscaled
from ..functional import Scaling
from .experts import FrozenExperts, freeze_stack
from .offload import Offloads
from .selection import Filter
from .stacks import quantized_stack
from .weights import FrozenWeight, Scales


def why_not_freezable(stack: Stack) -> str | None:
    module, weight = stack.module, stack.weight
    if type(weight) not in (nn.Parameter, Unscaled) or weight.dim() != 3:
        return f"its {stack.key} is not a plain parameter"
    if not stack.is_frozen and hasattr(module, stack.scale_key):
        return f"it has its own {stack.scale_key}"
    if not isinstance(module, FrozenExperts) and hasattr(module, "compute_dtype"):
        return "it has its own compute_dtype"
    return why_not_served(module) or foreign_choice(functions_of(type(module)), module)


def _first_expert(stack: Stack) -> nn.Linear:
    """What a filter is shown of a stack, since filters are written for linear layers."""
    weight = stack.as_rows(stack.weight.detach())[0]
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, stack.weight.requires_grad)
    return layer


def select_stacks(model: nn.Module, filter: Filter | None) -> dict[str, Stack]:
    """By the names of their weights. Experts are most of a model, so any left get a warning."""
    chosen, left = {}, {}
    for path, module in model.named_modules():
        if "expert" in type(module).__name__.lower() and not stacks_of(module):
            own = module.parameters(recurse=False)
            if filter is None and any(each.dim() == 3 and each.itemsize > 1 for each in own):
                left[path] = "it does not follow transformers' experts interface"
        for stack in stacks_of(module):
            name, why = f"{path}.{stack.key}".removeprefix("."), why_not_freezable(stack)
            if stack.is_frozen:
                continue
            try:
                if why is None and (filter is None or filter(_first_expert(stack), name)):
                    chosen[name] = stack
            except Exception as error:  # it may look the layer up in the model
                why = f"the filter raised {error!r} for {name}"
            if why is not None:
                left[path] = why
    holders = Counter(id(p) for module in model.modules() for p in module._parameters.values())
    holders.subtract(id(stack.weight) for stack in chosen.values())
    for name in [name for name, stack in chosen.items() if holders[id(stack.weight)]]:
        del chosen[name]
        left[name.rpartition(".")[0]] = "its weight is tied to a module that stays unquantised"
    for path, why in list(left.items())[:1]:
        message = f"{len(left)} of the modules of experts stay unquantised"
        warnings.warn(f"{message}, such as {path or 'the model'}: {why}", stacklevel=3)
    return chosen


def quantized_stacks(
    stacks: dict[str, Stack], scaling: Scaling, offloads: Offloads
) -> dict[Stack, FrozenWeight]:
    """What each stack will hold. Tied ones get one weight."""
    done: dict[int, FrozenWeight] = {}
    for name, stack in with_progress(stacks.items(), "quantising experts"):
        if id(stack.weight) not in done:
            data, scale = quantized_stack(name, stack, offloads.weight(*stack), scaling)
            parameter = nn.Parameter(data, requires_grad=False)
            done[id(stack.weight)] = FrozenWeight(parameter, Scales(scale, scaling))
    return {stack: done[id(stack.weight)] for stack in stacks.values()}


def freeze_stacks(model: nn.Module, stacks: dict[Stack, FrozenWeight], undo: ExitStack) -> None:
    offloads = Offloads(model)
    for name, module in model.named_modules():
        for stack in stacks_of(module):
            if stack in stacks:
                freeze_stack(stack, stacks[stack], name)
                offloads.put_away(module, undo, stack.key)
