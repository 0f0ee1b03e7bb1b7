"""Plain layers drawn at random from published models' widths, to find where we lose."""

import os
import random
from collections.abc import Iterator
from dataclasses import replace
from statistics import geometric_mean
from typing import NamedTuple

from ..report import Report
from ..timer import Timer
from ..workloads import DTYPES, Shape, Workload, linear

COUNT = 300
SEED = int(os.environ.get("LTMATMUL_SHAPE_SEED", "0"))
MOST_TOKENS = 16384
MOST_PRODUCTS = 2**39  # in a forward, which then takes under two milliseconds


class Widths(NamedTuple):
    model: int
    hidden: int
    keys: int
    classes: int


MODELS = {
    "BERT-base": Widths(768, 3072, 768, 30522),
    "Falcon-7B": Widths(4544, 18176, 64, 65024),
    "Gemma-2-2B": Widths(2304, 9216, 1024, 256000),
    "Gemma-3-1B": Widths(1152, 6912, 256, 262144),
    "GPT-2 XL": Widths(1600, 6400, 1600, 50257),
    "Llama-2-7B": Widths(4096, 11008, 4096, 32000),
    "Llama-2-13B": Widths(5120, 13824, 5120, 32000),
    "Llama-3.1-8B": Widths(4096, 14336, 1024, 128256),
    "Llama-3.1-70B": Widths(8192, 28672, 1024, 128256),
    "Llama-3.2-1B": Widths(2048, 8192, 512, 128256),
    "MiniLM": Widths(384, 1536, 384, 30522),
    "Phi-3-mini": Widths(3072, 8192, 3072, 32064),
    "Qwen2.5-0.5B": Widths(896, 4864, 128, 151936),
    "Qwen2.5-1.5B": Widths(1536, 8960, 256, 151936),
    "Qwen2.5-7B": Widths(3584, 18944, 512, 152064),
    "Qwen3-4B": Widths(2560, 9728, 1024, 151936),
    "SmolLM2-135M": Widths(576, 1536, 192, 49152),
    "ViT-L": Widths(1024, 4096, 1024, 1000),
    "Whisper-large": Widths(1280, 5120, 1280, 51866),
}


def layers(seed: int) -> Iterator[tuple[str, Workload]]:
    """Token counts are uniform in their logarithm."""
    draw = random.Random(seed)
    for _ in range(COUNT):
        name, (model, hidden, keys, classes) = draw.choice(list(MODELS.items()))
        kinds = {
            "qkv": (model, model + 2 * keys),
            "keys": (model, keys),
            "out": (model, model),
            "up": (model, hidden),
            "down": (hidden, model),
            "head": (model, classes),
            "score": (model, draw.choice((1, 1, 2, 2, 3, 4, 5, 10))),
        }
        kind, (k, n) = draw.choice(list(kinds.items()))
        tokens = round(min(MOST_TOKENS, MOST_PRODUCTS / (k * n)) ** draw.random())
        dtype, bias = draw.choice(("bf16", "bf16", "bf16", "fp16")), draw.random() < 0.5
        workload = replace(linear(Shape(tokens, k, n), bias=bias), dtype=DTYPES[dtype])
        yield f"{dtype} {name} {kind}{' with bias' * bias}", workload


def run(timer: Timer, report: Report) -> None:
    forward = report.table("Drawn layers, forward")
    training = report.table("Drawn layers, forward + backward")
    for label, workload in layers(SEED):
        workload.measure(timer, forward, label)
        workload.training().measure(timer, training, label)
    for table in report.tables:
        ratios = table.column("vs eager")
        report.at_least(0.95, f"{table.title}: worst vs eager", ratios)
        report.at_least(1.0, f"{table.title}: geometric mean vs eager", ratios, geometric_mean)
