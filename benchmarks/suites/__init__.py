"""One module for each suite. Its `run` measures the cases and states the targets."""

from collections.abc import Callable

from ..report import Report
from ..timer import Timer
from . import (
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
}
