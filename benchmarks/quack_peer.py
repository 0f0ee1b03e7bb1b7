"""quack's fused GEMMs and its head with a loss, on Hopper. The package is optional.

Its own tuner runs each of up to 44 tiles for 250 calls or more, which takes minutes at our sizes.
So the block's tiles are chosen by our timer, and the loss's by its tuner from fewer calls.
Its gated GEMMs try every tile, and the others those of `PLAIN_TILES`, in every cluster.
It keeps compiled kernels in `QUACK_CACHE_DIR`, and compiles `QUACK_COMPILE_WORKERS` at a time.
"""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .environment import installed_version
from .report import Report
from .timer import Operands, Timer, Variant

ACTIVATION = "swiglu-tanh"  # its cheaper SwiGLU, with a sigmoid from one approximate tanh
PLAIN_TILES = ((128, 128), (128, 192), (128, 256), (256, 128), (256, 192))
CHUNKS = (4096, 8192)  # its default, and all the tokens of our heads at once
TOLERANCE = 0.02  # two correct results in bf16 are under 1% apart
STOCK = "cuBLAS"
# Which candidates each form of the block may use for the four GEMMs that have no gate.
FORMS: dict[str, Callable[[str], bool]] = {
    "quack": lambda candidate: candidate != STOCK,
    "quack + cuBLAS": lambda candidate: candidate == STOCK,
    "faster of each": lambda candidate: True,
}
GATED, GATED_BACKWARD = "gate and up", "hidden gradients"


def available(timer: Timer, report: Report) -> bool:
    """If not, the report says why."""
    if installed_version("quack-kernels") is None:
        report.skip("quack", "quack-kernels is not installed")
    elif timer.quick or timer.device.type != "cuda" or torch.cuda.get_device_capability() != (9, 0):
        report.skip("quack", "it needs a Hopper GPU, and a run that is not quick")
    else:
        return True
    return False


def check(theirs: Sequence[Tensor], ours: Sequence[Tensor]) -> None:
    for index, (result, expected) in enumerate(zip(theirs, ours, strict=True)):
        error = ((result.float() - expected.float()).norm() / expected.float().norm()).item()
        if not error <= TOLERANCE:
            raise ArithmeticError(f"quack's result {index} differs from ours by {error:.1%}")


def interleave(gate: Tensor, up: Tensor) -> Tensor:
    """The one weight that its gated GEMMs take: a row of each in turn."""
    return torch.stack((gate, up), 1).flatten(0, 1).detach()


def _configs(tiles: Sequence[tuple[int, int]] | None = None) -> dict[str, Any]:
    """All that its tuner tries for a gated GEMM, or those with one of `tiles`."""
    return {
        f"{each.tile_m}x{each.tile_n}{' ping-pong' * each.pingpong} "
        f"in {each.cluster_m}x{each.cluster_n}": each
        for each in import_module("quack.gemm_config").get_all_configs("gated")
        if each.device_capacity == 9 and (tiles is None or (each.tile_m, each.tile_n) in tiles)
    }


def _candidates(gemm: str) -> dict[str, Variant]:
    quack = import_module("quack.gemm_interface")

    def plain(left: Tensor, right: Tensor, config: object) -> Tensor:
        out = left.new_empty(len(left), right.shape[1])
        quack.gemm_tuned.fn(left, right, out, config=config)  # `gemm` takes no config
        return out

    if gemm == GATED:
        forward = partial(quack.gemm_gated, activation=ACTIVATION)
        return {name: partial(forward, config=config) for name, config in _configs().items()}
    if gemm == GATED_BACKWARD:
        backward = partial(quack.gemm_dgated, activation=ACTIVATION)
        return {
            name + " dynamic" * dynamic: partial(backward, config=config, dynamic_scheduler=dynamic)
            for name, config in _configs().items()
            for dynamic in (False, True)
        }
    own = {name: partial(plain, config=config) for name, config in _configs(PLAIN_TILES).items()}
    return {STOCK: torch.mm, **own}


def _compiled(candidates: Mapping[str, Variant], operands: Operands) -> dict[str, Variant]:
    """Those that run. In a pool's scope, a call that must compile raises until that is done."""
    cache = import_module("quack.cache")
    pending, working = dict(candidates), {}
    with cache.pool_scope():
        while pending:
            for name in list(pending):
                try:
                    candidates[name](*operands)
                    working[name] = candidates[name]
                except cache.CompilePending:
                    continue
                except Exception as error:  # as in its tuner, a tile that fails is left out
                    print(f"quack cannot run {name}: {error!r}", file=sys.stderr)
                del pending[name]
            time.sleep(0.1 if pending else 0)
    return working


class Block:
    """A SwiGLU block as the six GEMMs of its `mlp_func`. Each is tuned when it first runs."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self.ranked: dict[str, dict[str, Variant]] = {}  # each GEMM's candidates, fastest first

    def _run(self, form: str, gemm: str, *operands: Tensor) -> Any:
        if gemm not in self.ranked:
            working = _compiled(_candidates(gemm), operands)
            times = self._timer.gpu_time(working, [operands], patience=0).microseconds
            self.ranked[gemm] = {
                name: working[name] for name in sorted(times, key=times.__getitem__)
            }
        ranked = self.ranked[gemm]
        name = next(filter(FORMS[form] if STOCK in ranked else None, ranked))
        return ranked[name](*operands)

    @torch.no_grad()
    def step(
        self, form: str, input: Tensor, gate_up: Tensor, down: Tensor, grad: Tensor
    ) -> Operands:
        """The output, and the gradients of `input`, `gate_up` and `down`."""
        run, input, down = partial(self._run, form), input.detach(), down.detach()
        hidden, product = run(GATED, input, gate_up.T)
        out = run("down", product, down.T)
        grad_hidden, product = run(GATED_BACKWARD, grad, down, hidden)
        grad_down = run("down's gradient", grad.T, product)
        grad_input = run("input's gradient", grad_hidden, gate_up)
        return out, grad_input, run("gate and up's gradient", grad_hidden.T, input), grad_down


def losses(width: int) -> dict[str, Callable[..., Tensor]]:
    """Its two ways to fuse a head with its loss, in chunks of each size."""
    tuner = import_module("quack.gemm_interface").gemm_tuned
    candidate = import_module("quack.autotuner").AutotuneConfig
    tuner.configs = [candidate(config=config) for config in _configs(PLAIN_TILES).values()]
    tuner._do_bench = partial(import_module("triton.testing").do_bench, warmup=5, rep=25)
    loss = import_module("quack.linear_cross_entropy").chunked_linear_cross_entropy
    # The scaled way cannot tell rows from columns in a chunk as long as it is wide.
    scaled = [chunk // 2 if chunk == width else chunk for chunk in CHUNKS]
    return {
        f"quack {way} {chunk}": partial(loss, chunk_size=chunk, use_scaled_exp=way == "scaled")
        for way, chunks in (("scaled", scaled), ("plain", CHUNKS))
        for chunk in chunks
    }
