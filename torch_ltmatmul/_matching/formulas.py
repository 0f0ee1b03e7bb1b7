"""Looks into the modules that compute a formula of their input, as activations do."""

from contextlib import suppress

from torch import fx, nn

from .._activation_table import Activation
from .activations import match_activation
from .tracing import Doubt, Trace, is_plainly_called, is_sequential, trace, trace_function


def formula(module: nn.Module) -> Trace | None:
    """All that `module` and its children compute, if that takes no parameter or buffer."""
    if is_plainly_called(module) and not is_sequential(type(module)):
        with suppress(Doubt):
            traced = trace(module, "forward", opens=lambda child, path: is_plainly_called(child))
            if all(node.op != "call_module" for node in traced.graph.nodes):
                return traced
    return None


def name_of(fn: object) -> Activation | None:
    """The activation that is all that a function or a module computes, in training too."""
    with suppress(Doubt):
        traced = formula(fn) if isinstance(fn, nn.Module) else trace_function(fn)
        if traced and not any("training" in each for each in traced.attributes.values()):
            source, *body, output = traced.graph.nodes
            match = match_activation(source)
            if match and match.nodes == body and output.args == (body[-1],):
                return match.activation
    return None


class Inlined:
    """A copy of a graph with formulas in place of some calls, as Dynamo would have traced it.

    `made` has the nodes that each of the original became, and `values` the one with its value.
    """

    def __init__(self, original: fx.Graph, formulas: dict[fx.Node, Trace]) -> None:
        self.graph = fx.Graph()
        self.values: dict[fx.Node, fx.Node] = {}
        self.made: dict[fx.Node, list[fx.Node]] = {}
        for node in original.nodes:
            if node in formulas:
                source, *body, output = formulas[node].graph.nodes
                copies = {source: self.values[node.all_input_nodes[0]]}
                result = output.args[0]
            else:
                copies, body, result = self.values, [node], node
            for each in body:
                copies[each] = self.graph.node_copy(each, copies.__getitem__)
            self.made[node] = [copies[each] for each in body]
            self.values[node] = copies[result]
