"""Trains several forms of one model on the same batches, and prints a table of the runs."""

import argparse
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm
from training import HEAD_WIDTH, Trainer, draw_batches

GPU_SIZES = {"steps": 200, "width": 512, "depth": 4, "context": 256, "batch": 32}
CPU_SIZES = {"steps": 80, "width": 64, "depth": 2, "context": 64, "batch": 16}
SIZE_HELP = {
    "steps": "training steps in each run",
    "width": f"the model's width, a multiple of {HEAD_WIDTH}",
    "depth": "transformer blocks",
    "context": "bytes in a sequence",
    "batch": "sequences in a step",
}
HELD_OUT_PART = 10  # the last tenth of the text is never trained on
EVALUATION_BATCHES = 8
MIB = 2**20


class Result(NamedTuple):
    held_out_loss: float
    tokens_per_second: float
    kept_bytes: int
    peak_bytes: int | None  # only a GPU counts them
    gemms: int


def parse_arguments(description: str) -> tuple[argparse.Namespace, bytes]:
    """The settings, and the text to train on."""
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("file", nargs="?", type=Path, help="a text file (default: Python's help)")
    for name, default in (GPU_SIZES if on_gpu else CPU_SIZES).items():
        meaning = f"{SIZE_HELP[name]} (default: {default})"
        parser.add_argument(f"--{name}", type=int, default=default, help=meaning)
    parser.add_argument("--learning-rate", type=float, default=1e-3 if on_gpu else 5e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fp8", choices=("tensor", "row", "block"), help="the FP8 run's scaling")
    parser.set_defaults(device="cuda" if on_gpu else "cpu")
    args = parser.parse_args()

    for name in (*SIZE_HELP, "learning_rate"):
        if not (value := getattr(args, name)) > 0:
            parser.error(f"--{name.replace('_', '-')} must be positive, but got {value}")
    if args.width % HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {HEAD_WIDTH}, but got {args.width}")
    try:
        text = args.file.read_bytes() if args.file else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read {args.file}: {error.strerror}")
    if len(text) < (needed := HELD_OUT_PART * (args.context + 1)):
        parser.error(
            f"{args.file or 'the default text'} is too short: it has {len(text)} bytes, "
            f"and --context {args.context} needs {needed}"
        )
    return args, text


def clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(
    name: str,
    build: Callable[[], nn.Module],
    batches: Tensor,
    held_out: Tensor,
    args: argparse.Namespace,
) -> Result:
    torch.manual_seed(args.seed)
    model = build().to(args.device)
    trainer = Trainer(model, args.learning_rate)

    # Loading kernels and building plans happen once, and are left out of the speed.
    gemms = trainer.explain(batches[0])
    kept = trainer.bytes_kept(batches[0])
    if batches.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    warm_up = min(10, args.steps // 2)
    with tqdm(range(args.steps), desc=name, unit=" steps") as bar:
        for index in bar:
            if index == warm_up:
                start = clock(args.device)
            trainer.schedule(index, args.steps)
            loss = trainer.step(batches[index])
            if index % 25 == 24:  # reading the loss waits for the GPU
                bar.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
        speed = (args.steps - warm_up) * args.batch * args.context / (clock(args.device) - start)
    peak = torch.cuda.max_memory_allocated() if batches.is_cuda else None
    return Result(trainer.evaluate(held_out), speed, kept, peak, len(gemms))


def print_results(results: dict[str, Result]) -> None:
    line = "{:<20}{:>14}{:>11}{:>10}{:>10}{:>10}{:>11}".format
    columns = "held-out loss", "tokens/s", "speed-up", "kept MiB", "peak MiB", "our GEMMs"
    print("\n" + line("", *columns))
    baseline = next(iter(results.values())).tokens_per_second
    for name, (loss, speed, kept, peak, gemms) in results.items():
        speeds = f"{speed:,.0f}", f"{speed / baseline:.2f}x"
        memory = f"{kept / MIB:,.2f}", "-" if peak is None else f"{peak / MIB:,.1f}"
        print(line(name, f"{loss:.4f}", *speeds, *memory, gemms))
    print("\nKept: what a forward keeps for its backward. Our GEMMs: those of one step on a GPU.")


def compare(
    models: Mapping[str, Callable[[], nn.Module]], text: bytes, args: argparse.Namespace
) -> None:
    """The first of `models` is the baseline."""
    if args.device == "cuda":
        print(f"Training on {torch.cuda.get_device_name()} under bf16 autocast.")
    else:
        print("No CUDA GPU: a smaller model trains on the CPU, where cuBLASLt plays no part.")
        torch.set_num_threads(1)  # on a busy machine, threads make such small ops far slower
    print(
        f"{len(text):,} bytes of text, {args.depth} blocks of width {args.width}, "
        f"{args.steps} steps of {args.batch} x {args.context} bytes.",
        flush=True,
    )
    split = len(text) - len(text) // HELD_OUT_PART
    batches, held_out = (
        draw_batches(part, count, args.batch, args.context, args.seed).to(args.device)
        for part, count in ((text[:split], args.steps), (text[split:], EVALUATION_BATCHES))
    )
    print_results({name: train(name, models[name], batches, held_out, args) for name in models})
