"""An epilogue works on a GEMM's result before it is written, and so saves a pass over memory."""

import torch
import torch.nn.functional as F

import torch_ltmatmul as lt

device = "cuda" if torch.cuda.is_available() else "cpu"

x = torch.randn(512, 256, device=device)
weight = torch.randn(1024, 256, device=device) / 16
bias = torch.randn(1024, device=device)
pre_activation = F.linear(x, weight, bias)

# lt.linear chooses the epilogue.
out = lt.linear(x, weight, bias, "relu")
torch.testing.assert_close(out, pre_activation.relu(), rtol=1e-4, atol=1e-4)
print(lt.explain(lt.linear, x, weight, bias, "relu"))

# lt.matmul_epilogue takes it by cuBLASLt's name, so "gelu" is the tanh form here.
result = lt.matmul_epilogue(x, weight.T, "gelu_aux_bias", bias=bias)
expected = F.gelu(pre_activation, approximate="tanh")
torch.testing.assert_close(result.out, expected, rtol=1e-4, atol=1e-4)
torch.testing.assert_close(result.aux, pre_activation, rtol=1e-4, atol=1e-4)
print("gelu_aux_bias returned the activation and, as aux, its input")
