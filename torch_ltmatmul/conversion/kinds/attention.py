"""Gives a copy of a method other globals, in which the rotary function is ours.

The library's own globals stay as they are, so other instances of the class notice nothing. The
projections that the copy calls are siblings.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from inspect import getattr_static, getclosurevars
from types import CellType, FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from ..._classes import Method
from ..._torch_private import has_global_hooks, is_intercepted
from ...nn._siblings import as_siblings
from .patches import WATCH, Watch, global_names, instructions, is_unpatched, passing_for, watch
from .rotation import Rotation, recognise, rotate


class _Replacement(NamedTuple):
    """Stands for the global `stock`.

    With the `kernels` package, transformers wraps the function in a module. That may get a hook or
    another `forward`, or find the Hub's kernel in one of the `switches`.
    """

    stock: Any
    rotation: Rotation
    watched: Watch
    switches: tuple[ContextVar[Any], ...] | None

    def applies(self) -> bool:
        if self.switches is not None:
            if is_intercepted(self.stock) or has_global_hooks():
                return False
            for switch in self.switches:
                if switch.get(None):
                    return False
        return is_unpatched(self.watched)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = rotate(self.rotation, args, kwargs) if self.applies() else None
        return self.stock(*args, **kwargs) if result is None else result


def _replacement(value: object) -> _Replacement | None:
    function, switches = value, None
    watched: Watch = ()
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name"):
        forward = type(value).forward
        used = getclosurevars(forward)
        function = used.nonlocals.get("func")
        switches = tuple(each for each in used.globals.values() if isinstance(each, ContextVar))
        watched = ((partial(getattr, type(value)), "forward", forward),)
    if not isinstance(function, FunctionType) or (rotation := recognise(function)) is None:
        return None
    return _Replacement(value, rotation, watched + watch(function), switches)


def _layers(method: object) -> list[FunctionType]:
    """A method's decorators and then its body, if each holds the next in its closure."""
    if not isinstance(method, FunctionType):
        return []
    inner = vars(method).get("__wrapped__")
    if inner is None:
        return [method]
    rest = _layers(inner) if any(_holds(cell, inner) for cell in method.__closure__ or ()) else []
    return [method, *rest] if rest else []


def _holds(cell: CellType, value: object) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False


def _copy(function: FunctionType, scope: dict[str, Any], closure: Any) -> FunctionType:
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _replacements(body: FunctionType) -> dict[str, _Replacement]:
    # Reading the instructions of every method of a model would take a second.
    if not any(_replacement(body.__globals__.get(name)) for name in body.__code__.co_names):
        return {}
    found = {name: _replacement(body.__globals__.get(name)) for name in global_names(body)}
    replacements = {name: each for name, each in found.items() if each is not None}
    writes = ("STORE_GLOBAL", "DELETE_GLOBAL")  # which would go to the copy
    if "globals" in found or any(each.opname in writes for each in instructions(body.__code__)):
        return {}
    return replacements


class Rebound:
    """The copy of a method. It follows the globals that the method uses when they are patched."""

    def __init__(self, method: FunctionType) -> None:
        self.layers = _layers(method)
        self.replacements = _replacements(self.layers[-1]) if self.layers else {}
        self.watched: Watch = ()
        self.copy: Callable[..., Any] = method
        if self.replacements:
            self.refresh()

    def current(self) -> dict[str, _Replacement]:
        scope = self.layers[-1].__globals__ if self.layers else {}
        return {k: each for k, each in self.replacements.items() if scope.get(k) is each.stock}

    def refresh(self) -> None:
        *decorators, inner = self.layers
        scope = inner.__globals__
        watched = tuple((scope.get, name, scope.get(name)) for name in global_names(inner))
        copy = _copy(inner, scope | self.current(), inner.__closure__)
        for outer in reversed(decorators):
            cells = (CellType(copy) if _holds(c, inner) else c for c in outer.__closure__ or ())
            inner, copy = outer, _copy(outer, outer.__globals__, tuple(cells))
        self.copy, self.watched = copy, watched


def _own_methods(kind: type) -> Iterator[str]:
    yield "forward"
    for base in kind.__mro__:
        if not base.__module__.startswith(("torch.", "builtins")):
            yield from (name for name in vars(base) if not name.endswith("__"))


def rotating_method(kind: type) -> str | None:
    """The method of `kind` that calls a rotary function. `forward` is tried first."""
    for name in dict.fromkeys(_own_methods(kind)):
        layers = _layers(getattr_static(kind, name))
        if layers and _replacements(layers[-1]):
            return name
    return None


def is_rotating(method: Any) -> bool:
    """Whether this method of ours would reach our op now."""
    replacements = method._lt_rebound.current().values()
    return is_unpatched(getattr(method, WATCH)) and any(each.applies() for each in replacements)


def make_method(stock: type[nn.Module], name: str) -> Method:
    """Inductor fuses the stock code with its neighbours, so that is what a compiler gets."""
    recognised = getattr(stock, name)
    rebound = Rebound(recognised)

    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        current = getattr(stock, name)
        if is_compiling() or current is not recognised:
            return current(self, *args, **kwargs)
        if not is_unpatched(rebound.watched):
            rebound.refresh()
        return as_siblings(rebound.copy, self, *args, **kwargs)

    watched = ((partial(getattr, stock), name, recognised),)
    vars(passing_for(recognised, method)).update({WATCH: watched, "_lt_rebound": rebound})
    return method
