"""lt.Plan is one cuBLASLt call with its algorithm, output and workspace in the caller's hands."""

import sys

import torch

import torch_ltmatmul as lt

if not torch.cuda.is_available():
    print("This example needs a CUDA GPU.")
    sys.exit()

a = torch.randn(2048, 1024, device="cuda", dtype=torch.bfloat16)
b = torch.randn(1024, 4096, device="cuda", dtype=torch.bfloat16) / 32
bias = torch.randn(4096, device="cuda", dtype=torch.bfloat16)

plan = lt.Plan(a, b, "relu_bias", bias=bias)
for candidate in plan.autotune(a, b, bias=bias):
    print(f"{candidate.microseconds:8.1f} us  {candidate.algorithm}")
print("selected:", plan)

# Given its buffers, a call allocates nothing.
out = a.new_empty(2048, 4096)
workspace = torch.empty(plan.workspace_size, device="cuda", dtype=torch.uint8)
plan(a, b, bias=bias, out=out, workspace=workspace)

expected = (a.double() @ b.double() + bias).relu()
torch.testing.assert_close(out.double(), expected, rtol=0.02, atol=0.02)
