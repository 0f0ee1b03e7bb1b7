"""Records what a method computes as an FX graph, without letting it touch anything.

`fx.symbolic_trace` runs the method on the real module, takes one side of each branch, and patches
`nn.Module` for all threads meanwhile. Here only code without branches runs, and its `self`, globals
and closure are stand-ins. So the graph is all that the method does, or there is no graph. On
request a branch on an attribute runs too, and the graph then depends on that attribute.
"""

import dis
import math
import operator
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from inspect import CO_VARARGS, CO_VARKEYWORDS, getattr_static
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch.nn.functional as F
from torch import fx, nn

from .._classes import stock_class
from .nodes import is_known

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ESCAPES = ("IMPORT_", "MAKE_FUNCTION", "RETURN_GENERATOR", "YIELD_", "STORE_GLOBAL", "STORE_DEREF")
_FILLERS = ("TO_BOOL", "EXTENDED_ARG")
_CONSTANTS = (bool, int, float, str, type(None), type(...))
_ABSENT = object()
_OPERATORS = ("add", "mul", "truediv", "floordiv", "pow")


class Doubt(Exception):
    """Says why a method is left alone."""


class Trace(NamedTuple):
    """A graph whose modules are named by their paths, and the attributes that it depends on.

    Those are entries of the modules' `__dict__`. `None` also stands for one that must stay absent.
    """

    graph: fx.Graph
    opened: list[str]
    attributes: dict[str, dict[str, object]]


def _tests_a_flag(code: CodeType, before: list[dis.Instruction], jump: dis.Instruction) -> bool:
    """Whether `jump` belongs to an `if self.name`, whose outcome a recipe can check."""
    if jump.opname == "JUMP_FORWARD":
        return True
    owner, read = [each for each in before if each.opname not in _FILLERS][-2:]
    reads_self = owner.opname.startswith("LOAD_FAST") and owner.argval == code.co_varnames[0]
    is_test = jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("IF_TRUE", "IF_FALSE"))
    return is_test and jump.argval > jump.offset and reads_self and read.opname == "LOAD_ATTR"


@lru_cache(maxsize=4096)
def _is_straight(code: CodeType, follows_flags: bool) -> bool:
    instructions = list(dis.get_instructions(code))
    for index, each in enumerate(instructions):
        if each.opname.startswith(_ESCAPES):
            return False
        if each.opcode in _JUMPS and not (
            follows_flags and _tests_a_flag(code, instructions[:index], each)
        ):
            return False
    return not getattr(code, "co_exceptiontable", b"")


def takes_one_argument(method: object) -> bool:
    if not isinstance(method, FunctionType):
        return False
    code = method.__code__
    is_open = code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
    return code.co_argcount == 2 and not code.co_kwonlyargcount and not is_open


def is_plainly_called(module: nn.Module) -> bool:
    return type(module).__call__ is nn.Module.__call__


def is_sequential(kind: type) -> bool:
    shared = ("forward", "__iter__")
    return all(getattr(kind, name, None) is getattr(nn.Sequential, name) for name in shared)


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _refuse(reason: str) -> NoReturn:
    raise Doubt(reason)


class _Unknown:
    """Stands for something whose value is not known, so nothing may depend on that."""

    __slots__ = ()

    def __bool__(self) -> bool:
        raise Doubt("it tests a value")

    def __eq__(self, other: object) -> bool:
        raise Doubt("it compares values")


class _Training(_Unknown):
    """The `training` flag of the module at `path`, which only `F.dropout` may take."""

    def __init__(self, path: str) -> None:
        self.path = path


