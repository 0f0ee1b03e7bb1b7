"""The blocks on several streams and threads, and in CUDA graphs."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from blocks import ALIGNED, assert_all_equal, each_block, usual_dtype

import torch_ltmatmul as lt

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


def test_threads_see_their_own_biases_while_the_cache_churns(device, block):
    dtype = usual_dtype(device)
    operands = block.operands((8, 16, 32, 24), dtype, device)
    operands["input"].zero_()
    operands[block.weights[-1]].fill_(1 / 32)
    lt.set_cache_capacity(2)
    finished = threading.Event()

    def churn():
        while not finished.is_set():
            for tokens in range(1, 8):
                block.ours(**operands | {"input": operands["input"][:tokens]})

    def values_seen(t):
        biases = {name: torch.ones_like(operands[name]) for name in block.biases}
        biases[block.biases[0]] *= t
        biases[block.biases[-1]] *= t
        outputs = [block.ours(**operands | biases, activation="relu") for _ in range(25)]
        return set(torch.stack(outputs).flatten().tolist())

    with ThreadPoolExecutor(9) as pool:
        churning = pool.submit(churn)
        try:
            seen = list(pool.map(values_seen, range(8)))
        finally:
            finished.set()
        churning.result()
    assert seen == [{2 * t} for t in range(8)]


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
