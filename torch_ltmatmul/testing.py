"""Switches for tests of this library."""

from collections.abc import Iterator
from contextlib import contextmanager

from ._switches import switched_on


@contextmanager
def unmeasured_gpu() -> Iterator[None]:
    """Makes any GPU follow the cautious rules that are meant for GPUs without measurements."""
    with switched_on("unmeasured_gpu"):
        yield


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Fills every CUDA output, temporary and workspace with NaN before its first use."""
    with switched_on("poison"):
        yield
