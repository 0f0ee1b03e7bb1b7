"""Both ops against loops of stock PyTorch, on each device."""

from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.experts import (
    COVERS,
    GPT_OSS,
    both,
    frozen,
    offsets_of,
    operands,
    our_experts,
    routing,
    stack,
    stock_experts,
    stock_grouped_linear,
)
from tests.support.fp8 import BF16, FP16, FP32
from tests.support.oracle import (
    ACTIVATIONS,
    DTYPES,
    assert_equal,
    check,
    name_of,
    offset_copy,
    output_and_gradients,
    randn,
)
from torch_ltmatmul._library import ops

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)


@each_dtype
@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_linear(device, dtype, transposed):
    sizes, make = (5, 0, 40, 1), partial(randn, dtype=dtype, device=device)
    offsets, weight = offsets_of(sizes, device), stack(4, 24, 40, dtype, device, transposed)
    results = check(
        lambda x, w, b: lt.grouped_linear(x, w, offsets, b),
        partial(stock_grouped_linear, sizes),
        *(make(50, 40), weight, make(4, 24)),
    )
    assert results[2].stride() == weight.stride()


@each_dtype
@pytest.mark.parametrize("sizes", [(40, 24), (13, 5)], ids=name_of)
@pytest.mark.parametrize("bias", [False, True])
def test_experts(device, dtype, sizes, bias):
    index = routing(33, 5, 6)
    check(*both(index), *operands(index, 6, *sizes, dtype, device, bias=bias))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("gate", ["halves", "interleaved", "none"])
def test_each_gate(device, activation, gate):
    index = routing(20, 2, 3)
    for dtype, hidden in ((FP32, 13), (FP16, 264)):
        if activation == "relu" and dtype == FP16:  # rounding moves units across the kink
            continue
        given = operands(index, 3, 16, hidden, dtype, device, parts=1 if gate == "none" else 2)
        check(*both(index, activation=activation, gate=gate), *given)


