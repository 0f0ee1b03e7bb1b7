"""Frozen FP8 weights: a model at half the size of bf16, and a copy loaded at that size."""

import torch
from torch import nn

import torch_ltmatmul as lt

device = "cuda" if torch.cuda.is_available() else "cpu"


def build(device: str) -> nn.Module:
    layers = nn.Sequential(
        nn.Linear(512, 2048, device=device), nn.GELU(), nn.Linear(2048, 512, device=device)
    )
    return layers.bfloat16().requires_grad_(False)


def megabytes(model: nn.Module) -> float:
    return float(sum(tensor.nbytes for tensor in model.state_dict().values())) / 1e6


model = build(device)
x = torch.randn(4, 512, device=device, dtype=torch.bfloat16)
expected, size = model(x), megabytes(model)

lt.quantize_weights(model, "row")
error = (model(x) - expected).norm() / expected.norm()
print(
    model, f"{size:.2f} MB became {megabytes(model):.2f} MB, with an error of {error:.1%}", sep="\n"
)

# On the meta device the bf16 weights never exist. For files, see lt.load_fp8_checkpoint.
twin = lt.quantize_weights(build("meta"), "row")
twin.load_state_dict(model.state_dict(), assign=True)
assert torch.equal(twin(x), model(x))
