"""One module for each suite. Its `run` measures the cases and states the targets."""

from collections.abc import Callable
from functools import partial

from ..models import Scope
from ..report import Report
from ..timer import Timer
from . import (
    compiled,
    decode,
    drawn,
    experts,
    experts_model,
    fp8,
    fp8_error,
    fp8_kernels,
    fp8_quality,
    fresh,
    gated,
    gelu,
    generation,
    heads,
    host,
    invariant,
    kernels,
    language,
    language_quality,
    linear,
    lora,
    lora_model,
    loss,
    memory,
    mlp,
    models,
    norm,
    others,
    packed,
    routes,
    serving,
    tuned,
    unaligned,
)

# `host` is first: no other suite has shown the library a token count yet, or started a compiler.
# `fp8` follows the others that compile, because torchao patches Inductor. `models` and
# `fp8_kernels` are last, because launches can stay slower once the profiler has run, and only
# `models` has wall times, which it takes first.
SUITES: dict[str, Callable[[Timer, Report], None]] = {
    "host": host.run,
    "linear": linear.run,
    "gelu": gelu.run,
    "unaligned": unaligned.run,
    "memory": memory.run,
    "kernels": kernels.run,
    "routes": routes.run,
    "others": others.run,
    "fresh": fresh.run,
    "heads": heads.run,
    "drawn": drawn.run,
    "invariant": invariant.run,
    "mlp": mlp.run,
    "gated": gated.run,
    "packed": packed.run,
    "norm": norm.run,
    "loss": loss.run,
    "lora": lora.run,
    "experts": experts.run,
    "tuned": tuned.run,
    "decode": decode.run,
    "fp8_error": fp8_error.run,
    "fp8_quality": fp8_quality.run,
    "fp8": fp8.run,
    "language_quality": language_quality.run,
    "generation": generation.run,
    "serving": serving.run,
    "compiled": compiled.run,
    "language": language.run,
    "lora_model": lora_model.run,
    "experts_model": experts_model.run,
    "models": models.run,
    "fp8_kernels": fp8_kernels.run,
}
# Parts of those suites that can be run alone.
PARTS: dict[str, Callable[[Timer, Report], None]] = {
    "gated.quack": gated.against_quack,
    "loss.quack": loss.against_quack,
    "serving.generate": serving.whole_calls,
}


def scoped(scope: Scope) -> dict[str, Callable[[Timer, Report], None]]:
    """`SUITES` and `PARTS`, with those of whole models kept to `scope`."""
    return (
        SUITES
        | PARTS
        | {
            "compiled": partial(compiled.run, scope=scope),
            "language": partial(language.run, kernels=scope.kernels),
            "lora_model": partial(lora_model.run, kernels=scope.kernels),
            "experts_model": partial(experts_model.run, kernels=scope.kernels),
            "serving": partial(serving.run, kernels=scope.kernels),
            "serving.generate": partial(serving.whole_calls, kernels=scope.kernels),
            "models": partial(models.run, scope=scope),
        }
    )
