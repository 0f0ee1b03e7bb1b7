"""Threads, streams, several devices and CUDA graphs."""

import textwrap
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.oracle import (
    assert_equal,
    check_linear,
    linear_operands,
    output_and_gradients,
    randn,
    run_python,
)

SPLIT_K = (16, 16384, 64)  # a shape whose algorithms use the workspace


def captured(fn):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fn()
    return graph, result


def test_threads_train_at_once(device):
    fn = partial(lt.linear, activation="gelu")
    grad = randn(40, 45, dtype=torch.float32, device=device)
    jobs = [linear_operands(40, 60 + i % 4, 45, torch.float32, device) for i in range(32)]
    step = partial(output_and_gradients, fn, grad=grad)
    lt.cache_clear()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(step, jobs))
    assert_equal(results, [step(job) for job in jobs])


@pytest.mark.gpu
def test_the_first_cuda_work_of_a_new_thread():
    operands = linear_operands(32, 64, 48, torch.bfloat16, "cuda")
    expected = lt.linear(*operands)
    for prepare in (lambda: None, lt.cache_clear):
        prepare()
        lt.linear(*linear_operands(32, 32, 48, torch.bfloat16, "cuda"))  # leaves a free block
        with ThreadPoolExecutor(1) as pool:
            assert_equal(pool.submit(lt.linear, *operands).result(), expected)


@pytest.mark.gpu
def test_the_first_backward_of_a_process_and_its_exit_with_plans_alive():
    program = """
        import torch, torch_ltmatmul as lt
        x, w, grad = (torch.ones(16, 16).cuda() for _ in range(3))
        lt.linear(x, w.requires_grad_()).backward(grad)
        print(set(w.grad.cpu().flatten().tolist()), lt.cache_info().currsize > 0)
    """
    process = run_python("-c", textwrap.dedent(program))
    assert (process.returncode, process.stdout) == (0, "{16.0} True\n"), process.stderr
    assert "context" not in process.stderr


@pytest.mark.gpu
def test_a_threads_green_context_stays_current():
    program = """
        import ctypes, torch, torch_ltmatmul as lt
        def current():
            context = ctypes.c_void_p()
            ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
            return context.value
        x = torch.ones(64, 64, dtype=torch.bfloat16).cuda()
        primary, green = current(), torch.cuda.green_contexts.GreenContext.create(16, 0)
        green.set_context()
        before = current()
        inside = lt.linear(x, x)
        print(primary != before == current())
        green.pop_context()
        print({*inside.cpu().flatten().tolist(), *lt.linear(x, x).cpu().flatten().tolist()})
    """
    process = run_python("-c", textwrap.dedent(program))
    assert (process.returncode, process.stdout) == (0, "True\n{64.0}\n"), process.stderr


@pytest.mark.gpu
def test_streams_do_not_share_a_workspace():
    jobs = [linear_operands(*SPLIT_K, torch.bfloat16, "cuda") for _ in range(4)]
    serial = [lt.linear(*job) for job in jobs]
    streams, results = [torch.cuda.Stream() for _ in jobs], [[] for _ in jobs]
    torch.cuda.synchronize()
    for call in range(1000):
        for stream, job, outputs in zip(streams, jobs, results, strict=True):
            with torch.cuda.stream(stream):
                if call % 100 == 0:
                    torch.cuda._sleep(10_000_000)  # work queues up behind this, and so overlaps
                outputs.append(lt.linear(*job))
    torch.cuda.synchronize()
    for outputs, expected in zip(results, serial, strict=True):
        assert_equal(torch.stack(outputs), expected.expand(1000, -1, -1))


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["padded", "unpadded"])
def test_all_work_goes_to_the_current_stream(route):
    x, w, b = linear_operands(100, 63, 45, torch.bfloat16, "cuda")
    grad = randn(100, 45, dtype=torch.bfloat16, device="cuda")
    fn, late = partial(lt.linear, activation="gelu"), torch.zeros_like(x)
    with lt.force_route(route):
        expected = output_and_gradients(fn, (x, w, b), grad)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            output_and_gradients(fn, (late, w, b), grad)  # allocating later could synchronise
            torch.cuda._sleep(50_000_000)
            actual = output_and_gradients(fn, (late.copy_(x), w, b), grad)
    torch.cuda.synchronize()
    assert_equal(actual, expected)


@pytest.mark.gpu
def test_a_graph_outlives_its_neighbour_the_plans_and_the_allocators_cache():
    jobs = [linear_operands(*SPLIT_K, torch.bfloat16, "cuda") for _ in range(2)]
    expected = lt.linear(*jobs[1])
    doomed = captured(partial(lt.linear, *jobs[0]))
    graph, out = captured(partial(lt.linear, *jobs[1]))
    del doomed
    lt.cache_clear()
    torch.cuda.empty_cache()
    sizes = [2**power for power in range(8, 25, 2)] * 3
    sentinels = [torch.full((size,), 7.0, device="cuda") for size in sizes]
    graph.replay()
    assert_equal(out, expected)
    assert all((sentinel == 7).all() for sentinel in sentinels)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["none", "relu", "gelu", "gelu_tanh"])
@pytest.mark.parametrize("routes", [("padded", "bgradb"), ("unpadded", "column_sum")], ids="-".join)
def test_a_training_step_captured_without_plans_replays_on_new_data(activation, routes):
    operands = linear_operands(300, 127, 93, torch.bfloat16, "cuda")
    grad = randn(300, 93, dtype=torch.bfloat16, device="cuda")
    step = partial(output_and_gradients, partial(lt.linear, activation=activation), operands, grad)
    with lt.force_route(*routes):
        step()
        lt.cache_clear()
        graph, results = captured(step)
        for _ in range(2):
            for tensor in (*operands, grad):
                tensor.normal_()
            graph.replay()
            assert_equal(results, step())


@pytest.mark.gpu
def test_operands_on_a_device_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:0", "cuda:1", "cuda:0"):
        check_linear(*linear_operands(37, 63, 45, torch.bfloat16, device), "gelu")
        assert torch.cuda.current_device() == 0
    x, w, _ = linear_operands(8, 8, 8, torch.bfloat16, "cuda:0")
    with pytest.raises((RuntimeError, ValueError), match="cuda:1"):
        lt.linear(x, w.to("cuda:1"))
