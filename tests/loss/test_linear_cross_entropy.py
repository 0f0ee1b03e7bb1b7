"""The head with its loss: values, and the work and memory that they take."""

import math

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.loss import (
    OPTIONS,
    REDUCTIONS,
    check_head_loss,
    head_operands,
    stock_head_loss,
    targets,
)
from tests.support.oracle import (
    DTYPES,
    HALF_DTYPES,
    assert_accurate,
    assert_equal,
    check,
    name_of,
    offset_copy,
    output_and_gradients,
    to_float64,
)

BF16 = torch.bfloat16
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


@each_dtype
@each_reduction
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_option(device, dtype, reduction, options):
    check_head_loss(*head_operands(70, 32, 203, dtype, device), reduction=reduction, **options)


@each_dtype
@pytest.mark.parametrize(
    "sizes",
    [(1, 8, 8), (5, 1, 3), (9, 0, 70), (33, 13, 1), (6, 16, 50257), (6, 8, 151936), (3, 8, 262144)],
    ids=name_of,
)
def test_any_sizes(device, dtype, sizes):
    input, weight, target, _ = head_operands(*sizes, dtype, device, ignored=0)
    check_head_loss(input, weight, target)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=name_of)
@each_reduction
@pytest.mark.parametrize("ignored", [0, 0.3])
@pytest.mark.parametrize("sizes", [(8192, 16, 72), (12301, 13, 67)], ids=name_of)
def test_several_chunks(device, dtype, reduction, ignored, sizes):
    check_head_loss(*head_operands(*sizes, dtype, device, ignored), reduction=reduction)


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=name_of)
@pytest.mark.parametrize("ignored", [0, 0.3])
@pytest.mark.parametrize("classes", [72, 1203])
@pytest.mark.parametrize("autocast", [False, True])
def test_few_tokens_leave_the_weight_for_backward(device, dtype, ignored, classes, autocast):
    input, weight, target, bias = head_operands(70, 80, classes, dtype, device, ignored)

    def bind(fn):
        return torch.autocast(device, BF16, autocast)(lambda x, w, b: fn(x, w, target, b))

    eps = torch.finfo(BF16 if autocast else dtype).eps
    check(bind(lt.linear_cross_entropy), bind(stock_head_loss), input, weight, bias, eps=eps)
    weight.requires_grad_()
    assert len(multiplied_rows(device, lambda: lt.linear_cross_entropy(input, weight, target))) == 1


def test_chunks_are_summed_in_float32(device):
    """After the first chunk's 2048, bfloat16 would lose each later chunk's 4."""
    input = torch.zeros(9, 4096, 8, dtype=BF16, device=device)
    input[0], input[1:, :8] = 1, 1
    weight = torch.zeros(2, 8, dtype=BF16, device=device, requires_grad=True)
    target = torch.ones(9, 4096, dtype=torch.int64, device=device)
    lt.linear_cross_entropy(input, weight, target, reduction="sum").backward()
    assert weight.grad.tolist() == [[2080] * 8, [-2080] * 8]


@each_reduction
def test_any_strides(device, reduction):
    input, weight, _, bias = head_operands(60, 24, 131, BF16, device)
    input = offset_copy(input, 1).view(4, 15, 24)[:, :-1]
    target = targets((4, 15), 131, device)[:, 1:]
    bias = bias.repeat_interleave(2)[::2]
    check_head_loss(input, weight.T.contiguous().T, target, bias, reduction=reduction)


@pytest.mark.parametrize("tokens", [0, 5])
@each_reduction
def test_no_token_counts(device, tokens, reduction):
    input, weight, target, bias = head_operands(tokens, 8, 19, BF16, device)
    target.fill_(-100)
    grad = torch.ones(target.shape if reduction == "none" else (), device=device)
    ours, stock = (
        output_and_gradients(
            lambda x, w, b, fn=fn: fn(x, w, target, b, reduction=reduction),
            [input, weight, bias],
            grad,
        )
        for fn in (lt.linear_cross_entropy, stock_head_loss)
    )
    torch.testing.assert_close(ours, stock, rtol=0, atol=0, equal_nan=True)


def test_a_bias_can_mask_classes(device):
    input, weight, target, bias = head_operands(70, 16, 203, BF16, device)
    bias[100:] = -math.inf
    results = check_head_loss(input, weight, target.clamp(max=99), bias)
    assert all(result.isfinite().all() for result in results)


