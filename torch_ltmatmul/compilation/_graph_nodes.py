"""What the nodes of a Dynamo graph are and do. Such a graph still has mutation and modes."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .._library import ops
from .._matching.activations import is_formula_constant
from .._matching.nodes import POINTWISE, arguments, only_user, operation
from .._torch_private import FakeTensor

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

# These change no tensor and no mode. Whatever is not listed might.
_PURE_OPERATIONS = {
    *POINTWISE,
    *("size", "t", "transpose", "view", "reshape", "contiguous", "detach", "item"),
    *("to", "float", "half", "bfloat16"),
}
_PURE_FUNCTIONS = (getattr, operator.getitem, torch.t, torch.addmm, F.linear, ops.lt_linear.default)
_SIZE_FUNCTIONS = (
    *(operator.add, operator.mul, operator.getitem),
    *(torch.Size, torch.ops.aten.sym_size.int),
)
_RESHAPES_IN_PLACE = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"),
    *("as_strided_", "resize_", "resize_as_", "set_"),
}


def value(node: object) -> Any:
    """The fake tensor or the number that Dynamo computed. A node from an earlier pass has none."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def is_served(node: object) -> bool:
    """Whether it is a plain dense tensor, with a dtype and a device that our kernels take."""
    tensor = value(node)
    return (
        type(tensor) is FakeTensor
        and tensor.device.type in ("cuda", "cpu")
        and tensor.dtype in _DTYPES
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def reshaped_in_place(graph: fx.Graph) -> set[int]:
    """The ids of the fake tensors that show their last shape, even at the nodes before it."""
    return {
        id(value(operand))
        for node in graph.nodes
        if getattr(node.target, "__name__", str(node.target)).split(".")[0] in _RESHAPES_IN_PLACE
        for operand in node.all_input_nodes
    }


def same_sizes(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether they are equal at every size that the graph may run with. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # loads SymPy

    return len(a) == len(b) and all(
        statically_known_true(x == y) for x, y in zip(a, b, strict=True)
    )


def is_view(node: object) -> bool:
    return isinstance(node, fx.Node) and operation(node) == "view"


def erase_idle_dropouts(graph: fx.Graph) -> None:
    """They return their input. One at an edge of the graph stays: a subgraph may not alias."""
    for node in graph.find_nodes(op="call_function", target=F.dropout):
        input, p, training, _ = arguments(node, "input", "p", "training", "inplace")
        is_idle = (training is False or p == 0) and is_served(input) and only_user(input)
        if is_idle and input.op != "placeholder" and all(u.op != "output" for u in node.users):
            node.replace_all_uses_with(input)
            graph.erase_node(node)


def _is_size_query(node: fx.Node) -> bool:
    asks = operation(node) == "size" or node.target in _SIZE_FUNCTIONS
    return asks and not isinstance(value(node), Tensor)


def erase_unused_sizes(graph: fx.Graph) -> None:
    """Dynamo leaves such nodes behind, and they would count as users of a value."""
    for node in reversed(graph.nodes):
        if not node.users and _is_size_query(node):
            graph.erase_node(node)


def inline_constant_floats(graph: fx.Graph) -> None:
    """Under `dynamic=True` even `math.pi` is an input of the graph, and so is a dropout's `p`."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # loads SymPy

    for node in list(graph.nodes):
        number = value(node)
        if node.op == "placeholder" or not isinstance(number, torch.SymFloat | float):
            continue
        hint = number if isinstance(number, float) else number.node.hint
        if operation(node) == "item" and is_formula_constant(hint):
            float(number)  # adds the guard that makes it a constant
        if hint is not None and statically_known_true(number == hint):
            _inline(node, float(hint))


def _inline(node: fx.Node, number: float) -> None:
    for user in list(node.users):
        if user.op != "output":
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda arg: number if arg is node else arg
            )
    if not node.users and not node.is_impure():
        node.graph.erase_node(node)


def _is_pure(node: fx.Node) -> bool:
    if node.op in ("placeholder", "get_attr") or _is_size_query(node):
        return True
    if node.target in (F.relu, F.silu) and (node.args[1:] == (True,) or node.kwargs.get("inplace")):
        return False
    listed = operation(node) in _PURE_OPERATIONS or node.target in _PURE_FUNCTIONS
    return listed and "out" not in node.kwargs


def can_merge(nodes: Collection[fx.Node]) -> bool:
    """Whether one node in the place of the last can do the work of all.

    It cannot if another node between them may write to an operand, or switch autocast or grad mode.
    """
    node, last = min(nodes), max(nodes)  # nodes compare by their place in the graph
    while node is not last:
        if node not in nodes and not _is_pure(node):
            return False
        node = node.next
    return True
