"""The timer's statistics, on clocks that the tests control."""

from collections import Counter
from itertools import count
from unittest.mock import MagicMock

import torch

from benchmarks import timer
from tests.benchmarks.stand_ins import TinyTimer, stand_in_for_cuda


def test_steady_drift_favours_no_variant(monkeypatch):
    stand_in_for_cuda(monkeypatch)
    ticks = count(1000)
    monkeypatch.setattr(timer, "_gpu_clock", lambda turns: [next(ticks) for _ in turns])
    timing = TinyTimer(quick=False).gpu_time(dict.fromkeys("abc", torch.neg), [(torch.ones(1),)])
    # In a fixed order the first and the last would be three ticks apart.
    assert max(timing.microseconds.values()) - min(timing.microseconds.values()) <= 1
    assert abs(timing.control) <= 0.001


def test_rounds_are_added_until_the_control_agrees(monkeypatch):
    stand_in_for_cuda(monkeypatch).CUDAGraph.side_effect = MagicMock
    seen = Counter()

    def clock(turns):
        """One of the two graphs runs slow for a while."""
        times = []
        for turn in turns:
            seen[turn] += 1
            times.append(2000 if turn is list(seen)[-1] and 1 < seen[turn] < 12 else 1000)
        return times

    monkeypatch.setattr(timer, "_gpu_clock", clock)
    timing = TinyTimer(quick=False).gpu_time({"a": torch.neg}, [(torch.ones(1),)], patience=100)
    assert timing.rounds > 12
    assert timing.control == 0
