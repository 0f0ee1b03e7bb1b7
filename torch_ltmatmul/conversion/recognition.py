"""Finds the MLPs in a module's methods, by what those compute."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from torch import fx, nn

from .._classes import can_subclass, stock_class
from .._libraries import features, has_foreign_forward, is_lora_linear, unwrapped
from .._matching.blocks import BlockMatcher, Fusion
from .._matching.formulas import Inlined, formula
from .._matching.nodes import operation
from .._matching.tracing import (
    Doubt,
    Trace,
    is_plainly_called,
    is_sequential,
    joined,
    takes_one_argument,
    trace,
)
from ..quantized import QuantizedLinear
from .adapters import is_taken
from .layers import is_linear, scaling_of, settings
from .recipe import AddInput, Call, FusedOp, Part, Recipe, Residual, Step

Usable = Callable[[nn.Module], bool]


class _Reader(BlockMatcher):
    """Reads a graph as a chain, in which each step takes the result of the one before."""

    def __init__(self, block: nn.Module, traced: Trace, usable: Usable) -> None:
        self.block, self.traced, self.usable = block, traced, usable
        self.argument, *self.body, self.output = traced.graph.nodes
        self.bypassed: dict[str, tuple[type[nn.Module], dict[str, object]]] = {}
        self.adapted: list[str] = []
        self.bypass("", traced)
        self.formulas = {
            node: found
            for node in self.body
            if (module := self.module(node)) is not None and (found := formula(module))
        }
        self.inlined = Inlined(traced.graph, self.formulas)
        self.origins = {new: old for old, made in self.inlined.made.items() for new in made}
        self.found = {self.origins[min(f.nodes)]: f for f in self.fusions(self.inlined.graph)}

    def module(self, node: fx.Node) -> nn.Module | None:
        """The module that `node` calls with one tensor."""
        is_simple = len(node.args) == 1 and isinstance(node.args[0], fx.Node) and not node.kwargs
        is_call = node.op == "call_module" and is_simple
        return self.block.get_submodule(str(node.target)) if is_call else None

    def layer(self, path: object) -> nn.Module:
        return unwrapped(self.block.get_submodule(str(path)))

    def input(self, node: fx.Node) -> fx.Node | None:
        layer = None if self.module(node) is None else self.layer(node.target)
        is_layer = layer is not None and (self.usable(layer) or type(layer) is QuantizedLinear)
        return node.all_input_nodes[0] if is_layer else None

    def is_adapted(self, fusion: Fusion) -> bool:
        """Such a block's layers may be frozen, and may differ in FP8."""
        modules = (self.block.get_submodule(str(node.target)) for node in fusion.layers)
        return fusion.op != "linear" and any(map(is_taken, modules))

    def are_alike(self, fusion: Fusion) -> bool:
        layers = [self.layer(node.target) for node in fusion.layers]
        return all(map(self.usable, layers)) and len(set(map(scaling_of, layers))) == 1

    def width(self, layer: fx.Node) -> int:
        return features(self.layer(layer.target))[1]

    def span(self, fusion: Fusion) -> list[fx.Node]:
        """The traced nodes from the fusion's first to its last."""
        first, last = self.origins[min(fusion.nodes)], self.origins[fusion.nodes[-1]]
        return [node for node in self.body if first <= node <= last]

    def accepts(self, fusion: Fusion) -> bool:
        """It must be all that its span does, down to the last node of each formula."""
        span = self.span(fusion)
        return (
            {new for node in span for new in self.inlined.made[node]} == set(fusion.nodes)
            and self.inlined.values[span[-1]] is fusion.nodes[-1]
            and len({arg for node in span for arg in node.all_input_nodes} - set(span)) == 1
            and (self.are_alike(fusion) or self.is_adapted(fusion))
        )

    def bypass(self, root: str, traced: Trace) -> None:
        """Notes the modules that `traced`, of the module at `root`, has looked into."""
        for inner in ("", *traced.opened):
            path = joined(root, inner) if inner else root
            kind = type(self.block.get_submodule(path))
            # Each call asks a dropout whether it is live, so its settings may change.
            attributes = {} if kind is nn.Dropout else traced.attributes.get(inner, {})
            self.bypassed[path] = kind, self.bypassed.get(path, (kind, {}))[1] | attributes

    def fuse(self, fusion: Fusion) -> FusedOp:
        for node in self.span(fusion):
            if node in self.formulas:
                self.bypass(str(node.target), self.formulas[node])
        layers = tuple(str(node.target) for node in fusion.layers)
        if self.is_adapted(fusion):
            self.adapted += layers
            return FusedOp(fusion.op, layers, fusion.activation, None, fusion.gate_first)
        for path in layers:
            self.bypassed[path] = type(self.layer(path)), settings(self.layer(path))
        fp8: Any = scaling_of(self.layer(layers[0]))  # a usable layer's is one that blocks have
        return FusedOp(fusion.op, layers, fusion.activation, fp8, fusion.gate_first)

    def step(self, node: fx.Node, value: fx.Node) -> tuple[Step, fx.Node]:
        """The step that starts at `node` and takes `value`, and its last node."""
        sums = (self.argument, value), (value, self.argument)
        if operation(node) == "add" and node.args in sums and not node.kwargs:
            return AddInput(node.args[0] is self.argument), node
        if self.module(node) is None or node.args != (value,):
            raise Doubt("it is not a chain of layers and known activations")
        if fusion := self.found.get(node):
            return self.fuse(fusion), self.origins[fusion.nodes[-1]]
        return Call(str(node.target)), node

    def steps(self) -> list[Step]:
        steps: list[Step] = []
        value = self.argument
        while value.next is not self.output:
            step, value = self.step(value.next, value)
            steps.append(step)
        if self.output.args != (value,):
            raise Doubt("it does not return its last result")
        return self.with_residual(steps)

    def with_residual(self, steps: list[Step]) -> list[Step]:
        match steps:
            case [FusedOp() as fused, AddInput(), *rest]:
                dropout = None
            case [FusedOp() as fused, Call(dropout), AddInput(), *rest]:
                if type(self.block.get_submodule(dropout)) is not nn.Dropout:
                    return steps
            case _:
                return steps
        first, last = self.layer(fused.layers[0]), self.layer(fused.layers[-1])
        keeps_width = features(first)[0] == features(last)[1]
        return [Residual(fused, dropout), *rest] if keeps_width else steps

    def recipe(self, method: str) -> Recipe:
        steps = self.steps()
        _, own = self.bypassed.pop("")
        called = [str(node.target) for node in self.body if node.op == "call_module"]
        if any(called.count(path) > self.adapted.count(path) for path in self.adapted):
            raise Doubt("a layer with an adapter is also called outside its block")
        parts = []
        for path in dict.fromkeys([*self.traced.opened, *called, *self.bypassed]):
            parent, _, key = path.rpartition(".")
            kind, attributes = self.bypassed.get(path, (None, {}))
            parts.append(Part(path, parent, key, kind, tuple(attributes.items())))
        follows_keys = method == "forward" and is_sequential(stock_class(self.block))
        keys = tuple(self.block._modules) if follows_keys else None
        bare = (node for each in self.found.values() if each.op == "linear" for node in each.nodes)
        has_power = any(operation(node) in ("pow", "square") for node in bare)
        adapted = tuple(dict.fromkeys(self.adapted))
        return Recipe(tuple(steps), tuple(parts), tuple(own.items()), keys, has_power, adapted)


