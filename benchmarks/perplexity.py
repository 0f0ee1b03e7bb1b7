"""A pretrained model's perplexity before and after `quantize_weights`, on text from Python."""

import argparse
import copy
import math
import sys
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm.auto import tqdm

import torch_ltmatmul as lt
from torch_ltmatmul.functional import SCALINGS

WINDOW = 512
TOLERANCE = 0.02


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens each")
    parser.add_argument("--device", default="cpu", help="the CPU emulates FP8")
    arguments = parser.parse_args(argv)
    if arguments.windows < 1:
        parser.error(f"--windows must be positive, but got {arguments.windows}")
    return arguments


def spread_windows(tokens: list[int], count: int) -> Tensor:
    """`count` windows at even distances, so that no single topic decides the result."""
    windows = torch.tensor(tokens).unfold(0, WINDOW, WINDOW)
    return windows[:: max(len(windows) // count, 1)][:count]


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor, label: str) -> float:
    losses = [
        F.cross_entropy(model(window[None]).logits[0, :-1], window[1:]).item()
        for window in tqdm(windows, desc=label, leave=False, disable=None)
    ]
    return math.exp(sum(losses) / len(losses))


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        print("This benchmark needs: pip install transformers", file=sys.stderr)
        return 1
    model: nn.Module = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to(arguments.device).eval()
    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
    windows = spread_windows(tokens, arguments.windows).to(arguments.device)

    baseline = perplexity(model, windows, "float32")
    print(f"{arguments.model} on {arguments.device}, {windows.numel()} tokens\n")
    print("| weights | FP8 layers | perplexity | change |\n|---|---|---|---|")
    print(f"| float32 | 0 | {baseline:.3f} | |", flush=True)
    within_tolerance = True
    for scaling in SCALINGS:
        quantized = lt.quantize_weights(copy.deepcopy(model), scaling)
        layers = sum(isinstance(module, lt.QuantizedLinear) for module in quantized.modules())
        value = perplexity(quantized, windows, scaling)
        change = value / baseline - 1
        print(f"| {scaling} | {layers} | {value:.3f} | {change:+.2%} |", flush=True)
        within_tolerance &= change <= TOLERANCE
    if not within_tolerance:
        print(f"\nA scaling raised the perplexity by more than {TOLERANCE:.0%}.")
    return int(not within_tolerance)


if __name__ == "__main__":
    sys.exit(main())
