"""The blocks on several streams and threads, and in CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import ALIGNED, assert_all_equal, each_block, usual_dtype

pytestmark = each_block

NEEDS_WORKSPACE = (16, 16384, 64, 32)  # so long a sum for so few outputs is split


@pytest.mark.gpu
def test_a_graph_outlives_its_plans_and_another_graph(block):
    operands = block.operands(NEEDS_WORKSPACE, torch.bfloat16, "cuda", residual=True)
    grad = torch.randn_like(operands["residual"])
    stream, graphs, results = torch.cuda.Stream(), [], []
    block.run(operands, "gelu_tanh", grad)
    for _ in range(2):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=stream):
            results.append(block.run(operands, "gelu_tanh", grad))
    del graphs[0], results[0]
    lt.cache_clear()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        sentinels = [torch.full((1 << bits,), 7.0, device="cuda") for bits in range(8, 24)]
    operands["input"].normal_()
    torch.cuda.synchronize()

    graphs[0].replay()
    assert_all_equal(results[0], block.run(operands, "gelu_tanh", grad))
    assert torch.cat(sentinels).eq(7).all()


@pytest.mark.gpu
def test_streams_do_not_share_workspace(block):
    cases = [block.operands(NEEDS_WORKSPACE, torch.bfloat16, "cuda") for _ in range(4)]
    serial = [block.ours(**operands) for operands in cases]
    streams, outputs = [torch.cuda.Stream() for _ in cases], [[] for _ in cases]
    torch.cuda.synchronize()
    for _ in range(250):
        for stream, operands, collected in zip(streams, cases, outputs, strict=True):
            with torch.cuda.stream(stream):
                collected.append(block.ours(**operands))
    torch.cuda.synchronize()
    for expected, collected in zip(serial, outputs, strict=True):
        assert torch.stack(collected).eq(expected).all()


def test_first_work_of_a_new_thread(device, block):
    operands = block.operands(ALIGNED, usual_dtype(device), device, residual=True)
    grad = torch.randn_like(operands["residual"])
    expected = block.run(operands, "gelu_tanh", grad)

    def step():
        with torch.autograd.set_multithreading_enabled(False):  # backward stays on this thread
            return block.run(operands, "gelu_tanh", grad)

    with ThreadPoolExecutor(1) as pool:
        assert_all_equal(pool.submit(step).result(), expected)


def test_first_backward_node_of_a_new_thread(device, block):
    operands = block.operands(ALIGNED, usual_dtype(device), device, residual=True)
    grad = torch.randn_like(operands["residual"])
    input = operands["input"].requires_grad_()
    out = block.ours(**operands)
    expected = torch.autograd.grad(out, input, grad, retain_graph=True)

    def backward():
        with torch.autograd.set_multithreading_enabled(False):
            return torch.autograd.grad(out, input, grad)

    with ThreadPoolExecutor(1) as pool:
        assert_all_equal(pool.submit(backward).result(), expected)
