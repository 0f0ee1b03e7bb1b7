"""PyTorch's switches for TF32, reductions and determinism are honoured."""

from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.oracle import (
    ACTIVATIONS,
    DTYPES,
    assert_equal,
    check_linear,
    linear_operands,
    name_of,
    output_and_gradients,
    randn,
)

matmul = torch.backends.cuda.matmul

WAYS_TO_ALLOW_TF32 = {
    "allow_tf32": partial(setattr, matmul, "allow_tf32", True),
    "set_float32_matmul_precision": partial(torch.set_float32_matmul_precision, "high"),
    "fp32_precision": partial(setattr, matmul, "fp32_precision", "tf32"),
    "global_fp32_precision": partial(setattr, torch.backends, "fp32_precision", "tf32"),
}


def keeps_all_bits():
    """For each of the three GEMMs, whether it keeps a bit that TF32 has no room for."""
    value = 1 + 2.0**-20
    diagonal = torch.eye(1024, device="cuda") * value
    results = output_and_gradients(lt.linear, (diagonal, diagonal), diagonal)
    return [result[0, 0].item() > 1 for result in results]


@pytest.mark.gpu
@pytest.mark.parametrize("way", WAYS_TO_ALLOW_TF32)
def test_tf32_is_used_only_while_it_is_allowed(way):
    assert keeps_all_bits() == [True] * 3
    WAYS_TO_ALLOW_TF32[way]()
    assert keeps_all_bits() == [False] * 3
    matmul.fp32_precision = "ieee"
    assert keeps_all_bits() == [True] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(256, 512, 384), (1, 256, 128), (137, 63, 45)], ids=name_of)
def test_values_with_tf32(activation, shape):
    matmul.allow_tf32 = True
    x, w, b = linear_operands(*shape, torch.float32, "cuda")
    check_linear(x, w, b, activation, backward=False)
    check_linear(x, w, b, activation, torch.randn(shape[0], shape[2], device="cuda"))


@pytest.mark.gpu
def test_tf32_leaves_float64_alone():
    matmul.allow_tf32 = True
    x = randn(256, 256, dtype=torch.float64, device="cuda")
    assert_equal(lt.linear(x, torch.eye(256, dtype=torch.float64, device="cuda")), x)


@pytest.mark.gpu
@pytest.mark.parametrize("setting", [False, (False, False)], ids=["fp32_sums", "no_split_k"])
def test_forbidding_reduced_precision_reduction_takes_another_plan(setting):
    x = torch.full((16, 16384), 16, dtype=torch.float16, device="cuda")
    x[:, 8192:] = -16  # partial sums overflow in float16
    w = torch.full((64, 16384), 16, dtype=torch.float16, device="cuda")
    lt.cache_clear()
    matmul.allow_fp16_reduced_precision_reduction = True
    lt.linear(x, w)
    misses = lt.cache_info().misses
    matmul.allow_fp16_reduced_precision_reduction = setting
    assert_equal(lt.linear(x, w), x.new_zeros(16, 64))
    assert lt.cache_info().misses > misses


@pytest.mark.gpu
@pytest.mark.parametrize("setting", [False, (False, False)], ids=["fp32_sums", "no_split_k"])
def test_without_reduced_precision_reduction_bfloat16_rounds_once(setting):
    matmul.allow_bf16_reduced_precision_reduction = setting
    x, w = torch.randint(-8, 9, (2, 64, 16384), device="cuda").bfloat16()
    exact = (x.double() @ w.double().t()).bfloat16()
    assert_equal(lt.linear(x, w), exact)
    _, dw = output_and_gradients(partial(lt.linear, w.t()), [w.new_zeros(64, 64)], x.t())
    assert_equal(dw, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("route", ["bgradb", "column_sum"])
def test_repeated_calls_give_the_same_bits(dtype, route):
    fn = partial(lt.linear, activation="silu")
    for m, k, n in ((16, 16384, 64), (16384, 64, 72)):
        operands = linear_operands(m, k, n, dtype, "cuda")
        grad = randn(m, n, dtype=dtype, device="cuda")
        with lt.force_route(route):
            first, *others = (output_and_gradients(fn, operands, grad) for _ in range(5))
        assert_equal(others, [first] * 4)


def test_deterministic_mode_is_supported(device):
    torch.use_deterministic_algorithms(True)
    check_linear(*linear_operands(300, 63, 45, torch.float32, device), "gelu")
