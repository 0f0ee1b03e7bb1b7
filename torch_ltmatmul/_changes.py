"""What the calls that change a model share: they change all of it or none."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {type(model).__name__}")


def check_filter(filter: object) -> None:
    if filter is not None and not callable(filter):
        raise TypeError(f"filter must be a function of (module, name), but got {filter!r}")


def _restore(module: nn.Module, kind: type, state: dict[str, Any], tables: dict[str, Any]) -> None:
    object.__setattr__(module, "__class__", kind)
    vars(module).clear()
    vars(module).update(state)
    for key, entries in tables.items():  # in place, because the handles of hooks refer to them
        state[key].clear()
        state[key].update(entries)


@contextmanager
def all_or_nothing(model: nn.Module) -> Iterator[ExitStack]:
    """Gives each module back its class, attributes, tensors and hooks if the block is cut short.

    Whatever else the block changes, it first pushes the way back on the stack that it is given.
    """
    own = [key for key, value in vars(nn.Module()).items() if isinstance(value, dict | set)]
    with ExitStack() as undo:
        for module in model.modules():
            state = dict(vars(module))
            tables = {k: copy.copy(state[k]) for k in own if isinstance(state.get(k), dict | set)}
            undo.callback(_restore, module, type(module), state, tables)
        try:
            yield undo
        except GeneratorExit:  # an interrupt came between the block's last line and ours
            undo.pop_all()
            raise
        undo.pop_all()
