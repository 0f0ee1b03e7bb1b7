"""Finds out what transformers' experts compute between their two GEMMs."""

import math
import operator
from contextlib import suppress
from typing import Any, NamedTuple

from torch import fx, nn

from .._activation_table import Activation
from .._torch_private import has_global_hooks, is_intercepted
from .activations import match_activation
from .halves import Halves, Packed
from .nodes import arguments, only_user, operation
from .tracing import Doubt, Trace, is_plainly_called, trace

_METHOD = "_apply_gate"


class Part(NamedTuple):
    """A module that a gate's code has read or called. The experts themselves have no `path`."""

    path: tuple[str, ...]
    kind: type | None
    attributes: tuple[tuple[str, object], ...]


class Formula(NamedTuple):
    """The arguments of `experts` that stand for `method`, while its `parts` stay as they are."""

    activation: Activation
    gate: Any
    limit: float | None = None
    up_offset: float = 0.0
    method: Any = None
    parts: tuple[Part, ...] = ()

    def holds(self, experts: nn.Module) -> bool:
        if has_global_hooks() or getattr(type(experts), _METHOD) is not self.method:
            return False
        for path, kind, attributes in self.parts:
            module: Any = experts
            for key in path:
                module = getattr(module, key, None)
            is_same = type(module) is kind
            if path and (not is_same or is_intercepted(module)):
                return False
            for name, expected in attributes:
                value = module.__dict__.get(name)
                if value is not expected and value != expected:
                    return False
        return True


def _interleaved(source: fx.Node) -> Halves | None:
    taken = {
        start or 0: node
        for node in source.users
        for start in (None, 0, 1)
        if operation(node) == "getitem" and node.args[1] == (..., slice(start, None, 2))
    }
    return Halves(taken[0], taken[1], set(taken.values())) if len(taken) == 2 else None


def _clamped(node: fx.Node) -> tuple[fx.Node, Any, Any]:
    """`node` after its clamp, with the bounds."""
    user = only_user(node)
    if user is not None and operation(user) == "clamp":
        source, low, high = arguments(user, "input", "min", "max")
        if source is node and isinstance(high, int | float) and high > 0:
            return user, low, high
    return node, None, None


def _shifted(node: fx.Node) -> tuple[fx.Node, float]:
    user = only_user(node)
    if user is not None and operation(user) == "add" and not user.kwargs:
        for number in user.args:
            if isinstance(number, int | float):
                return user, float(number)
    return node, 0.0


def _gated(graph: fx.Graph, width: int) -> Formula | None:
    source, *body, output = graph.nodes
    packed = Packed(source, width, 2, operator.eq).halves()
    halves = packed or _interleaved(source)
    if halves is None:
        return None
    (gate, floor, limit), (up, low, high) = _clamped(halves.first), _clamped(halves.second)
    factor, offset = _shifted(up)
    match, hidden = match_activation(gate), output.args[0]
    if match is None or (floor, low, high) != (None, limit and -limit, limit):
        return None
    is_product = operation(hidden) == "mul" and {*hidden.args} == {match.nodes[-1], factor}
    if not is_product or {*body} != {*halves.nodes, gate, up, factor, *match.nodes, hidden}:
        return None
    limit = None if limit in (None, math.inf) else float(limit)
    return Formula(match.activation, "halves" if packed else "interleaved", limit, offset)


def _ungated(graph: fx.Graph) -> Formula | None:
    source, *body, output = graph.nodes
    match = match_activation(source)
    is_all = match is not None and match.nodes == body and output.args == (body[-1],)
    return Formula(match.activation, "none") if match and is_all else None


def _parts(experts: nn.Module, root: tuple[str, ...], traced: Trace) -> list[Part]:
    parts = []
    for name in dict.fromkeys(["", *traced.opened]):
        path = (*root, *filter(None, name.split(".")))
        kind = type(experts.get_submodule(".".join(path))) if path else None
        parts.append(Part(path, kind, tuple(traced.attributes.get(name, {}).items())))
    return parts


def recognise_gate(experts: Any, width: int) -> Formula | None:
    """The formula of experts whose first GEMM has `width` outputs, if our kernels have it."""
    root = () if experts.has_gate else ("act_fn",)
    module, method = (experts._modules.get("act_fn"), "forward") if root else (experts, _METHOD)
    if module is None or not is_plainly_called(module):
        return None
    with suppress(Doubt):
        traced = trace(module, method, opens=lambda child, path: is_plainly_called(child))
        if found := _ungated(traced.graph) if root else _gated(traced.graph, width):
            parts = Part((), None, ((_METHOD, None),)), *_parts(experts, root, traced)
            return found._replace(method=getattr(type(experts), _METHOD), parts=parts)
    return None
