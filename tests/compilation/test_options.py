"""`compile_options`: what it rewrites, and what it leaves alone."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_ltmatmul as lt
from tests.support.graphs import STOCK_GEMMS, Recorder, our_ops
from tests.support.oracle import assert_equal, check, randn

K, HIDDEN = 16, 24


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def operands(device="cpu", dtype=torch.float32, batch=(3, 5)):
    """x, the weights up, gate and down, and the biases of up and down."""
    shapes = (HIDDEN, K), (HIDDEN, K), (K, HIDDEN), (HIDDEN,), (K,)
    parameters = [randn(*shape, dtype=dtype, device=device, scale=0.25) for shape in shapes]
    return [randn(*batch, K, dtype=dtype, device=device), *parameters]


def using_all(fn):
    """Gives every operand a gradient, as `check` wants."""
    return lambda *tensors: fn(*tensors) + 0 * sum(tensor.sum() for tensor in tensors)


def rewritten(fn, **options):
    recorder = Recorder(lt.compile_options())
    return torch.compile(fn, backend=recorder, fullgraph=True, **options), recorder


def gelu_new(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def conv1d(x, weight, bias):
    rows = torch.addmm(bias, x.view(-1, x.size(-1)), weight)
    return rows.view(x.size()[:-1] + (weight.shape[1],))  # noqa: RUF005 - as GPT-2 spells it


def mlp(x, up, gate, down, b, c, act=F.gelu):
    return F.linear(act(F.linear(x, up, b)), down, c)


def gpt2_mlp(x, up, gate, down, b, c):
    return conv1d(gelu_new(conv1d(x, up.t(), b)), down.t(), c)


def gated(x, up, gate, down, b, c):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up, b), down, c)


def gated_in_place(x, up, gate, down, b, c):
    hidden = F.linear(x, up)
    hidden *= gelu_new(F.linear(x, gate, b))
    return F.linear(hidden, down)


def hidden_is_used_twice(x, up, gate, down, b, c):
    hidden = F.gelu(F.linear(x, up, b))
    return F.linear(hidden, down, c) + hidden.sum()


def pre_activation_is_used_twice(x, up, gate, down, b, c):
    pre = F.linear(x, up, b)
    return F.linear(F.gelu(pre), down, c) + pre.sum()


def used_after_an_in_place_activation(x, up, gate, down, b, c):
    hidden = F.linear(x, up, b)
    F.silu(hidden, inplace=True)
    return F.linear(hidden, down, c)


def up_is_used_twice(x, up, gate, down, b, c):
    branch = F.linear(x, up)
    return F.linear(F.silu(F.linear(x, gate)) * branch, down) + branch.sum()


def hidden_is_a_weight(x, up, gate, down, b, c):
    return F.linear(down, F.gelu(F.linear(x[0], up, b)))


def relu_after_cat(x, up, gate, down, b, c):
    """Inductor's own pass moves the ReLU before the `cat`, in nodes that have no fake tensor."""
    return torch.cat([F.linear(x, up, b), F.linear(x, gate)], -1).relu()


def input_is_transposed_later(x, up, gate, down, b, c):
    x = x.clone()
    out = torch.addmm(b, x.view(-1, K), up.T).view(5, 3, -1)
    x.transpose_(0, 1)
    return out


def output_is_transposed_later(x, up, gate, down, b, c):
    return torch.addmm(b, x.view(-1, K), up.T).view(5, 3, -1).transpose_(0, 1)


def branches(x, *rest):
    return torch.cond(x[0, 0, 0] > 99, lambda x: mlp(x, *rest), lambda x: gated(x, *rest), (x,))


def dropped(**options):
    return partial(mlp, act=lambda x: F.dropout(F.gelu(x), **options))


