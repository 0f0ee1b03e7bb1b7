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
    """The plan cache's counters. Each GEMM is one hit or one miss.

    Example:
        >>> lt.cache_info().maxsize
        4096
    """
    return CacheInfo(*ops._cache_info())


def cache_clear() -> None:
    """Forgets all plans, buckets, counters and tuned choices. Captured graphs stay valid.

    Example:
        >>> lt.cache_clear()
        >>> lt.cache_info().currsize
        0
    """
    ops._cache_clear()


def set_cache_capacity(n: int) -> None:
    """Limits the plan cache, which evicts the least recently used plans.

    Args:
        n: the most plans to keep. With 0, none is kept.

    Example:
        >>> lt.set_cache_capacity(100)
        >>> lt.cache_info().maxsize
        100
    """
    ops._set_cache_capacity(n)
