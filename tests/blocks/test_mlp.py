"""Values of `mlp`, forward and backward, on the default routes."""

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import ALIGNED, MLP, UNALIGNED, assert_all_equal, usual_dtype
from tests.support.oracle import ACTIVATIONS, DTYPES, name_of
from torch_ltmatmul.testing import unmeasured_gpu


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_training_and_inference(device, dtype, activation):
    operands = MLP.operands(ALIGNED, dtype, device, activation, residual=True)
    MLP.check(operands, activation)
    MLP.check(operands, activation, backward=False)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("recompute", [False, True])
def test_unaligned_sizes(device, recompute, activation):
    operands = MLP.operands(UNALIGNED, usual_dtype(device), device, activation, residual=True)
    MLP.check(operands, activation, recompute=recompute)


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
@pytest.mark.parametrize("absent", [("bias1",), ("bias2",), ("bias1", "bias2")], ids=name_of)
def test_biases_may_be_none(device, absent, activation):
    operands = MLP.operands(ALIGNED, usual_dtype(device), device, activation)
    MLP.check(operands | dict.fromkeys(absent), activation)


def test_default_activation_is_exact_gelu(device):
    operands = MLP.operands(ALIGNED, torch.float32, device)
    assert_all_equal(lt.mlp(**operands), lt.mlp(**operands, activation="gelu"))


def test_operator_takes_its_tensors_by_position(device):
    operands = MLP.operands(ALIGNED, torch.float32, device, residual=True)
    *layers, residual = operands.values()
    out = torch.ops.torch_ltmatmul.lt_mlp(*layers, "silu", residual, recompute=True)
    torch.testing.assert_close(out, MLP.stock(**operands, activation="silu"))


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh"])
def test_a_transformer_sized_block(activation):
    operands = MLP.operands((2056, 768, 3072, 768), torch.bfloat16, "cuda", activation)
    MLP.check(operands, activation)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
@pytest.mark.parametrize("sizes", [ALIGNED, UNALIGNED], ids=name_of)
def test_rules_for_unmeasured_gpus(sizes, activation):
    with unmeasured_gpu():
        MLP.check(MLP.operands(sizes, torch.bfloat16, "cuda", activation), activation)


@pytest.mark.gpu
def test_tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    MLP.check(MLP.operands(ALIGNED, torch.float32, "cuda", residual=True), "gelu_tanh")
