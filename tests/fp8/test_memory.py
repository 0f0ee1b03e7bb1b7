"""What the FP8 ops keep for backward, and that they keep nothing else."""

import gc

import pytest
import torch

from tests.support.blocks import trainable
from tests.support.fp8 import BF16, LINEAR, each_block, each_op, each_recipe, each_scaling, with_fp8

M, K, HIDDEN, N = SIZES = (256, 384, 512, 128)
FP8_SHARE = 0.55  # of a 16-bit tensor: one byte an element, and the scales


def saved_storages(op, scaling, leaves, **options):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        op(scaling, **leaves, **options)
    return storages


def saved_bytes(op, scaling, leaves, **options):
    """The bytes that backward holds on to beyond the parameters. The input counts."""
    storages = saved_storages(op, scaling, leaves, **options)
    for name in leaves.keys() - {"input", "residual"}:
        storages.pop(leaves[name].untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


@each_scaling
def test_a_linear_keeps_an_fp8_input_and_no_copy_of_its_weight(device, scaling):
    leaves = trainable(LINEAR.operands(SIZES, BF16, device))
    assert M * K <= saved_bytes(LINEAR, scaling, leaves, activation="none") <= FP8_SHARE * 2 * M * K


@each_scaling
@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_an_activation_adds_at_most_its_input(device, scaling, activation):
    leaves = trainable(LINEAR.operands(SIZES, BF16, device))
    plain = saved_bytes(LINEAR, scaling, leaves, activation="none")
    assert 0 < saved_bytes(LINEAR, scaling, leaves, activation=activation) - plain <= 2 * M * N


@each_recipe
@pytest.mark.parametrize("in_fp8", [False, True], ids=["float", "fp8"])
def test_a_weight_that_does_not_train_needs_no_input(device, scaling, in_fp8):
    operands = LINEAR.operands(SIZES, BF16, device)
    operands = with_fp8(operands, "weight", scaling) if in_fp8 else operands
    leaves = trainable(operands, ["input", "bias", "residual"])
    assert saved_bytes(LINEAR, scaling, leaves, activation="none") <= 4 * K  # scales at most


@each_block
@each_scaling
def test_a_block_keeps_its_pre_activations_and_fp8_copies(device, op, scaling):
    leaves = trainable(op.operands(SIZES, BF16, device))
    pre_activations = op.stacked * (len(op.weights) - 1) * 2 * M * HIDDEN
    recomputed = saved_bytes(op, scaling, leaves, recompute=True)
    assert recomputed <= pre_activations + FP8_SHARE * 2 * M * K
    assert M * HIDDEN <= saved_bytes(op, scaling, leaves) - recomputed <= FP8_SHARE * 2 * M * HIDDEN


@each_op
def test_inference_saves_nothing(device, op):
    leaves = trainable(op.operands(SIZES, BF16, device))
    with torch.no_grad():
        assert saved_storages(op, "row", leaves) == {}


@pytest.mark.gpu
@each_op
@each_scaling
def test_nothing_is_held_out_of_autograds_sight(op, scaling):
    def live_bytes():
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    leaves = trainable(op.operands(SIZES, BF16, "cuda"))
    saved = saved_bytes(op, scaling, leaves)
    gc.collect()
    before = live_bytes()
    out = op(scaling, **leaves)
    assert live_bytes() - before == saved + out.nbytes
    with torch.autograd.set_multithreading_enabled(False):  # a worker would let go a moment later
        torch.autograd.grad(out, list(leaves.values()), torch.ones_like(out))
    assert live_bytes() - before == out.nbytes
