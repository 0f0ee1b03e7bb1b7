"""Runs a function on small random tensors, where it can do nothing but arithmetic.

Its tensors, `self` and globals are stand-ins. They offer no way to change state, to stop a
gradient, to clamp, or to branch on a value, a size or a device. What is left is a smooth formula,
and two of those that agree at random points are the same, however they are spelled.
"""

import dis
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from inspect import getattr_static
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._matching.tracing import Doubt

DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "neg", "sqrt", "float", "to", "type_as"}
_WIDENED = {"pow", "square", "rsqrt", "reciprocal", "sum", "rms_norm"}  # by CUDA's autocast
_STRUCTURAL = {
    *("getitem", "unsqueeze", "cat", "concat", "stack", "chunk", "split", "unbind", "flatten"),
    *("view", "reshape", "contiguous", "repeat_interleave", "mean", "sum"),
}
_OFFERED = _ARITHMETIC | _WIDENED | _STRUCTURAL
_FUNCTIONS = {name: getattr(torch, name) for name in _OFFERED if callable(getattr(torch, name, 0))}
_FUNCTIONS_BY_ID = {id(each): name for name, each in _FUNCTIONS.items()}
_FUNCTIONS_BY_ID[id(F.rms_norm)] = "rms_norm"
_ESCAPES = ("IMPORT_", "STORE_GLOBAL", "DELETE_GLOBAL", "MAKE_FUNCTION", "YIELD_", "RETURN_GEN")
_CONSTANTS = (bool, int, float, str, type(None), torch.dtype)

# A probe is longer than this in each dimension, so that no literal bound can pass for "all".
LARGEST_LITERAL = 3


def is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(type(each) in _CONSTANTS for each in value)
    return type(value) in _CONSTANTS


def _refuse(*args: object) -> NoReturn:
    raise Doubt("it does more than arithmetic")


