"""How `linear` takes part in autograd: which gradients, what it saves, and higher orders."""

import itertools
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import torch_ltmatmul as lt
from tests.support.oracle import (
    ACTIVATIONS,
    NONLINEAR,
    SMOOTH,
    assert_equal,
    check,
    linear_operands,
    name_of,
    output_and_gradients,
    randn,
    stock_linear,
)

each_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


def with_residual(linear, activation):
    return lambda x, w, b, r: linear(x, w, b, activation, residual=r)


def four_operands(m, k, n, dtype, device):
    return (*linear_operands(m, k, n, dtype, device), randn(m, n, dtype=dtype, device=device))


def saved_by(fn, *args):
    """The size in bytes of each storage that `fn` keeps for backward, by its address."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        fn(*args)
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}


@each_activation
def test_first_and_second_derivatives_against_finite_differences(device, activation):
    operands = [t.requires_grad_() for t in four_operands(3, 4, 2, torch.float64, device)]
    fn = with_residual(lt.linear, activation)
    assert gradcheck(fn, operands, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(fn, operands)
    assert gradgradcheck(partial(lt.linear, activation=activation), operands[:3])


@each_activation
@pytest.mark.parametrize("route", ["bgradb", "column_sum"])
def test_every_subset_of_gradients(device, activation, route):
    operands = four_operands(12, 16, 8, torch.float64, device)
    grad = torch.randn_like(operands[3])
    _, *expected = output_and_gradients(with_residual(stock_linear, activation), operands, grad)
    for needs in list(itertools.product((False, True), repeat=4))[1:]:
        leaves = [t.detach().requires_grad_(need) for t, need in zip(operands, needs, strict=True)]
        with lt.force_route(route):
            with_residual(lt.linear, activation)(*leaves).backward(grad)
        wanted = [g if need else None for g, need in zip(expected, needs, strict=True)]
        torch.testing.assert_close([leaf.grad for leaf in leaves], wanted, rtol=1e-12, atol=1e-12)


@each_activation
@pytest.mark.parametrize("frozen", [None, 0, 1, 2], ids=["none", "input", "weight", "bias"])
def test_gradient_penalty(device, activation, frozen):
    def penalty_gradients(linear):
        leaves = [t.detach().requires_grad_(i != frozen) for i, t in enumerate(operands)]
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        loss = linear(leaves[0].view(3, 4, 16), *leaves[1:], activation).square().sum()
        grads = torch.autograd.grad(loss, wanted, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), wanted)

    operands = linear_operands(12, 16, 8, torch.float64, device)
    torch.testing.assert_close(penalty_gradients(lt.linear), penalty_gradients(stock_linear))


@pytest.mark.parametrize("activation", SMOOTH)
def test_third_derivative(device, activation):
    def third(linear):
        value = linear(x, w, b, activation)
        for _ in range(3):
            (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
        return value

    x, w, b = linear_operands(4, 8, 8, torch.float64, device)
    x.requires_grad_()
    torch.testing.assert_close(third(lt.linear), third(stock_linear))


@pytest.mark.parametrize("activation", ["none", *SMOOTH])
@pytest.mark.parametrize("shape", [(12, 16), (3, 4, 16)], ids=name_of)
@pytest.mark.parametrize("route", ["padded", "unpadded"])
def test_the_output_may_be_changed_in_place(device, activation, shape, route):
    def then_in_place(linear):
        return lambda x, w, b: linear(x, w, b, activation).mul_(2).tanh_()

    x, w, b = linear_operands(12, 16, 9, torch.float32, device)
    with lt.force_route(route):
        check(then_in_place(lt.linear), then_in_place(stock_linear), x.view(shape), w, b)


def test_one_tensor_as_input_weight_and_residual(device):
    def tied(linear):
        return lambda x: linear(x, x, None, "silu", residual=x)

    check(tied(lt.linear), tied(stock_linear), randn(16, 16, dtype=torch.float32, device=device))


@pytest.mark.parametrize("changed", [0, 1], ids=["input", "weight"])
def test_changing_a_saved_operand_is_noticed(device, changed):
    operands = [t.requires_grad_() for t in linear_operands(8, 16, 8, torch.float32, device)]
    out = lt.linear(*operands)
    with torch.no_grad():
        operands[changed].add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        out.sum().backward()


@each_activation
def test_a_retained_graph_gives_the_same_gradients_again(device, activation):
    operands = [t.requires_grad_() for t in linear_operands(16, 32, 24, torch.bfloat16, device)]
    out = lt.linear(*operands, activation)
    values, grad = out.detach().clone(), torch.randn_like(out)
    first = torch.autograd.grad(out, operands, grad, retain_graph=True)
    assert_equal(torch.autograd.grad(out, operands, grad), first)
    assert_equal(out.detach(), values)


@each_activation
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, activation, reentrant):
    operands = four_operands(16, 32, 24, torch.bfloat16, device)
    fn, grad = with_residual(lt.linear, activation), torch.randn_like(operands[3])
    _, *expected = output_and_gradients(fn, operands, grad)
    leaves = [t.detach().requires_grad_() for t in operands]
    checkpoint(fn, *leaves, use_reentrant=reentrant).backward(grad)
    assert_equal([leaf.grad for leaf in leaves], expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_without_grad_mode(device, mode):
    operands = [t.requires_grad_() for t in linear_operands(8, 16, 8, torch.float32, device)]
    with mode():
        out = lt.linear(*operands, "gelu")
        again = lt.linear(*(t.clone() for t in operands), "gelu")
    assert not out.requires_grad
    assert out.is_inference() == (mode is torch.inference_mode)
    assert_equal(again, out)
    torch.testing.assert_close(out, stock_linear(*operands, "gelu"))


@pytest.mark.parametrize(
    ("trained", "kept"),
    [("xwbr", "xw"), ("x", "w"), ("w", "x"), ("wb", "x"), ("b", ""), ("r", "")],
)
def test_a_plain_linear_saves_only_the_operands_that_backward_reads(device, trained, kept):
    operands = dict(zip("xwbr", four_operands(32, 64, 48, torch.bfloat16, device), strict=True))
    for name in trained:
        operands[name].requires_grad_()
    saved = saved_by(with_residual(lt.linear, "none"), *operands.values())
    assert saved.keys() == {operands[name].data_ptr() for name in kept}


@pytest.mark.parametrize("activation", NONLINEAR)
def test_an_activation_saves_one_tensor_more(device, activation):
    operands = [t.requires_grad_() for t in four_operands(32, 64, 128, torch.bfloat16, device)]
    for residual in (None, operands[3]):
        saved = saved_by(with_residual(lt.linear, activation), *operands[:3], residual)
        for operand in operands[:3]:
            saved.pop(operand.data_ptr(), None)
        assert 0 < sum(saved.values()) <= operands[3].nbytes


@each_activation
def test_the_residual_alone_needs_nothing_saved(device, activation):
    x, w, b, r = four_operands(32, 64, 48, torch.bfloat16, device)
    assert not saved_by(with_residual(lt.linear, activation), x, w, b, r.requires_grad_())