def test_a_nan_shows(device):
    input, weight, target, bias = head_operands(9, 16, 203, BF16, device, ignored=0)
    input[4, 3] = math.nan
    loss, grad_input, grad_weight, _ = check_head_loss(input, weight, target, bias)
    assert loss.isnan()
    assert grad_weight.isnan().all()
    assert grad_input.isnan().any(1).tolist() == [token == 4 for token in range(9)]


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
@each_reduction
def test_autocast_with_a_loss_scale(device, dtype, reduction):
    """Divided by the tokens, most of the softmax is below the least float16."""
    input, weight, target, bias = head_operands(1024, 8, 4000, torch.float32, device)
    target = target.clamp(max=9)
    factor = 2.0**16 / (1 if reduction == "mean" else 1024)

    def step(fn, *operands):
        def loss(x, w, b):
            with torch.autocast(device, dtype):
                return fn(x, w, target, b, reduction=reduction).sum()

        out, dx, dw, db = output_and_gradients(loss, operands, torch.tensor(factor, device=device))
        return out, dx, dw[:10], dw[10:], db[10:]

    ours = step(lt.linear_cross_entropy, input, weight, bias)
    stock = step(stock_head_loss, input, weight, bias)
    exact = step(stock_head_loss, *to_float64(*(t.to(dtype) for t in (input, weight, bias))))
    for results in zip(ours, stock, exact, strict=True):
        assert_accurate(*results, eps=torch.finfo(dtype).eps)


def test_a_large_z_loss_does_not_overflow_float16(device):
    input, weight, target, bias = head_operands(70, 16, 72, torch.float16, device)
    results = check_head_loss(input, weight, target, bias + 50, z_loss=1.0, scale=2.0)
    assert all(result.isfinite().all() for result in results)


def multiplied_rows(device, run):
    """For each GEMM that `run` makes, the rows of its result."""
    if device == "cuda":
        return [record.m for record in lt.explain(run)]
    with torch.profiler.profile(record_shapes=True) as profile:
        run()
    return [event.input_shapes[0][0] for event in profile.events() if event.name == "aten::addmm_"]


@pytest.mark.parametrize(
    ("trained", "reduction", "rows"),
    [
        ("", "mean", [30]),
        ("input", "mean", [30, 30]),
        ("weight", "sum", [30, 72]),
        ("input weight", "mean", [30, 30, 72]),
        ("input", "none", [30, 30, 30]),
    ],
)
def test_frozen_operands_and_ignored_tokens_cost_no_gemm(device, trained, reduction, rows):
    input, weight, target, _ = head_operands(40, 8, 72, BF16, device, ignored=0)
    target[::4] = -100
    input.requires_grad_("input" in trained)
    weight.requires_grad_("weight" in trained)

    def step():
        loss = lt.linear_cross_entropy(input, weight, target, reduction=reduction)
        if loss.requires_grad:
            loss.sum().backward()

    assert multiplied_rows(device, step) == rows
    for mode in (torch.no_grad, torch.inference_mode):
        assert multiplied_rows(device, mode()(step)) == [30]


@pytest.mark.gpu
def test_tuning_adds_each_chunk_once():
    with lt.autotune():
        check_head_loss(*head_operands(9000, 64, 256, BF16, "cuda", ignored=0))
    lt.cache_clear()


@pytest.mark.gpu
def test_a_token_does_not_depend_on_its_batch():
    input, weight, target, bias = head_operands(5000, 256, 5003, BF16, "cuda")
    with lt.batch_invariant():
        together = lt.linear_cross_entropy(input, weight, target, bias, reduction="none")
        alone = lt.linear_cross_entropy(input[-3:], weight, target[-3:], bias, reduction="none")
    assert_equal(together[-3:], alone)


@pytest.mark.gpu
@each_reduction
def test_a_cuda_graph_follows_new_targets(reduction):
    input, weight, target, bias = head_operands(5000, 32, 203, BF16, "cuda")
    grad = torch.ones(target.shape if reduction == "none" else (), device="cuda")

    def step():
        def loss(x, w, b):
            return lt.linear_cross_entropy(x, w, target, b, reduction=reduction)

        return output_and_gradients(loss, [input, weight, bias], grad)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    target.copy_(targets((5000,), 203, "cuda", ignored=0.6))
    graph.replay()
    for replayed, eager in zip(captured, step(), strict=True):
        assert (replayed - eager).float().norm() <= 0.01 * eager.float().norm()
