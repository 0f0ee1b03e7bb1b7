"""Both ops under autograd's other modes, autocast, checkpointing, compilation and export."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_ltmatmul as lt
from tests.support.experts import (
    GPT_OSS,
    both,
    frozen,
    offsets_of,
    operands,
    our_experts,
    routing,
    stock_grouped_linear,
)
from tests.support.fp8 import BF16, FP32
from tests.support.graphs import Recorder, assert_near, op_counts, our_ops
from tests.support.oracle import assert_equal, output_and_gradients

FP64 = torch.float64
INDEX = torch.tensor([[0, 2], [2, 5], [-1, 0]])
SIZES = (1, 0, 1)


def sine_gate(pre):
    return pre[:, ::2].sin() * pre[:, 1::2]


def small(name, device):
    """Our function, the stock one, and their operands."""
    given = operands(INDEX, 3, 3, 2, FP64, device, bias=True)
    if name != "grouped_linear":
        return *both(INDEX, **(GPT_OSS if name == "experts" else {"activation": sine_gate})), given
    offsets = offsets_of(SIZES, device)
    return (
        lambda x, w, b: lt.grouped_linear(x, w, offsets, b),
        partial(stock_grouped_linear, SIZES),
        given[::2],
    )


each_op = pytest.mark.parametrize("name", ["grouped_linear", "experts", "given_gate"])


@each_op
def test_first_and_second_derivatives(device, name):
    fn, _, given = small(name, device)
    leaves = [tensor.requires_grad_() for tensor in given]
    modes = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(fn, leaves, fast_mode=True, **modes)
    assert torch.autograd.gradgradcheck(fn, leaves, fast_mode=True)


def test_a_second_derivative_follows_the_router_once(device):
    input, _, *stacks = operands(INDEX, 3, 3, 2, FP64, device)

    def penalty(experts):
        def fn(x):
            out = experts(x, x[:, :2].softmax(-1), *stacks)
            return torch.autograd.grad(out.square().sum(), x, create_graph=True)[0]

        return output_and_gradients(fn, [input], torch.ones_like(input))

    torch.testing.assert_close(*map(penalty, both(INDEX)))


@each_op
@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: lambda x, *rest: torch.func.vmap(lambda x: fn(x, *rest))(torch.stack([x, -x])),
        lambda fn: torch.func.grad(lambda *given: fn(*given).sin().sum(), (0, 1, 2)),
        lambda fn: lambda *given: torch.func.jvp(fn, given, given),
    ],
    ids=["vmap", "grad", "jvp"],
)
def test_function_transforms(device, name, transform):
    ours, stock, given = small(name, device)
    torch.testing.assert_close(transform(ours)(*given), transform(stock)(*given))


def test_vmap_over_the_routing(device):
    indices = torch.stack([INDEX, INDEX.flip(0)]).to(device)
    given = operands(INDEX, 3, 3, 2, FP64, device)
    expected = torch.stack([our_experts(index, *given) for index in indices])
    torch.testing.assert_close(torch.vmap(lambda i: our_experts(i, *given))(indices), expected)


@pytest.mark.parametrize("trained", range(6))
def test_one_gradient_alone(device, trained):
    fn, _, given = small("experts", device)
    grad = torch.randn_like(given[0])
    expected = output_and_gradients(fn, given, grad)[1 + trained]
    leaf = given[trained].requires_grad_()
    assert_equal(torch.autograd.grad(fn(*given), leaf, grad)[0], expected)


@each_op
def test_autocast(device, name):
    fn, stock, given = small(name, device)
    given = [tensor.float() for tensor in given]
    grad = torch.randn_like(stock(*given))
    out, *grads = output_and_gradients(torch.autocast(device, BF16)(fn), given, grad)
    expected = output_and_gradients(stock, given, grad)
    assert_near([out, *grads], [expected[0].to(BF16), *expected[1:]], 0.05)


def test_backward_keeps_one_tensor_for_each_slot(device):
    index = routing(64, 4, 4)
    given = [tensor.requires_grad_() for tensor in operands(index, 4, 32, 16, BF16, device)]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        our_experts(index, *given)
    made = [t for t in saved if t.is_floating_point() and not any(t is each for each in given)]
    assert [t.shape for t in made] == [(64 * 4, 2 * 16)]


@each_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, name, reentrant):
    fn, _, given = small(name, device)
    expected = output_and_gradients(fn, given, torch.ones_like(fn(*given)))[1:]
    leaves = [tensor.requires_grad_() for tensor in given]
    checkpoint(fn, *leaves, use_reentrant=reentrant).sum().backward()
    assert_equal([leaf.grad for leaf in leaves], expected)


@pytest.mark.parametrize("gate", [GPT_OSS, {"activation": sine_gate}], ids=["named", "given"])
def test_one_graph_serves_every_token_count(gate):
    torch.compiler.reset()
    recorder = Recorder()
    compiled = torch.compile(our_experts, backend=recorder, fullgraph=True, dynamic=True)
    for tokens in (17, 100):
        index = routing(tokens, 2, 5)
        given = operands(index, 4, 16, 12, FP32, "cpu", bias=True, transposed=True)
        grad = torch.randn_like(given[0])
        results = (
            output_and_gradients(partial(fn, index, **gate), given, grad)
            for fn in (compiled, our_experts)
        )
        torch.testing.assert_close(*results)
    assert len(recorder.forward) == 1
    assert recorder.backward[0]["_grouped_outer_products"] == 2


def test_opcheck(device):
    index = routing(5, 2, 4).to(device)
    given = operands(index, 3, 16, 8, FP32, device, bias=True, transposed=True)
    input, weights, first, down, *biases = (tensor.requires_grad_() for tensor in given)
    ops, checks = torch.ops.torch_ltmatmul, ("test_schema", "test_faketensor")
    opcheck = partial(torch.library.opcheck, test_utils=(*checks, "test_autograd_registration"))
    opcheck(ops.lt_experts.default, (input, index, weights, first, down, "silu", *biases))
    opcheck(ops.lt_grouped_linear.default, (input, first, offsets_of(SIZES, device), biases[0]))


def test_an_exported_program_follows_new_routing():
    input, weights, first, down, *biases = operands(INDEX, 3, 16, 8, FP32, "cpu", bias=True)
    data, scale, _ = frozen(down, "row")

    class Layer(torch.nn.Module):
        def forward(self, index, input, weights):
            return our_experts(index, input, weights, first, data, *biases, down_scale=scale)

    tokens = {0: torch.export.Dim("tokens", max=1000)}
    program = torch.export.export(Layer(), (INDEX, input, weights), dynamic_shapes=[tokens] * 3)
    assert our_ops(op_counts(program.module())) == {"lt_experts": 1}
    stock = program.run_decompositions(lt.decompositions()).module()
    assert our_ops(op_counts(stock)) == {}
    other = routing(7, 2, 4), torch.randn(7, 16), torch.rand(7, 2)
    torch.testing.assert_close(stock(*other), Layer()(*other))


def test_flops():
    index = routing(10, 2, 4)
    given = operands(index, 4, 16, 8, FP32, "cpu")
    forward = 2 * 10 * 2 * 3 * 16 * 8
    for grad, expected in ((None, forward), (given[0], 3 * forward)):
        with FlopCounterMode(display=False) as counter:
            output_and_gradients(partial(our_experts, index), given, grad)
        assert counter.get_total_flops() == expected
