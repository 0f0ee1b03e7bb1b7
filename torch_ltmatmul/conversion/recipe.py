"""What a fused block does on each call: check that nothing has changed, then run its steps.

A recipe names modules by their paths and holds none of them, so it survives copies and pickling.
All of this runs under Dynamo too, and is written for the host's time.
"""

from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._classes import Method, Override, override_of, subclass
from .._libraries import accelerate_hook, is_hooked, is_offloaded, moves_input
from .._matching.blocks import OpName
from .._torch_private import has_global_hooks, is_intercepted
from ..activations import Activation
from ..functional import BlockScaling, gated_mlp, linear, linear_fp8, mlp, packed_gated_mlp
from .adapters import (
    SCALING,
    bypassing,
    can_take,
    device_of,
    needs_lora_block,
    run_block,
    safe_to_keep,
)
from .layers import operands

RECIPE = "_lt_recipe"  # in a block's __dict__

Modules = dict[str, Any]  # by path. A layer of an adapted op stands as its `Operands`


class Part(NamedTuple):
    """A module that the steps use. `kind` is the class that it must have, if they bypass it."""

    path: str
    parent: str
    key: str
    kind: type[nn.Module] | None
    attributes: tuple[tuple[str, object], ...]

    def __reduce__(self) -> tuple[Any, ...]:
        kind = self.kind and (override_of(self.kind) or self.kind)
        return _restored_part, (self.path, self.parent, self.key, kind, self.attributes)


def _restored_part(path: str, parent: str, key: str, kind: Any, attributes: Any) -> Part:
    return Part(
        path, parent, key, subclass(kind) if isinstance(kind, Override) else kind, attributes
    )


def _is_live(dropout: Any) -> bool:
    if dropout.training and dropout.p != 0:  # noqa: SIM103 - Dynamo cannot trace bool() here
        return True
    return False


def _is_idle(module: nn.Module) -> bool:
    """Whether `module` is a dropout that would only return its input, after some microseconds."""
    return type(module) is nn.Dropout and not (_is_live(module) or is_intercepted(module))


class Call(NamedTuple):
    """Calls a module as the stock method does."""

    path: str

    def run(self, modules: Modules, value: Any, input: Tensor) -> Any:
        module = modules[self.path]
        return value if _is_idle(module) else module(value)


class AddInput(NamedTuple):
    """Adds the method's argument, as its first operand or its second."""

    input_first: bool

    def run(self, modules: Modules, value: Any, input: Tensor) -> Any:
        return input + value if self.input_first else value + input


def _weight_and_bias(layer: tuple[Any, ...]) -> tuple[Any, ...]:
    return layer[:2]


class FusedOp(NamedTuple):
    """One of our ops in place of `layers`, which are in the order of its weights."""

    op: OpName
    layers: tuple[str, ...]
    activation: Activation
    fp8: BlockScaling | None
    gate_first: bool = True

    def run(self, modules: Modules, value: Any, input: Tensor, residual: Any = None) -> Tensor:
        op, layers, activation, fp8 = self.op, self.layers, self.activation, self.fp8
        read: Any = operands
        if isinstance(modules[layers[0]], tuple):
            found = [modules[path] for path in layers]
            if needs_lora_block(found):
                value = safe_to_keep(value, modules.get(""))
                return run_block(op, value, found, activation, residual, self.gate_first)
            read, fp8 = _weight_and_bias, found[0][SCALING]
        weight, bias = read(modules[layers[0]])
        if op == "linear":
            if fp8 is None:
                return linear(value, weight, bias, activation, residual=residual)
            return linear_fp8(value, weight, bias, activation, residual=residual, scaling=fp8)
        last, last_bias = read(modules[layers[-1]])
        if op == "mlp":
            return mlp(value, weight, bias, last, last_bias, activation, residual=residual, fp8=fp8)
        if op == "gated_mlp":
            up, up_bias = read(modules[layers[1]])
            return gated_mlp(
                value,
                weight,
                up,
                last,
                activation,
                residual=residual,
                gate_bias=bias,
                up_bias=up_bias,
                down_bias=last_bias,
                fp8=fp8,
            )
        return packed_gated_mlp(
            value,
            weight,
            last,
            activation,
            residual=residual,
            gate_up_bias=bias,
            down_bias=last_bias,
            gate_first=self.gate_first,
            fp8=fp8,
        )


class Fused:
    """What the pickles of version 0.1.0 hold for a `FusedOp`. They do not name the op."""

    def __new__(cls, layers: tuple[str, ...], activation: Activation, fp8: Any) -> Any:
        ops: tuple[OpName, ...] = "linear", "mlp", "gated_mlp"
        return FusedOp(ops[len(layers) - 1], layers, activation, fp8)


class Residual(NamedTuple):
    """`value + dropout(fused(value))`, in one op unless the dropout has something to do."""

    fused: FusedOp
    dropout: str | None

    def adds_in_op(self, modules: Modules) -> bool:
        return self.dropout is None or _is_idle(modules[self.dropout])

    def run(self, modules: Modules, value: Any, input: Tensor) -> Any:
        if self.dropout is None or _is_idle(modules[self.dropout]):
            return self.fused.run(modules, value, input, value)
        return modules[self.dropout](self.fused.run(modules, value, input)) + value


