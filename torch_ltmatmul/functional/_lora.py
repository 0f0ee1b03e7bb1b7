"""Layers and blocks with low-rank adapters."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from .._choices import check_choice
from .._library import ops
from .._unscaled import WEIGHT_DTYPE, Unscaled
from ..activations import STOCK, Activation, checked_name
from ._fp8 import SCALINGS, Scaling, linear_fp8
from ._linear import linear
from ._subclasses import PLAIN, has_subclass

BlockName = Literal["mlp", "gated_mlp", "packed_gated_mlp"]

_lora_linear: Callable[..., Tensor] = ops.lt_lora_linear.default
_lora_block: Callable[..., Tensor] = ops._lora_block.default

_LAYER_COUNTS = {"mlp": 2, "gated_mlp": 3, "packed_gated_mlp": 2}
_SCALING_CODES = {None: 0, "tensor": 1, "row": 2, "block": 3, "weight_only": 4}


class LoraLayer(NamedTuple):
    """The arguments of `lora_linear` after its input. Without factors there is no adapter."""

    weight: Tensor
    bias: Tensor | None = None
    lora_a: Tensor | None = None
    lora_b: Tensor | None = None
    alpha: float = 1.0
    dropout: float = 0.0
    weight_scale: Tensor | None = None
    input_scale: Tensor | None = None
    scaling: Scaling | None = None


def _is_foreign_weight(weight: Tensor) -> bool:
    """Our ops ask for the scale of a frozen weight, as long as that is still FP8."""
    if type(weight) in PLAIN:
        return False
    return type(weight) is not Unscaled or weight.dtype is not WEIGHT_DTYPE


def _unfused_layer(input: Tensor, layer: LoraLayer) -> Tensor:
    """For subclasses, which know `linear` at best."""
    weight, bias, a, b, alpha, dropout, weight_scale, input_scale, scaling = layer
    if weight_scale is None and input_scale is None and scaling is None:
        out = linear(input, weight, bias)
    else:
        out = linear_fp8(
            input,
            weight,
            bias,
            weight_scale=weight_scale,
            input_scale=input_scale,
            scaling=scaling or "row",
        )
    if a is None and b is None:
        return out
    if a is None or b is None:
        raise ValueError(f"an adapter needs both factors, but lora_{'ab'[b is None]} is None")
    if a.dim() != 2 or b.shape != (out.shape[-1], a.shape[0]):  # the sum would broadcast
        raise RuntimeError(
            "lora_a [r, K], lora_b [N, r] and weight [N, K] do not match: "
            f"got {list(a.shape)}, {list(b.shape)} and {list(weight.shape)}"
        )
    kept = F.dropout(input.to(a.dtype), dropout) if dropout else input.to(a.dtype)
    return (out + linear(linear(kept, a) * alpha, b)).to(out.dtype)


def lora_linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor,
    lora_b: Tensor,
    *,
    alpha: float = 1.0,
    dropout: float = 0.0,
    weight_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
    scaling: Scaling | None = None,
) -> Tensor:
    """`linear(input, weight, bias) + alpha * dropout(input) @ lora_a.T @ lora_b.T`.

    The adapter runs in autocast's dtype, or without autocast in that of its factors. Backward
    keeps the input and one tensor `[..., r]`. It is fastest where `weight` and `bias` are frozen.

    Args:
        input, weight, bias: as in `linear`, with a weight `[N, K]`.
        lora_a, lora_b: the factors `[r, K]` and `[N, r]`, of one dtype and any rank.
        alpha: multiplies the adapter's output. PEFT calls it `scaling`.
        dropout: the share of the adapter's input that is dropped. Pass 0 for evaluation.
        weight_scale, input_scale, scaling: with any of them, the base layer runs as in
            `linear_fp8`: an e4m3 `weight` is frozen, and any other is cast on each call.

    Example:
        >>> x, weight = torch.randn(4, 16), torch.randn(32, 16)
        >>> lt.lora_linear(x, weight, None, torch.randn(2, 16), torch.zeros(32, 2)).shape
        torch.Size([4, 32])
    """
    if _is_foreign_weight(weight) or has_subclass(
        input, bias, lora_a, lora_b, weight_scale, input_scale
    ):
        layer = weight, bias, lora_a, lora_b, alpha, dropout, weight_scale, input_scale, scaling
        return _unfused_layer(input, LoraLayer(*layer))
    return _lora_linear(
        input, weight, bias, lora_a, lora_b, alpha, dropout, weight_scale, input_scale, scaling
    )


def _unfused_block(
    op: BlockName,
    input: Tensor,
    layers: Sequence[LoraLayer],
    activation: Activation,
    gate_first: bool,
) -> Tensor:
    check_choice("op", op, tuple(_LAYER_COUNTS))
    if len(layers) != _LAYER_COUNTS[op]:
        raise ValueError(f"{op} has {_LAYER_COUNTS[op]} layers, but got {len(layers)}")
    if op == "gated_mlp" and layers[0][0].shape != layers[1][0].shape:
        raise RuntimeError(
            "the gate and up weights must have the same sizes, "
            f"but got {list(layers[0][0].shape)} and {list(layers[1][0].shape)}"
        )
    outputs = [_unfused_layer(input, layer) for layer in layers[:-1]]
    if op == "packed_gated_mlp":
        width = layers[-1][0].shape[-1]
        outputs = list(outputs[0].split_with_sizes([width, width], -1))[:: 1 if gate_first else -1]
    hidden = STOCK[checked_name(activation)](outputs[0])
    return _unfused_layer(hidden if op == "mlp" else hidden * outputs[1], layers[-1])


def lora_block(
    op: BlockName,
    input: Tensor,
    layers: Sequence[LoraLayer],
    activation: Activation,
    *,
    residual: Tensor | None = None,
    gate_first: bool = True,
) -> Tensor:
    """A fused block whose layers are each as in `lora_linear`, with or without an adapter.

    Args:
        op: the function that the block would be without adapters.
        input, activation, residual, gate_first: as in that function.
        layers: in the order of its weights.

    Example:
        >>> from torch_ltmatmul.functional import LoraLayer, lora_block
        >>> up = LoraLayer(torch.randn(64, 16), None, torch.randn(2, 16), torch.zeros(64, 2))
        >>> lora_block("mlp", torch.randn(4, 16), [up, LoraLayer(torch.randn(8, 64))], "gelu").shape
        torch.Size([4, 8])
    """
    tensors, given, alphas, dropouts, scalings = [], [], [], [], []
    is_foreign = has_subclass(input, residual)
    for weight, bias, a, b, alpha, dropout, weight_scale, input_scale, scaling in layers:
        is_foreign = is_foreign or _is_foreign_weight(weight)
        tensors.append(weight)
        bits = 1
        for bit, tensor in ((2, bias), (4, a), (8, b), (16, weight_scale), (32, input_scale)):
            if tensor is not None:
                is_foreign = is_foreign or type(tensor) not in PLAIN
                tensors.append(tensor)
                bits += bit
        if scaling not in _SCALING_CODES:
            check_choice("scaling", scaling, SCALINGS)
        given.append(bits)
        alphas.append(alpha)
        dropouts.append(dropout)
        scalings.append(_SCALING_CODES[scaling])
    if is_foreign:
        out = _unfused_block(op, input, layers, activation, gate_first)
        return out if residual is None else out + residual.expand_as(out)
    return _lora_block(
        input, tensors, given, alphas, dropouts, scalings, op, activation, residual, gate_first
    )
