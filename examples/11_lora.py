"""PEFT's LoRA on a converted model: the block stays one op, with its adapter and once merged."""

import sys

import torch
from torch import nn

import torch_ltmatmul as lt

try:
    from peft import LoraConfig, get_peft_model
except ImportError:
    print("This example needs PEFT: pip install peft")
    sys.exit()

device = "cuda" if torch.cuda.is_available() else "cpu"

base = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(device)
model = lt.convert(get_peft_model(base, LoraConfig(r=8, target_modules=["0"])))
print(lt.report(base), end="\n\n")

x = torch.randn(32, 64, device=device)
optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-2)
for step in range(21):
    optimizer.zero_grad()
    loss = (model(x) - x).square().mean()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

expected = model(x)
merged = model.merge_and_unload()
torch.testing.assert_close(merged(x), expected, rtol=1e-4, atol=1e-4)
print("", lt.report(merged), sep="\n")
