"""A memory-bound kernel's bandwidth, against that of a copy in the same rounds."""

from typing import NamedTuple

from .report import Table
from .timer import Operands, Timer, Variant

SIZES = ((16384, 4096), (8192, 14336))

# The driver's copy and an element-wise kernel differ a little. The faster one is the ceiling.
COPIES: dict[str, Variant] = {
    "clone": lambda tensor, *_: tensor.clone(),
    "neg": lambda tensor, *_: tensor.neg(),
}


class Kernel(NamedTuple):
    """It reads and writes whole bf16 tensors of `size`; sums and scales are too small to count."""

    name: str
    size: tuple[int, int]
    reads: int
    writes: float
    run: Variant

    def measure(self, timer: Timer, table: Table) -> None:
        def operands() -> Operands:
            return tuple(timer.randn(*self.size) for _ in range(self.reads))

        with table.case(f"{self.size[0]}x{self.size[1]} {self.name}") as row:
            rotation = timer.rotation(operands)
            timing = timer.gpu_time({**COPIES, "ours": self.run}, rotation)
            kilobytes = rotation[0][0].nbytes / 1e3  # per microsecond, these are GB/s
            copy = 2 * kilobytes / min(timing.microseconds[name] for name in COPIES)
            ours = (self.reads + self.writes) * kilobytes / timing.microseconds["ours"]
            row.add_times(timing)
            row.cells.update({"copy GB/s": copy, "ours GB/s": ours, "share of copy": ours / copy})
