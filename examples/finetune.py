"""Fine-tunes a pretrained model with LoRA, on 16-bit and on FP8 weights, and saves it for anyone.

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
from torch_ltmatmul.functional import SCALINGS

WINDOW = 128
TOLERANCE = 0.01
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    windows = windows.to(model.device)
    return math.exp(model.eval()(windows, labels=windows).loss.item())


def fine_tuned(model: Any, windows: torch.Tensor, steps: int, folder: str) -> Any:
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
    lt.convert(model, logits=False)  # after the adapters are there
    print(lt.report(model).totals)
    settings = TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=2e-3,
        per_device_train_batch_size=2,
        bf16=model.dtype == torch.bfloat16,
        use_cpu=DEVICE == "cpu",
        save_strategy="no",
        report_to=[],
    )
    examples: Any = [{"input_ids": window, "labels": window} for window in windows]
    Trainer(model, settings, train_dataset=examples).train()
    return model


def ship(name: str, scaling: Any, dtype: str, steps: int, folder: str) -> bool:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    text = " ".join(" ".join(topics.values()).split())  # Python's own manual
    windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, WINDOW, WINDOW)
    is_held_out = torch.arange(len(windows)) % (len(windows) // 16) == 1
    held_out = windows[is_held_out]

    is_frozen, options = scaling != "none", {"dtype": dtype, "device_map": DEVICE}
    if is_frozen:
        model = lt.from_pretrained(AutoModelForCausalLM, name, scaling=scaling, **options)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, **options)
    before = perplexity(model, held_out)
    model = fine_tuned(model, windows[~is_held_out], steps, folder)
    if is_frozen:  # a merge needs the real weights
        model = lt.quantize_weights(lt.dequantize_weights(model).merge_and_unload(), scaling)
    else:
        model = model.merge_and_unload()
    saved = perplexity(model, held_out)
    model.save_pretrained(folder)

    stock: Any = AutoModelForCausalLM.from_pretrained(folder, device_map=DEVICE)  # nothing of ours
    reloaded = perplexity(stock, held_out)
    prompt = tokenizer("A Python class is", return_tensors="pt").to(DEVICE)
    answer = stock.generate(**prompt, max_new_tokens=16, do_sample=False)
    print(
        f"{scaling}: perplexity {before:.3f} before LoRA, {saved:.3f} as saved, {reloaded:.3f} in "
        f"stock transformers ({reloaded / saved - 1:+.2%})\n  {tokenizer.decode(answer[0])!r}"
    )
    return abs(reloaded / saved - 1) <= TOLERANCE


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--scaling",
        choices=["none", *SCALINGS],
        nargs="+",
        default=["none", "row"],
        help="of the FP8 weights; none leaves the weights in --dtype",
    )
    default = "bfloat16" if DEVICE == "cuda" else "float32"  # most CPUs are slow in 16 bits
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=default)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--out", help="a folder in which each scaling's checkpoint is kept")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = arguments.out or temporary
        agrees = [
            ship(arguments.model, scaling, arguments.dtype, arguments.steps, f"{root}/{scaling}")
            for scaling in arguments.scaling
        ]
    return int(not all(agrees))


if __name__ == "__main__":
    sys.exit(main())
