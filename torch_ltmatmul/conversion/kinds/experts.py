"""The stacked experts of transformers' models."""

from typing import Any

from torch import Tensor, nn

from ..._classes import Method
from ..._libraries import has_foreign_forward
from ..._matching.gates import Formula
from ..._stacked import (
    FROZEN_GATE,
    INTERFACE,
    PATCHED,
    binder,
    chosen_home,
    foreign_choice,
    functions_of,
    is_experts,
    run,
    stack_keys,
    stacks_of,
    why_not_served,
)
from ...functional._subclasses import has_foreign, has_subclass
from ...quantized.experts import FrozenExperts
from ...quantized.stacks import granularity_of
from .patches import passing_for

GATE = "_lt_gate"  # in a converted module's __dict__: its formula, or None for a gate of its own


def is_convertible(module: nn.Module) -> bool:
    """Frozen experts run our op as they are."""
    is_wide = is_experts(module) and not isinstance(module, FrozenExperts)
    return is_wide and why_not_served(module) is None


def make_forward(stock: type[nn.Module], name: str) -> Method:
    recognised, bind = getattr(stock, name), binder(stock)
    functions = functions_of(stock)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current, call = getattr(stock, name), bind(args, kwargs)
        if current is recognised and call is not None and chosen_home(functions, self) == INTERFACE:
            # By attribute, which is how an adapter on a stack adds itself.
            first, last = (getattr(self, key) for key in stack_keys(self))
            is_plain = isinstance(call[0], Tensor) and not has_subclass(*call, first, last)
            if is_plain and first.element_size() > 1 and last.element_size() > 1:
                return run(self, self.__dict__.get(GATE), call, (first, None), (last, None))
        return current(self, *args, **kwargs)

    return passing_for(recognised, forward)  # type: ignore[no-any-return]


def _describe(module: nn.Module, formula: Formula | None) -> str:
    if formula is None or not formula.holds(module):
        return "experts around the model's own gate"
    limit = "" if formula.limit is None else f", clamped at {formula.limit:g}"
    return f"experts with {formula.activation}{limit}"


def _obstacle(module: Any) -> str | None:
    """What keeps converted experts from our op at present."""
    if chosen_home(functions_of(type(module)), module) != INTERFACE:
        return f"its experts_implementation is {module.config._experts_implementation!r}"
    for key, weight in ((each.key, each.weight) for each in stacks_of(module)):
        if has_foreign(weight):
            return f"its {key} is a {type(weight).__name__}"
        if weight is not None and weight.element_size() == 1:
            return f"its {key} is {weight.dtype}, and has no scale of ours"
    return None


def verdict(module: nn.Module, unseen: str) -> tuple[str, str | None, str] | None:
    """The status, the FP8 and the reason in a report, if `module` is or was experts."""
    state, is_frozen = vars(module), isinstance(module, FrozenExperts)
    if not (is_frozen or GATE in state):
        return ("skipped", None, why_not_served(module) or unseen) if is_experts(module) else None
    if has_foreign_forward(module):
        return "unfused", None, "its forward has been replaced on the instance"
    if not is_experts(module):
        return "unfused", None, PATCHED
    if is_frozen:
        if choice := foreign_choice(functions_of(type(module)), module):
            return "unfused", None, choice
        first = next(each for each in stacks_of(module) if each.is_frozen)
        return "fused", granularity_of(first), _describe(module, state[FROZEN_GATE])
    if obstacle := _obstacle(module):
        return "unfused", None, obstacle
    return "fused", None, _describe(module, state[GATE])
