"""Finds the layers whose weight a model's own code reads, by following its source from `forward`.

Such code multiplies by the weight, or casts to its dtype, and knows of no scale. Nothing runs here
but comparisons of settings. What the source does not show, `Unscaled` catches at run time.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

Modules = frozenset[nn.Module]  # those that an expression may stand for, or hold

_NONE: Modules = frozenset()
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_FACTS = ("device", "shape", "size", "ndim", "dim", "numel", "is_cuda", "is_meta", "requires_grad")
_SETTINGS = (ast.Name, ast.Attribute, ast.Constant, ast.Compare, ast.cmpop, ast.Load)
# Freezing switches off the inference paths of the last two.
_KNOWN_CLASSES = (nn.Module, nn.TransformerEncoder, nn.TransformerEncoderLayer)


@lru_cache(maxsize=4096)
def _definition(code: CodeType) -> ast.FunctionDef | None:
    with suppress(OSError, SyntaxError, IndexError):
        # Under a header, a method parses even if a string in it starts at the margin.
        tree = ast.parse("if True:\n" + textwrap.indent(inspect.getsource(code), " "))
        return next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    return None


def _functions(value: object, depth: int = 4) -> Iterator[FunctionType]:
    """The Python functions behind a method, a property or a decorator."""
    value = getattr(value, "fget", value)
    if isinstance(value, staticmethod | classmethod):
        value = value.__func__
    if isinstance(value, FunctionType) and depth:
        if hasattr(value, "__wrapped__"):
            yield from _functions(inspect.unwrap(value), depth - 1)
            return
        if not (value.__module__ or "").startswith(f"{__name__.partition('.')[0]}."):
            yield value
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                yield from _functions(cell.cell_contents, depth - 1)


def _names_a_dtype(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return "dtype" in code.co_names or any(map(_names_a_dtype, inner))


def _elements(modules: Iterable[nn.Module]) -> Modules:
    held = (each.children() if isinstance(each, _CONTAINERS) else [each] for each in modules)
    return _NONE.union(*held)


class _Survey:
    def __init__(self) -> None:
        self.reads: dict[str, set[nn.Module]] = {"weight": set(), "weight_scale": set()}
        self.results: dict[object, Modules] = {}

    def call(
        self, function: FunctionType, args: list[Modules], named: dict[Any, Modules]
    ) -> Modules:
        """The modules that `function` may return."""
        definition = _definition(function.__code__)
        if definition is None:
            return _NONE
        names = (each.arg for each in definition.args.posonlyargs + definition.args.args)
        bound = {k: v for k, v in (dict(zip(names, args, strict=False)) | named).items() if v}
        key = function.__code__, frozenset(bound.items())
        if bound and key not in self.results:
            self.results[key] = _NONE  # what a recursive call gets
            body = _Body(self, function, bound)
            body.each(definition.body)
            self.results[key] = body.returned
        return self.results.get(key, _NONE)

    def method(
        self, module: nn.Module, name: str, args: list[Modules], named: dict[Any, Modules]
    ) -> Modules:
        """Follows every class's definition, since one may call the next."""
        kinds = (kind for kind in type(module).__mro__ if kind not in _KNOWN_CLASSES)
        own = getattr(vars(module).get(name), "__func__", None)
        definitions = [own, *(vars(kind).get(name) for kind in kinds)]
        functions = (function for each in definitions for function in _functions(each))
        return _NONE.union(*(self.call(f, [frozenset([module]), *args], named) for f in functions))


