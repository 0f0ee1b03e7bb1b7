"""Process-wide settings that hold while any block, in any thread, asks for them."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Generic, TypeVar

from ._library import ops

_Request = TypeVar("_Request")


def fork_safe_lock() -> threading.Lock:
    """A fork waits for it. Otherwise the child could inherit it from a thread that is gone."""
    lock = threading.Lock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock


class Setting(Generic[_Request]):
    """Calls `publish` with the requests of all open blocks, oldest first, whenever they change."""

    def __init__(self, publish: Callable[[list[_Request]], None]) -> None:
        self._publish = publish
        self._lock = fork_safe_lock()
        self._blocks: dict[tuple[int, object], _Request] = {}
        os.register_at_fork(after_in_child=self._drop_other_threads)

    def _replace(self, blocks: dict[tuple[int, object], _Request]) -> None:
        self._blocks = blocks
        self._publish(list(blocks.values()))

    def _drop_other_threads(self) -> None:
        """They do not exist in a forked child, so their blocks would never end."""
        own = {key: each for key, each in self._blocks.items() if key[0] == threading.get_ident()}
        if len(own) < len(self._blocks):
            self._replace(own)

    @contextmanager
    def held(self, request: _Request) -> Iterator[None]:
        block = threading.get_ident(), object()
        try:
            with self._lock:
                self._replace(self._blocks | {block: request})
            yield
        finally:
            with self._lock:
                self._replace({key: each for key, each in self._blocks.items() if key != block})


def _set_switch(name: str, requests: list[None]) -> None:
    ops._set_switch(name, bool(requests))


_SWITCHES = {
    name: Setting(partial(_set_switch, name))
    for name in ("batch_invariant", "autotune", "unmeasured_gpu", "poison", "library_only")
}


def switched_on(name: str) -> AbstractContextManager[None]:
    return _SWITCHES[name].held(None)
