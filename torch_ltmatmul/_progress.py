"""A progress bar for work that may be long."""

from collections.abc import Collection, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

QUIET_SECONDS = 2.0


def with_progress(items: Collection[_Item], what: str) -> Iterator[_Item]:
    """Yields `items`, with a bar on standard error once that has taken a while."""
    from tqdm.auto import tqdm

    yield from tqdm(items, desc=what, unit=" tensors", delay=QUIET_SECONDS)
