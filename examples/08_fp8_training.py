"""Training in FP8: the parameters stay as they are, and all three GEMMs of a layer run in FP8."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_ltmatmul as lt
from torch_ltmatmul.functional import BlockScaling

device = "cuda" if torch.cuda.is_available() else "cpu"  # the CPU emulates the same rounding

torch.manual_seed(0)
x = torch.randn(250, 128, device=device)  # any token count will do
target = x.roll(1, dims=1).tanh()


def train(fp8: BlockScaling | None) -> float:
    torch.manual_seed(1)
    model = nn.Sequential(
        lt.Float8Linear(128, 128, scaling=fp8) if fp8 else lt.Linear(128, 128),
        lt.MLP(128, 256, fp8=fp8),
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(20):
        with torch.autocast(device, torch.bfloat16):
            loss = F.mse_loss(model(x), target)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    return loss.item()


for scaling in (None, "tensor", "row", "block"):
    print(f"{scaling or 'bf16':>6}: loss {train(scaling):.4f}")
