"""The blocks behind one interface, so that a test can be written once for all."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.oracle import (
    ACTIVATIONS,
    check,
    integers,
    output_and_gradients,
    randn,
    stock_linear,
)

# Tokens, inputs, hidden units and outputs. No two are equal, so a mix-up cannot pass.
ALIGNED = (48, 64, 160, 80)
UNALIGNED = (37, 45, 131, 27)
TINY = (3, 4, 5, 2)

# The last place of cuBLASLt's own GELU, where it is coarser than the dtype's.
EPILOGUE_GELU_EPS = {torch.float32: 2e-5, torch.float64: 2e-9}

# An argument that is refused. `UnsupportedError` is a `RuntimeError` too.
ERRORS = (RuntimeError, ValueError)


def stock_mlp(input, weight1, bias1, weight2, bias2, activation="gelu", *, residual=None):
    hidden = stock_linear(input, weight1, bias1, activation)
    return stock_linear(hidden, weight2, bias2, residual=residual)


def stock_gated_mlp(
    input,
    gate_weight,
    up_weight,
    down_weight,
    activation="silu",
    *,
    residual=None,
    gate_bias=None,
    up_bias=None,
    down_bias=None,
):
    gate = stock_linear(input, gate_weight, gate_bias, activation)
    hidden = gate * stock_linear(input, up_weight, up_bias)
    return stock_linear(hidden, down_weight, down_bias, residual=residual)


def stock_packed_gated_mlp(
    input,
    gate_up_weight,
    down_weight,
    activation="silu",
    *,
    residual=None,
    gate_up_bias=None,
    down_bias=None,
    gate_first=True,
):
    halves = stock_linear(input, gate_up_weight, gate_up_bias).chunk(2, -1)
    gate, up = halves if gate_first else halves[::-1]
    hidden = ACTIVATIONS[activation](gate) * up
    return stock_linear(hidden, down_weight, down_bias, residual=residual)


def positional(fn, names, **options):
    """`fn` as a function of the operands called `names`, in that order."""
    return lambda *tensors: fn(**dict(zip(names, tensors, strict=True)), **options)


def present(operands):
    return {name: tensor for name, tensor in operands.items() if tensor is not None}


def _off_the_kink(m, k, n, dtype, device):
    """Input, weight and bias whose result is an odd multiple of a power of two.

    Every dtype then agrees on its sign, and so on ReLU's derivative, with or without the bias.
    """
    make = partial(integers, dtype=dtype, device=device)
    step = 2.0 ** -round(math.log2(4 * max(k, 1)) / 2)
    input, weight, bias = make(m, k), make(n, k), make(n)
    input[:, :1] = 1
    weight[:, :1] += 0.5
    return input, weight * step, bias * step


class Block(NamedTuple):
    name: str
    ours: Callable
    stock: Callable
    module: type | None
    layers: tuple[str, ...]  # the module's children; the first is activated, the last is the output
    weights: tuple[str, ...]
    biases: tuple[str, ...]
    stacked: int = 1  # how many layers the first weight holds

    def operands(self, sizes, dtype, device, activation=None, *, bias=True, residual=False):
        """The function's keyword arguments, with results of about unit size."""
        m, k, hidden, n = sizes
        make = partial(randn, dtype=dtype, device=device)
        shapes = [(self.stacked * hidden, k)] * (len(self.weights) - 1) + [(n, hidden)]
        operands = {"input": make(m, k)}
        for weight, bias_name, shape in zip(self.weights, self.biases, shapes, strict=True):
            operands[weight] = make(*shape, scale=max(shape[1], 1) ** -0.5)
            operands[bias_name] = make(shape[0])
        if activation == "relu":
            first = "input", self.weights[0], self.biases[0]
            operands.update(
                zip(first, _off_the_kink(m, k, shapes[0][0], dtype, device), strict=True)
            )
        if not bias:
            operands.update(dict.fromkeys(self.biases))
        return operands | {"residual": make(m, n) if residual else None}

    def check(self, operands, activation, *, recompute=False, **options):
        """`support.check` for this block. Returns `out` and each operand's gradient, by name."""
        ours = positional(self.ours, operands, activation=activation, recompute=recompute)
        stock = positional(self.stock, operands, activation=activation)
        results = check(ours, stock, *operands.values(), **options)
        assert results[0].is_contiguous()
        return dict(zip(["out", *present(operands)], results, strict=False))

    def run(self, operands, activation, grad=None, *, fn=None, **options):
        """`out` and, if there is a `grad`, each operand's gradient, by name."""
        bound = positional(fn or self.ours, operands, activation=activation, **options)
        results = output_and_gradients(bound, list(operands.values()), grad)
        return dict(zip(["out", *present(operands)], results, strict=False))


MLP = Block(
    "mlp", lt.mlp, stock_mlp, lt.MLP, ("fc1", "fc2"), ("weight1", "weight2"), ("bias1", "bias2")
)
GATED = Block(
    "gated_mlp",
    lt.gated_mlp,
    stock_gated_mlp,
    lt.GatedMLP,
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_weight", "up_weight", "down_weight"),
    ("gate_bias", "up_bias", "down_bias"),
)
PACKED = Block(
    "packed_gated_mlp",
    lt.packed_gated_mlp,
    stock_packed_gated_mlp,
    None,
    (),
    ("gate_up_weight", "down_weight"),
    ("gate_up_bias", "down_bias"),
    stacked=2,
)

each_block = pytest.mark.parametrize("block", [MLP, GATED, PACKED], ids=lambda block: block.name)
each_unpacked_block = pytest.mark.parametrize("block", [MLP, GATED], ids=lambda block: block.name)


def usual_dtype(device):
    """bfloat16 has the most routes on a GPU, and is slow on a CPU."""
    return torch.bfloat16 if device == "cuda" else torch.float32


def trainable(operands, names=None):
    """The operands as new leaves, of which `names` (by default all) require a gradient."""
    return {
        name: None if t is None else t.detach().requires_grad_(names is None or name in names)
        for name, t in operands.items()
    }


def routes_of(records, op):
    return [record.route for record in records if record.op == op]


def assert_all_equal(actual, expected):
    """Two dictionaries of results have the same keys and exactly the same values."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
