"""The one timer behind every figure.

Variants take short turns in shuffled, mirrored order, so that a throttling card slows them all
alike. The first variant also runs a second time, as a control. Rounds are added, up to a time
limit, until the two agree.
"""

import gc
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from statistics import median
from typing import cast

import torch
from torch import Tensor, cuda

import torch_ltmatmul as lt

from .graphs import Turn, graph_pool

Operands = tuple[Tensor, ...]
Variant = Callable[..., object]
Clock = Callable[[Sequence[Turn]], list[float]]

_CONTROL = "control"
_TOLERANCE = 0.01
_GPU_TURN_US = 1_000  # the gap between two replays is a few microseconds
_WALL_TURN_US = 25_000  # filling and draining the queue, once a turn, must be lost in it
_REPORTED_TURN_US = 50_000  # a compiled model checks its guards before its first launch
_WALL_PATIENCE = 12  # the host's noise comes in bursts that outlast several turns
_L2_MULTIPLE = 3  # L2 does not evict in strict order, so just exceeding it would leave hits
_MAX_OPERAND_SETS = 512


@dataclass
class Timing:
    """Median times per call, and the control's relative distance from the first variant."""

    microseconds: dict[str, float]
    control: float
    rounds: int
    gemms: dict[str, list[dict[str, str]]] = field(default_factory=dict)


def _gpu_clock(turns: Sequence[Turn]) -> list[float]:
    """Queues the turns back to back, behind an untimed one that hides the launch latency."""
    events = [cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]  # type: ignore[no-untyped-call]
    for turn, event in zip([turns[-1], *turns], events, strict=True):
        turn()
        event.record()
    cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in pairwise(events)]


def host_clock(turns: Sequence[Turn], wait_for_gpu: bool = True) -> list[float]:
    times = []
    for turn in turns:
        cuda.synchronize()
        start = time.perf_counter()
        turn()
        if wait_for_gpu:
            cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - start))
    return times


def _reported_clock(turns: Sequence[Turn]) -> list[float]:
    return [cast(float, turn()) for turn in turns]


@contextmanager
def collector_paused() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _turn(variant: Variant, operand_sets: Sequence[Operands]) -> Turn:
    def turn() -> None:
        for operands in operand_sets:
            variant(*operands)

    return turn


def _with_control(variants: Mapping[str, Variant]) -> list[tuple[str, Variant]]:
    first, *rest = variants.items()
    return [first, (_CONTROL, first[1]), *rest]


def _warm_up(variant: Variant, operands: Operands) -> None:
    """Compiles, plans and loads kernels."""
    _turn(variant, [operands] * 2)()


def _gemms(variant: Variant, operands: Operands) -> list[dict[str, str]]:
    """The GEMMs of ours that a call runs."""
    records = lt.explain(variant, *operands)
    return [{key: str(value) for key, value in record._asdict().items()} for record in records]


