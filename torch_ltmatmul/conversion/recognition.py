"""Finds the MLPs in a module's methods, by what those compute."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from torch import fx, nn

from .._activation_graph import match_activation, only_user, operation
from .._classes import can_subclass, stock_class
from .._libraries import features, has_foreign_forward, unwrapped
from .layers import is_linear, scaling_of, settings
from .recipe import AddInput, Call, Fused, Part, Recipe, Residual, Step
from .tracing import Doubt, Trace, is_sequential, takes_one_argument, trace

Usable = Callable[[nn.Module], bool]


def _is_plainly_called(module: nn.Module) -> bool:
    return type(module).__call__ is nn.Module.__call__


def _as_activation(module: nn.Module) -> tuple[str, dict[str, object]] | None:
    """Our name for all that `module` computes, and the attributes that this depends on."""
    if module._modules or not _is_plainly_called(module):
        return None
    with suppress(Doubt):
        graph, _, attributes = trace(module, "forward")
        source, *body, output = graph.nodes
        match = match_activation(source)
        if match and [*match.inner, match.result] == body and output.args == (match.result,):
            return match.activation, attributes.get("", {})
    return None


class _Found(NamedTuple):
    """A fused op in the making. The last of the `nodes` that it replaces is its result."""

    layers: list[fx.Node]
    activation: str
    nodes: list[fx.Node]


class _Reader:
    """Reads a graph as a chain, in which each step takes the result of the one before."""

    def __init__(self, block: nn.Module, traced: Trace, usable: Usable) -> None:
        self.block, self.traced, self.usable = block, traced, usable
        self.input, *self.body, self.output = traced.graph.nodes
        self.bypassed: dict[str, tuple[type[nn.Module], dict[str, object]]] = {
            path: (type(block.get_submodule(path)), traced.attributes.get(path, {}))
            for path in traced.opened
        }

    def module(self, node: fx.Node | None) -> nn.Module | None:
        """The module that `node` calls with one tensor."""
        if node is None or node.op != "call_module" or node.kwargs:
            return None
        is_simple = len(node.args) == 1 and isinstance(node.args[0], fx.Node)
        return self.block.get_submodule(str(node.target)) if is_simple else None

    def layer(self, node: fx.Node | None) -> nn.Module | None:
        module = self.module(node)
        return unwrapped(module) if module is not None and self.usable(unwrapped(module)) else None

    def features(self, node: fx.Node) -> tuple[int, int]:
        return features(unwrapped(self.block.get_submodule(str(node.target))))

    def scaling(self, node: fx.Node) -> str | None:
        return scaling_of(unwrapped(self.block.get_submodule(str(node.target))))

    def activated(self, node: fx.Node) -> _Found | None:
        """A layer with its activation."""
        if self.layer(node) is None:
            return None
        if match := match_activation(node):
            return _Found([node], match.activation, [node, *match.inner, match.result])
        user = only_user(node)
        module = self.module(user)
        if user is not None and module is not None and (known := _as_activation(module)):
            return _Found([node], known[0], [node, user])
        return None

    def closed(self, found: _Found) -> _Found | None:
        """`found` with the layer that takes its result, past dropouts and identities."""
        nodes, user = list(found.nodes), only_user(found.nodes[-1])
        while user is not None and type(self.module(user)) in (nn.Dropout, nn.Identity):
            nodes.append(user)
            user = only_user(user)
        if user is None or self.layer(user) is None:
            return None
        layers = [*found.layers, user]
        if len(set(map(self.scaling, layers))) > 1:
            return None
        return _Found(layers, found.activation, [*nodes, user])

    def mlp(self, node: fx.Node) -> _Found | None:
        first = self.activated(node)
        whole = first and self.closed(first)
        # In a longer stack, the next activation is better off with its own layer.
        return first if whole is None or self.activated(whole.nodes[-1]) else whole

    def gated(self, gate: fx.Node, up: fx.Node) -> _Found | None:
        first, product = self.activated(gate), only_user(up)
        if first is None or product is None or self.layer(up) is None:
            return None
        if (
            operation(product) not in ("mul", "mul_")
            or product.kwargs
            or product.args not in ((first.nodes[-1], up), (up, first.nodes[-1]))
            or only_user(first.nodes[-1]) is not product
            or self.features(gate) != self.features(up)
        ):
            return None
        return self.closed(_Found([gate, up], first.activation, [*first.nodes, up, product]))

    def fuse(self, found: _Found) -> Fused:
        for node in found.nodes:
            module = self.module(node)
            if module is not None and node in found.layers:
                layer = unwrapped(module)
                self.bypassed[str(node.target)] = type(layer), settings(layer)
            elif module is not None:
                known = _as_activation(module)
                self.bypassed[str(node.target)] = type(module), known[1] if known else {}
        paths = tuple(str(node.target) for node in found.layers)
        return Fused(paths, found.activation, self.scaling(found.layers[0]))  # type: ignore[arg-type]

    def adds_input(self, node: fx.Node, value: fx.Node) -> bool:
        pairs = (self.input, value), (value, self.input)
        return operation(node) == "add" and node.args in pairs and not node.kwargs

    def step(self, value: fx.Node, rest: list[fx.Node]) -> tuple[Step, list[fx.Node]]:
        """The step that takes `value`, and its nodes, which are the first of `rest`."""
        node = rest[0]
        if self.adds_input(node, value):
            return AddInput(node.args[0] is self.input), [node]
        if self.module(node) is not None and node.args == (value,):
            others = [user for user in value.users if user is not node and user in rest]
            for other in others:
                if found := self.gated(node, other) or self.gated(other, node):
                    return self.fuse(found), found.nodes
            if found := self.mlp(node):
                return self.fuse(found), found.nodes
            return Call(str(node.target)), [node]
        raise Doubt("it is not a chain of layers and known activations")

    def steps(self) -> list[Step]:
        steps: list[Step] = []
        value, rest = self.input, self.body
        while rest:
            step, nodes = self.step(value, rest)
            if set(nodes) != set(rest[: len(nodes)]):
                raise Doubt("it does other work between its layers")
            steps.append(step)
            value, rest = nodes[-1], rest[len(nodes) :]
        if self.output.args != (value,):
            raise Doubt("it does not return its last result")
        return self.with_residual(steps)

    def with_residual(self, steps: list[Step]) -> list[Step]:
        match steps:
            case [Fused() as fused, AddInput(), *rest]:
                dropout = None
            case [Fused() as fused, Call(dropout), AddInput(), *rest]:
                if type(self.block.get_submodule(dropout)) is not nn.Dropout:
                    return steps
            case _:
                return steps
        first, last = (unwrapped(self.block.get_submodule(fused.layers[i])) for i in (0, -1))
        keeps_width = features(first)[0] == features(last)[1]
        return [Residual(fused, dropout), *rest] if keeps_width else steps

    def recipe(self, method: str) -> Recipe:
        steps = self.steps()
        called = [str(node.target) for node in self.body if node.op == "call_module"]
        parts = []
        for path in dict.fromkeys([*self.traced.opened, *called]):
            parent, _, key = path.rpartition(".")
            kind, attributes = self.bypassed.get(path, (None, {}))
            parts.append(Part(path, parent, key, kind, tuple(attributes.items())))
        follows_keys = method == "forward" and is_sequential(stock_class(self.block))
        keys = tuple(self.block._modules) if follows_keys else None
        own = tuple(self.traced.attributes.get("", {}).items())
        return Recipe(tuple(steps), tuple(parts), own, keys)


def count_layers(module: nn.Module) -> int:
    """The linear layers among `module`'s children."""
    return sum(is_linear(unwrapped(child)) for child in module.children())


