"""The blocks under autograd's other modes, `torch.func` and autocast."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import torch_ltmatmul as lt
from tests.support.blocks import (
    ALIGNED,
    MLP,
    TINY,
    assert_all_equal,
    each_block,
    positional,
    routes_of,
    trainable,
    usual_dtype,
)
from tests.support.oracle import (
    ACTIVATIONS,
    HALF_DTYPES,
    NONLINEAR,
    assert_accurate,
    name_of,
    to_float64,
)


@each_block
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradcheck_to_second_order(block, activation, recompute):
    operands = trainable(block.operands(TINY, torch.float64, "cpu", activation, residual=True))
    fn = positional(block.ours, operands, activation=activation, recompute=recompute)
    assert torch.autograd.gradcheck(fn, tuple(operands.values()), fast_mode=True)
    assert torch.autograd.gradgradcheck(fn, tuple(operands.values()), fast_mode=True)


@each_block
@pytest.mark.parametrize("activation", NONLINEAR)
@pytest.mark.parametrize("frozen", [False, True], ids=["all_trainable", "frozen_weights"])
def test_gradient_penalty(device, block, activation, frozen):
    operands = block.operands(ALIGNED, torch.float64, device, activation)
    names = ["input", block.biases[0], *([] if frozen else block.weights)]

    def penalty_gradients(fn):
        leaves = trainable(operands, names)
        loss = fn(**leaves, activation=activation).square().sum()
        (slope,) = torch.autograd.grad(loss, leaves["input"], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [leaves[name] for name in names])

    torch.testing.assert_close(penalty_gradients(block.ours), penalty_gradients(block.stock))


@each_block
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh", "silu"])
def test_every_subset_of_gradients(device, block, activation, recompute):
    operands = block.operands((16, 8, 32, 24), torch.float64, device, activation, residual=True)
    grad = torch.randn_like(operands["residual"])
    expected = block.run(operands, activation, grad, fn=block.stock)
    errors = {}
    for count in range(1, len(operands) + 1):
        for names in itertools.combinations(operands, count):
            leaves = trainable(operands, names)
            block.ours(**leaves, activation=activation, recompute=recompute).backward(grad)
            assert names == tuple(name for name in leaves if leaves[name].grad is not None)
            errors[names] = sum((leaves[name].grad - expected[name]).norm() for name in names)
    values = torch.stack(list(errors.values())).tolist()
    assert [names for names, error in zip(errors, values, strict=True) if not error < 1e-10] == []


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["dgelu_bgrad", "dgelu", "unfused"])
@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("input", ["grad_hidden", "grad_input"]),
        ("weight1", ["grad_hidden", "grad_weight"]),
        ("bias1", ["grad_hidden"]),
        ("weight2", ["grad_weight"]),
        ("bias2", []),
        ("residual", []),
    ],
)
def test_backward_runs_only_the_gemms_it_needs(name, ops, route):
    operands = MLP.operands(ALIGNED, torch.bfloat16, "cuda", residual=True)
    grad = torch.randn_like(operands["residual"])
    leaves = trainable(operands, [name])
    with lt.force_route(route, "column_sum"):
        out = lt.mlp(**leaves, activation="gelu_tanh")
        assert [record.op for record in lt.explain(out.backward, grad)] == ops
    wide = dict(zip(operands, to_float64(*operands.values()), strict=True))
    stock, exact = (MLP.run(o, "gelu_tanh", grad, fn=MLP.stock)[name] for o in (operands, wide))
    assert_accurate(leaves[name].grad, stock, exact)


@each_block
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_a_second_backward_finds_what_was_saved_intact(device, block, activation, recompute):
    leaves = trainable(block.operands(ALIGNED, usual_dtype(device), device, residual=True))
    out = block.ours(**leaves, activation=activation, recompute=recompute)
    arguments = out, list(leaves.values()), torch.randn_like(out)
    first = torch.autograd.grad(*arguments, retain_graph=True)
    assert_all_equal(torch.autograd.grad(*arguments), first)


@each_block
def test_output_may_be_changed_in_place(device, block):
    operands = block.operands(ALIGNED, torch.float64, device)
    operands["input"] = operands["input"].view(6, 8, -1)
    grad = torch.randn(6, 8, ALIGNED[3], device=device)

    def doubled(fn):
        return block.run(operands, "silu", grad, fn=lambda **kwargs: fn(**kwargs).mul_(2))

    torch.testing.assert_close(doubled(block.ours), doubled(block.stock))


@each_block
def test_a_weight_changed_before_backward_is_noticed(device, block):
    leaves = trainable(block.operands(ALIGNED, torch.float32, device))
    out = block.ours(**leaves)
    with torch.no_grad():
        leaves[block.weights[-1]].mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


@each_block
def test_input_as_its_own_residual(device, block):
    operands = block.operands((48, 64, 160, 64), torch.float64, device)
    grad = torch.randn_like(operands["input"])

    def skip_connection(fn):
        def joined(**kwargs):
            return fn(**kwargs | {"residual": kwargs["input"]})

        return block.run(operands, "gelu", grad, fn=joined)

    torch.testing.assert_close(skip_connection(block.ours), skip_connection(block.stock))


@each_block
def test_activation_checkpointing(device, block):
    operands = block.operands(ALIGNED, usual_dtype(device), device, residual=True)
    grad = torch.randn_like(operands["residual"])

    def checkpointed(**kwargs):
        return checkpoint(block.ours, **kwargs, use_reentrant=False)

    expected = block.run(operands, "gelu_tanh", grad)
    assert_all_equal(block.run(operands, "gelu_tanh", grad, fn=checkpointed), expected)


@each_block
def test_inference_mode(device, block):
    with torch.inference_mode():
        block.check(block.operands(ALIGNED, torch.float32, device), "gelu_tanh", backward=False)


def forward_mode(fn, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(fn(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "vmap": lambda fn, x: torch.func.vmap(fn)(torch.stack([x, 2 * x])),
    "grad": lambda fn, x: torch.func.grad(lambda x: fn(x).square().sum())(x),
    "jvp": lambda fn, x: torch.func.jvp(fn, (x,), (x.cos(),)),
    "jacrev": lambda fn, x: torch.func.jacrev(fn)(x),
    "forward_mode": forward_mode,
    "batched_backward": lambda fn, x: torch.autograd.functional.jacobian(fn, x, vectorize=True),
}


@each_block
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_function_transforms(device, block, transform):
    operands = block.operands(TINY, torch.float64, device, residual=True)

    def transformed(fn, name):
        return TRANSFORMS[transform](lambda x: fn(**operands | {name: x}), operands[name])

    for name in ("input", block.weights[0], block.biases[-1]):
        torch.testing.assert_close(transformed(block.ours, name), transformed(block.stock, name))


def test_autocast_reaches_a_block_whose_operands_a_transform_passes_by(device):
    x, gate, up = torch.randn(3, 16, 16, device=device)

    def block(scale=1):
        return scale * lt.gated_mlp(x.bfloat16(), gate, up, gate)

    with torch.autocast(device, torch.bfloat16):
        (out,) = torch.vmap(block)(torch.ones(1, device=device, dtype=torch.bfloat16))
        assert (out - block()).norm() < 0.01 * out.norm()


def under_autocast(fn, device, dtype):
    def wrapped(**kwargs):
        with torch.autocast(device, dtype):
            return fn(**kwargs)

    return wrapped


@each_block
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
def test_autocast_with_backward_outside(device, block, dtype, recompute):
    operands = block.operands(ALIGNED, torch.float32, device)
    wide = dict(zip(operands, to_float64(*operands.values()), strict=True))
    grad = torch.randn(ALIGNED[0], ALIGNED[3], device=device).to(dtype)
    ours, stock = (under_autocast(fn, device, dtype) for fn in (block.ours, block.stock))

    actual = block.run(operands, "gelu_tanh", grad, fn=ours, recompute=recompute)
    expected = block.run(operands, "gelu_tanh", grad, fn=stock)
    exact = block.run(wide, "gelu_tanh", grad, fn=block.stock)
    assert actual["out"].dtype == dtype
    for name, result in actual.items():
        assert_accurate(result, expected[name], exact[name], eps=torch.finfo(dtype).eps, what=name)


@each_block
def test_autocast_leaves_float64_alone(device, block):
    operands = block.operands(TINY, torch.float64, device)
    out = under_autocast(block.ours, device, torch.bfloat16)(**operands)
    torch.testing.assert_close(out, block.stock(**operands))


@pytest.mark.gpu
@each_block
@pytest.mark.parametrize("route", ["bgradb", "column_sum"])
def test_autocast_writes_weight_gradients_in_float32(block, route):
    """257 ones sum to a number that a detour through bfloat16 would round to 256."""
    operands = block.operands((257, 64, 64, 64), torch.float32, "cuda")
    operands["input"].fill_(1)
    for weight, bias in zip(block.weights, block.biases, strict=True):
        operands[weight].fill_(1 / 64)
        operands[bias].zero_()
    leaves = trainable(operands)
    with lt.force_route(route):
        out = under_autocast(block.ours, "cuda", torch.bfloat16)(**leaves, activation="relu")
    records = lt.explain(out.backward, torch.ones_like(out))
    assert len(routes_of(records, "grad_weight")) == len(block.weights)
    for name in block.weights:
        assert_all_equal(leaves[name].grad, torch.full_like(operands[name], 257.0))
