"""What the tests of our Hopper GEMMs share."""

import contextlib

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import ON_HOPPER
from tests.support.oracle import assert_equal
from torch_ltmatmul._library import ops

on_hopper = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.is_available() and not ON_HOPPER, reason="needs sm_90a"),
]

EACH_TILE = 0, 1000  # carve-outs: small sizes get the narrow tile, but long sums on one SM the wide


def routes_in(fn, *args, **kwargs):
    return [gemm.route for gemm in lt.explain(fn, *args, **kwargs)]


def fused_in(fn, *args, **kwargs):
    gemms = lt.explain(fn, *args, **kwargs)
    return [gemm.op for gemm in gemms if gemm.route == "fused_gate"]


@contextlib.contextmanager
def carved_out(multiprocessors):
    torch._C._set_sm_carveout_experimental(multiprocessors)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)


def assert_chain_is_ordered(step, input):
    """`step` yields the results of kernels that each read the last. Its last is its next input.

    Back to back, eagerly and in a graph, they must give the bits that they give one at a time.
    """

    def chain(after_each=lambda: None):
        results = [input]
        for _ in range(3):
            for result in step(results[-1]):
                results.append(result)
                after_each()
        return results[1:]

    ops._set_switch("poison", False)  # filling an output would keep the kernels apart
    try:
        chain()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = chain()
        for _ in range(5):
            input.normal_()
            torch.cuda._sleep(2_000_000)  # so that the launches queue up
            eager = chain()
            graph.replay()
            expected = chain(torch.cuda.synchronize)
            assert_equal(eager, expected)
            assert_equal(replayed, expected)
    finally:
        ops._set_switch("poison", True)


def count_changed_repeats(fn, repeats):
    """How many calls of `fn`, which returns 16-bit tensors, differ from the first by a bit.

    Two streams repeat it while a third copies memory and multiplies. That varies when blocks start
    and copies arrive, which a race needs in order to show.
    """

    def bits():
        return torch.cat([tensor.flatten() for tensor in fn()]).view(torch.int16)

    expected, calls = bits(), 25
    source, target = torch.randn(2, 4096, 4096, dtype=torch.bfloat16, device="cuda")
    changed = torch.zeros(2, dtype=torch.int64, device="cuda")

    def repeat(count):
        count += torch.stack([bits() for _ in range(calls)]).ne(expected).any(1).sum()

    def load():
        for rows in (4096, 128, 1024):
            target.copy_(source)
            torch.mm(source[:rows], source, out=target[:rows])

    jobs = []
    for job in (lambda: repeat(changed[0]), lambda: repeat(changed[1]), load):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            job()
        with torch.cuda.graph(graph, stream=stream):
            job()
        jobs.append((stream, graph))
    for _ in range(repeats // (2 * calls)):
        for stream, graph in jobs:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    return int(changed.sum())
