"""The peak memory and the time of `from_pretrained`, for a Llama with the 8B's widths."""

import argparse
import multiprocessing
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from torch import nn

import torch_ltmatmul as lt

AUTO = transformers.AutoModelForCausalLM
WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
MOST_MEMORY = 1.15


def write_folders(root: Path, layers: int, device: str) -> None:
    config = transformers.AutoConfig.for_model(
        "llama", num_hidden_layers=layers, num_key_value_heads=8, **WIDTHS
    )
    with torch.device(device):
        model = AUTO.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.save_pretrained(root / "bf16")
    lt.quantize_weights(model).save_pretrained(root / "fp8")


def resident_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def peak_and_size(folder: Path, device: str) -> tuple[int, int]:
    """On the CPU the peak is of the resident set, with the pages of mapped files."""
    from transformers import LlamaForCausalLM  # so that its import is not counted

    on_cpu = device == "cpu"
    if not on_cpu:
        torch.cuda.reset_peak_memory_stats()
    before = resident_bytes("VmRSS") if on_cpu else torch.cuda.memory_allocated()
    model = lt.from_pretrained(LlamaForCausalLM, folder, device_map=device)
    peak = resident_bytes("VmHWM") if on_cpu else torch.cuda.max_memory_allocated()
    return peak - before, sum(tensor.nbytes for tensor in model.state_dict().values())


def seconds(load: Callable[[], nn.Module]) -> float:
    torch.cuda.empty_cache()
    start = time.perf_counter()
    load()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def compare_times(root: Path, rounds: int) -> bool:
    stock = partial(AUTO.from_pretrained, root / "bf16", device_map="cuda")
    loads = {
        "stock, bf16 folder": stock,
        "ours, FP8 folder": partial(lt.from_pretrained, AUTO, root / "fp8", device_map="cuda"),
        "ours, bf16 folder": partial(lt.from_pretrained, AUTO, root / "bf16", device_map="cuda"),
        "stock again": stock,
    }
    times = [[seconds(load) for load in loads.values()] for _ in range(rounds + 1)][1:]
    medians: list[float] = [statistics.median(column) for column in zip(*times, strict=True)]
    print("\n| onto the GPU | wall s | over stock |\n|---|---|---|")
    for name, median in zip(loads, medians, strict=True):
        print(f"| {name} | {median:.3f} | {median / medians[0]:.3f} |")
    return medians[1] <= medians[0]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="the 8B has 32")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    devices = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    with tempfile.TemporaryDirectory() as temporary:
        root, met = Path(temporary), True
        write_folders(root, arguments.layers, devices[0])
        if "cuda" in devices:
            met = compare_times(root, arguments.rounds)
        print("\n| folder | onto | peak GiB | model GiB | peak over model |\n|---|---|---|---|---|")
        cases = [(name, device) for device in devices for name in ("fp8", "bf16")]
        # A process for each case, because a peak of the resident set never goes down.
        with ProcessPoolExecutor(len(cases), multiprocessing.get_context("spawn")) as pool:
            runs = [pool.submit(peak_and_size, root / name, device) for name, device in cases]
            for (name, device), run in zip(cases, runs, strict=True):
                peak, size = run.result()
                sizes = f"{peak / 2**30:.2f} | {size / 2**30:.2f}"
                print(f"| {name} | {device} | {sizes} | {peak / size:.3f} |")
                met &= peak <= MOST_MEMORY * size
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
