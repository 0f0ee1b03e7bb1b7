"""Both losses under higher derivatives, transforms, checkpointing and subclasses."""

import contextlib
from functools import partial

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ltmatmul as lt
from tests.support.loss import EVERYTHING, REDUCTIONS, head_operands, stock_head_loss
from tests.support.oracle import assert_equal


def on_logits(input, weight, target, bias=None, **options):
    return lt.cross_entropy(F.linear(input, weight, bias), target, **options)


each_loss = pytest.mark.parametrize("fn", [lt.linear_cross_entropy, on_logits])
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


def bound(fn, device, dtype=torch.float64, **options):
    """`fn` and stock as functions of the input, the weight and the bias, and those three."""
    input, weight, target, bias = head_operands(6, 3, 5, dtype, device)
    target[2] = -100

    def call(loss, x, w, b):
        return loss(x, w, target, b, **options)

    leaves = tuple(tensor.requires_grad_() for tensor in (input, weight, bias))
    return partial(call, fn), partial(call, stock_head_loss), leaves


@each_loss
@each_reduction
def test_first_and_second_derivatives(device, fn, reduction):
    ours, _, leaves = bound(fn, device, reduction=reduction, **EVERYTHING)
    assert torch.autograd.gradcheck(ours, leaves, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(ours, leaves, fast_mode=True)


@each_loss
@each_reduction
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_backward_twice(device, fn, reduction, dtype):
    ours, _, leaves = bound(fn, device, dtype, reduction=reduction)
    loss = ours(*leaves).sum()
    (4 * loss).backward(retain_graph=True)
    first = [leaf.grad.clone() for leaf in leaves]
    loss.backward()
    assert_equal([leaf.grad for leaf in leaves], [grad + grad / 4 for grad in first])


@each_loss
@each_reduction
def test_the_loss_can_be_changed_in_place(device, fn, reduction):
    ours, stock, leaves = bound(fn, device, reduction=reduction)
    grads = [torch.autograd.grad(f(*leaves).div_(3).sum(), leaves) for f in (ours, stock)]
    assert_close(*grads)


@each_reduction
@pytest.mark.parametrize("which", range(3))
def test_one_operand_trains(device, reduction, which):
    ours, stock, leaves = bound(lt.linear_cross_entropy, device, reduction=reduction)
    leaves = [leaf.requires_grad_(i == which) for i, leaf in enumerate(leaves)]
    assert_close(*(torch.autograd.grad(f(*leaves).sum(), leaves[which]) for f in (ours, stock)))


@each_loss
def test_transforms(device, fn):
    ours, stock, leaves = bound(fn, device, **EVERYTHING)
    x, w, b = (leaf.detach() for leaf in leaves)

    def results(f):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()), w, b)).tangent
        batched = torch.vmap(torch.func.grad(f, 1), (0, None, None))(torch.stack([x, -x]), w, b)
        return tangent, batched, torch.func.hessian(f, 2)(x, w, b)

    assert_close(results(ours), results(stock))


@each_loss
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, fn, reentrant):
    ours, stock, leaves = bound(fn, device)
    checkpoint(ours, *leaves, use_reentrant=reentrant).backward()
    assert_close([leaf.grad for leaf in leaves], torch.autograd.grad(stock(*leaves), leaves))


@pytest.mark.parametrize("hooked", [False, True])
def test_logits_changed_before_backward_are_refused(device, hooked):
    input, weight, target, _ = head_operands(6, 3, 5, torch.float32, device)
    logits = F.linear(input, weight.requires_grad_())
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach)
    with hooks if hooked else contextlib.nullcontext():
        loss = lt.cross_entropy(logits[:-1], target[1:])
    logits.detach().div_(2)
    with pytest.raises(RuntimeError, match=r"cross_entropy needs its logits.* inplace"):
        loss.backward()


def test_a_long_input_is_scaled_in_place_only_by_the_last_backward(device):
    input, weight, target, _ = head_operands(17000, 3, 5, torch.bfloat16, device)
    loss = 3 * lt.linear_cross_entropy(input.requires_grad_(), weight, target)
    grads = [torch.autograd.grad(loss, input, retain_graph=keep) for keep in (True, True, False)]
    assert_equal(grads[1:], grads[:1] * 2)


class StockOnly(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert "torch_ltmatmul" not in str(func)
        return super().__torch_function__(func, types, args, kwargs)


@each_loss
@each_reduction
def test_a_foreign_subclass_gets_stock_ops(device, fn, reduction):
    ours, stock, (x, w, b) = bound(fn, device, reduction=reduction, **EVERYTHING)
    assert_close(ours(x, w.as_subclass(StockOnly), b).as_subclass(torch.Tensor), stock(x, w, b))


@pytest.mark.parametrize(("reduction", "gemms"), [("mean", 3), ("none", 4)])
def test_flops(device, reduction, gemms):
    ours, _, leaves = bound(lt.linear_cross_entropy, device, reduction=reduction)
    with FlopCounterMode(display=False) as counter:
        ours(*leaves).sum().backward()
    assert counter.get_total_flops() == gemms * 2 * 6 * 3 * 5
