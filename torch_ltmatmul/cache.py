"""The process-wide cache of plans."""

from typing import NamedTuple

from ._library import ops


class CacheInfo(NamedTuple):
    """As in `functools.lru_cache`. A cached "no algorithm exists" counts as an entry."""

    hits: int
    misses: int
    maxsize: int
    currsize: int


def cache_info() -> CacheInfo:
    """The plan cache's counters. Each GEMM is one hit or one miss."""
    return CacheInfo(*ops._cache_info())


def cache_clear() -> None:
    """Forgets all plans, buckets, counters and tuned choices. Captured graphs stay valid."""
    ops._cache_clear()


def set_cache_capacity(n: int) -> None:
    """Keeps at most `n` plans, evicting the least recently used. With 0, none is kept."""
    ops._set_cache_capacity(n)
