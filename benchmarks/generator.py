"""A language model that generates with a static cache, as a worker process holds it.

With such a cache, transformers runs the prompt eagerly and compiles the step that decodes a token,
with `mode="reduce-overhead"`. Each call makes a new cache, and has to record a new CUDA graph if
that lies at new addresses. All of this is left at its defaults.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, cuda

from .gpu_lock import GpuLock
from .profiling import KernelTotal, kernel_totals, launches
from .report import Cells
from .timer import collector_paused, host_clock

WARM_UP_TOKENS = 4  # the prompt's, and one each to compile, to record and to replay


def _twins(module: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each parameter of the later layers, with the first layer's."""
    first, *later = module.model.layers
    for layer in later:
        yield from zip(layer.parameters(), first.parameters(), strict=True)


class Generator:
    """Compiles when it is made. Until `fill`, its layers share weights, to leave others room."""

    def __init__(
        self,
        build: Callable[[], Any],
        prompt: tuple[int, int],
        new_tokens: int,
        device: torch.device,
        lock: Path,
    ) -> None:
        gpu = GpuLock(lock)
        self._new_tokens, self._recordings = new_tokens, 0
        self._token_seconds: list[float] = []
        import_module("transformers.models.llama.modeling_llama")  # too slow for inside the lock
        with gpu.held(), device:
            self.module = build()
            for parameter, first in _twins(self.module):
                parameter.data = first.data
            self._prompt = torch.randint(self.module.config.vocab_size, prompt)
            cuda.empty_cache()
        import_module("torch._dynamo").callback_handler.register_end_callback(self._note)
        with gpu.held_unless_compiling():
            self._generate(WARM_UP_TOKENS)
            cuda.empty_cache()

    def _note(self, finished: Any) -> None:
        self._recordings += finished.callback_trigger.name == "CUDAGRAPH_RECORDING"

    def _generate(self, tokens: int) -> None:
        moments = []

        def clock(_: Tensor, scores: Tensor) -> Tensor:
            moments.append(time.perf_counter())  # `generate` waits for the GPU after each token
            return scores

        self.module.generate(
            self._prompt,
            attention_mask=torch.ones_like(self._prompt),
            cache_implementation="static",
            use_cache=True,
            max_cache_len=self._prompt.shape[1] + self._new_tokens,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            do_sample=False,
            pad_token_id=0,
            logits_processor=[clock],
        )
        self._token_seconds += [later - earlier for earlier, later in pairwise(moments)]

    def fill(self) -> None:
        """Gives each layer weights in memory of its own."""
        for parameter, first in _twins(self.module):
            parameter.data = first.data.clone()
        self._token_seconds.clear()
        self._recordings = 0

    def time_calls(self, count: int) -> float:
        """Wall microseconds of `count` calls of `generate`."""
        with collector_paused():
            return sum(host_clock([lambda: self._generate(self._new_tokens)] * count))

    def examine(self) -> Cells:
        """A token's time in the calls since `fill`, and what shows that CUDA graphs ran them."""
        counters = import_module("torch._dynamo.utils").counters
        return {
            "ms a token": 1e3 * median(self._token_seconds),
            "graphs": counters["stats"]["unique_graphs"],
            "graph breaks": sum(counters["graph_break"].values()),
            "CUDA graphs recorded": self._recordings,
            "CUDA graphs refused": counters["inductor"]["cudagraph_skips"],
        }

    def kernels(self) -> list[KernelTotal]:
        """Those of one token: the launches that a call makes beyond a shorter one's."""
        shorter, longer = (partial(self._generate, WARM_UP_TOKENS + more) for more in (0, 1))
        return kernel_totals(longer, len(launches(shorter)))
