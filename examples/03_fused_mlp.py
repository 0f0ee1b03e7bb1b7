"""A transformer's MLP block, with its residual, as one op forward and one backward."""

import torch

import torch_ltmatmul as lt

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.bfloat16

x = torch.randn(512, 256, device=device, dtype=dtype, requires_grad=True)
blocks = [
    lt.MLP(256, 1024, activation="gelu_tanh", device=device, dtype=dtype),
    # SwiGLU. With recompute, backward keeps one hidden tensor less and works it out again.
    lt.GatedMLP(256, 704, recompute=True, device=device, dtype=dtype),
]


def step(block: torch.nn.Module) -> None:
    block(x, residual=x).square().mean().backward()


for block in blocks:
    print(block, lt.explain(step, block), sep="\n")
