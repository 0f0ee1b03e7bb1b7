"""Arguments whose shapes or values happen to look like others."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_ltmatmul as lt
from tests.support.oracle import assert_equal, integers

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize(("k", "n"), [(2048, 16), (4096, 32), (256, 256)])
def test_block_scales_of_b_keep_its_orientation(device, k, n):
    a, b = (integers(*shape, dtype=torch.float32, device=device) for shape in ((8, k), (k, n)))
    grid = (k // 128, -(-n // 128))
    scale = 2.0 ** torch.randint(0, 3, grid, device=device)
    spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, :n]
    one = torch.ones(1, device=device)
    result = lt.matmul_epilogue(
        a.to(E4M3), b.to(E4M3), a_scale=one, b_scale=scale, out_dtype=torch.float32
    )
    assert_equal(result.out.double(), a.double() @ (b * spread).double())


@pytest.mark.parametrize("k", [0, 4])
def test_an_empty_operand_with_broadcast_batches(device, k):
    a, b = torch.ones(2, 1, 4 - k, k, device=device), torch.ones(1, 3, k, 5, device=device)
    assert_equal(lt.matmul_epilogue(a, b).out, a @ b)


def test_a_bias_whose_batches_start_anywhere(device):
    a, b, wide = (
        integers(*shape, dtype=torch.bfloat16, device=device)
        for shape in ((3, 64, 16), (3, 16, 64), (3, 65))
    )
    out = lt.matmul_epilogue(a, b, "bias", bias=wide[:, :64]).out
    assert_equal(out.double(), a.double() @ b.double() + wide[:, None, :64].double())


def test_an_fp8_input_with_a_zero_scale_trains_the_weight(device):
    x = torch.ones(4, 32, device=device).to(E4M3)
    scale = torch.tensor([[1.0], [0.0], [1.0], [1.0]], device=device)
    weight = torch.ones(16, 32, dtype=torch.bfloat16, device=device, requires_grad=True)
    out = lt.linear_fp8(x, weight, input_scale=scale)
    out.sum().backward()
    assert_equal(out.float(), (32 * scale).expand(4, 16))
    assert_equal(weight.grad, torch.full_like(weight, 3))


def test_autocast_leaves_a_float32_bias_to_a_float32_output(device):
    x, weight = torch.zeros(4, 32, device=device).to(E4M3), torch.ones(16, 32, device=device)
    bias, one = torch.randn(16, device=device), torch.ones(1, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = lt.linear_fp8(x, weight, bias, input_scale=one, out_dtype=torch.float32)
    assert_equal(out, bias.expand(4, 16))


def test_weight_only_does_not_narrow_the_input_to_the_output(device):
    x = torch.full((2, 16), 2.0**17, dtype=torch.bfloat16, device=device)
    weight = torch.full((8, 16), 2.0**-12, dtype=torch.bfloat16, device=device)
    out = lt.linear_fp8(x, weight, scaling="weight_only", out_dtype=torch.float16)
    assert_equal(out, torch.full((2, 8), 512.0, dtype=torch.float16, device=device))


def test_a_checkpoint_may_be_recomputed_after_its_forced_route(device):
    block = lt.MLP(8, 16, activation="relu", device=device, dtype=torch.float64)
    x = torch.randn(4, 8, device=device, dtype=torch.float64, requires_grad=True)
    with lt.force_route("drelu"):
        out = checkpoint(block, x, use_reentrant=False)
    expected = torch.autograd.grad(block(x).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), x), expected)


@pytest.mark.gpu
def test_autotune_with_the_bias_left_to_bgradb():
    block = lt.MLP(64, 256, activation="gelu_tanh", device="cuda", dtype=torch.bfloat16)
    x = torch.randn(128, 64, device="cuda", dtype=torch.bfloat16)
    expected = torch.autograd.grad(block(x).sum(), block.fc1.bias)
    try:
        with lt.autotune(progress=False), lt.force_route("bgradb"):
            actual = torch.autograd.grad(block(x).sum(), block.fc1.bias)
    finally:
        lt.cache_clear()
    torch.testing.assert_close(actual, expected, rtol=2**-5, atol=2**-3)
