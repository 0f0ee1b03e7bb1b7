"""Fused blocks. Each has an unfused form, for subclasses and shardings that its op cannot take."""

from collections.abc import Callable, Iterable

from torch import Tensor

from .._library import ops
from ..activations import STOCK, Activation, checked_name
from ._fp8 import BlockScaling
from ._linear import linear
from ._subclasses import has_foreign, refuse_foreign

Layers = Iterable[tuple[Tensor, Tensor | None]]  # weights and biases, with the output layer last
Forward = Callable[..., Tensor]  # `linear`, or `linear_fp8` with its scaling

_mlp: Callable[..., Tensor] = ops.lt_mlp.default
_gated_mlp: Callable[..., Tensor] = ops.lt_gated_mlp.default
_packed_gated_mlp: Callable[..., Tensor] = ops.lt_packed_gated_mlp.default


def mlp(
    input: Tensor,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    activation: Activation = "gelu",
    *,
    residual: Tensor | None = None,
    recompute: bool = False,
    fp8: BlockScaling | None = None,
) -> Tensor:
    """`linear(linear(input, weight1, bias1, activation), weight2, bias2) + residual`.

    Args:
        input: `[..., K]`.
        weight1, bias1: `[H, K]`, and `[H]` or `None`.
        weight2, bias2: `[N, H]`, and `[N]` or `None`.
        activation, residual: as in `linear`.
        recompute: backward works the activation out again, and keeps one hidden tensor less.
        fp8: every GEMM runs as in `linear_fp8`, with this scaling.

    Example:
        >>> x, up, down = torch.randn(4, 16), torch.randn(64, 16), torch.randn(16, 64)
        >>> lt.mlp(x, up, None, down, None, "gelu_tanh", residual=x).shape
        torch.Size([4, 16])
    """
    if fp8 is not None:
        refuse_foreign(input, weight1, bias1, weight2, bias2, residual)
    elif has_foreign(input, weight1, bias1, weight2, bias2, residual):
        return unfused_mlp(input, [(weight1, bias1), (weight2, bias2)], activation, residual)
    return _mlp(
        input, weight1, bias1, weight2, bias2, activation, residual, recompute=recompute, fp8=fp8
    )


def unfused_mlp(
    input: Tensor,
    layers: Layers,
    activation: Activation,
    residual: Tensor | None,
    run: Forward = linear,
) -> Tensor:
    first, last = layers
    return run(run(input, *first, activation), *last, residual=residual)


def gated_mlp(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: Activation = "silu",
    *,
    residual: Tensor | None = None,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    recompute: bool = False,
    fp8: BlockScaling | None = None,
) -> Tensor:
    """`down(activation(gate(input)) * up(input)) + residual`: SwiGLU, GeGLU and their kin.

    Args:
        input: `[..., K]`.
        gate_weight, up_weight, gate_bias, up_bias: `[H, K]` and `[H]`.
        down_weight, down_bias: `[N, H]` and `[N]`.
        activation, residual, recompute, fp8: as in `mlp`.

    Example:
        >>> gate, up, down = torch.randn(64, 16), torch.randn(64, 16), torch.randn(16, 64)
        >>> lt.gated_mlp(torch.randn(4, 16), gate, up, down).shape
        torch.Size([4, 16])
    """
    weights = (gate_weight, up_weight, down_weight)
    biases = (gate_bias, up_bias, down_bias)
    if fp8 is not None:
        refuse_foreign(input, residual, *weights, *biases)
    elif has_foreign(input, residual, *weights, *biases):
        return unfused_gated_mlp(input, zip(weights, biases, strict=True), activation, residual)
    return _gated_mlp(input, *weights, activation, residual, *biases, recompute=recompute, fp8=fp8)


def unfused_gated_mlp(
    input: Tensor,
    layers: Layers,
    activation: Activation,
    residual: Tensor | None,
    run: Forward = linear,
) -> Tensor:
    gate, up, down = layers
    return run(run(input, *gate, activation) * run(input, *up), *down, residual=residual)


def packed_gated_mlp(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    activation: Activation = "silu",
    *,
    residual: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate_first: bool = True,
    recompute: bool = False,
    fp8: BlockScaling | None = None,
) -> Tensor:
    """`gated_mlp` with gate and up as the two halves of one layer, which is not copied.

    Args:
        input: `[..., K]`.
        gate_up_weight, gate_up_bias: `[2H, K]` and `[2H]`.
        down_weight, down_bias: `[N, H]` and `[N]`.
        gate_first: whether the first half is the one that is activated.
        activation, residual, recompute, fp8: as in `mlp`.

    Example:
        >>> x, gate_up, down = torch.randn(4, 16), torch.randn(128, 16), torch.randn(16, 64)
        >>> lt.packed_gated_mlp(x, gate_up, down, "gelu").shape
        torch.Size([4, 16])
    """
    weights, biases = (gate_up_weight, down_weight), (gate_up_bias, down_bias)
    if fp8 is not None:
        refuse_foreign(input, residual, *weights, *biases)
    elif has_foreign(input, residual, *weights, *biases):
        layers = zip(weights, biases, strict=True)
        return unfused_packed_gated_mlp(input, layers, activation, residual, gate_first=gate_first)
    return _packed_gated_mlp(
        input,
        *weights,
        activation,
        residual,
        *biases,
        gate_first=gate_first,
        recompute=recompute,
        fp8=fp8,
    )


def unfused_packed_gated_mlp(
    input: Tensor,
    layers: Layers,
    activation: Activation,
    residual: Tensor | None,
    run: Forward = linear,
    *,
    gate_first: bool,
) -> Tensor:
    gate_up, down = layers
    hidden = down[0].shape[-1]  # by sizes, so that halves that would broadcast are refused
    halves = run(input, *gate_up).split_with_sizes([hidden, hidden], -1)
    gate, up = halves if gate_first else halves[::-1]
    return run(STOCK[checked_name(activation)](gate) * up, *down, residual=residual)