class _Size:
    """The length of a dimension. It can be computed with, and not compared."""

    def __init__(self, value: Any) -> None:
        self._lt_value = value

    __bool__ = __eq__ = _refuse

    def __floordiv__(self, other: int) -> "_Size":
        return _Size(self._lt_value // other) if other == 2 else _refuse()

    def __sub__(self, other: "_Size") -> "_Size":
        return _Size(self._lt_value - other._lt_value)

    def __neg__(self) -> "_Size":
        return _Size(-self._lt_value)


class _Tensor:
    def __init__(self, run: "Probe", value: Tensor) -> None:
        vars(self).update(_lt_run=run, _lt_value=value)

    __bool__ = __eq__ = __setattr__ = __iter__ = _refuse
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _refuse

    def __getattr__(self, name: str) -> Any:
        value = self._lt_value
        if name in ("shape", "size"):
            shape = tuple(map(_Size, value.shape))
            return shape if name == "shape" else lambda dim=slice(None): shape[dim]
        if name == "dtype":
            return value.dtype
        if name not in _OFFERED:
            _refuse()
        return partial(self._lt_run.apply, name, getattr(Tensor, name), self)


def _operator(name: str, is_reflected: bool) -> Callable[..., Any]:
    def apply(self: _Tensor, *others: object) -> Any:
        operands = (*others, self) if is_reflected else (self, *others)
        return self._lt_run.apply(name, getattr(operator, name), *operands)

    return apply


for _name in ("add", "sub", "mul", "truediv", "pow", "neg", "getitem"):
    setattr(_Tensor, f"__{_name}__", _operator(_name, False))
    setattr(_Tensor, f"__r{_name}__", _operator(_name, True))


class _Holder:
    """An object whose attributes a function answers for."""

    def __init__(self, get: Callable[[str], object]) -> None:
        object.__setattr__(self, "get", get)

    __bool__ = __eq__ = __setattr__ = __delattr__ = _refuse

    def __getattribute__(self, name: str) -> object:
        return object.__getattribute__(self, "get")(name)


@lru_cache(maxsize=1024)
def _is_contained(code: CodeType) -> bool:
    """A handler of exceptions could swallow a refusal."""
    if getattr(code, "co_exceptiontable", b"") or code.co_freevars:
        return False
    escapes = (*_ESCAPES, "SETUP_")
    return not any(each.opname.startswith(escapes) for each in dis.get_instructions(code))


class Probe:
    """One run, and what it showed beside its result.

    Attributes:
        numbers: the floats that it computed with.
        attributes: the entries of the module's `__dict__` that it read. `None` is also "absent".
        heeds_autocast: whether CUDA's autocast would have widened one of its steps.
    """

    def __init__(self) -> None:
        self.numbers: set[float] = set()
        self.attributes: dict[str, object] = {}
        self.heeds_autocast = False

    def _real(self, value: Any, name: str) -> Any:
        if type(value) in (_Tensor, _Size):
            is_narrow = type(value) is _Tensor and value._lt_value.element_size() == 2
            self.heeds_autocast |= is_narrow and name in _WIDENED
            return value._lt_value
        if isinstance(value, tuple | list):
            return tuple(self._real(each, name) for each in value)
        if type(value) is slice:
            return slice(*self._real((value.start, value.stop, value.step), name))
        if type(value) is int and name in _STRUCTURAL and abs(value) > LARGEST_LITERAL:
            _refuse()
        if type(value) is float:
            self.numbers.add(value)
        is_plain = value is ... or (is_constant(value) and type(value) is not str)
        return value if is_plain else _refuse()

    def _stand_in(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._stand_in, value))
        return _Tensor(self, value) if isinstance(value, Tensor) else value

    def apply(self, name: str, function: Any, /, *args: object, **kwargs: object) -> Any:
        if "out" in kwargs or "rounding_mode" in kwargs:
            _refuse()
        named = {key: self._real(value, name) for key, value in kwargs.items()}
        result = function(*self._real(args, name), **named)
        if isinstance(result, Tensor) and not result.is_floating_point():
            _refuse()
        return self._stand_in(result)

    def _outside(self, value: object) -> object:
        if is_constant(value):
            return value
        if name := _FUNCTIONS_BY_ID.get(id(value)):
            return partial(self.apply, name, value)
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch":
            return _Holder(lambda key: self._outside(vars(value)[key]))
        if isinstance(value, FunctionType):
            return partial(self._call, value)
        return _Holder(_refuse)

    def _call(self, function: FunctionType, /, *args: object, **kwargs: object) -> object:
        code, known = function.__code__, function.__globals__
        if not _is_contained(code):
            _refuse()
        scope = {name: self._outside(known[name]) for name in code.co_names if name in known}
        defaults = tuple(map(self._outside, function.__defaults__ or ()))
        return FunctionType(code, scope | {"__builtins__": {}}, None, defaults)(*args, **kwargs)

    def module(self, module: nn.Module, kind: type, tensors: dict[str, Tensor | None]) -> object:
        """Stands for `module` as an instance of `kind`, with `tensors` for its parameters."""

        def get(name: str) -> object:
            if name in tensors:
                return self._stand_in(tensors[name])
            if name in vars(module):
                self.attributes[name] = value = vars(module)[name]
                return value if is_constant(value) else _refuse()
            method = getattr_static(kind, name)
            self.attributes[name] = None
            return (
                partial(self._call, method, holder) if type(method) is FunctionType else _refuse()
            )

        holder = _Holder(get)
        return holder

    def run(self, function: Any, /, *args: object, **kwargs: object) -> Any:
        """The tensor or the tuple of them that `function` returns. Raises `Doubt`."""
        try:
            operands = [each if type(each) is _Holder else self._stand_in(each) for each in args]
            return self._real(self._call(function, *operands, **kwargs), "")
        except Exception as error:  # the stand-ins lack whatever a formula has no need of
            raise Doubt("it does more than arithmetic") from error


@contextmanager
def drawing() -> Iterator[Callable[..., Tensor]]:
    """Gives a function from sizes to a random tensor. The caller's own random state is spared."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        yield lambda *sizes: torch.randn(sizes, generator=generator, dtype=torch.float32)


def agrees(actual: object, expected: Tensor, *dtypes: torch.dtype) -> bool:
    """Whether each row is `expected`'s, but for a few roundings to the coarsest of `dtypes`."""
    if not isinstance(actual, Tensor) or actual.shape != expected.shape:
        return False
    unit = max(torch.finfo(each).eps for each in dtypes)
    error = (actual.double() - expected).norm(dim=-1)
    return actual.dtype in DTYPES and bool((error <= 4 * unit * expected.norm(dim=-1)).all())
