"""Trains one small GPT three times, with nn.Linear, lt.Linear and lt.MLP, and compares the runs.

All three start from the same weights and see the same batches.
"""

import argparse
import math
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from gpt import GPT, HEAD_WIDTH, Layers
from torch import Tensor, nn
from tqdm import tqdm

import torch_ltmatmul as lt

RUNS = {
    "nn.Linear": Layers(nn.Linear),
    "lt.Linear": Layers(lt.Linear),
    "lt.Linear + lt.MLP": Layers(lt.Linear, partial(lt.MLP, activation="gelu_tanh")),
}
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


class Result(NamedTuple):
    training_loss: float
    held_out_loss: float
    tokens_per_second: float
    gemms: int


def parse_arguments() -> tuple[argparse.Namespace, bytes]:
    """The settings, and the text to train on."""
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="a text file (default: Python's help)")
    for name, default in (GPU_SIZES if on_gpu else CPU_SIZES).items():
        meaning = f"{SIZE_HELP[name]} (default: {default})"
        parser.add_argument(f"--{name}", type=int, default=default, help=meaning)
    parser.add_argument("--learning-rate", type=float, default=1e-3 if on_gpu else 5e-3)
    parser.add_argument("--seed", type=int, default=0)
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


def draw_batches(text: Tensor, count: int, args: argparse.Namespace) -> Tensor:
    """Random windows of the text, `[count, batch, context + 1]`, as bytes on the device."""
    windows = text.unfold(0, args.context + 1, 1)
    generator = torch.Generator().manual_seed(args.seed)
    starts = torch.randint(len(windows), (count, args.batch), generator=generator)
    return windows[starts].to(args.device)


def loss_on(model: GPT, batch: Tensor) -> Tensor:
    with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
        loss: Tensor = model(batch.long())
    return loss


@torch.no_grad()
def evaluate(model: GPT, batches: Tensor) -> float:
    return torch.stack([loss_on(model, batch) for batch in batches]).mean().item()


def clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(name: str, batches: Tensor, held_out: Tensor, args: argparse.Namespace) -> Result:
    torch.manual_seed(args.seed)
    with torch.device(args.device):
        model = GPT(args.width, args.depth, args.context, RUNS[name])
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    def step(index: int) -> Tensor:
        ramp = min(1, 10 * (index + 1) / args.steps)
        decay = math.cos(0.5 * math.pi * index / args.steps)
        optimizer.param_groups[0]["lr"] = args.learning_rate * ramp * decay
        optimizer.zero_grad()
        loss = loss_on(model, batches[index])
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    # Loading kernels and building plans happen once, and are left out of the speed.
    gemms = lt.explain(lambda: torch.autograd.backward(loss_on(model, batches[0])))
    warm_up = min(10, args.steps // 2)
    with tqdm(range(args.steps), desc=name, unit=" steps") as bar:
        for index in bar:
            if index == warm_up:
                start = clock(args.device)
            loss = step(index)
            if index % 25 == 24:  # reading the loss waits for the GPU
                bar.set_postfix_str(f"loss {loss.item():.3f}", refresh=False)
        speed = (args.steps - warm_up) * args.batch * args.context / (clock(args.device) - start)
    training_loss = evaluate(model, batches[:EVALUATION_BATCHES])
    return Result(training_loss, evaluate(model, held_out), speed, len(gemms))


def print_results(results: dict[str, Result]) -> None:
    line = "{:<20}{:>15}{:>15}{:>12}{:>10}{:>28}".format
    columns = (
        "training loss",
        "held-out loss",
        "tokens/s",
        "speed-up",
        "our cuBLASLt GEMMs a step",
    )
    print("\n" + line("", *columns))
    baseline = results["nn.Linear"].tokens_per_second
    for name, (training, held_out, speed, gemms) in results.items():
        losses = f"{training:.4f}", f"{held_out:.4f}"
        print(line(name, *losses, f"{speed:,.0f}", f"{speed / baseline:.2f}x", gemms))


def main() -> None:
    args, text = parse_arguments()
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
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    split = len(data) - len(data) // HELD_OUT_PART
    batches = draw_batches(data[:split], args.steps, args)
    held_out = draw_batches(data[split:], EVALUATION_BATCHES, args)
    print_results({name: train(name, batches, held_out, args) for name in RUNS})


if __name__ == "__main__":
    main()
