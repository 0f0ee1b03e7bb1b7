"""A variant of a model under `torch.compile`, as a worker process holds it."""

import sys
import time
from importlib import import_module
from pathlib import Path

import torch
from torch import cuda

import torch_ltmatmul as lt

from .contenders import REWRITTEN, Contender
from .gpu_lock import GpuLock
from .model_tables import label
from .models import Model
from .report import Cells
from .timer import collector_paused, host_clock


class CompiledContender(Contender):
    """Compiles when it is made. From then on its caller sees to it that the GPU is free."""

    def __init__(
        self, model: Model, variant: str, device: torch.device, lock: Path, whole: bool = True
    ) -> None:
        start = time.perf_counter()
        # Most of this is imports, so it goes without the lock: the fills end long before any
        # process has traced its model and begins to time kernels.
        super().__init__(model, variant, device)
        self.rest()  # freezing leaves the 16-bit weights in the allocator's cache
        options = lt.compile_options() if variant == REWRITTEN else None
        if whole:  # or else it is eager, or compiled in parts, and only needs the process
            self.forward = torch.compile(self.module, dynamic=False, options=options)
        with GpuLock(lock).held_unless_compiling():
            try:
                self.step()
            finally:
                self.rest()
        self.module.cpu()  # all the variants' weights would leave no room for a step
        self.rest()
        self._device: torch.device | None = device
        self._seconds = time.perf_counter() - start
        print(f"Compiled {label(model, variant)} in {self._seconds:.0f} s", file=sys.stderr)

    def _fetch_weights(self) -> None:
        if self._device is not None:
            self.module.to(self._device)
            self._device = None

    def examine(self) -> Cells:
        self._fetch_weights()
        cells = super().examine()
        graphs = import_module("torch._dynamo.utils").counters["stats"]["unique_graphs"]
        self.rest()
        return {**cells, "graphs": graphs, "ready after s": self._seconds}

    def time_steps(self, count: int) -> float:
        """Wall microseconds of `count` steps, until the GPU has finished them."""

        def turn() -> None:
            for _ in range(count):
                self.step()

        self._fetch_weights()
        with collector_paused():
            return host_clock([turn])[0]

    def rest(self) -> None:
        """Hands the activations' memory back, for the other processes."""
        cuda.synchronize()
        cuda.empty_cache()
