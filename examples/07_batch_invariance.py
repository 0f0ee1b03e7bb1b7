"""A row's bits usually depend on the batch around it. Inside lt.batch_invariant() they do not."""

import sys

import torch

import torch_ltmatmul as lt

if not torch.cuda.is_available():
    print("This example needs a CUDA GPU.")
    sys.exit()

layer = lt.Linear(14336, 4096, device="cuda", dtype=torch.bfloat16)
x = torch.randn(2048, 14336, device="cuda", dtype=torch.bfloat16)


@torch.no_grad()
def sizes_that_change_bits() -> list[int]:
    whole = layer(x)
    return [m for m in (1, 7, 64, 333, 1024) if not torch.equal(layer(x[:m]), whole[:m])]


print("batch sizes that give other bits by default:", sizes_that_change_bits())
with lt.batch_invariant():
    changed = sizes_that_change_bits()
print("and inside batch_invariant():", changed)
assert not changed
