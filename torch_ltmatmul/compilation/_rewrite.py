"""Rewrites the linear layers and MLPs of a Dynamo graph to our ops, before autograd is traced."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from .._library import ops
from .._matching.blocks import BlockMatcher, Fusion
from .._matching.nodes import arguments, only_user
from .._ops import OPS
from ..functional import _traced
from ._graph_nodes import (
    can_merge,
    erase_idle_dropouts,
    erase_unused_sizes,
    inline_constant_floats,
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


class _Rewrite(BlockMatcher):
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._linears: set[fx.Node] = set()
        self._reshaped = reshaped_in_place(graph)

    def run(self) -> None:
        for node in list(self._graph.nodes):
            self._take_linear(node)
        inline_constant_floats(self._graph)
        erase_idle_dropouts(self._graph)
        for node in sorted(self._linears):
            self._absorb_views(node)
        erase_unused_sizes(self._graph)
        for fusion in self.fusions(self._graph):
            self._fuse(fusion)
        for node in sorted(self._linears):
            self._pad(node)

    def _are_served(self, *nodes: object) -> bool:
        return all(is_served(node) and id(value(node)) not in self._reshaped for node in nodes)

    def _layer(self, node: fx.Node) -> _Layer:
        args: Any = node.args
        return _Layer(*args)

    def _replace(self, nodes: list[fx.Node], target: Any, *args: Any, **kwargs: Any) -> None:
        """Puts one call in the place of the last node, and erases all of them."""
        last = max(nodes)
        with self._graph.inserting_before(last):
            call = self._graph.call_function(target, args, kwargs)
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
            bias, input, weight = arguments(node, "input", "mat1", "mat2")
        elif node.target is F.linear:
            input, weight, bias = arguments(node, "input", "weight", "bias")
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

    def input(self, node: fx.Node) -> fx.Node | None:
        layer = self._layer(node) if node in self._linears else None
        is_plain = layer and layer.activation == "none" and layer.input not in layer[1:]
        return node.all_input_nodes[0] if is_plain else None

    def width(self, layer: fx.Node) -> int:
        width: int = value(layer).shape[-1]
        return width

    def rank(self, layer: fx.Node) -> int:
        return len(value(layer).shape)

    def same(self, a: int, b: int) -> bool:
        return same_sizes([a], [b])

    def accepts(self, fusion: Fusion) -> bool:
        result, last = fusion.nodes[-1], fusion.layers[-1]
        # Under autocast, the `pow` of a spelled-out GELU makes its result float32.
        is_alike = is_served(result) and value(result).dtype == value(last).dtype
        return is_alike and can_merge(fusion.nodes)

    def _fuse(self, fusion: Fusion) -> None:
        op, layers = OPS[fusion.op], [self._layer(node) for node in fusion.layers]
        if fusion.op == "linear":
            self._replace(fusion.nodes, _LINEAR, *layers[0][:3], fusion.activation)
        else:
            pairs: Any = [(layer.weight, layer.bias) for layer in layers]
            named: dict[str, Any] = {**op.operands(pairs), "activation": fusion.activation}
            if not fusion.gate_first:
                named["gate_first"] = False
            self._replace(fusion.nodes, op.overload, layers[0].input, **named)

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
