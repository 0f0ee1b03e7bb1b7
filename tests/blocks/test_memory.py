"""What the blocks keep for backward, and that they keep nothing else."""

import gc

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import GATED, MLP, each_block, present, trainable, usual_dtype
from tests.support.oracle import SMOOTH

M, K, HIDDEN, N = SIZES = (96, 64, 256, 64)
MASK_BYTES = M * HIDDEN // 8


def saved_bytes(fn, leaves, **options):
    """The bytes that backward holds on to, beyond the operands themselves."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        fn(**leaves, **options)
    own = {tensor.untyped_storage().data_ptr() for tensor in present(leaves).values()}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in own)


def hidden_bytes(device):
    return M * HIDDEN * usual_dtype(device).itemsize


@each_block
@pytest.mark.parametrize("activation", SMOOTH)
def test_recomputation_keeps_one_hidden_tensor_less(device, block, activation):
    leaves = trainable(block.operands(SIZES, usual_dtype(device), device, residual=True))
    eager = saved_bytes(block.stock, leaves, activation=activation)
    kept = saved_bytes(block.ours, leaves, activation=activation)
    recomputed = saved_bytes(block.ours, leaves, activation=activation, recompute=True)
    assert 0 < recomputed == kept - hidden_bytes(device)
    assert kept <= eager
    assert recomputed + leaves["input"].nbytes <= 0.65 * (eager + leaves["input"].nbytes)


@pytest.mark.parametrize("routes", [(), ("fused", "drelu"), ("unfused",)], ids="+".join)
def test_relu_keeps_its_output_and_at_most_a_mask(device, routes):
    leaves = trainable(MLP.operands(SIZES, usual_dtype(device), device))
    with lt.force_route(*routes):
        kept = saved_bytes(lt.mlp, leaves, activation="relu")
    assert kept - hidden_bytes(device) in (0, MASK_BYTES)


@pytest.mark.parametrize(
    ("block", "names", "tensors"),
    [
        (MLP, ["input"], 1),
        (MLP, ["weight1", "bias1"], 1),
        (MLP, ["weight2", "bias2"], 1),
        (MLP, ["bias2", "residual"], 0),
        (GATED, ["input"], 2),
        (GATED, ["down_weight"], 1),
        (GATED, ["down_bias", "residual"], 0),
    ],
)
def test_frozen_operands_save_memory(device, block, names, tensors):
    leaves = trainable(block.operands(SIZES, usual_dtype(device), device, residual=True), names)
    assert saved_bytes(block.ours, leaves, activation="gelu_tanh") <= tensors * hidden_bytes(device)


@each_block
def test_inference_saves_nothing(device, block):
    leaves = trainable(block.operands(SIZES, usual_dtype(device), device))
    with torch.no_grad():
        assert saved_bytes(block.ours, leaves, activation="gelu_tanh") == 0


@pytest.mark.gpu
@each_block
@pytest.mark.parametrize("recompute", [False, True])
def test_nothing_is_held_out_of_autograds_sight(block, recompute):
    def live_bytes():
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    leaves = trainable(block.operands(SIZES, torch.bfloat16, "cuda"))
    options = {"activation": "gelu_tanh", "recompute": recompute}
    saved = saved_bytes(block.ours, leaves, **options)
    gc.collect()
    before = live_bytes()
    out = block.ours(**leaves, **options)
    assert live_bytes() - before == saved + out.nbytes
    with torch.autograd.set_multithreading_enabled(False):  # a worker would let go a moment later
        torch.autograd.grad(out, list(present(leaves).values()), torch.ones_like(out))
    assert live_bytes() - before == out.nbytes
