"""What compiled and exported graphs hold, without the cost of Inductor's code generation."""

from collections import Counter

import torch

STOCK_GEMMS = {"mm", "addmm", "bmm", "linear"}


def _name(node):
    """Transformers 5.17 writes its rotary table, an outer product, as a `bmm`. It sums nothing."""
    name = node.target.overloadpacket.__name__
    terms = node.args[0].meta["val"].shape[-1] if name == "bmm" else None
    return "outer" if isinstance(terms, int) and terms == 1 else name


def op_counts(module):
    """How often the graph and its subgraphs call each op, by names such as `lt_linear` and `mm`."""
    graphs = (m.graph for m in module.modules() if isinstance(m, torch.fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    return Counter(_name(node) for node in nodes if hasattr(node.target, "overloadpacket"))


def our_ops(counts):
    return {name: n for name, n in counts.items() if hasattr(torch.ops.torch_ltmatmul, name)}


def assert_near(actual, expected, tolerance):
    """By norm, because a value at the edge of two FP8 numbers may round to either."""
    for i, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), i
        assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm(), i


class Recorder:
    """A backend that keeps the op counts of its forward and backward graphs, and runs them as is.

    It partitions as Inductor does. With `options`, Inductor's passes before autograd run first.
    """

    def __init__(self, options=None):
        self.options = options
        self.forward, self.backward = [], []

    def __call__(self, module, inputs):
        # These are slow to import.
        from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
        from torch._dynamo.backends.common import aot_autograd

        if self.options is not None:
            from torch._inductor import compile_fx, config

            with config.patch(self.options):
                module = compile_fx.run_pre_grad_passes(module, inputs)

        def recording(graphs):
            def record(graph, _):
                graphs.append(op_counts(graph))
                return make_boxed_func(graph.forward)

            return record

        return aot_autograd(
            fw_compiler=recording(self.forward),
            bw_compiler=recording(self.backward),
            partition_fn=min_cut_rematerialization_partition,
        )(module, inputs)