def count_layers(module: nn.Module) -> int:
    """The linear layers among `module`'s children."""
    return sum(is_linear(unwrapped(child)) for child in module.children())


def _is_half(module: nn.Module, path: str) -> bool:
    """Whether a child may hold one half of an MLP, as BERT's `intermediate` and `output` do."""
    is_plain = is_plainly_called(module) and unwrapped(module) is module
    return "." not in path and is_plain and count_layers(module) == 1


def _recipe(block: nn.Module, method: str, usable: Usable) -> Recipe:
    halves = sum(_is_half(child, key) for key, child in block.named_children())
    if halves > 1:
        with suppress(Doubt):
            recipe = _Reader(block, trace(block, method, opens=_is_half), usable).recipe(method)
            for fused in recipe.fused():
                if len({path.rpartition(".")[0] for path in fused.layers}) > 1:
                    return recipe
    try:
        traced = trace(block, method)
    except Doubt:
        # The one branch that is followed: timm's GluMlp has a flag for the half that is the gate.
        with suppress(Doubt):
            recipe = _Reader(block, trace(block, method, follows_flags=True), usable).recipe(method)
            if any(fused.op == "packed_gated_mlp" for fused in recipe.fused()):
                return recipe
        raise
    recipe = _Reader(block, traced, usable).recipe(method)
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
    if kind in (nn.ModuleDict, nn.ModuleList) or is_lora_linear(kind):  # many, and slow to trace
        raise Doubt("it only holds layers")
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