BLOCK, GATED = {"lt_mlp": 1}, {"lt_gated_mlp": 1}
ONE, TWO, THREE = ({"lt_linear": count} for count in (1, 2, 3))
REWRITES = {
    "linear": (lambda x, up, *_: F.linear(x, up), ONE),
    "keywords": (lambda x, up, g, d, b, c: F.linear(bias=b, weight=up, input=x), ONE),
    "vector": (lambda x, up, *_: F.linear(x[0, 0], up), ONE),
    "conv1d": (lambda x, up, g, d, b, c: conv1d(x, up.t(), b), ONE),
    "regrouped": (
        lambda x, up, g, d, b, c: torch.addmm(b, x.view(-1, K), up.T).view(5, 3, -1),
        ONE,
    ),
    "mlp": (mlp, BLOCK),
    "in_place_relu": (partial(mlp, act=partial(F.relu, inplace=True)), BLOCK),
    "gpt2_mlp": (gpt2_mlp, BLOCK),
    "dropout_of_zero": (dropped(p=0.0), BLOCK),
    "dropout_in_eval": (dropped(p=0.5, training=False), BLOCK),
    "live_dropout": (dropped(p=1.0), TWO),
    "unknown_activation": (partial(mlp, act=F.softplus), TWO),
    "gated": (gated, GATED),
    "gated_in_place": (gated_in_place, GATED),
    "two_blocks": (lambda x, *rest: gated(mlp(x, *rest), *rest), BLOCK | GATED),
    "cond": (branches, BLOCK | GATED),
    "three_layers": (lambda x, up, *rest: F.linear(F.silu(mlp(x, up, *rest)), up), BLOCK | ONE),
    "squared": (partial(mlp, act=lambda x: (y := F.silu(x)) * y), TWO),
    "other_input": (
        lambda x, up, gate, d, *_: F.linear(F.silu(F.linear(x, gate)) * F.linear(-x, up), d),
        THREE,
    ),
    "broadcast_up": (
        lambda x, up, gate, d, *_: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up[:1]), d),
        THREE,
    ),
    "hidden_is_used_twice": (hidden_is_used_twice, TWO),
    "pre_activation_is_used_twice": (pre_activation_is_used_twice, TWO),
    "used_after_an_in_place_activation": (used_after_an_in_place_activation, TWO),
    "up_is_used_twice": (up_is_used_twice, THREE),
    "hidden_is_a_weight": (hidden_is_a_weight, TWO),
    "relu_after_cat": (relu_after_cat, TWO),
    "input_is_transposed_later": (input_is_transposed_later, ONE),
    "output_is_transposed_later": (output_is_transposed_later, ONE),
    "scaled_addmm": (lambda x, up, g, d, b, c: torch.addmm(b, x[0], up.t(), alpha=2), {}),
    "matrix_addend": (lambda x, up, g, d, b, c: torch.addmm(x[0], x[1], up[:K].t()), {}),
    "vector_weight": (lambda x, up, *_: F.linear(x, up[0]), {}),
}


@pytest.mark.parametrize("name", REWRITES)
def test_inference(name):
    fn, expected = REWRITES[name]
    compiled, recorder = rewritten(fn)
    check(compiled, fn, *operands(), backward=False)
    (graph,) = recorder.forward
    assert our_ops(graph) == expected
    assert not expected or not graph.keys() & STOCK_GEMMS


@pytest.mark.parametrize(
    ("fn", "forward", "layers"),
    [
        (lambda x, up, g, d, b, c: F.silu(F.linear(x, up, b)), {"_linear_forward": 1}, 1),
        (mlp, {"_linear_forward": 1, "lt_linear": 1}, 2),
        (gpt2_mlp, {"_linear_forward": 1, "lt_linear": 1}, 2),
        (gated, {"_gated_forward": 1, "lt_linear": 1}, 3),
        (gated_in_place, {"_gated_forward": 1, "lt_linear": 1}, 3),
    ],
    ids=["activation", "mlp", "gpt2_mlp", "gated", "gated_in_place"],
)
def test_training_in_one_compilation(device, fn, forward, layers):
    compiled, recorder = rewritten(using_all(fn), dynamic=True)
    for batch in ((3, 5), (2, 37)):
        check(compiled, using_all(fn), *operands(device, torch.bfloat16, batch))
    (forward_graph,), (backward_graph,) = recorder.forward, recorder.backward
    assert our_ops(forward_graph) == forward
    assert backward_graph["_linear_backward"] == layers
    assert not (forward_graph + backward_graph).keys() & {*STOCK_GEMMS, "gelu", "silu", "tanh"}


def test_floats_that_dynamic_shapes_make_symbolic():
    dropout = torch.nn.Dropout(0.0)
    fn = partial(mlp, act=lambda x: dropout(gelu_new(x)))
    compiled, recorder = rewritten(fn, dynamic=True)
    for dropout.p in (0.0, 1.0):
        check(compiled, fn, *operands(), backward=False)
    assert [our_ops(graph) for graph in recorder.forward] == [BLOCK, TWO]


def input_is_overwritten(x, up, gate, down, b, c):
    x = x.clone()
    pre = F.linear(x, up, b)
    x[0].mul_(2)
    return F.linear(F.gelu(pre), down, c) + x


def input_changes_between_the_branches(x, up, gate, down, b, c):
    x = x.clone()
    activated = F.silu(F.linear(x, gate))
    F.relu(x, inplace=True)
    return F.linear(activated * F.linear(x, up), down)


def weight_is_overwritten(x, up, gate, down, b, c):
    weight = up.clone()
    hidden = F.gelu(F.linear(x, weight, b))
    torch.add(gate, up, out=weight)
    return F.linear(hidden, down, c) + weight.sum()


def autocast_starts_inside(x, up, gate, down, b, c):
    hidden = F.gelu(F.linear(x, up, b))
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.linear(hidden, down, c)


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (input_is_overwritten, TWO),
        (input_changes_between_the_branches, THREE),
        (weight_is_overwritten, TWO),
        (autocast_starts_inside, TWO),
    ],
)
def test_nothing_moves_across_a_mutation_or_a_change_of_autocast(fn, expected):
    tensors = operands()
    compiled, recorder = rewritten(fn)
    torch.testing.assert_close(compiled(*tensors), fn(*tensors), rtol=0.02, atol=0.02)
    assert our_ops(recorder.forward[0]) == expected


