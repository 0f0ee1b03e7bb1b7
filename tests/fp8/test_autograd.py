"""The FP8 ops in a training loop: autocast, checkpointing, updates, and what is refused."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import torch_ltmatmul as lt
from tests.support.blocks import trainable
from tests.support.fp8 import (
    ALIGNED,
    BF16,
    E4M3,
    FP32,
    LINEAR,
    SMALL,
    UNALIGNED,
    assert_all_near,
    assert_refused,
    assert_same,
    each_op,
    each_op_and_recipe,
    each_recipe,
    each_scaling,
    eps_of,
    random_linear,
    run,
    step_operands,
    ternary,
    with_fp8,
)
from tests.support.oracle import HALF_DTYPES, assert_equal, name_of

each_half = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)


@each_op_and_recipe
def test_each_gradient_alone_is_the_same(device, op, scaling):
    operands = op.operands(SMALL, BF16, device, lossless=True)
    grad = ternary(SMALL[0], SMALL[-1], dtype=BF16, device=device)
    together = op.run(operands, scaling, grad, activation="relu")
    alone = {"out": together["out"]}
    for name in operands:
        leaves = trainable(operands, [name])
        (alone[name],) = torch.autograd.grad(op(scaling, "relu", **leaves), leaves[name], grad)
    assert_all_near(alone, together, eps_of(BF16, device))


@each_op
@each_scaling
def test_backward_twice_and_an_output_changed_in_place(device, op, scaling):
    operands, grad = step_operands(op, UNALIGNED, device)
    originals = {name: tensor.clone() for name, tensor in (operands | {"grad": grad}).items()}
    leaves = trainable(operands)
    out = op(scaling, **leaves).add_(1)
    first = torch.autograd.grad(out, list(leaves.values()), grad, retain_graph=True)
    assert_equal(torch.autograd.grad(out, list(leaves.values()), grad), first)
    assert_same(operands | {"grad": grad}, originals)


@each_op
def test_a_weight_changed_before_backward_is_noticed(device, op):
    leaves = trainable(op.operands(SMALL, BF16, device))
    out = op("row", **leaves)
    with torch.no_grad():
        leaves[op.weights[0]].mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


@each_op
@each_scaling
@each_half
def test_autocast_quantises_float32_weights_directly(device, op, scaling, dtype):
    """Backward runs outside the block. A 16-bit copy of a weight would round some ties apart."""
    operands, grad = step_operands(op, ALIGNED, device, FP32)
    operands["residual"] = operands["residual"].to(dtype)  # a wider one would widen the output
    actual = run(torch.autocast(device, dtype)(op), operands, grad, scaling=scaling)
    narrowed = {name: t if name in op.weights else t.to(dtype) for name, t in operands.items()}
    expected = op.run(narrowed, scaling, grad)
    assert_equal(actual["out"], expected["out"])
    assert all(actual[name].dtype == tensor.dtype for name, tensor in operands.items())
    assert_all_near(actual, expected, eps_of(dtype, device))
    for name in op.weights:
        assert not torch.equal(actual[name], actual[name].to(dtype).float())


@each_recipe
@each_half
def test_autocast_leaves_fp8_data_and_scales_alone(device, scaling, dtype):
    operands = with_fp8(random_linear(80, 144, 48, FP32, device), "weight", scaling)
    with torch.autocast(device, dtype):
        actual = lt.linear_fp8(**operands, scaling=scaling)
    narrowed = {name: operands[name].to(dtype) for name in ("input", "bias")}
    assert_equal(actual, lt.linear_fp8(**operands | narrowed, scaling=scaling))


@each_op_and_recipe
@pytest.mark.parametrize("reentrant", [False, True], ids=["plain", "reentrant"])
def test_checkpointing_changes_no_bit(device, op, scaling, reentrant):
    operands, grad = step_operands(op, SMALL, device)
    leaves = trainable(operands)

    def forward(*tensors):
        return op(scaling, **dict(zip(leaves, tensors, strict=True)))

    out = checkpoint(forward, *leaves.values(), use_reentrant=reentrant)
    out.backward(grad)
    results = {"out": out.detach()} | {name: leaf.grad for name, leaf in leaves.items()}
    inference = op.run(operands, scaling) if reentrant else {}  # its forward records nothing
    assert_same(results, op.run(operands, scaling, grad) | inference)


@each_op_and_recipe
def test_every_kind_of_weight_update_is_seen(device, op, scaling):
    """Neither a fused optimizer nor a write through `.data` changes a tensor's version."""
    operands, grad = step_operands(op, SMALL, device, FP32)
    model = torch.nn.ParameterDict({name: operands[name] for name in op.weights})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    updates = (
        optimizer.step,
        lambda: [weight.data.mul_(2) for weight in model.values()],
        lambda: model.load_state_dict({name: -weight for name, weight in model.items()}),
    )
    for update in updates:
        before = op(scaling, **operands | dict(model))
        before.backward(grad)
        update()
        after = op(scaling, **operands | dict(model))
        copies = {name: weight.detach().clone().requires_grad_() for name, weight in model.items()}
        assert_equal(after, op(scaling, **operands | copies))
        assert not torch.equal(after, before)


@each_op_and_recipe
def test_inference_mode(device, op, scaling):
    operands = op.operands(SMALL, BF16, device)
    with torch.inference_mode():
        actual = op(scaling, **{name: tensor.clone() for name, tensor in operands.items()})
    assert_equal(actual, op(scaling, **operands))


def test_an_adapter_trains_below_a_frozen_weight(device):
    input, weight, _ = random_linear(80, 32, 48, FP32, device).values()
    data, scale = lt.quantize(weight, "row")
    target = input @ weight.T
    adapter = torch.zeros(32, 32, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([adapter], lr=0.05)
    for _ in range(40):
        loss = (lt.linear_fp8(input @ adapter, data, weight_scale=scale) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.05 * target.square().mean()


def double_backward(fn, input):
    input = input.requires_grad_()
    (grad,) = torch.autograd.grad(fn(input).square().sum(), input, create_graph=True)
    grad.square().sum().backward()


def forward_mode(fn, input):
    with forward_ad.dual_level():
        fn(forward_ad.make_dual(input, input))


UNDEFINED_DERIVATIVES = {
    "double_backward": double_backward,
    "forward_mode": forward_mode,
    "func.grad": lambda fn, input: torch.func.grad(lambda x: fn(x).sum())(input),
    "func.jvp": lambda fn, input: torch.func.jvp(fn, (input,), (input,)),
    "func.jacrev": lambda fn, input: torch.func.jacrev(fn)(input),
}


@each_op
@pytest.mark.parametrize("derivative", UNDEFINED_DERIVATIVES)
def test_other_derivatives_raise_and_are_never_a_silent_zero(device, op, derivative):
    operands, grad = step_operands(op, SMALL, device, FP32)
    expected = op.run(operands, "row", grad)

    def fn(input):
        return op("row", **operands | {"input": input})

    assert_refused(lambda: UNDEFINED_DERIVATIVES[derivative](fn, operands["input"].clone()), "fp8")
    assert_same(op.run(operands, "row", grad), expected)


@each_scaling
def test_the_gradient_format_does_not_touch_forward(device, scaling):
    operands, grad = step_operands(LINEAR, SMALL, device)
    narrow, wide = (
        LINEAR.run(operands, scaling, grad, grad_dtype=dtype) for dtype in (E4M3, torch.float8_e5m2)
    )
    unchanged = {name for name in narrow if torch.equal(narrow[name], wide[name])}
    assert unchanged == {"out", "bias", "residual"}
