"""The FP8 ops in CUDA graphs, on streams and threads, and over many calls."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import (
    ALIGNED,
    LINEAR,
    SCALINGS,
    UNALIGNED,
    assert_same,
    each_op,
    each_op_and_recipe,
    each_recipe,
    each_scaling,
    step_operands,
    with_fp8,
)

gpu = pytest.mark.gpu

LONG_SUM = (16, 16384, 64, 64)  # a GEMM or a kernel splits it, and so needs scratch memory


def all_equal_to(expected, many):
    """Compares on the device, and waits for it once for each name."""
    return all(
        torch.stack([results[name] for results in many]).eq(tensor).all()
        for name, tensor in expected.items()
    )


def frozen_step(sizes, scaling):
    operands, grad = step_operands(LINEAR, sizes, "cuda")
    return with_fp8(operands, "weight", scaling), grad


def check_graphs(op, operands, scaling, grad):
    """A replay finds new scales for new data, after its plans and another graph are gone."""
    stream, graphs, results = torch.cuda.Stream(), [], []
    before = op.run(operands, scaling, grad)
    for _ in range(2):
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], stream=stream):
            results.append(op.run(operands, scaling, grad))
    assert_same(op.run(operands, scaling, grad), before)
    del graphs[0], results[0]
    lt.cache_clear()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        sentinels = [torch.full((1 << bits,), 7.0, device="cuda") for bits in range(8, 24)]
    torch.cuda.synchronize()
    for size in (8, 0.125):  # a maximum left over from the first replay would spoil the second
        operands["input"].normal_(std=size)
        grad.normal_(std=size)
        graphs[0].replay()
        assert_same(results[0], op.run(operands, scaling, grad))
    assert torch.cat(sentinels).eq(7).all()


@gpu
@each_op
@each_scaling
def test_training_in_a_graph(op, scaling):
    operands, grad = step_operands(op, LONG_SUM, "cuda")
    check_graphs(op, operands, scaling, grad)


@gpu
@each_recipe
@pytest.mark.parametrize("sizes", [LONG_SUM, UNALIGNED], ids=["decode", "prefill"])
def test_a_frozen_weight_in_a_graph(scaling, sizes):
    operands, grad = frozen_step(sizes, scaling)
    check_graphs(LINEAR, operands, scaling, grad)


@gpu
@each_scaling
def test_a_shape_first_met_during_capture(scaling):
    operands, grad = step_operands(LINEAR, UNALIGNED, "cuda")
    LINEAR.run(operands, scaling, grad)
    lt.cache_clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = LINEAR.run(operands, scaling, grad)
    graph.replay()
    assert_same(results, LINEAR.run(operands, scaling, grad))


@gpu
@each_op_and_recipe
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_host_never_waits(op, scaling):
    steps = [step_operands(op, sizes, "cuda") for sizes in (ALIGNED, UNALIGNED)]
    if op is LINEAR:
        steps += [frozen_step(sizes, scaling) for sizes in (UNALIGNED, LONG_SUM)]
    if op is LINEAR and scaling in SCALINGS:
        operands, grad = steps[0]
        steps.append((operands | {"input_scale": torch.full((1,), 0.01, device="cuda")}, grad))
    lt.cache_clear()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [op.run(operands, scaling, grad) for operands, grad in steps]
        with lt.force_route("dequantized"):
            results += [op.run(operands, scaling, grad) for operands, grad in steps]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cat([t.flatten() for step in results for t in step.values()]).isfinite().all()


@gpu
@each_scaling
def test_bits_are_unchanged_after_300_steps(scaling):
    operands, grad = step_operands(LINEAR, (400, 272, 0, 144), "cuda")
    first = LINEAR.run(operands, scaling, grad)
    assert all_equal_to(first, [LINEAR.run(operands, scaling, grad) for _ in range(300)])


@gpu
@pytest.mark.parametrize("scaling", [*SCALINGS, "weight_only"])
def test_streams_share_no_scratch_memory(scaling):
    cases = [step_operands(LINEAR, LONG_SUM, "cuda")[0] for _ in range(4)]
    if scaling == "weight_only":
        cases = [with_fp8(operands, "weight", scaling) for operands in cases]
    for i, operands in enumerate(cases):
        operands["input"] *= 3**i
    serial = [LINEAR.run(operands, scaling) for operands in cases]
    streams, outputs = [torch.cuda.Stream() for _ in cases], [[] for _ in cases]
    torch.cuda.synchronize()
    for _ in range(300):
        for stream, operands, collected in zip(streams, cases, outputs, strict=True):
            with torch.cuda.stream(stream):
                collected.append(LINEAR.run(operands, scaling))
    torch.cuda.synchronize()
    assert all(map(all_equal_to, serial, outputs))


@each_scaling
def test_threads_see_their_own_scales(device, scaling):
    """Scales are pointers in cuBLASLt's descriptor, and all threads run the same plan."""
    ones = torch.ones(16, 16, dtype=torch.bfloat16, device=device)

    def values_seen(t):
        input = ones * t
        outputs = [lt.linear_fp8(input, ones, scaling=scaling) for _ in range(25)]
        return set(torch.stack(outputs).flatten().tolist())

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(values_seen, range(8))) == [{16 * t} for t in range(8)]


@each_op
@each_scaling
def test_first_work_and_first_backward_node_of_a_new_thread(device, op, scaling):
    operands, grad = step_operands(op, ALIGNED, device)
    expected = op.run(operands, scaling, grad)

    def on_a_new_thread(fn, *args):
        stay = torch.autograd.set_multithreading_enabled  # backward stays on the calling thread
        with ThreadPoolExecutor(1, initializer=stay, initargs=(False,)) as pool:
            return pool.submit(fn, *args).result()

    assert_same(on_a_new_thread(op.run, operands, scaling, grad), expected)
    leaves = {name: tensor.requires_grad_() for name, tensor in operands.items()}
    out = op(scaling, **leaves)
    gradients = on_a_new_thread(torch.autograd.grad, out, list(leaves.values()), grad)
    assert_same({"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}, expected)