class Timer:
    def __init__(self, quick: bool, device: str = "cuda") -> None:
        self.quick = quick
        self.device = torch.device(device)
        self._rounds = 4 if quick else 12
        self._extra_seconds = 0.04 if quick else 0.25
        self._order = random.Random(0)
        # A failed capture would leave the default generator unusable for the remaining cases.
        self._generator = torch.Generator(device).manual_seed(0)
        self._stream = cuda.Stream()  # type: ignore[no-untyped-call]

    @contextmanager
    def session(self) -> Iterator[None]:
        """Moves all work to one side stream.

        The default stream cannot be captured, and autograd runs a backward on the streams where
        its forward ran and its leaves were first used. With one stream these cannot differ.
        """
        with cuda.stream(self._stream):
            yield

    def randn(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def copies_past_l2(self, nbytes: int) -> int:
        """How many copies of this size it takes for each to leave L2 before it is used again."""
        l2_bytes: int = cuda.get_device_properties().L2_cache_size
        return min(math.ceil(_L2_MULTIPLE * l2_bytes / nbytes), _MAX_OPERAND_SETS)

    def rotation(self, make: Callable[[], Operands]) -> list[Operands]:
        """Operand sets that together overflow L2."""
        first = make()
        count = self.copies_past_l2(sum(tensor.nbytes for tensor in first))
        return [first, *(make() for _ in range(count - 1))]

    def gpu_time(
        self, variants: Mapping[str, Variant], rotation: Sequence[Operands], patience: float = 1
    ) -> Timing:
        """Time on the GPU alone, from graph replays. `patience` scales the time limit.

        Each variant is warmed up and captured before the next is first called.
        """
        baseline = next(iter(variants.values()))
        turns, gemms = {}, {}
        with graph_pool() as capture:
            baseline(*rotation[0])
            (one_pass,) = _gpu_clock([capture(_turn(baseline, rotation))])
            calls = [*rotation] * math.ceil(_GPU_TURN_US / one_pass)
            for name, variant in _with_control(variants):
                _warm_up(variant, rotation[0])
                turns[name] = capture(_turn(variant, calls))
                gemms[name] = _gemms(variant, rotation[0])  # a capture can change the tile
            timing = self._compare(turns, len(calls), _gpu_clock, patience)
        timing.gemms = {name: gemms[name] for name in variants if gemms[name]}
        return timing

    def wall_time(self, variants: Mapping[str, Variant], rotation: Sequence[Operands]) -> Timing:
        """Time with the host in the loop: ordinary calls, until the GPU has finished them.

        Every variant makes the same number of calls in a turn, and waits once at its end.
        """
        for variant in variants.values():
            _warm_up(variant, rotation[0])
        one_pass = min(host_clock([_turn(next(iter(variants.values())), rotation)] * 3))
        calls = [*rotation] * math.ceil(_WALL_TURN_US / one_pass)
        turns = {name: _turn(variant, calls) for name, variant in _with_control(variants)}
        return self._compare(turns, len(calls), host_clock, _WALL_PATIENCE)

    def reported_time(
        self, variants: Mapping[str, Callable[[int], float]], rounds: int | None = None
    ) -> Timing:
        """Wall time of variants that make the given number of calls and return its microseconds.

        Calls that are long enough to average out the noise can be kept to so many `rounds`.
        """
        warm = [min(variant(1), variant(1)) for variant in variants.values()]
        calls = math.ceil(_REPORTED_TURN_US / warm[0])
        turns: dict[str, Turn] = {
            name: partial(variant, calls) for name, variant in _with_control(variants)
        }
        return self._compare(turns, calls, _reported_clock, 0 if rounds else _WALL_PATIENCE, rounds)

    def first_call_time(
        self, variants: Mapping[str, Variant], operand_sets: list[Operands]
    ) -> dict[str, float]:
        """Mean host microseconds of calls that can be made only once, so without a control.

        Turns are far shorter than the launch queue, so the GPU never holds the host back.
        """
        calls_per_turn = 25
        totals = dict.fromkeys(variants, 0.0)
        names = list(variants)
        with collector_paused():
            for start in range(0, len(operand_sets), calls_per_turn):
                calls = operand_sets[start : start + calls_per_turn]
                turns = [_turn(variants[name], calls) for name in names]
                for name, us in zip(names, host_clock(turns, wait_for_gpu=False), strict=True):
                    totals[name] += us
                names.reverse()
        return {name: total / len(operand_sets) for name, total in totals.items()}

    def _schedule(self, names: list[str], rounds: int) -> list[str]:
        """Each shuffled round is followed by its mirror image, which cancels a steady drift."""
        orders = [self._order.sample(names, len(names)) for _ in range(rounds // 2)]
        return [name for order in orders for name in (*order, *reversed(order))]

    def _compare(
        self,
        turns: dict[str, Turn],
        calls: int,
        clock: Clock,
        patience: float,
        rounds: int | None = None,
    ) -> Timing:
        samples: dict[str, list[float]] = {name: [] for name in turns}

        def add_rounds(rounds: int) -> Timing:
            schedule = self._schedule(list(turns), rounds)
            with collector_paused():
                times = clock([turns[name] for name in schedule])
            for name, us in zip(schedule, times, strict=True):
                samples[name].append(us / calls)
            medians = {name: median(values) for name, values in samples.items()}
            control = medians.pop(_CONTROL) / next(iter(medians.values())) - 1
            return Timing(medians, control, len(samples[_CONTROL]))

        timing = add_rounds(rounds or self._rounds)
        deadline = time.perf_counter() + patience * self._extra_seconds
        while abs(timing.control) > _TOLERANCE and time.perf_counter() < deadline:
            timing = add_rounds(4)
        return timing
