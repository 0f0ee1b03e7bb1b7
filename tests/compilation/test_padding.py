"""Under `torch.compile`, the padding of an unaligned width is part of the graph."""

import pytest
import torch
import torch.nn.functional as F

import torch_ltmatmul as lt
from tests.support.graphs import Recorder, op_counts
from tests.support.oracle import (
    assert_accurate,
    check,
    linear_operands,
    output_and_gradients,
    to_float64,
)
from torch_ltmatmul.functional import _traced

M, K, N = 1024, 256, 259
FRONTS = ["converted", "rewritten"]


def anywhere(input):
    return True


@pytest.fixture(autouse=True)
def padding_on_any_device(monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(_traced, "_on_gpu", anywhere)
    yield
    torch.compiler.reset()


def layer_and_options(front):
    return (lt.linear, None) if front == "converted" else (F.linear, lt.compile_options())


@pytest.mark.parametrize("front", FRONTS)
@pytest.mark.parametrize(
    ("shape", "dtype", "with_bias", "pads"),
    [
        ((M, K, N), torch.bfloat16, True, 2),
        ((M, K, N), torch.bfloat16, False, 1),
        ((M, K, N), torch.float32, True, 0),
        ((M, K, N + 5), torch.bfloat16, True, 0),
        ((M - 1, K, N), torch.bfloat16, True, 0),
        ((M, K, 11), torch.bfloat16, True, 0),
    ],
    ids=["bias", "no_bias", "float32", "aligned", "few_tokens", "narrow"],
)
def test_only_a_large_unaligned_16_bit_layer_is_padded(
    device, front, shape, dtype, with_bias, pads
):
    linear, options = layer_and_options(front)
    x, w, b = linear_operands(*shape, dtype, device)
    recorder = Recorder(options)
    compiled = torch.compile(lambda *args: linear(*args), backend=recorder, fullgraph=True)
    out, *_ = check(compiled, F.linear, x, w, b if with_bias else None)
    assert out.is_contiguous()
    assert recorder.forward[0]["lt_linear"] == 1
    assert recorder.forward[0]["constant_pad_nd"] == pads


@pytest.mark.parametrize("front", FRONTS)
def test_a_head_under_autocast_compiles_once(device, front):
    """With Inductor itself on the GPU, where its kernels take over the crop."""
    from torch._dynamo.testing import CompileCounterWithBackend

    linear, options = layer_and_options(front)
    _, *parameters = linear_operands(1, K, N, torch.float32, device)
    w, b = map(torch.nn.Parameter, parameters)

    def head(linear, x, w, b):
        with torch.autocast(device, torch.bfloat16):
            return linear(x, w, b).to(x.dtype).log_softmax(-1)

    def step(fn, x):
        out = fn(x := x.detach().requires_grad_())
        return [out.detach(), *torch.autograd.grad(out, (x, w, b), grad)]

    recorder = Recorder(options)
    backends = [recorder]
    if device == "cuda":
        backends.append(lambda graph, inputs: torch._inductor.compile(graph, inputs, options))
    for backend in backends:
        counter = CompileCounterWithBackend(backend)
        compiled = torch.compile(
            lambda x: head(linear, x, w, b), backend=counter, fullgraph=True, dynamic=True
        )
        for batch in ((2, 700), (3, 9)):
            x, grad = (torch.randn(*batch, size, device=device) for size in (K, N))
            stock = step(lambda x: head(F.linear, x, w, b), x)
            exact = output_and_gradients(
                lambda *args: head(F.linear, *args), to_float64(x, w, b), grad
            )
            for results in zip(step(compiled, x), stock, exact, strict=True):
                assert_accurate(*results, eps=torch.finfo(torch.bfloat16).eps)
        assert counter.frame_count == 1
        torch.compiler.reset()
    assert recorder.forward[0]["constant_pad_nd"] == 2


def test_a_weight_that_is_transposed_later_is_not_cropped_to_its_other_size(device):
    def fn(x, w):
        w = w.clone()
        out = F.linear(x, w)
        w.t_()
        return out

    x, w, _ = linear_operands(2 * M, N, N + 8, torch.bfloat16, device)
    check(torch.compile(fn, backend=Recorder(lt.compile_options())), fn, x, w, backward=False)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_is_not_padded(device, strict):
    layer = lt.Linear(K, N, device=device, dtype=torch.bfloat16)
    x = torch.randn(M, K, device=device, dtype=torch.bfloat16)
    program = torch.export.export(layer, (x,), strict=strict)
    assert op_counts(program.graph_module) == {"lt_linear": 1}