@pytest.mark.parametrize("gate", [GPT_OSS, {"limit": 0.5}, {"up_offset": -2.0}], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
def test_clamped_gates(device, gate, dtype):
    """The first layer is exact, so no rounding moves a unit across a limit. Some lie on it."""
    index = routing(40, 2, 4)
    input, weights, first, down, first_bias, bias = operands(
        index, 4, 16, 24, dtype, device, bias=True, transposed=True
    )
    exact = input.round(), weights, (first * 8).round() / 8, down, first_bias.round(), bias
    check(*both(index, **gate), *exact)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
def test_a_function_as_the_gate(device, dtype):
    index = routing(20, 2, 5)
    given = operands(index, 4, 16, 8, dtype, device, parts=3, bias=True)
    check(*both(index, activation=lambda p: p[:, :8].tanh() * p[:, 8:16] + p[:, 16:]), *given)


ROUTINGS = {
    "one_takes_all": torch.full((70, 1), 2),
    "repeated": torch.tensor([[1, 1, 3], [3, 3, 3]]),
    "other_ranks": torch.tensor([[0, 4], [2**32 + 1, 2], [-1, 9], [2, -(2**40)]]),
    "none_of_ours": torch.full((3, 2), 4),
    "int32": torch.tensor([[3, 0], [4, 3]], dtype=torch.int32),
    "strided": torch.tensor([[3, 0, 0], [1, 3, 1]]).T,
    "no_tokens": torch.zeros(0, 2, dtype=torch.int64),
    "no_choices": torch.zeros(3, 0, dtype=torch.int64),
}


@pytest.mark.parametrize("name", ROUTINGS)
@pytest.mark.parametrize("activation", ["silu", lambda p: p[:, 16:].sin()], ids=["named", "given"])
def test_uneven_routing(device, name, activation):
    index = ROUTINGS[name]
    given = operands(index, 4, 32, 16, BF16, device, bias=True)
    _, _, of_weights, *of_stacks = check(*both(index, activation=activation), *given)
    idle = [expert for expert in range(4) if expert not in index]
    assert not any(grad[idle].any() for grad in of_stacks)
    assert not of_weights.cpu()[(index < 0) | (index >= 4)].any()


@pytest.mark.parametrize("sizes", [(0, 8), (8, 0)], ids=name_of)
def test_empty_layers(device, sizes):
    index = routing(5, 2, 3)
    check(*both(index), *operands(index, 3, *sizes, BF16, device, bias=True))


def test_what_is_not_chosen_may_hold_nan(device):
    index = torch.tensor([[0, 3], [2, 0], [5, 5]])
    given = operands(index, 3, 32, 16, BF16, device, bias=True)
    grad, ours = torch.randn_like(given[0]), partial(our_experts, index)
    expected = output_and_gradients(ours, given, grad)
    input, weights, *stacks = given
    for unused in (input[2], grad[2], weights[0, 1], weights[2], *(each[1] for each in stacks)):
        unused.fill_(torch.nan)
    assert_equal(output_and_gradients(ours, given, grad), expected)


@pytest.mark.parametrize("gate", [{}, GPT_OSS], ids=["plain", "clamped"])
def test_a_nan_stays_visible_in_its_token(device, gate):
    index = routing(9, 2, 3)
    given = operands(index, 3, 32, 16, BF16, device)
    given[0][4, 7] = torch.nan
    spoilt = our_experts(index, *given, **gate).isnan()
    assert spoilt.sum(1).tolist() == [0, 0, 0, 0, 32, 0, 0, 0, 0]


def test_float32_routing_weights_are_not_rounded(device):
    input, first, down = (torch.ones(s, dtype=BF16, device=device) for s in (1, *[(2, 1, 1)] * 2))
    weights = torch.tensor([1 + 2**-12, -1], device=device, requires_grad=True)
    out = lt.experts(
        input, torch.arange(2, device=device), weights, first, down, "none", gate="none"
    )
    assert (out.dtype, out.tolist()) == (BF16, [2**-12])
    assert_equal(torch.autograd.grad(out, weights)[0], torch.ones_like(weights))


def test_a_float32_routing_gradient_may_pass_the_range_of_float16(device):
    index = torch.zeros(1, 1, dtype=torch.int64)
    input, _, first, down, *biases = operands(index, 2, 8, 8, FP16, device, bias=True)
    weights = torch.ones(1, 1, device=device, requires_grad=True)
    out = our_experts(index, input, weights, first, 0 * down, None, torch.ones_like(biases[1]))
    assert torch.autograd.grad(out, weights, torch.full_like(out, 2**14))[0].item() == 2**17


def test_strided_and_unaligned_operands(device):
    index = routing(12, 2, 3).to(device)
    input, weights, first, down, *biases = operands(index, 3, 32, 16, BF16, device, bias=True)
    ours, stock = both(index)
    spaced = [t.repeat_interleave(2, -1)[..., ::2] for t in (input, weights, first, down, *biases)]
    check(ours, stock, *spaced, grad=torch.ones((), dtype=BF16, device=device).expand(12, 32))
    check(ours, stock, *(offset_copy(t, 1) for t in (input, weights, first, down, *biases)))
    batched = lt.experts(*(t.unflatten(0, (3, 4)) for t in (input, index, weights)), first, down)
    assert_equal(batched, ours(input, weights, first, down).view(3, 4, 32))


@pytest.mark.parametrize("scaling", COVERS)
@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
@pytest.mark.parametrize("tokens", [2, 90])
def test_gradients_pass_through_frozen_experts(device, scaling, dtype, tokens):
    index = routing(tokens, 2, 3)
    input, weights, *stacks, first_bias, bias = operands(
        index, 3, 144, 80, dtype, device, bias=True
    )
    data, scales, real = zip(*(frozen(each, scaling) for each in stacks), strict=True)
    check(
        lambda x, w, *b: our_experts(
            index, x, w, *data, *b, gate_up_scale=scales[0], down_scale=scales[1]
        ),
        lambda x, w, *b: stock_experts(index, x, w, *(each.to(x.dtype) for each in real), *b),
        *(input, weights, first_bias, bias),
    )


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (1, 8, 128), (257, 3, 5), (9001, 4, 1500)], ids=name_of
)
def test_the_sort_is_stable(device, sizes):
    tokens, top, experts = sizes
    index = torch.randint(-1, experts + 1, (tokens, top))
    offsets, of_rows, slots, places = (t.cpu() for t in ops._sort_slots(index.to(device), experts))
    keys = index.flatten().masked_fill(index.flatten() < 0, experts)
    ordered, expected = keys.sort(stable=True)
    assert_equal(offsets.long(), keys.bincount(minlength=experts)[:experts].cumsum(0))
    assert_equal(slots.long(), expected.masked_fill(ordered == experts, -1))
    assert_equal(of_rows, slots.div(top, rounding_mode="floor"))
    assert_equal(places.flatten().long(), expected.argsort().masked_fill(keys == experts, -1))
