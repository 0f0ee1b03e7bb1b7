"""lt.Linear is an nn.Linear: the same constructor, state_dict and results."""

import torch
from torch import nn

import torch_ltmatmul as lt

device = "cuda" if torch.cuda.is_available() else "cpu"

stock = nn.Linear(256, 1024, device=device)
ours = lt.Linear(256, 1024, device=device)
ours.load_state_dict(stock.state_dict())

x = torch.randn(4, 100, 256, device=device, requires_grad=True)
torch.testing.assert_close(ours(x), stock(x), rtol=1e-4, atol=1e-4)

# One GEMM forward and two backward. On the CPU the op runs without cuBLASLt.
print(lt.explain(lambda: ours(x).square().mean().backward()))
print(lt.cache_info())
