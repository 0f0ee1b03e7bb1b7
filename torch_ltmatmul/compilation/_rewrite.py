"""Rewrites the linear layers and MLPs of a Dynamo graph to our ops, before autograd is traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from .._activation_graph import match_activation, only_user, operation
from .._library import ops
from ..functional import _traced
from ._graph_nodes import (
    arguments,
    can_merge,
    erase_unused_sizes,
    inline_constant_floats,
    is_inactive_dropout,
    is_served,
    is_view,
    reshaped_in_place,
    same_sizes,
    value,
)

_LINEAR = ops.lt_linear.default


class _Layer(NamedTuple):
    """The arguments of an `lt_linear` node that the rewrite has made."""

    input: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    activation: str


class _Rewrite:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._linears: set[fx.Node] = set()
        self._reshaped = reshaped_in_place(graph)

    def run(self) -> None:
        for node in list(self._graph.nodes):
            self._take_linear(node)
        inline_constant_floats(self._graph)
        self._for_each_linear(self._absorb_views)
        erase_unused_sizes(self._graph)
        for step in (self._fuse_block, self._fuse_activation, self._pad):
            self._for_each_linear(step)

    def _for_each_linear(self, step: Callable[[fx.Node], None]) -> None:
        for node in sorted(self._linears):
            if node in self._linears:  # an earlier one may have absorbed it
                step(node)

    def _are_served(self, *nodes: object) -> bool:
        return all(is_served(node) and id(value(node)) not in self._reshaped for node in nodes)

    def _layer(self, node: fx.Node) -> _Layer:
        args: Any = node.args
        return _Layer(*args)

    def _replace(self, nodes: list[fx.Node], target: Any, *args: Any) -> None:
        """Puts one call in the place of the last node, and erases all of them."""
        last = max(nodes)
        with self._graph.inserting_before(last):
            call = self._graph.call_function(target, args)
        self._hand_over(nodes, call)
        if target is _LINEAR:
            self._linears.add(call)

    def _hand_over(self, nodes: list[fx.Node], result: fx.Node) -> None:
        max(nodes).replace_all_uses_with(result, propagate_meta=True)
        for node in sorted(nodes, reverse=True):
            self._linears.discard(node)
            self._graph.erase_node(node)

    def _take_linear(self, node: fx.Node) -> None:
        """`F.linear`, or `addmm` with a vector, whose weight is the transpose of ours."""
        is_addmm = node.target is torch.addmm
        if is_addmm:
            bias, input, weight = arguments(node, "input", "mat1", "mat2") or [None] * 3
        elif node.target is F.linear:
            input, weight, bias = arguments(node, "input", "weight", "bias") or [None] * 3
        else:
            return
        if not self._are_served(node, input, weight) or value(weight).dim() != 2:
            return
        out = value(node)
        if bias is not None and not (
            self._are_served(bias)
            and same_sizes(value(bias).shape, out.shape[-1:])
            # Outside autocast, a strided input takes a bias of any dtype, and the sum is promoted.
            and (value(bias).dtype == value(input).dtype or out.element_size() == 2)
        ):
            return
        if is_addmm:
            stored = value(weight)
            with self._graph.inserting_before(node):
                weight = self._graph.call_function(torch.t, (weight,))
            with stored.fake_mode:
                weight.meta["example_value"] = stored.t()
        self._replace([node], _LINEAR, input, weight, bias, "none")

    def _absorb_views(self, node: fx.Node) -> None:
        """The views to a matrix and back that surround the `addmm` of GPT-2's `Conv1D`."""
        layer, after = self._layer(node), only_user(node)
        before = layer.input
        if not (after and is_view(after) and is_view(before) and only_user(before)):
            return
        source: Any = before.args[0]
        if not self._are_served(source, after) or after.args[0] is not node or before in layer[1:]:
            return
        given, flat, out = value(source), value(before), value(after)
        if (
            (given.dtype, out.dtype) == (flat.dtype, value(node).dtype)  # `view` takes a dtype too
            and same_sizes(given.shape[-1:], flat.shape[-1:])
            and same_sizes(out.shape, (*given.shape[:-1], value(node).shape[-1]))
            and can_merge([before, node, after])
        ):
            self._replace([before, node, after], _LINEAR, source, *layer[1:])

    def _next_layer(self, hidden: fx.Node) -> list[fx.Node]:
        """The nodes from `hidden` to a linear that alone reads it; empty if there is none."""
        user = only_user(hidden)
        if user is not None and is_inactive_dropout(user):
            rest = self._next_layer(user)
            return rest and [user, *rest]
        if user is None or user not in self._linears or hidden in self._layer(user)[1:]:
            return []
        return [user]

    def _up_layer(self, gate: fx.Node, activated: fx.Node) -> tuple[fx.Node, fx.Node] | None:
        """The linear beside `gate` whose output multiplies its activation, and that product."""
        product = only_user(activated)
        if product is None or operation(product) not in ("mul", "mul_") or product.kwargs:
            return None
        up = next((arg for arg in product.all_input_nodes if arg is not activated), None)
        if up is None or up not in self._linears or not only_user(up):
            return None
        twins = self._layer(up).input is self._layer(gate).input
        return (up, product) if twins and same_sizes(value(up).shape, value(gate).shape) else None

    def _fuse_block(self, node: fx.Node) -> None:
        match = match_activation(node)
        if match is None:
            return
        gated = self._up_layer(node, match.result)
        tail = self._next_layer(gated[1] if gated else match.result)
        nodes = [node, *match.inner, match.result, *(gated or ()), *tail]
        if not tail or not can_merge(nodes):
            return
        first, last, activation = self._layer(node), self._layer(tail[-1]), match.activation
        if gated:
            up = self._layer(gated[0])
            weights, biases = zip(*(layer[1:3] for layer in (first, up, last)), strict=True)
            args = first.input, *weights, activation, None, *biases
            self._replace(nodes, ops.lt_gated_mlp.default, *args)
        else:
            self._replace(nodes, ops.lt_mlp.default, *first[:3], *last[1:3], activation)

    def _fuse_activation(self, node: fx.Node) -> None:
        match = match_activation(node)
        # Under autocast, the `pow` of a spelled-out GELU makes its result float32.
        if match and is_served(match.result) and value(match.result).dtype == value(node).dtype:
            nodes = [node, *match.inner, match.result]
            if can_merge(nodes):
                self._replace(nodes, _LINEAR, *self._layer(node)[:3], match.activation)

    def _pad(self, node: fx.Node) -> None:
        layer, out = self._layer(node), value(node)
        input, weight, bias = map(value, layer[:3])
        trains = input.requires_grad and out.requires_grad
        if not isinstance(weight.shape[0], int) or not _traced.gains_from_padding(
            input, weight, bias, is_16_bit=out.element_size() == 2, trains=trains
        ):
            return
        tracer = fx.proxy.GraphAppendingTracer(self._graph)
        proxies: Any = [operand and fx.Proxy(operand, tracer) for operand in layer[:3]]
        with self._graph.inserting_before(node):
            padded: Any = _traced.padded_linear(
                proxies[0], proxies[1], proxies[2], layer.activation, weight.shape[0]
            )
        padded.node.meta = {}
        self._hand_over([node], padded.node)


def rewrite(graph: fx.Graph) -> None:
    """Changes `graph` in place. What is in doubt stays as it is."""
    _Rewrite(graph).run()
