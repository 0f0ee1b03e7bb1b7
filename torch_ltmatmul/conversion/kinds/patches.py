"""Notices when code that was recognised has been patched since."""

import dis
from collections.abc import Callable, Iterator
from functools import lru_cache, partial, wraps
from inspect import getattr_static, unwrap
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

# Each entry is a way to look names up, a name, and what that gave.
Watch = tuple[tuple[Callable[[str], object], str, object], ...]

WATCH = "_lt_watch"  # an attribute of a method of ours


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of its lambdas and comprehensions."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def global_names(function: FunctionType) -> list[str]:
    loads = (each for each in instructions(function.__code__) if each.opname == "LOAD_GLOBAL")
    return list(dict.fromkeys(each.argval for each in loads))


def names_in(function: Any) -> tuple[str, ...]:
    """The attributes and globals that the body of `function` mentions."""
    body = unwrap(function)
    return body.__code__.co_names if isinstance(body, FunctionType) else ()


def writes_in_place(function: object) -> bool:
    """Whether the body of `function` has `x += y` or the like, `x[i] = y`, or `x.add_(y)`."""
    body = unwrap(function) if callable(function) else None
    return isinstance(body, FunctionType) and _writes_in_place(body.__code__)


def _is_text(instruction: dis.Instruction) -> bool:
    """A dictionary's key, which no tensor takes."""
    return instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)


@lru_cache(maxsize=1024)
def _writes_in_place(code: CodeType) -> bool:
    return any(name.endswith("_") and not name.endswith("__") for name in code.co_names) or any(
        each.opname.startswith(("INPLACE_", "STORE_SLICE"))
        or (each.opname == "STORE_SUBSCR" and not _is_text(before))
        or (each.opname == "BINARY_OP" and each.argrepr.endswith("="))
        for before, each in pairwise(instructions(code))
    )


def watch(function: FunctionType, kind: type | None = None) -> Watch:
    """The globals and the methods of `kind` that `function` uses, also through those."""
    found: dict[tuple[int, str], Any] = {}
    functions = [function]
    for each in functions:  # grows meanwhile
        scope = each.__globals__
        used: list[Any] = [(scope, scope.get, name) for name in global_names(each)]
        for name in each.__code__.co_names if kind else ():
            if isinstance(getattr_static(kind, name, None), FunctionType):
                is_own = getattr(kind, name).__module__ != "torch.nn.modules.module"
                used += [(kind, partial(getattr, kind), name)] * is_own
        for owner, get, name in used:
            value = get(name)
            if not isinstance(value, ModuleType) and (id(owner), name) not in found:
                found[id(owner), name] = get, name, value
                functions += [value] * isinstance(value, FunctionType)
    return tuple(found.values())


def is_unpatched(watched: Watch) -> bool:
    for get, name, value in watched:  # noqa: SIM110 - a generator would double the time
        if get(name) is not value:
            return False
    return True


def passing_for(stock: Any, method: Any) -> Any:
    """`method` with `stock`'s name and signature, which `generate` and the `Trainer` read."""
    # Dynamo limits the compilations of each code object, so classes must not share one.
    method.__code__ = method.__code__.replace(co_name=stock.__name__)
    return wraps(stock)(method)
