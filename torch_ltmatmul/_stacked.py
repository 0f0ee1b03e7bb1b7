"""Modules that follow transformers' experts interface, and their forward as one call of `experts`.

Such a module keeps each of its two layers as a stack, one 3-D parameter for all experts. The
interface states what it computes, so that transformers can choose among implementations.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._classes import can_subclass, override_of
from ._libraries import has_foreign_forward
from ._matching.gates import Formula, recognise_gate
from ._unscaled import WEIGHT_DTYPE
from .functional import experts

INTERFACE = "transformers.integrations.moe"
FROZEN_GATE = "_lt_frozen_gate"  # in a frozen module's __dict__: the formula of its gate
PATCHED = "its class's forward has been replaced"

_KNOWN_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated")
_KEYS = {True: ("gate_up_proj", "down_proj"), False: ("up_proj", "down_proj")}  # by has_gate

Operand = tuple[Tensor, Tensor | None]  # a stack, with its scale if it is FP8


class Stack(NamedTuple):
    """One of the two weights of a module of experts."""

    module: Any
    key: str

    @property
    def scale_key(self) -> str:
        return f"{self.key}_scale"

    @property
    def weight(self) -> Any:
        return self.module._parameters.get(self.key)

    @property
    def is_frozen(self) -> bool:
        return self.scale_key in self.module._buffers

    def as_rows(self, tensor: Tensor) -> Tensor:
        """Turns the module's own layout of a weight or a scale into `[E, N, K]`, and back."""
        return tensor.mT if self.module.is_transposed else tensor


def stock_forward(kind: type) -> Any:
    """The forward below those that we have put on top."""
    own = (vars(each) for each in kind.__mro__ if override_of(each) is None)
    return next(each["forward"] for each in own if "forward" in each)


@lru_cache(maxsize=256)
def _dispatches(forward: Any) -> bool:
    """transformers' quantised experts dispatch in the same way, but to functions of their own."""
    functions = inspect.getclosurevars(forward).nonlocals.get("experts_interface")
    return functions is forward.__globals__["ALL_EXPERTS_FUNCTIONS"]


def is_experts(module: nn.Module) -> bool:
    if not all(flag in vars(module) for flag in _KNOWN_FLAGS):
        return False
    forward = stock_forward(type(module))
    return getattr(forward, "__globals__", {}).get("__name__") == INTERFACE and _dispatches(forward)


def stack_keys(module: Any) -> tuple[str, str]:
    return _KEYS[bool(module.has_gate)]


def stacks_of(module: nn.Module) -> list[Stack]:
    has_stacks = FROZEN_GATE in vars(module) or is_experts(module)
    return [Stack(module, key) for key in stack_keys(module)] if has_stacks else []


def functions_of(kind: type) -> Any:
    """transformers' table of implementations."""
    return stock_forward(kind).__globals__["ALL_EXPERTS_FUNCTIONS"]


def chosen_home(functions: Any, module: Any) -> str:
    """The Python module of the implementation that the config asks for."""
    function = functions.get(module.config._experts_implementation)
    return INTERFACE if function is None else getattr(function, "__module__", None) or ""


def foreign_choice(functions: Any, module: Any) -> str | None:
    """A function from outside transformers may do more, such as exchange tokens."""
    if chosen_home(functions, module).startswith("transformers."):
        return None
    return f"its experts_implementation is {module.config._experts_implementation!r}"


def why_not_served(module: nn.Module) -> str | None:
    """What keeps a module that has stacks from getting a forward of ours."""
    if not is_experts(module):
        return PATCHED
    decorator = stock_forward(type(module)).__globals__["use_experts_implementation"]
    for flag, default in decorator.__kwdefaults__.items():  # also those of later releases
        if flag not in _KNOWN_FLAGS and vars(module).get(flag, default) != default:
            return f"its {flag} is not something that our op has"
    if has_foreign_forward(module):
        return "its forward has been replaced on the instance"
    if not can_subclass(type(module)):
        return "a wrapper such as FSDP has replaced its class"
    return None


def gate_of(module: nn.Module) -> Formula | None:
    first = stacks_of(module)[0]
    if first.weight is None or first.weight.dim() != 3:  # it is parametrized, or flattened
        return None
    return recognise_gate(module, first.weight.shape[2 if module.is_transposed else 1])


def binder(kind: type) -> Callable[[Any, dict[str, Any]], Any]:
    """Gives a call's input, index and routing weights, or `None` if it has other arguments."""
    names = tuple(inspect.signature(stock_forward(kind)).parameters)[1:4]

    def bind(args: Any, kwargs: dict[str, Any]) -> Any:
        named = [kwargs[name] for name in names[len(args) :] if name in kwargs]
        return (*args, *named) if len(args) + len(named) == len(args) + len(kwargs) == 3 else None

    return bind


def run(module: Any, formula: Formula | None, call: Any, first: Operand, last: Operand) -> Tensor:
    """Without a `formula` that holds, the module's own gate runs between our GEMMs."""
    (input, index, routing_weights), (up, up_scale), (down, down_scale) = call, first, last
    up_bias = down_bias = None
    if module.has_bias:
        up_bias, down_bias = (getattr(module, f"{key}_bias") for key in stack_keys(module))
    if module.is_transposed:
        up, up_scale = up.mT, None if up_scale is None else up_scale.mT
        down, down_scale = down.mT, None if down_scale is None else down_scale.mT
    dtype = input.dtype
    for wide in (up, down, up_bias):
        if wide is not None and wide.dtype is not WEIGHT_DTYPE:
            if wide.dtype is not dtype and not _is_autocast(input):
                input = input.to(wide.dtype)  # as transformers' grouped_mm does
            break
    activation: Any
    if formula is not None and formula.holds(module):
        activation, gate, limit, up_offset = formula[:4]
    else:
        activation = module._apply_gate if module.has_gate else module.act_fn
        gate, limit, up_offset = "halves", None, 0.0
    output = experts(
        input,
        index,
        routing_weights,
        up,
        down,
        activation,
        gate_up_bias=up_bias,
        down_bias=down_bias,
        gate=gate,
        limit=limit,
        up_offset=up_offset,
        gate_up_scale=up_scale,
        down_scale=down_scale,
    )
    return output if output.dtype is dtype else output.to(dtype)


def _is_autocast(input: Tensor) -> bool:
    return not input.is_meta and torch.is_autocast_enabled(input.device.type)
