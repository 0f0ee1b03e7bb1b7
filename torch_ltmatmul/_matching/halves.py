"""Finds the two halves of a layer's output, where gate and up are packed in one weight."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import fx

from .nodes import arguments, operation


class Halves(NamedTuple):
    """`nodes` are the two, with the split and the sizes that they come from."""

    first: fx.Node
    second: fx.Node
    nodes: set[fx.Node]


class Packed(NamedTuple):
    """A layer's output with its `width`, and its `rank` if that is known. `same` compares sizes."""

    node: fx.Node
    width: int
    rank: int | None
    same: Callable[[int, int], bool]

    def halves(self) -> Halves | None:
        """The halves of the last dimension, if taking them is the only use of the output."""
        ancestry: set[fx.Node] = set()
        found: dict[int, fx.Node] = {}
        waiting = list(self.node.users)
        while waiting:
            node = waiting.pop()
            index = self._half_taken(node)
            if index is not None and found.setdefault(index, node) is node:
                continue
            if not (self._is_split(node) or self._is_shape(node) or self._size(node) is not None):
                return None
            ancestry.add(node)
            waiting += node.users
        if len(found) != 2 or not self.same(self.width // 2 * 2, self.width):
            return None
        return Halves(found[0], found[1], {*ancestry, *found.values()})

    def _is_last(self, dim: object) -> bool:
        return isinstance(dim, int) and dim + 1 in (0, self.rank)

    def _is_shape(self, node: object) -> bool:
        is_size = isinstance(node, fx.Node) and operation(node) == "size"
        return is_size and _operands(node) == (self.node,)

    def _size(self, size: Any) -> Any:
        """The value of a constant, of the output's width, or of a quotient of that."""
        if not isinstance(size, fx.Node):
            return size if isinstance(size, int) else None
        source, index = arguments(size, "input", "dim")
        name = operation(size)
        if name == "floordiv" and index == 2 and (whole := self._size(source)) is not None:
            return whole // 2
        is_of_ours = source is self.node if name == "size" else self._is_shape(source)
        asks = name in ("size", "getitem") and is_of_ours and self._is_last(index)
        return self.width if asks else None

    def _is(self, size: object, *values: int) -> bool:
        value = self._size(size)
        return value is not None and any(self.same(value, each) for each in values)

    def _is_split(self, node: object) -> bool:
        if not isinstance(node, fx.Node):
            return False
        keyword = next((name for name in node.kwargs if name not in ("dim", "axis")), "sizes")
        source, sizes, dim = arguments(node, "input", keyword, "dim")
        if source is not self.node or not self._is_last(dim):
            return False
        if operation(node) in ("chunk", "tensor_split"):
            return self._is(sizes, 2)
        sizes = sizes if isinstance(sizes, list | tuple) else (sizes, sizes)
        is_split = operation(node) in ("split", "split_with_sizes") and len(sizes) == 2
        return is_split and all(self._is(size, self.width // 2) for size in sizes)

    def _half_taken(self, node: fx.Node) -> int | None:
        """0 or 1, if `node` is an item of a split in two, or such a slice."""
        if operation(node) != "getitem":
            return None
        source, index = _operands(node)
        if self._is_split(source):
            return index % 2 if index in (0, 1, -1, -2) else None
        if source is not self.node or not isinstance(index, tuple) or not index:
            return None
        *leading, last = index
        is_last = leading == [...] or (
            self._is_last(len(leading)) and all(each == slice(None) for each in leading)
        )
        if not is_last or not isinstance(last, slice) or last.step not in (None, 1):
            return None
        middle = self.width // 2, -(self.width // 2)
        if last.start in (None, 0) and self._is(last.stop, *middle):
            return 0
        to_the_end = last.stop is None or self._is(last.stop, self.width)
        return 1 if to_the_end and self._is(last.start, *middle) else None


def _operands(node: Any) -> tuple[Any, ...]:
    return (*node.args, *node.kwargs.values())
