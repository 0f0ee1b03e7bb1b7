"""One module for each suite. Its `run` measures the cases and states the targets."""

from collections.abc import Callable

from ..report import Report
from ..timer import Timer
from . import (
    decode,
    fp8,
    fp8_error,
    fp8_kernels,
    fp8_quality,
    gated,
    gelu,
    host,
    invariant,
    kernels,
    linear,
    memory,
    mlp,
    others,
    routes,
    tuned,
    unaligned,
)

# `host` is first: no other suite has shown the library a token count yet, or started a compiler.
# `fp8` follows the others that compile, because torchao patches Inductor. `fp8_kernels` is last,
# because launches can stay slower once the profiler has run.
SUITES: dict[str, Callable[[Timer, Report], None]] = {
    "host": host.run,
    "linear": linear.run,
    "gelu": gelu.run,
    "unaligned": unaligned.run,
    "memory": memory.run,
    "kernels": kernels.run,
    "routes": routes.run,
    "others": others.run,
    "invariant": invariant.run,
    "mlp": mlp.run,
    "gated": gated.run,
    "tuned": tuned.run,
    "decode": decode.run,
    "fp8_error": fp8_error.run,
    "fp8_quality": fp8_quality.run,
    "fp8": fp8.run,
    "fp8_kernels": fp8_kernels.run,
}
