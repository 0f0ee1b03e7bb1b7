"""Uses of graphs, streams and threads that have broken similar libraries, put to every op."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import torch_ltmatmul as lt
from tests.support.forms import (
    FORMS,
    FP8_MATMULS,
    MATMUL,
    PLANS,
    QUANTIZED,
    assert_only_rounded,
    check_form,
    each,
    lossless_operands,
)
from tests.support.oracle import assert_equal, linear_operands

SPLIT_K = (16, 16384, 64)  # a shape whose algorithms use the workspace

# The others have these tests, with their backward, beside their own.
INFERENCE = [MATMUL, *FP8_MATMULS, *PLANS, *QUANTIZED]
FP8_BLOCKS = [form for form in FORMS if form.scaling and "mlp" in form.name]


def job(form):
    input, weight, bias = linear_operands(*SPLIT_K, torch.bfloat16, "cuda")
    return form.build(weight, bias), input


@each(INFERENCE, ["cuda"])
@torch.no_grad()
def test_a_graph_outlives_another_graph_the_plans_and_the_allocators_cache(form, device):
    (layer, input), stream, graphs, outputs = job(form), torch.cuda.Stream(), [], []
    layer(input)
    for _ in range(2):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=stream):
            outputs.append(layer(input))
    del graphs[0], outputs[0]
    lt.cache_clear()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        sentinels = [torch.full((1 << bits,), 7.0, device=device) for bits in range(8, 24)]
    input.normal_()
    torch.cuda.synchronize()
    graphs[0].replay()
    assert_equal(outputs[0], layer(input))
    assert torch.cat(sentinels).eq(7).all()


@each(INFERENCE + FP8_BLOCKS, ["cuda"])
@torch.no_grad()
def test_four_streams_give_the_bits_of_serial_calls(form, device):
    jobs = [job(form) for _ in range(4)]
    serial = [layer(input) for layer, input in jobs]
    streams, outputs = [torch.cuda.Stream() for _ in jobs], [[] for _ in jobs]
    torch.cuda.synchronize()
    for call in range(1000):
        for stream, (layer, input), collected in zip(streams, jobs, outputs, strict=True):
            with torch.cuda.stream(stream):
                if call % 50 == 0:
                    torch.cuda._sleep(10_000_000)  # work queues up behind this, and so overlaps
                collected.append(layer(input))
    torch.cuda.synchronize()
    for expected, collected in zip(serial, outputs, strict=True):
        assert torch.stack(collected).eq(expected).all()


@each(FORMS + PLANS)
def test_threads_see_their_own_bias_while_the_cache_churns(form, device):
    lt.set_cache_capacity(2)
    input, weight, bias, _ = lossless_operands((16,), 64, 32, device).values()
    zeros, done, calls = torch.zeros_like(input), threading.Event(), 50 if input.is_cuda else 5

    @torch.no_grad()
    def outputs_of(thread):
        layer = form.build(weight, torch.full_like(bias, thread))
        return torch.stack([layer(zeros) for _ in range(calls)])

    def churn():
        while not done.is_set():
            for m in range(1, 16):
                lt.linear(input[:m], weight)
            lt.cache_clear()

    with ThreadPoolExecutor(9) as pool:
        churning = pool.submit(churn)
        try:
            outputs = list(pool.map(outputs_of, range(8)))
        finally:
            done.set()
        churning.result()
    for thread, seen in enumerate(outputs):
        assert_only_rounded(seen, thread, rtol=0)


@each(INFERENCE)
def test_the_first_work_and_the_first_backward_node_of_a_new_thread(form, device):
    def on_a_new_thread(fn, *args):
        stay = torch.autograd.set_multithreading_enabled  # backward stays on the calling thread
        with ThreadPoolExecutor(1, initializer=stay, initargs=(False,)) as pool:
            return pool.submit(fn, *args).result()

    operands = lossless_operands((48,), 64, 32, device)
    expected = check_form(form, operands)
    input, weight, bias, grad = operands.values()
    layer = form.build(weight, bias)
    input.requires_grad_(bool(form.trains))
    assert_equal(on_a_new_thread(layer, input).detach(), expected["out"])
    if form.trains:
        (gradient,) = on_a_new_thread(torch.autograd.grad, layer(input), input, grad)
        assert_equal(gradient, expected["input"])