class _StandIn(_Unknown):
    """An object whose attributes and calls are answered by two functions."""

    def __init__(self, get: Callable[[str], object], call: Callable[..., object]) -> None:
        object.__setattr__(self, "answers", (get, call))

    def __getattribute__(self, name: str) -> object:
        return object.__getattribute__(self, "answers")[0](name)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return object.__getattribute__(self, "answers")[1](*args, **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        _refuse(f"it sets {name}")


def _opaque(name: str, call: Callable[..., object] | None = None) -> _StandIn:
    """Something that can be called at most."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        _refuse(f"it uses {name}")

    return _StandIn(refuse, call or refuse)


class _Value(_Unknown):
    """A tensor. Unlike `fx.Proxy` it tells `x *= y` from `x = x * y`."""

    __slots__ = ("_lt_node",)

    def __init__(self, node: fx.Node) -> None:
        self._lt_node = node

    def __getitem__(self, index: object) -> "_Value":
        return _record(self._lt_node.graph, "call_function", operator.getitem, self, index)

    def __iter__(self) -> Iterator["_Value"]:
        """As a pair. The only use of an item that is ever recognised is as a half of a split."""
        return iter((self[0], self[1]))

    def __getattr__(self, name: str) -> object:
        graph = self._lt_node.graph
        if name == "shape":
            return _record(graph, "call_method", "size", self)
        return _opaque(f"a tensor's {name}", partial(_record, graph, "call_method", name, self))


def _record(graph: fx.Graph, op: str, target: Any, /, *args: object, **kwargs: object) -> _Value:
    def operand(value: Any) -> Any:
        if type(value) is _Value:
            return value._lt_node
        if type(value) in (tuple, list):
            return type(value)(map(operand, value))
        if type(value) is slice:
            return slice(*map(operand, (value.start, value.stop, value.step)))
        return value if type(value) in _CONSTANTS else _refuse("it passes on more than tensors")

    named = {name: operand(value) for name, value in kwargs.items()}
    return _Value(graph.create_node(op, target, tuple(map(operand, args)), named))


def _operator(name: str, reflected: bool = False) -> Callable[[_Value, object], _Value]:
    def apply(self: _Value, other: object) -> _Value:
        operands = (other, self) if reflected else (self, other)
        return _record(self._lt_node.graph, "call_function", getattr(operator, name), *operands)

    return apply


for _name in _OPERATORS:
    setattr(_Value, f"__{_name}__", _operator(_name))
    setattr(_Value, f"__r{_name}__", _operator(_name, reflected=True))
    setattr(_Value, f"__i{_name}__", _operator(f"i{_name}"))


class _Tracer:
    def __init__(
        self, opens: Callable[[nn.Module, str], bool], follows_flags: bool = False
    ) -> None:
        self.opens, self.follows_flags = opens, follows_flags
        self.trace = Trace(fx.Graph(), [], {})

    def depend(self, path: str, name: str, value: object) -> None:
        self.trace.attributes.setdefault(path, {})[name] = value

    def dropout(
        self, input: object, p: object = 0.5, training: object = True, inplace: object = False
    ) -> object:
        """`F.dropout` at rest returns its input, so the graph holds for as long as it rests."""
        if p == 0 or training is False:
            return input
        if type(training) is not _Training:
            _refuse("its dropout is always live")
        self.depend(training.path, "training", False)
        return input

    def outside(self, value: object, name: str) -> object:
        """The stand-in for a global, or for anything else that is not a module of the model."""
        if type(value) in _CONSTANTS:
            return value
        if value is F.dropout:
            return _opaque(name, self.dropout)
        if is_known(value):
            return _opaque(name, partial(_record, self.trace.graph, "call_function", value))
        if isinstance(value, ModuleType):
            members = vars(value)  # not getattr, which imports on demand in some packages
            return _StandIn(lambda key: self.outside(members[key], key), _opaque(name))
        if type(value) is partial and not value.args:
            keywords = {key: self.outside(each, key) for key, each in value.keywords.items()}
            function: Any = self.outside(value.func, name)
            return _opaque(name, lambda *args, **kwargs: function(*args, **keywords | kwargs))
        if isinstance(value, FunctionType):
            return _opaque(name, partial(self.run, value))
        return _opaque(name, math.sqrt if value is math.sqrt else None)

    def run(self, function: FunctionType, /, *args: object, **kwargs: object) -> object:
        code = function.__code__
        if not _is_straight(code, self.follows_flags):
            _refuse(f"{function.__name__} has a branch, a loop or a context")
        scope: dict[str, object] = {"__builtins__": {}}
        for name in code.co_names:  # these include the names of attributes, which does no harm
            scope[name] = self.outside(function.__globals__.get(name, object()), name)
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        closure = tuple(CellType(self.outside(cell.cell_contents, name)) for name, cell in cells)
        defaults = tuple(self.outside(each, "a default") for each in function.__defaults__ or ())
        return FunctionType(code, scope, None, defaults, closure)(*args, **kwargs)

    def module(self, module: nn.Module, path: str) -> _StandIn:
        def call(*args: object, **kwargs: object) -> object:
            if not self.opens(module, path):
                return _record(self.trace.graph, "call_module", path, *args, **kwargs)
            self.trace.opened.append(path)
            return self.method(module, path, "forward", *args, **kwargs)

        return _StandIn(partial(self.attribute, module, path), call)

    def method(self, module: nn.Module, path: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
        kind = stock_class(module)
        if kind.__getattr__ is not nn.Module.__getattr__:
            _refuse(f"{kind.__name__} looks up attributes in its own way")
        if name == "forward" and is_sequential(kind) and not path:
            (value,) = args
            for key in module._modules:
                value = self.attribute(module, path, key)(value)
            return value
        function = getattr_static(kind, name)
        if not isinstance(function, FunctionType):
            _refuse(f"{name} is not a plain method")
        return self.run(function, self.module(module, path), *args, **kwargs)

    def attribute(self, module: nn.Module, path: str, name: str) -> Any:
        if path and path not in self.trace.opened:
            _refuse(f"it reads {joined(path, name)}")
        value = getattr_static(module, name, _ABSENT)  # what this finds hides a child
        if value is _ABSENT and (child := module._modules.get(name)) is not None:
            return self.module(child, joined(path, name))
        if name not in vars(module) and isinstance(value, FunctionType):
            self.depend(path, name, None)
            return _opaque(name, partial(self.method, module, path, name))
        is_own = name in vars(module) and vars(module)[name] is value
        if not is_own or not (callable(value) or type(value) in _CONSTANTS):
            _refuse(f"it reads {joined(path, name)}")
        if value is None and self.follows_flags:  # a module in its place would go unnoticed
            _refuse(f"it reads {joined(path, name)}")
        if name == "training":
            return _Training(path)
        self.depend(path, name, value)
        if isinstance(value, MethodType) and value.__self__ is module:
            function: Any = self.outside(value.__func__, name)
            owner = self.module(module, path)
            return _opaque(name, lambda *args, **kwargs: function(owner, *args, **kwargs))
        return self.outside(value, name)

    def result(self, function: Any, name: str) -> Trace:
        try:
            result = function(_Value(self.trace.graph.placeholder("x")))
        except Doubt:
            raise
        except Exception as error:  # the stand-ins lack whatever a chain of layers has no need of
            raise Doubt(f"{name} does more than call layers and activations") from error
        if type(result) is not _Value:
            _refuse(f"{name} does not return one tensor")
        self.trace.graph.output(result._lt_node)
        return self.trace


def trace_function(function: object) -> Trace:
    """Traces `function(x)`, or raises `Doubt`."""
    tracer = _Tracer(lambda module, path: False)
    return tracer.result(tracer.outside(function, "it"), "it")


def trace(
    module: nn.Module,
    method: str,
    *,
    opens: Callable[[nn.Module, str], bool] = lambda module, path: False,
    follows_flags: bool = False,
) -> Trace:
    """Traces `module.method(x)`, as it was before any conversion, or raises `Doubt`.

    Args:
        opens: True for the submodules whose forward is traced too, instead of being one node.
        follows_flags: whether an `if self.name` is followed, as the attribute now has it.
    """
    if not takes_one_argument(getattr_static(stock_class(module), method, None)):
        _refuse(f"{method} does not take exactly one argument")
    tracer = _Tracer(opens, follows_flags)
    return tracer.result(partial(tracer.method, module, "", method), method)