Step = Call | AddInput | FusedOp | Residual


class Recipe(NamedTuple):
    """A method as steps. It holds while the block has `attributes`, and `keys` if those are set.

    It `has_bare_power` if an activation takes a power, and no fused layer casts the result again.
    `adapted` are the layers of each op that had a LoRA adapter. Each call reads what they are now.
    """

    steps: tuple[Step, ...]
    parts: tuple[Part, ...]
    attributes: tuple[tuple[str, object], ...]
    keys: tuple[str, ...] | None
    has_bare_power: bool = False
    adapted: tuple[str, ...] = ()

    def fused(self) -> list[FusedOp]:
        steps = [step.fused if isinstance(step, Residual) else step for step in self.steps]
        return [step for step in steps if isinstance(step, FusedOp)]


def _contents(value: object) -> object:
    """Dynamo takes a partial that it meets twice for two objects."""
    return (value.func, value.args, value.keywords) if isinstance(value, partial) else value


def _change(module: nn.Module, attributes: tuple[tuple[str, object], ...]) -> str | None:
    for name, expected in attributes:
        value = module.__dict__.get(name)
        if value is not expected and _contents(value) != _contents(expected):
            return "has a live dropout" if name == "training" else "has a changed attribute"
    return None


def _unless_moved(modules: Modules, input: Any) -> Modules | tuple[str, str]:
    """Accelerate's hooks may be bypassed where each, called or not, would leave the data be."""
    device = device_of(modules[""], input)
    for path, module in modules.items():
        is_part = path and isinstance(module, nn.Module)
        if is_part and any(moves_input(inner, device) for inner in module.modules()):
            return path, "has a hook that moves its input"
    return modules


def _read_adapted(modules: Modules, paths: tuple[str, ...], input: Any) -> tuple[str, str] | None:
    if input is not None and not can_take(input):
        return "the input", "is not a plain tensor"
    device = device_of(modules[""], input)
    for path in paths:
        modules[path] = found = bypassing(modules[path], device)
        if isinstance(found, str):
            return path, found
    return None


def resolve(block: nn.Module, recipe: Recipe, input: Any = None) -> Modules | tuple[str, str]:
    """The recipe's modules by path, or else a path and what keeps the recipe from holding.

    Without an `input`, it answers for one on the device of the block's first parameter.
    """
    if has_global_hooks():
        return "every module", "has a global hook"
    if recipe.attributes and (change := _change(block, recipe.attributes)):
        return "the block", change
    if recipe.keys is not None and tuple(block._modules) != recipe.keys:
        return "the block", "has gained or lost a module"
    if recipe.has_bare_power and torch.is_autocast_enabled("cuda"):
        return "the block", "has a power, which autocast keeps in float32"
    modules: Modules = {"": block}
    is_dispatched = False
    holder, state = "", block.__dict__
    for path, parent, key, kind, attributes in recipe.parts:
        if parent != holder:  # most parts share one, and reading a module's attribute is slow
            holder, state = parent, modules[parent].__dict__
        module = state["_modules"].get(key)
        # A copied TransformerDecoderLayer hides its activation module behind F.relu.
        if module is None or key in state:
            return path, "is gone"
        if kind is not None:
            if type(module) is not kind:
                return path, "is wrapped, replaced or quantised"
            if is_intercepted(module):
                if is_offloaded(module):
                    return path, "has its weights offloaded"
                if is_hooked(module):
                    return path, "has a hook"
                is_dispatched = True
            if attributes and (change := _change(module, attributes)):
                return path, change
            if kind is nn.Dropout and _is_live(module):
                return path, "is a live dropout"
        modules[path] = module
    if recipe.adapted:
        if obstacle := _read_adapted(modules, recipe.adapted, input):
            return obstacle
        is_dispatched = is_dispatched or accelerate_hook(block) is not None
    return _unless_moved(modules, input) if is_dispatched else modules


def make_method(stock: type[nn.Module], name: str) -> Method:
    """The method that follows a block's recipe, and runs the stock one wherever it cannot."""
    traced = getattr(stock, name)

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        recipe = getattr(self, RECIPE, None)  # a slice of a Sequential has none
        current = getattr(stock, name)
        if recipe is None or current is not traced or len(args) + len(kwargs) != 1:
            return current(self, *args, **kwargs)
        input = args[0] if args else kwargs.get(parameter)
        modules = resolve(self, recipe, input)
        if not isinstance(input, Tensor) or isinstance(modules, tuple):  # FX passes a Proxy
            return current(self, *args, **kwargs)
        value = input
        for step in recipe.steps:
            value = step.run(modules, value, input)
        return value

    parameter = traced.__code__.co_varnames[1]
    # Dynamo limits the compilations of each code object, so classes must not share one.
    method.__code__ = method.__code__.replace(co_name=name)
    return wraps(traced)(method)
