"""The route `fused_gate` for a plain layer: its activation and derivative in our own GEMM."""

from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import MLP
from tests.support.hopper import (
    EACH_TILE,
    assert_chain_is_ordered,
    carved_out,
    count_changed_repeats,
    fused_in,
    on_hopper,
)
from tests.support.layouts import LAYOUTS
from tests.support.oracle import ACTIVATIONS, HALF_DTYPES, assert_equal, integers, name_of, randn
from torch_ltmatmul._library import ops
from torch_ltmatmul.testing import unmeasured_gpu

pytestmark = on_hopper

BF16 = torch.bfloat16
RAGGED = (333, 200, 520, 136)  # no size is a multiple of a tile's
BOTH = ["forward", "grad_hidden"]

each_half = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
each_activation = pytest.mark.parametrize("activation", [a for a in ACTIVATIONS if a != "none"])


@pytest.fixture
def forced():
    with lt.force_route("fused_gate"):
        yield


def both_steps(input, weight, bias, grad, next_weight, activation="gelu", sums_dtype=None):
    """The hidden layer, the pre-activation, and the gradients of the input and the bias."""
    hidden, pre = ops._linear_forward(input, weight, bias, activation, None, False)
    grad_input, _, grad_bias = ops._linear_backward(
        grad, None, weight, pre, activation, True, sums_dtype or input.dtype, next_weight
    )
    return [hidden, pre, grad_input, grad_bias]


def step_operands(m, k, hidden, make=randn, dtype=BF16):
    shapes = (m, k), (hidden, k), (hidden,), (m, k), (k, hidden)
    return [make(*shape, dtype=dtype, device="cuda") for shape in shapes]


@each_half
@each_activation
@pytest.mark.parametrize("bias", [True, False])
def test_training_and_inference(forced, dtype, activation, bias):
    operands = MLP.operands(RAGGED, dtype, "cuda", activation, bias=bias, residual=True)
    assert fused_in(MLP.check, operands, activation) == BOTH
    assert fused_in(MLP.check, operands, activation, backward=False) == ["forward"]


@each_half
@pytest.mark.parametrize("m", [1, 9, 63, 65, 128, 129, 257, 2305, 4224])
def test_whole_numbers_are_exact_at_every_edge(forced, dtype, m):
    """Tiles overlap at an edge, and the bias gradient must still count each row once."""
    sizes = [(8, 8), (64, 96), (72, 136), (328, 184), (456, 200), (1032, 568), (136, 4616)]
    for k, width in sizes:
        operands = step_operands(m, k, width, partial(integers, bound=1), dtype)
        operands[1] = torch.eye(k, dtype=dtype, device="cuda")[torch.arange(width) % k]
        input, weight, bias, grad, next_weight = (t.double() for t in operands)
        pre = input @ weight.T + bias
        grad_pre = grad @ next_weight * (pre > 0)
        exact = [t.to(dtype) for t in (pre.relu(), pre)] + [grad_pre.sum(0).float()]
        for carved in EACH_TILE:
            with carved_out(carved):
                hidden, kept, grad_input, grad_bias = both_steps(*operands, "relu", torch.float32)
            assert_equal([hidden, kept, grad_bias], exact)
            if width <= k:  # the weight then only picks columns
                assert_equal(grad_input[:, :width], grad_pre.to(dtype))


@each_activation
@pytest.mark.parametrize("carved", EACH_TILE)
def test_the_activation_has_the_bits_of_the_separate_kernel(forced, activation, carved):
    """`recompute` makes the hidden layer again with that."""
    with carved_out(carved):
        hidden, pre, *_ = both_steps(*step_operands(300, 1032, 184), activation)
    assert_equal(hidden, ops._activate(pre, activation))


def test_the_tile_changes_no_bit(forced):
    operands, results = step_operands(300, 1032, 568), []
    for carved in EACH_TILE:
        with carved_out(carved):
            hidden, pre, _, grad_bias = both_steps(*operands, sums_dtype=torch.float32)
        results.append([hidden, pre, grad_bias])
    assert_equal(*results)


def test_operands_are_read_in_place_or_left_to_the_library(forced):
    operands = MLP.operands((130, 72, 104, 40), BF16, "cuda")
    for name in ("weight1", "weight2"):
        for label, layout in LAYOUTS.items():
            laid_out = operands | {name: layout(operands[name])}
            steps = fused_in(MLP.check, laid_out, "gelu")
            if label in ("rows_longer_by_64", "offset_8"):
                assert steps == BOTH, (name, label)
            else:
                assert BOTH[name == "weight1"] in steps, (name, label)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((40, 36, 64, 20), BF16), ((40, 64, 36, 64), BF16), ((0, 64, 64, 64), BF16),
     ((40, 64, 64, 64), torch.float32)],
    ids=name_of,
)  # fmt: skip
def test_other_sizes_and_types_are_left_to_the_library(forced, sizes, dtype):
    assert fused_in(MLP.check, MLP.operands(sizes, dtype, "cuda"), "gelu") == []


def test_a_residual_after_the_activation_is_left_to_the_library(forced):
    input, weight, bias, *_ = step_operands(40, 64, 64)
    assert fused_in(lt.linear, input, weight, bias, activation="gelu") == ["forward"]
    assert fused_in(lt.linear, input, weight, bias, activation="gelu", residual=input) == []


def test_it_is_the_default_for_a_large_block_on_a_measured_gpu():
    operands = MLP.operands((8192, 768, 3072, 768), BF16, "cuda")
    step = partial(MLP.run, operands, "gelu", torch.randn_like(operands["input"]))
    gemms = [gemm for gemm in lt.explain(MLP.check, operands, "gelu") if gemm.algorithm == "ours"]
    assert [(gemm.m, gemm.k, gemm.n, gemm.epilogue) for gemm in gemms] == [
        (8192, 768, 3072, "act_aux_bias"),
        (8192, 768, 3072, "dact_bgrad"),
    ]
    for setting in (unmeasured_gpu, lt.batch_invariant, partial(lt.force_route, "unfused")):
        with setting():
            assert fused_in(step) == []


def test_a_kernel_that_starts_early_waits_for_its_operands(forced):
    input, weight, bias, _, next_weight = step_operands(1100, 1024, 1024)
    weight, next_weight = weight / 32, next_weight / 32

    def step(input):
        hidden, pre = ops._linear_forward(input, weight, bias, "gelu", None, False)
        yield hidden
        grads = ops._linear_backward(hidden, None, weight, pre, "gelu", True, BF16, next_weight)
        yield from (grads[2], grads[0])

    assert_chain_is_ordered(step, input)


@pytest.mark.parametrize(
    ("sizes", "carved", "repeats"),
    [((100, 520, 392), 0, 3000), ((1100, 72, 3080), 0, 1000), ((1100, 200, 1032), 120, 1000),
     ((2305, 1032, 568), 1000, 500)],
    ids=name_of,
)  # fmt: skip
def test_repeats_under_load_have_the_same_bits(forced, sizes, carved, repeats):
    with carved_out(carved):
        assert count_changed_repeats(partial(both_steps, *step_operands(*sizes)), repeats) == 0
