"""Subclasses that replace one method of another library's class, and otherwise pass for it.

Wrap policies, device maps, initialisers and saved configs go by a class's name or by `isinstance`,
so both must stay true.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, SupportsIndex

from torch import nn

Method = Callable[..., Any]


class Override(NamedTuple):
    """`stock` with its method `name` replaced by `make(stock, name)`. Unlike a class it pickles.

    A `lasting` one is not conversion's to take away, so it passes for a stock class. A `mixin`
    brings further methods.
    """

    stock: type[nn.Module]
    name: str
    make: Callable[[type[nn.Module], str], Method]
    lasting: bool = False
    mixin: type[nn.Module] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (override_of(self.stock) or self.stock, *self[1:])


def _restored(stock: Any, *rest: Any) -> Override:
    return Override(subclass(stock) if isinstance(stock, Override) else stock, *rest)


def override_of(kind: type) -> Override | None:
    """What `kind` was made from, if `subclass` made it."""
    return vars(kind).get("_lt_override")


def stock_class(module: nn.Module) -> type[nn.Module]:
    override = override_of(type(module))
    return type(module) if override is None or override.lasting else override.stock


def _blank(override: Override) -> nn.Module:
    return object.__new__(subclass(override))


_made: dict[Override, type[nn.Module]] = {}


def subclass(override: Override) -> type[nn.Module]:
    """The same class on every call."""
    return _made.get(override) or _made.setdefault(override, _make(override))


def _make(override: Override) -> type[nn.Module]:
    stock, name, make, _, mixin = override

    def __reduce_ex__(self: nn.Module, protocol: SupportsIndex) -> Any:
        reduced = stock.__reduce_ex__(self, 2)
        # Pickle would look the class up by its name, and find the stock one.
        return (_blank, (override,), *reduced[2:]) if type(self) is made else reduced

    namespace = {key: getattr(stock, key) for key in ("__module__", "__qualname__", "__doc__")}
    namespace |= {name: make(stock, name), "__reduce_ex__": __reduce_ex__, "_lt_override": override}
    metaclass: Any = type(stock)
    bases = (stock,) if mixin is None else (mixin, stock)
    made: type[nn.Module] = metaclass(stock.__name__, bases, namespace)
    return made


def can_subclass(kind: type) -> bool:
    """False for classes that make or copy their instances in their own way, as FSDP's do."""
    special = ("__new__", "__reduce__", "__reduce_ex__", "__deepcopy__")
    own = [base for base in kind.__mro__ if base.__module__ not in ("builtins", "typing")]
    own = [base for base in own if override_of(base) is None]
    return not any(name in vars(base) for base in own for name in special)


def _rebased(kind: type, old: type, new: type) -> type:
    if kind is old:
        return new
    if not issubclass(kind, old):
        return kind
    if override := override_of(kind):
        return subclass(override._replace(stock=_rebased(override.stock, old, new)))
    bases = tuple(_rebased(base, old, new) for base in kind.__bases__)
    metaclass: Any = type(kind)
    made: type = metaclass(kind.__name__, bases, dict(vars(kind)))
    return made


def replace_class(module: nn.Module, old: type, new: type) -> None:
    """Makes `module` a `new` instead of an `old`, also below the classes that others put on top.

    FSDP and parametrizations do that. Accelerate keeps the method that it wraps on the instance.
    """
    module.__class__ = _rebased(type(module), old, new)
    for key, value in list(vars(module).items()):
        if isinstance(value, MethodType) and value.__self__ is module:
            for name in dir(old):
                if getattr(old, name, None) is value.__func__ and hasattr(new, name):
                    vars(module)[key] = MethodType(getattr(new, name), module)
