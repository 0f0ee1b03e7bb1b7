"""Process-wide switches that stay on while any block, in any thread, asks for them."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ._library import ops

_lock = threading.Lock()
_holders: Counter[str] = Counter()


def _hold(name: str, change: int) -> None:
    with _lock:
        ops._set_switch(name, _holders[name] + change > 0)
        _holders[name] += change


@contextmanager
def switched_on(name: str) -> Iterator[None]:
    _hold(name, +1)
    try:
        yield
    finally:
        _hold(name, -1)
