"""CUDA graphs that are captured on the current stream and freed together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import cuda

Turn = Callable[[], object]


@contextmanager
def graph_pool() -> Iterator[Callable[[Turn], Turn]]:
    """Gives a function that captures a warmed-up turn and returns its replay.

    The graphs share their memory, which is safe because they keep no results and never overlap,
    and fair because all write to the same addresses. None is freed before the others: PyTorch
    may drop its cuBLAS workspace, which they all point to, with any one of them.
    """
    pool = cuda.graph_pool_handle()
    graphs: list[cuda.CUDAGraph] = []

    def capture(turn: Turn) -> Turn:
        graph = cuda.CUDAGraph()
        graphs.append(graph)
        cuda.synchronize()
        graph.capture_begin(pool=pool)  # torch.cuda.graph would empty the allocator every time
        try:
            turn()
        finally:
            graph.capture_end()
        graph.replay()  # the first replay uploads the graph
        return graph.replay

    try:
        yield capture
    finally:
        cuda.synchronize()
        for graph in graphs:
            graph.reset()
        cuda.empty_cache()