def _is_half(module: nn.Module, path: str) -> bool:
    """Whether a child may hold one half of an MLP, as BERT's `intermediate` and `output` do."""
    is_plain = _is_plainly_called(module) and unwrapped(module) is module
    return "." not in path and is_plain and count_layers(module) == 1


def _recipe(block: nn.Module, method: str, usable: Usable) -> Recipe:
    halves = sum(_is_half(child, key) for key, child in block.named_children())
    if halves > 1:
        with suppress(Doubt):
            recipe = _Reader(block, trace(block, method, opens=_is_half), usable).recipe(method)
            for fused in recipe.fused():
                if len({path.rpartition(".")[0] for path in fused.layers}) > 1:
                    return recipe
    recipe = _Reader(block, trace(block, method), usable).recipe(method)
    if not recipe.fused():
        raise Doubt("no converted layer is followed by a known activation")
    return recipe


def _other_methods(kind: type) -> Iterator[str]:
    for base in kind.__mro__:
        if base is not nn.Module:
            for name, method in vars(base).items():
                if takes_one_argument(method) and name != "forward" and not name.endswith("__"):
                    yield name


def recognise(block: nn.Module, usable: Usable) -> tuple[str, Recipe]:
    """The method of `block` that has something to fuse, and its recipe. Raises `Doubt` if none.

    Only layers that are `usable` are fused. `forward` is tried first.
    """
    kind = stock_class(block)
    if not (count_layers(block) or any(map(count_layers, block.children()))):
        raise Doubt("it has no linear layer")
    if not can_subclass(kind):
        raise Doubt("its class cannot be replaced, as after fully_shard: convert first")
    if has_foreign_forward(block):
        raise Doubt("its forward has been replaced on the instance")
    try:
        return "forward", _recipe(block, "forward", usable)
    except Doubt:
        for method in _other_methods(kind):
            if method not in vars(block):
                with suppress(Doubt):
                    return method, _recipe(block, method, usable)
        raise
