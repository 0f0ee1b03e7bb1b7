"""The examples' GPT, trained on the standard library's sources with its step in a CUDA graph."""

import sys
import sysconfig
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .graphs import Turn, graph_pool

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))  # scripts, and not a package

from gpt import GPT, OURS, STOCK, Layers, float8_layers
from training import Trainer, draw_batches

__all__ = ["OURS", "STOCK", "Corpus", "Layers", "Trainer", "float8_layers", "load_corpus", "train"]

WIDTH, DEPTH, CONTEXT, BATCH = 512, 4, 256, 32
LEARNING_RATE = 1e-3
EVALUATION_BATCHES = 64
_SEED = 0
_HELD_OUT_PART = 10  # every tenth file is never trained on
_EAGER_STEPS = 3  # they build plans and the optimizer's state, which a capture must find ready
# Not every installation has the first four, and the last is tables.
_LEFT_OUT = ("site-packages", "dist-packages", "test", "idlelib", "encodings")


class Corpus(NamedTuple):
    """Batches on the device, and how many times the training ones cover their text."""

    training: Tensor
    held_out: Tensor
    passes: float


def load_corpus(steps: int, device: torch.device) -> Corpus:
    root = Path(sysconfig.get_path("stdlib"))
    paths = sorted([*root.glob("*.py"), *root.glob("*/*.py")])
    files = [path.read_bytes() for path in paths if path.parent.name not in _LEFT_OUT]
    held_out = b"".join(files[::_HELD_OUT_PART])
    del files[::_HELD_OUT_PART]
    training = b"".join(files)
    draw = partial(draw_batches, batch=BATCH, context=CONTEXT, seed=_SEED)
    return Corpus(
        draw(training, steps).to(device),
        draw(held_out, EVALUATION_BATCHES).to(device),
        steps * BATCH * CONTEXT / len(training),
    )


def train(layers: Layers, batches: Tensor) -> Trainer[GPT]:
    """One step for each batch, always from the same initial weights."""
    torch.manual_seed(_SEED)
    with batches.device:
        model = GPT(WIDTH, DEPTH, CONTEXT, layers)
    trainer = Trainer(model, LEARNING_RATE, capturable=batches.is_cuda)
    current = torch.empty_like(batches[0])
    step: Turn = partial(trainer.step, current)
    with graph_pool() as capture:
        for index, batch in enumerate(batches):
            current.copy_(batch)
            trainer.schedule(index, len(batches))
            if index == _EAGER_STEPS:
                step = capture(step)  # which also replays it once
            else:
                step()
    return trainer
