"""The loss on given logits."""

import math

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.loss import OPTIONS, REDUCTIONS, check_loss, stock_loss, targets
from tests.support.oracle import (
    DTYPES,
    assert_equal,
    name_of,
    offset_copy,
    output_and_gradients,
    randn,
    run_python,
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)


@each_dtype
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_each_option(device, dtype, options, reduction):
    logits = randn(3, 7, 203, dtype=dtype, device=device, scale=3)
    check_loss(logits, targets((3, 7), 203, device), reduction=reduction, **options)


@each_dtype
@pytest.mark.parametrize("classes", [1, 2, 7, 8, 9, 15, 256, 2049, 16392, 50257, 151936])
def test_any_vocabulary(device, dtype, classes):
    logits = randn(9, classes, dtype=dtype, device=device, scale=2)
    check_loss(logits, targets((9,), classes, device), reduction="none")


LAYOUTS = {
    "padded rows": lambda z: torch.cat([z, z[..., :5] * math.nan], -1)[..., :-5],
    "offset": lambda z: offset_copy(z, 3),
    "shifted tokens": lambda z: torch.cat([z, z[:, :1] * math.nan], 1)[:, :-1],
    "transposed": lambda z: z.mT.contiguous().mT,
    "every other class": lambda z: z.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda z: z[:1, :1].expand_as(z),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_strides(device, dtype, layout):
    logits = layout(randn(2, 5, 1003, dtype=dtype, device=device))
    target = targets((5, 2), 1003, device).T
    assert check_loss(logits, target, reduction="none")[1].is_contiguous()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_long_shifted_sequences(device, reduction):
    logits = randn(2, 34, 32003, dtype=torch.bfloat16, device=device)[:, :-1]
    check_loss(logits, targets((2, 34), 32003, device)[:, 1:], reduction=reduction)


def test_one_token_needs_no_dimension(device):
    check_loss(randn(70, dtype=torch.float32, device=device), torch.tensor(3, device=device))


def test_a_class_can_be_the_ignored_one(device):
    logits = randn(40, 4, dtype=torch.float32, device=device)
    check_loss(logits, targets((40,), 4, device, ignored=0), ignore_index=2, z_loss=0.1)


@pytest.mark.parametrize("tokens", [0, 5])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_no_token_counts(device, tokens, reduction):
    logits = randn(tokens, 19, dtype=torch.bfloat16, device=device).requires_grad_()
    target = torch.full((tokens,), -100, device=device)
    out = lt.cross_entropy(logits, target, reduction=reduction)
    torch.testing.assert_close(out, stock_loss(logits, target, reduction=reduction), equal_nan=True)
    assert_equal(torch.autograd.grad(out.sum(), logits)[0], torch.zeros_like(logits))


@each_dtype
@pytest.mark.parametrize("options", [{}, {"scale": 0.3}, {"softcap": 9.0}], ids=str)
@pytest.mark.parametrize("lowest", [False, True])
def test_masked_classes(device, dtype, options, lowest):
    logits = randn(6, 5003, dtype=dtype, device=device)
    logits[:, 10:4000] = torch.finfo(dtype).min if lowest else -math.inf
    results = check_loss(logits, targets((6,), 10, device), reduction="none", **options)
    assert all(result.isfinite().all() for result in results)


@each_dtype
def test_logits_far_from_zero_lose_nothing(device, dtype):
    logits = randn(70, 300, dtype=dtype, device=device, scale=8) + 3000
    check_loss(logits, targets((70,), 300, device), reduction="none")


@each_dtype
def test_infinities_and_nans_show_as_in_stock(device, dtype):
    logits = randn(5, 1001, dtype=dtype, device=device)
    logits[0, 500], logits[1, 1000], logits[2], logits[3, 4] = math.nan, math.inf, *[-math.inf] * 2
    target, grad = torch.full((5,), 4, device=device), torch.ones(5, device=device)
    ours, stock = (
        output_and_gradients(lambda z, fn=fn: fn(z, target, reduction="none"), [logits], grad)
        for fn in (lt.cross_entropy, stock_loss)
    )
    torch.testing.assert_close(ours, stock, equal_nan=True)


def test_a_token_does_not_depend_on_its_place(device):
    logits = randn(1, 5003, dtype=torch.bfloat16, device=device).repeat(16, 1)
    with lt.batch_invariant():
        losses = lt.cross_entropy(logits, torch.full((16,), 9, device=device), reduction="none")
    assert_equal(losses, losses[:1].expand(16))


@pytest.mark.gpu
def test_nothing_but_the_gradient_is_allocated():
    logits = torch.randn(2, 257, 32000, dtype=torch.bfloat16, device="cuda")[:, :-1]
    target = targets((2, 256), 32000, "cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    torch.autograd.grad(lt.cross_entropy(logits.requires_grad_(), target), logits)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * logits.nbytes


@pytest.mark.gpu
def test_more_elements_than_int32_counts():
    logits = torch.zeros(16400, 131072, dtype=torch.bfloat16, device="cuda")
    logits[-1].normal_()
    target = torch.full((16400,), 131071, device="cuda")
    ours = output_and_gradients(
        lambda z: lt.cross_entropy(z, target, reduction="none"), [logits], torch.ones_like(target)
    )
    alone = output_and_gradients(
        lambda z: lt.cross_entropy(z, target[-1], reduction="none"), [logits[-1]], target[0] * 0 + 1
    )
    assert_equal([result[-1] for result in ours], alone)


@pytest.mark.gpu
def test_a_bad_target_on_the_gpu_fails_an_assertion():
    result = run_python(
        "-c",
        "import torch, torch_ltmatmul as lt; logits = torch.zeros(2, 9, device='cuda'); "
        "print(lt.cross_entropy(logits, torch.tensor([0, 9], device='cuda')))",
    )
    assert "a target is out of bounds" in result.stdout + result.stderr
    assert "device-side assert" in result.stderr
