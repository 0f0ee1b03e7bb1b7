"""Measured choices of algorithms and routes."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from .._library import ops
from .._switches import switched_on

_POLL_SECONDS = 0.1


@contextmanager
def _progress_bar() -> Iterator[None]:
    """Counts tuned choices from a second thread, because the caller's is inside an op."""
    from tqdm.auto import tqdm

    first = ops._tuning_progress()[0]
    done = threading.Event()

    def follow() -> None:
        while ops._tuning_progress()[0] == first and not done.wait(_POLL_SECONDS):
            pass
        if ops._tuning_progress()[0] == first:
            return  # a block that tunes nothing prints nothing
        with tqdm(desc="autotune", unit=" choices") as bar:
            last_round = False
            while not last_round:
                last_round = done.wait(_POLL_SECONDS)
                finished, current = ops._tuning_progress()
                bar.set_postfix_str("" if last_round else current, refresh=False)
                bar.update(finished - first - bar.n)

    thread = threading.Thread(target=follow, name="torch_ltmatmul progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def autotune(progress: bool = True) -> Iterator[None]:
    """Times the algorithms of each new problem, and the routes of each new step, as they run.

    The block is process-wide, and its choices outlive it. The default stays unless another choice
    agrees with it numerically and beats it by more than the noise. Nothing is timed during graph
    capture, inside `batch_invariant`, or in PyTorch's deterministic mode, where it warns.

    Args:
        progress: shows a bar on standard error.

    Example:
        >>> model = lt.MLP(16, 64)
        >>> with lt.autotune(progress=False):
        ...     model(torch.randn(4, 16)).sum().backward()
    """
    if torch.are_deterministic_algorithms_enabled():
        warnings.warn(
            "autotune times nothing in deterministic mode, since two runs could choose "
            "differently. Tune outside that mode, and use save_plans and load_plans.",
            stacklevel=3,
        )
    with _progress_bar() if progress else nullcontext(), switched_on("autotune"):
        yield
