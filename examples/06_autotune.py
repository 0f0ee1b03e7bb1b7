"""Tune once, save the choices, and load them where the model runs next."""

import tempfile
from pathlib import Path

import torch

import torch_ltmatmul as lt

device = "cuda" if torch.cuda.is_available() else "cpu"
if device == "cpu":
    print("No CUDA GPU: the calls below work, but there is nothing to tune.")

block = lt.MLP(256, 1024, activation="gelu_tanh", device=device, dtype=torch.bfloat16)
x = torch.randn(1024, 256, device=device, dtype=torch.bfloat16, requires_grad=True)


def step() -> None:
    block(x).square().mean().backward()


with lt.autotune():
    step()

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "plans.json")
    print("saved", lt.save_plans(path), "choices")
    lt.cache_clear()  # as in a new process
    print("loaded", lt.load_plans(path), "choices")

print(lt.explain(step))
