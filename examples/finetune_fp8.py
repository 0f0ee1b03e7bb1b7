"""From a pretrained model to an FP8 folder that anyone can load, by way of LoRA on frozen weights.

It needs transformers, PEFT and compressed-tensors, and takes a few minutes on a CPU.
"""

import argparse
import math
import sys
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import torch_ltmatmul as lt
from torch_ltmatmul.functional import SCALINGS, Scaling

WINDOW = 128
TOLERANCE = 0.01


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    windows = windows.to(model.device)
    return math.exp(model.eval()(windows, labels=windows).loss.item())


def fine_tuned(model: Any, windows: torch.Tensor, steps: int, folder: str) -> Any:
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    settings = TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=2e-3,
        per_device_train_batch_size=2,
        save_strategy="no",
        report_to=[],
    )
    examples: Any = [{"input_ids": window, "labels": window} for window in windows]
    Trainer(model, settings, train_dataset=examples).train()
    return lt.dequantize_weights(model).merge_and_unload()  # a merge needs the real weights


def ship(name: str, scaling: Scaling, steps: int, folder: str) -> bool:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    text = " ".join(" ".join(topics.values()).split())  # Python's own manual
    windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, WINDOW, WINDOW)
    is_held_out = torch.arange(len(windows)) % (len(windows) // 16) == 1
    held_out = windows[is_held_out]

    # A CPU is slow in 16 bits. On a GPU, leave the dtype out and give a device_map.
    model = lt.from_pretrained(AutoModelForCausalLM, name, scaling=scaling, dtype=torch.float32)
    before = perplexity(model, held_out)
    model = lt.quantize_weights(fine_tuned(model, windows[~is_held_out], steps, folder), scaling)
    saved = perplexity(model, held_out)
    model.save_pretrained(folder)

    stock: Any = AutoModelForCausalLM.from_pretrained(folder)  # nothing of ours from here on
    reloaded = perplexity(stock, held_out)
    prompt = tokenizer("A Python class is", return_tensors="pt")
    answer = stock.generate(**prompt, max_new_tokens=16, do_sample=False)
    print(
        f"{scaling}: perplexity {before:.3f} before LoRA, {saved:.3f} as saved, {reloaded:.3f} in "
        f"stock transformers ({reloaded / saved - 1:+.2%})\n  {tokenizer.decode(answer[0])!r}"
    )
    return abs(reloaded / saved - 1) <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scaling", choices=SCALINGS, nargs="+", default=["row"])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--out", help="a folder in which each scaling's checkpoint is kept")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = arguments.out or temporary
        agrees = [
            ship(arguments.model, scaling, arguments.steps, f"{root}/{scaling}")
            for scaling in arguments.scaling
        ]
    return int(not all(agrees))


if __name__ == "__main__":
    sys.exit(main())
