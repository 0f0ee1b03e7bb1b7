"""Switches for tests of this library."""

from collections.abc import Iterator
from contextlib import contextmanager

from ._switches import switched_on


@contextmanager
def unmeasured_gpu() -> Iterator[None]:
    """Makes any GPU follow the cautious rules that are meant for GPUs without measurements.

    Example:
        >>> from torch_ltmatmul.testing import unmeasured_gpu
        >>> with unmeasured_gpu():
        ...     lt.linear(torch.ones(1, 8), torch.ones(2, 8))
        tensor([[8., 8.]])
    """
    with switched_on("unmeasured_gpu"):
        yield


@contextmanager
def poisoned_memory() -> Iterator[None]:
    """Fills every CUDA output, temporary and workspace with NaN before its first use.

    Example:
        >>> from torch_ltmatmul.testing import poisoned_memory
        >>> with poisoned_memory():
        ...     lt.linear(torch.ones(1, 8), torch.ones(2, 8))
        tensor([[8., 8.]])
    """
    with switched_on("poison"):
        yield
