"""An MLP's backward as four GEMMs whose epilogues do all the rest: by route, then by hand.

It has the fewest kernels, which need not make it the fastest: `python -m benchmarks routes`
compares it with the other routes.
"""

import torch

import torch_ltmatmul as lt

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.bfloat16

block = lt.MLP(256, 1024, activation="gelu_tanh", device=device, dtype=dtype)
x = torch.randn(512, 256, device=device, dtype=dtype, requires_grad=True)
grad_out = torch.randn_like(x)

with lt.force_route("fused", "dgelu_bgrad", "bgradb"):
    print(lt.explain(lambda: block(x).backward(grad_out)))

w1, b1, w2, b2 = block.parameters()
with torch.no_grad():
    hidden = lt.matmul_epilogue(x, w1.T, "gelu_aux_bias", bias=b1)
    # The GELU's derivative and the first bias gradient ride on the hidden layer's gradient.
    first = lt.matmul_epilogue(grad_out, w2, "dgelu_bgrad", aux=hidden.aux)
    # The second bias gradient is the sum of an operand of the second weight gradient.
    second = lt.matmul_epilogue(grad_out.T, hidden.out, "bgrada")
    grad_w1 = lt.matmul_epilogue(first.out.T, x).out
    grad_x = lt.matmul_epilogue(first.out, w1).out

for name, by_hand, by_route in (
    ("input", grad_x, x.grad),
    ("fc1.weight", grad_w1, w1.grad),
    ("fc1.bias", first.bias_grad, b1.grad),
    ("fc2.weight", second.out, w2.grad),
    ("fc2.bias", second.bias_grad, b2.grad),
):
    assert by_hand is not None and by_route is not None
    difference = torch.dist(by_hand, by_route) / torch.linalg.vector_norm(by_route)
    print(f"the gradients of {name} differ by {difference:.1e}")
    assert difference < 0.02