@pytest.mark.parametrize("untracked", ["first", "activation", "second"])
def test_a_change_of_grad_mode_keeps_its_place(untracked):
    def fn(x, up, gate, down, b, c):
        steps = {
            "first": lambda x: F.linear(x, up, b),
            "activation": F.gelu,
            "second": lambda x: F.linear(x, down, c),
        }
        for name, step in steps.items():
            with torch.set_grad_enabled(name != untracked):
                x = step(x)
        return x

    check(rewritten(using_all(fn))[0], using_all(fn), *operands())


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_gives_stock_dtypes(device, inside):
    autocast = partial(torch.autocast, device, torch.bfloat16)

    def fn(x, up, gate, down, b, c):
        tensors = x, up, gate, down, b, c
        return gpt2_mlp(*tensors) + gated(*tensors), gelu_new(F.linear(x, up, b))

    def region(*tensors):
        with autocast():
            return fn(*tensors)

    def step(fn, enabled):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        with autocast(enabled=enabled):
            outputs = fn(*leaves)
        return *outputs, *torch.autograd.grad([out.float().mean() for out in outputs], leaves)

    tensors = operands(device)
    compiled, recorder = rewritten(region if inside else fn)
    torch.testing.assert_close(step(compiled, not inside), step(fn, True), rtol=0.05, atol=0.05)
    assert recorder.backward[0]["_linear_backward"] == 6


def test_what_backward_does_not_need_may_be_overwritten():
    def fn(x, up, gate, down, b, c):
        x, b = x.clone(), b.clone()
        frozen = up.detach(), gate.detach(), down.detach(), b, c
        x += mlp(x, *frozen).mul_(2)
        x += gated(x, *frozen).mul_(2)
        b += 1
        return x

    compiled, recorder = rewritten(using_all(fn))
    check(compiled, using_all(fn), *operands())
    assert recorder.backward[0]["_linear_backward"] == 5


def test_a_pass_of_the_users_may_call_ours():
    options = lt.compile_options()
    ours = options["pre_grad_custom_pass"]

    def both(graph):
        (node,) = graph.find_nodes(op="call_function", target=F.softplus)
        with graph.inserting_before(node):
            node.replace_all_uses_with(graph.call_function(F.silu, node.args))
        graph.erase_node(node)
        ours(graph)

    recorder = Recorder({**options, "pre_grad_custom_pass": both})
    compiled = torch.compile(partial(mlp, act=F.softplus), backend=recorder)
    check(compiled, partial(mlp, act=F.silu), *operands(), backward=False)
    assert our_ops(recorder.forward[0]) == ONE  # nothing is known of the new node's result


def test_what_our_kernels_do_not_serve_stays():
    from torch.testing._internal.two_tensor import TwoTensor

    def fn(x, weight, pair):
        return (
            F.linear(x.to(torch.complex64), weight.to(torch.complex64)),
            F.linear(x.to("meta"), weight.to("meta")).shape,
            torch.vmap(F.linear, (0, None))(x, weight),
            F.linear(x, pair).a,
        )

    x, up, gate, *_ = operands()
    compiled, recorder = rewritten(fn)
    assert_equal(compiled(x, up, TwoTensor(up, gate)), fn(x, up, TwoTensor(up, gate)))
    assert not our_ops(recorder.forward[0])


def test_a_bias_of_another_dtype_outside_autocast_stays():
    def fn(x, weight, bias):
        strided = x.transpose(0, 1)
        narrow = F.linear(strided.bfloat16(), weight.bfloat16(), bias)
        return narrow, F.linear(strided, weight, bias.half())

    x, up, _, _, b, _ = operands()
    stock = torch.compile(fn, backend=Recorder(), fullgraph=True)
    assert_equal(rewritten(fn)[0](x, up, b), stock(x, up, b))


@pytest.mark.parametrize(
    ("policy", "is_rewritten", "runs_again"),
    [
        (None, True, True),
        (lt.GEMM_OPS, True, False),
        ([torch.ops.aten.addmm.default], False, False),
    ],
    ids=["plain", "ours", "stock"],
)
def test_checkpointed_regions(policy, is_rewritten, runs_again):
    contexts = partial(create_selective_checkpoint_contexts, policy)
    options = {} if policy is None else {"context_fn": contexts}

    def fn(*tensors):
        return checkpoint(mlp, *tensors, use_reentrant=False, **options)

    compiled, recorder = rewritten(using_all(fn))
    check(compiled, using_all(mlp), *operands())
    (forward,), (backward,) = recorder.forward, recorder.backward
    assert forward["_linear_forward"] == is_rewritten
    assert backward["_linear_forward"] + backward["addmm"] == runs_again


def test_modes():
    assert lt.compile_options("default") == lt.compile_options()
    assert lt.compile_options(mode="reduce-overhead")["triton.cudagraphs"] is True
    recorder = Recorder(lt.compile_options("lite"))
    torch.compile(mlp, backend=recorder)(*operands())
    assert our_ops(recorder.forward[0]) == BLOCK
    with pytest.raises(ValueError, match=r"one of default, .*reduce-overhead.* but got 'fast'"):
        lt.compile_options("fast")