class _Body:
    """One function, with the modules that each of its names may stand for."""

    def __init__(self, survey: _Survey, function: FunctionType, names: dict[str, Modules]) -> None:
        self.survey, self.function, self.names = survey, function, names
        self.returned = _NONE

    def each(self, nodes: Iterable[ast.AST]) -> Modules:
        return _NONE.union(*map(self.value, nodes))

    def bind(self, target: ast.AST, modules: Modules) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = self.names.get(target.id, _NONE) | modules
        for inner in getattr(target, "elts", ()):
            self.bind(inner, _elements(modules))

    def truth(self, test: ast.expr) -> bool | None:
        """The outcome of a test of the modules' settings, and `None` for any other."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return {True: False, False: True, None: None}[self.truth(test.operand)]
        if isinstance(test, ast.BoolOp):
            outcomes, decisive = set(map(self.truth, test.values)), isinstance(test.op, ast.Or)
            return decisive if decisive in outcomes else None if None in outcomes else not decisive
        for node in ast.walk(test):
            is_other = isinstance(node, ast.Name) and node.id != "self"
            if (
                is_other
                or not isinstance(node, _SETTINGS)
                or getattr(node, "attr", 0) == "training"
            ):
                return None
        with suppress(AttributeError, KeyError, TypeError, ValueError):
            (module,) = self.names["self"]
            outcome = eval(compile(ast.Expression(test), "", "eval"), {"self": module})
            return bool(outcome) if isinstance(outcome, int | str | None) else None
        return None

    def attribute(self, owners: Modules, name: str) -> Modules:
        self.survey.reads.get(name, set()).update(owners)
        found = _NONE
        for owner in owners:
            child = owner._modules.get(name) if isinstance(owner._modules, dict) else None
            # A method that is only named may be called elsewhere, as in checkpointing.
            found |= self.survey.method(owner, name, [], {}) if child is None else {child}
        return found

    def outside(self, node: ast.expr) -> object:
        """The global, or the member of a Python module, that `node` names."""
        if isinstance(node, ast.Attribute):
            owner = self.outside(node.value)
            return vars(owner).get(node.attr) if isinstance(owner, ModuleType) else None
        return self.function.__globals__.get(node.id) if isinstance(node, ast.Name) else None

    def call(self, node: ast.Call) -> Modules:
        args = [self.value(each) for each in node.args]
        named = {each.arg: self.value(each.value) for each in node.keywords}
        match node.func, node.args:
            case ast.Name("getattr"), [_, ast.Constant(str(name)), *_]:
                return self.attribute(args[0], name)
            case ast.Name("super"), _:
                return self.names.get("self", _NONE)
            case ast.Name("zip" | "enumerate" | "reversed" | "list" | "tuple" | "iter"), _:
                return _NONE.union(*args)
        found = _NONE
        if isinstance(node.func, ast.Attribute):
            name = node.func.attr
            for owner in self.value(node.func.value):
                if name in ("children", "named_children", "values", "items"):
                    found |= set(owner.children())
                elif name == "parameters" and _names_a_dtype(self.function.__code__):
                    self.read_first_parameter(owner)
                else:
                    found |= self.survey.method(owner, name, args, named)
        if any(args) or any(named.values()):
            for callee in self.value(node.func):
                self.survey.method(callee, "forward", args, named)
            for function in _functions(self.outside(node.func)):
                found |= self.survey.call(function, args, named)
        elif not isinstance(node.func, ast.Attribute):
            self.value(node.func)
        return found

    def read_first_parameter(self, module: nn.Module) -> None:
        """As `next(module.parameters()).dtype` does."""
        for name, _ in module.named_parameters():
            self.survey.reads["weight"].add(module.get_submodule(name.rpartition(".")[0]))
            return

    def value(self, node: ast.AST) -> Modules:
        match node:
            case ast.Name(name):
                return self.names.get(name, _NONE)
            case ast.Attribute(ast.Attribute(owner, "weight"), fact) if fact in _FACTS:
                self.value(owner)
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner), name)
            case ast.Subscript(container, index):
                self.value(index)
                held = self.value(container)
                with suppress(ValueError, LookupError, TypeError):
                    return frozenset(each[ast.literal_eval(index)] for each in held)  # type: ignore[index]
                return _elements(held)
            case ast.Call():
                return self.call(node)
            case ast.Assign(targets, value):
                for target in targets:
                    self.bind(target, self.value(value))
            case ast.AnnAssign(target, value=ast.expr() as value) | ast.NamedExpr(target, value):
                self.bind(target, self.value(value))
                return self.value(target)
            case ast.For(target, source) | ast.comprehension(target, source):
                self.bind(target, _elements(self.value(source)))
                self.each(ast.iter_child_nodes(node))
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                self.each(node.generators)
                return self.each(ast.iter_child_nodes(node))
            case ast.If(test, body, other) | ast.IfExp(test, body, other):
                self.value(test)
                branches = {True: [body], False: [other], None: [body, other]}[self.truth(test)]
                return self.each(n for b in branches for n in (b if isinstance(b, list) else [b]))
            case ast.Return(ast.expr() as value):
                self.returned |= self.value(value)
            case ast.Tuple() | ast.List() | ast.BoolOp() | ast.Starred():
                return self.each(ast.iter_child_nodes(node))
            case _:
                self.each(ast.iter_child_nodes(node))
        return _NONE


def read_layers(model: nn.Module) -> set[nn.Module]:
    """The modules whose `weight` another module reads, unless it reads their `weight_scale` too."""
    found = reads(model)
    return found["weight"] - found["weight_scale"]


def reads(model: nn.Module) -> dict[str, set[nn.Module]]:
    """The modules whose `weight`, and those whose `weight_scale`, another module reads."""
    survey = _Survey()
    for module in model.modules():
        if any(module.children()):
            for entry in ("forward", "dtype"):  # transformers takes a model's dtype from a weight
                survey.method(module, entry, [], {})
            if getattr(module, "lora_magnitude_vector", None):  # DoRA takes the weight's norm
                survey.reads["weight"].add(module.get_submodule("base_layer"))
    return survey.reads
