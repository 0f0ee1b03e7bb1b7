"""`lt.packed_gated_mlp` hands each argument to its op, and other subclasses to PyTorch."""

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import PACKED, trainable


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", [torch.Tensor, Tagged])
@pytest.mark.parametrize("gate_first", [True, False])
def test_values_and_gradients(device, gate_first, kind):
    def results(block, kind):
        leaves = trainable(operands)
        input = leaves["input"].as_subclass(kind)
        out = block(**leaves | {"input": input}, activation="gelu", gate_first=gate_first)
        assert type(out) is kind
        grads = torch.autograd.grad(out.square().sum(), list(leaves.values()))
        return [tensor.as_subclass(torch.Tensor) for tensor in (out, *grads)]

    operands = PACKED.operands((5, 8, 7, 6), torch.float64, device, residual=True)
    torch.testing.assert_close(
        results(lt.packed_gated_mlp, kind), results(PACKED.stock, torch.Tensor)
    )


def test_a_subclass_is_refused_in_fp8_and_with_unequal_halves():
    input = torch.randn(5, 8).as_subclass(Tagged)
    with pytest.raises(TypeError, match="Tagged"):
        lt.packed_gated_mlp(input, torch.randn(4, 8), torch.randn(6, 2), fp8="row")
    with pytest.raises(RuntimeError, match=r"3.*\[2, 2\]"):
        lt.packed_gated_mlp(input, torch.randn(3, 8), torch.randn(6, 2))
