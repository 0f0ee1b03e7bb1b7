"""`python -m tests.support.soak DEVICE CALLS` makes the calls, and prints memory use as JSON."""

import json
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import torch_ltmatmul as lt
from tests.support.forms import FORMS, assert_only_rounded, lossless_operands

SCHEDULES, STREAMS = 5, 4
WARM_UP = SCHEDULES * STREAMS  # rounds, in which each schedule meets each stream
ROUNDS = 5 * WARM_UP
CACHE_CAPACITY = 64
WIDTHS = ((64, 128), (256, 72), (45, 27), (512, 256))

# How often each form is drawn. Most calls are the cheapest, so that a million take under a minute.
WEIGHTS = {"linear": 300, "matmul_epilogue": 10, "mlp": 4, "gated_mlp": 4}
TRAINING_SHARE = 0.04  # of the bursts


class Layer:
    def __init__(self, form, k, n, device, max_tokens):
        operands = lossless_operands((max_tokens,), k, n, device)
        self.input, weight, bias, self.grad = operands.values()
        self.call, self.trains = form.build(weight, bias), bool(form.trains)
        self.exact = self.input.double() @ weight.double().T + bias

    def repeat(self, tokens, training, calls):
        input = self.input[:tokens].requires_grad_(training)
        with torch.set_grad_enabled(training):
            for _ in range(calls):
                out = self.call(input)
                if training:
                    torch.autograd.grad(out, input, self.grad[:tokens])
        return out.detach()


def schedule(layers, weights, calls, rng):
    """Bursts of calls with one shape. Some are long enough for a plan to count as hot."""
    bursts = []
    while calls:
        (layer,) = rng.choices(layers, weights)
        tokens = round(len(layer.input) ** rng.random())
        training = layer.trains and rng.random() < TRAINING_SHARE
        length = min(calls, 1 if training else 300 if rng.random() < 0.005 else rng.randint(1, 12))
        bursts.append((layer, tokens, training, length))
        calls -= length
    return bursts


def play(bursts, stream):
    with torch.cuda.stream(stream):
        for i, (layer, tokens, *options) in enumerate(bursts):
            out = layer.repeat(tokens, *options)
            if i % 200 == 0:
                assert_only_rounded(out, layer.exact[:tokens])


def snapshot(device):
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    state = {"host_bytes": resident_pages * os.sysconf("SC_PAGE_SIZE"), **lt.cache_info()._asdict()}
    if device == "cuda":
        torch.cuda.synchronize()
        time.sleep(0.1)  # autograd's thread lets go of its results late
        state["gpu_bytes"] = torch.cuda.memory_allocated()
        state["gpu_reserved_bytes"] = torch.cuda.memory_reserved()
    return state


def soak(device, calls):
    lt.set_cache_capacity(CACHE_CAPACITY)
    on_gpu, rng = device == "cuda", random.Random(0)
    layers = [Layer(f, *size, device, 1024 if on_gpu else 16) for f in FORMS for size in WIDTHS]
    weights = [WEIGHTS.get(form.name, 1) for form in FORMS for _ in WIDTHS]
    schedules = [schedule(layers, weights, calls // ROUNDS, rng) for _ in range(SCHEDULES)]
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(STREAMS)]
    report, start = {"calls": 0, "start": snapshot(device)}, time.monotonic()
    for i in range(ROUNDS):
        if i == WARM_UP:
            report["warm"] = snapshot(device)
        bursts = schedules[i % SCHEDULES]
        threads = 3 if i % SCHEDULES == 0 else 1  # new ones in every round
        with ThreadPoolExecutor(threads) as pool:
            jobs = [(bursts[t::threads], streams[(i + t) % STREAMS]) for t in range(threads)]
            list(pool.map(play, *zip(*jobs, strict=True)))
        report["calls"] += sum(length for *_, length in bursts)
    return report | {"end": snapshot(device), "seconds": round(time.monotonic() - start, 1)}


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps(soak(sys.argv[1], int(sys.argv[2]))))
