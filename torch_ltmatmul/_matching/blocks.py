"""Finds the runs of linear layers and activations that one of our ops computes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal, NamedTuple

from torch import fx

from .._activation_table import Activation
from .activations import match_activation
from .halves import Packed
from .nodes import only_user, operation

OpName = Literal["linear", "mlp", "gated_mlp", "packed_gated_mlp"]


class Fusion(NamedTuple):
    """`op` can replace `nodes`, whose last is the result. `layers` are in its weights' order."""

    op: OpName
    layers: list[fx.Node]
    activation: Activation
    nodes: list[fx.Node]
    gate_first: bool = True


class BlockMatcher(ABC):
    """A subclass says what a layer is in its kind of graph, from which idle dropouts are gone."""

    @abstractmethod
    def input(self, node: fx.Node) -> fx.Node | None:
        """What `node` multiplies, if it is a linear layer that may be fused."""

    @abstractmethod
    def width(self, layer: fx.Node) -> int:
        """The features of the layer's output."""

    @abstractmethod
    def accepts(self, fusion: Fusion) -> bool:
        """Whether the op may take the fusion's place."""

    def rank(self, layer: fx.Node) -> int | None:
        """The dimensions of the layer's output, if they are the same on every call."""
        return None

    def same(self, a: int, b: int) -> bool:
        return a == b

    def fusions(self, graph: fx.Graph) -> Iterator[Fusion]:
        """No two share a node. Each may be replaced in the graph before the next is asked for."""
        taken: set[fx.Node] = set()
        for node in list(graph.nodes):
            if node not in taken and self.input(node) is not None:
                fusion = next(filter(self.accepts, self._candidates(node)), None)
                if fusion is not None:
                    taken.update(fusion.nodes)
                    yield fusion

    def _candidates(self, layer: fx.Node) -> list[Fusion]:
        """The fusions in which the activation follows `layer`, best first."""
        match = match_activation(layer)
        if match is None:
            return self._packed(layer)
        alone = Fusion("linear", [layer], match.activation, [layer, *match.nodes])
        mlp = self._with_last_layer(alone._replace(op="mlp"))
        # In a longer stack, the next activation is better off with its own layer.
        if mlp and (match_activation(last := mlp[0].layers[-1]) or self._packed(last)):
            return [alone, *mlp]
        return [*mlp, *self._gated(alone), alone]

    def _with_last_layer(self, start: Fusion) -> list[Fusion]:
        """`start` with the layer that alone reads its result, if there is one."""
        last = only_user(start.nodes[-1])
        if last is None or self.input(last) is not start.nodes[-1]:
            return []
        return [start._replace(layers=[*start.layers, last], nodes=[*start.nodes, last])]

    def _gated(self, start: Fusion) -> list[Fusion]:
        (gate,) = start.layers
        up, hidden = _gating(start.nodes[-1])
        if up is None or hidden is None or self.input(up) is not self.input(gate):
            return []
        if not self.same(self.width(gate), self.width(up)):
            return []
        nodes = [*start.nodes, up, hidden]
        return self._with_last_layer(Fusion("gated_mlp", [gate, up], start.activation, nodes))

    def _packed(self, layer: fx.Node) -> list[Fusion]:
        halves = Packed(layer, self.width(layer), self.rank(layer), self.same).halves()
        if halves is None:
            return []
        for gate, other in (halves.first, halves.second), (halves.second, halves.first):
            if match := match_activation(gate):
                up, hidden = _gating(match.nodes[-1])
                if hidden is not None and up is other:
                    nodes, first = (
                        [layer, *halves.nodes, *match.nodes, hidden],
                        gate is halves.first,
                    )
                    start = Fusion("packed_gated_mlp", [layer], match.activation, nodes, first)
                    return self._with_last_layer(start)
        return []


def _gating(activated: fx.Node) -> tuple[fx.Node, fx.Node] | tuple[None, None]:
    """The value that `activated` multiplies and the result, if neither factor has another use."""
    hidden = only_user(activated)
    if hidden is not None and operation(hidden) in ("mul", "mul_") and not hidden.kwargs:
        for up in hidden.all_input_nodes:
            if up is not activated and only_user(up):
                return up, hidden
    return None, None
