"""The ops' registrations, and `torch.compile` and compiled autograd over them."""

from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.oracle import (
    ACTIVATIONS,
    assert_equal,
    check,
    check_linear,
    linear_operands,
    name_of,
    output_and_gradients,
    randn,
    stock_linear,
)

ops = torch.ops.torch_ltmatmul


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def recording_backend(graphs):
    """A backend that runs graphs as they are, and appends the set of ops of each to `graphs`."""
    from functorch.compile import make_boxed_func  # slow to import, and only these tests need it
    from torch._dynamo.backends.common import aot_autograd

    def record(module, _):
        graphs.append({str(n.target) for n in module.graph.nodes if n.op == "call_function"})
        return make_boxed_func(module.forward)

    return aot_autograd(fw_compiler=record, bw_compiler=record)


@pytest.mark.parametrize(
    ("activation", "shape", "with_residual"),
    [
        ("none", (16, 64, 40), True),
        ("relu", (17, 63, 100), False),
        ("gelu_tanh", (17, 64, 100), True),
        ("silu", (0, 64, 40), False),
    ],
    ids=name_of,
)
def test_opcheck_of_linear(device, activation, shape, with_residual):
    m, k, n = shape
    make = partial(torch.randn, dtype=torch.bfloat16, device=device)
    x, w, b, r = (t.requires_grad_() for t in (make(2, m, k), make(k, n).t(), make(n), make(m, n)))
    with lt.force_route("padded"):
        arguments = x, w, b, activation, r if with_residual else None
        results = torch.library.opcheck(ops.lt_linear.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("epilogue", ["relu_aux_bias", "gelu_aux_bias", "dgelu_bgrad", "bgrada"])
def test_opcheck_of_matmul_epilogue(device, epilogue):
    forward = epilogue.endswith("bias")
    make = partial(torch.randn, dtype=torch.float16, device=device, requires_grad=forward)
    bias = make(100) if forward else None
    aux = make(3, 17, 100) if epilogue.startswith("dgelu") else None
    arguments = make(3, 17, 24), make(24, 100), epilogue, bias, aux, make(17, 100)
    scalars = {"alpha": 0.5, "beta": 2}
    results = torch.library.opcheck(ops.lt_matmul_epilogue.default, arguments, scalars)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_one_compilation_serves_every_token_count(device, activation):
    graphs = []
    compiled = torch.compile(
        lt.linear, backend=recording_backend(graphs), fullgraph=True, dynamic=True
    )
    for m in (17, 32, 100, 4099):
        x, w, b = linear_operands(m, 24, 10, torch.float32, device)
        check_linear(x, w, b, activation, torch.randn(m, 10, device=device), fn=compiled)
    assert len(graphs) == 2
    for graph in graphs:
        assert any(op.startswith("torch_ltmatmul.") for op in graph)
        assert not graph & {"aten.mm.default", "aten.addmm.default", "aten.bmm.default"}


def test_one_compilation_serves_every_batch_of_matmul_epilogue(device):
    def ours(a, b, bias):
        return lt.matmul_epilogue(a, b, "gelu_bias", bias=bias, alpha=0.5).out

    def stock(a, b, bias):
        return ACTIVATIONS["gelu_tanh"](0.5 * (a @ b) + bias)

    graphs = []
    compiled = torch.compile(ours, backend=recording_backend(graphs), fullgraph=True, dynamic=True)
    make = partial(randn, dtype=torch.float16, device=device)
    for batch, m in ((3, 17), (5, 32), (2, 131)):
        check(compiled, stock, make(batch, m, 24), make(24, 10, scale=0.2), make(10))
    assert len(graphs) == 2


def test_compiled_modules_under_autocast(device):
    model = torch.nn.Sequential(lt.LinearActivation(24, 40, "gelu"), lt.Linear(40, 10)).to(device)
    x = torch.randn(3, 5, 24, device=device)

    def step(model):
        with torch.autocast(device, torch.bfloat16):
            out = model(x)
        return out, *torch.autograd.grad(out.sum(), list(model.parameters()))

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(step(compiled), step(model), rtol=0.02, atol=0.02)


def test_a_token_count_that_depends_on_data(device):
    def selected(linear):
        return lambda x, w, b: linear(x[x[:, 0] > 0], w, b, "silu").sum(0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(selected(lt.linear), backend="aot_eager", fullgraph=True)
        check(compiled, selected(stock_linear), *linear_operands(32, 24, 10, torch.float32, device))


def test_inductor_finds_the_strides_that_it_was_promised_on_every_route(device):
    def fn(x, w, b):
        return lt.linear(x, w, b, "gelu_tanh")

    compiled = torch.compile(fn, fullgraph=True, dynamic=True)
    make = partial(randn, dtype=torch.bfloat16, device=device)
    w, b = make(63, 100, scale=0.1).t(), make(100)
    for m, route in ((17, "padded"), (32, "unpadded"), (130, "bgradb"), (41, "unfused")):
        with lt.force_route(route):
            check(compiled, partial(stock_linear, activation="gelu_tanh"), make(m, 63), w, b)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_compiled_autograd(device, activation):
    def fn(x, w, b):
        hidden = lt.linear(x, w, b, activation, residual=x)
        return lt.matmul_epilogue(hidden, w, "relu_bias", bias=b, alpha=0.5).out

    graphs = []
    compiler = torch.compile(backend=recording_backend(graphs), fullgraph=True)
    for m in (12, 20):
        operands = linear_operands(m, 16, 16, torch.float32, device)
        grad = torch.randn(m, 16, device=device)
        _, *expected = output_and_gradients(fn, operands, grad)
        out = fn(*(operand.requires_grad_() for operand in operands))
        with torch._dynamo.compiled_autograd._enable(compiler):
            out.backward(grad)
        torch.testing.assert_close([operand.grad for operand in operands], expected)
    assert any(op.startswith("torch_ltmatmul.") for op in graphs[0])


def test_export_keeps_the_op(device):
    layer = lt.LinearActivation(24, 10, "silu", device=device)
    tokens = {0: torch.export.Dim("tokens")}
    example = torch.randn(5, 24, device=device)
    program = torch.export.export(layer, (example,), dynamic_shapes=(tokens,))
    assert ops.lt_linear.default in {node.target for node in program.graph.nodes}
    x = torch.randn(33, 24, device=device)
    assert_equal(program.module()(x), layer(x))
