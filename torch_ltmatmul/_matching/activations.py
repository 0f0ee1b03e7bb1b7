"""Finds the activations of `FORMULAS` in a graph, however they are spelled.

Each node is expanded to a sum of terms, each a coefficient times some factors. A factor is `x`, or
a function of a polynomial in `x`. Equal expansions compute the same for every `x`.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import fx

from .._activation_table import FORMULAS, Activation
from .nodes import POINTWISE, operation

# Published code writes sqrt(2 / pi) and sqrt(2) to as few as nine digits.
_CONSTANT_TOLERANCE = 1e-8
_MOST_FACTORS = 3


class Match(NamedTuple):
    """The last of `nodes` is `activation` of the source. The others lie between the two."""

    activation: Activation
    nodes: list[fx.Node]


_Factor = tuple[str, tuple[Any, ...]]  # a function's name, and the sorted terms of its argument
_Sum = dict[tuple[_Factor, ...], float]

_X: _Factor = ("x", ())


def _terms(a: _Sum) -> tuple[Any, ...]:
    return tuple(sorted(a.items()))


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return math.isclose(a, b, rel_tol=_CONSTANT_TOLERANCE) if isinstance(a, float) else a == b


def _add(a: _Sum, b: _Sum) -> _Sum:
    # A term that cancels stays, with a coefficient of zero: it may have cost digits or overflowed.
    return {term: a.get(term, 0.0) + b.get(term, 0.0) for term in a | b}


def _mul(a: _Sum, b: _Sum) -> _Sum | None:
    total: _Sum = {}
    for factors, left in a.items():
        for others, right in b.items():
            total = _add(total, {tuple(sorted(factors + others)): left * right})
    return total if max(map(len, total)) <= _MOST_FACTORS else None


def _constant(a: _Sum) -> float | None:
    return a.get(()) if len(a) == 1 else None


def _div(a: _Sum, b: _Sum) -> _Sum | None:
    divisor = _constant(b)
    return _mul(a, {(): 1 / divisor}) if divisor else None


def _pow(a: _Sum, b: _Sum) -> _Sum | None:
    exponent = _constant(b)
    if exponent is None or exponent not in range(1, _MOST_FACTORS + 1):
        return None
    if exponent == 1:
        return a
    lower = _pow(a, {(): exponent - 1})
    return lower and _mul(lower, a)


_ARITHMETIC: dict[str, Callable[[_Sum, _Sum], _Sum | None]] = {
    "add": _add,
    "mul": _mul,
    "div": _div,
    "pow": _pow,
}


def _expand(node: fx.Node, known: dict[fx.Node, _Sum]) -> _Sum | None:
    """What `node` computes. An operand that it overwrites is dropped from `known`."""
    spelling = operation(node) or ""
    name, in_place = spelling.removesuffix("_"), spelling.endswith("_")
    args, options = list(node.args), dict(node.kwargs)
    if node.target in (F.relu, F.silu):
        in_place = (args.pop() if len(args) == 2 else options.pop("inplace", False)) is not False
    if name == "square":
        name, args = "pow", [*args, 2]
    form = options.pop("approximate", "none") if name == "gelu" else ""
    operands: list[_Sum] = []
    for arg in args:
        if isinstance(arg, fx.Node) and arg in known:
            operands.append(known[arg])
        elif isinstance(arg, int | float):
            operands.append({(): float(arg)})
        else:
            return None
    if options or name not in POINTWISE or len(operands) != (2 if name in _ARITHMETIC else 1):
        return None
    if in_place and isinstance(args[0], fx.Node):
        del known[args[0]]
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*operands)
    is_polynomial = all(factor == _X for term in operands[0] for factor in term)
    return {((f"{name} {form}", _terms(operands[0])),): 1.0} if is_polynomial else None


def _expansions(source: fx.Node) -> Iterator[tuple[tuple[Any, ...], list[fx.Node]]]:
    """Each function of `source` that all its uses flow into, with the nodes up to that one."""
    known: dict[fx.Node, _Sum] = {source: {(_X,): 1.0}}
    nodes: list[fx.Node] = []
    waiting = set(source.users)
    while waiting:
        node = min(waiting)  # nodes compare by their place in the graph
        waiting.remove(node)
        value = _expand(node, known)
        if value is None:
            return
        known[node] = value
        nodes.append(node)
        if not waiting:
            yield _terms(value), nodes.copy()
        waiting.update(node.users)


@cache
def _traced_formulas() -> list[tuple[Activation, tuple[Any, ...], list[fx.Node]]]:
    """Each formula's activation, expansion and nodes."""
    found = []
    for name, formulas in FORMULAS.items():
        for formula in formulas:
            graph = fx.Graph()
            x: Any = fx.Proxy(graph.placeholder("x"), fx.proxy.GraphAppendingTracer(graph))
            result: Any = formula(x)
            found += [(name, *each) for each in _expansions(x.node) if each[1][-1] is result.node]
    return found


def is_formula_constant(number: object) -> bool:
    """Whether it is a float of some formula, or pi, from which GELU's is often worked out."""
    args = (arg for *_, nodes in _traced_formulas() for node in nodes for arg in node.args)
    return number in (math.pi, *(arg for arg in args if isinstance(arg, float)))


def match_activation(source: fx.Node) -> Match | None:
    """The longest activation of `source`, if nothing else uses `source` or an inner value.

    Of `clip(gelu(x))` the match ends before the clip. Calls of modules are not looked into.
    """
    match = None
    for value, nodes in _expansions(source):
        for name, expansion, _ in _traced_formulas():
            if _same(value, expansion):
                match = Match(name, nodes)
    return match
