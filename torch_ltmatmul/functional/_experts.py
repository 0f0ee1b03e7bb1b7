"""Mixtures of experts, whose weights are stacked along a first dimension."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from .._library import ops
from ..activations import Activation
from ._subclasses import refuse_foreign

Gate = Literal["halves", "interleaved", "none"]

_PLAIN_ONLY = "experts take plain tensors"

_grouped_linear: Callable[..., Tensor] = ops.lt_grouped_linear.default
_experts: Callable[..., Tensor] = ops.lt_experts.default


def grouped_linear(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    weight_scale: Tensor | None = None,
) -> Tensor:
    """A linear layer for each group of rows. Rows after the last group give zeros.

    Args:
        input: `[M, K]`.
        weight: `[E, N, K]`. Pass one that is stored as `[E, K, N]` as `weight.mT`, which is not
            copied.
        offsets: int32 `[E]` on the input's device. Group `e` has the rows from `offsets[e - 1]` up
            to `offsets[e]`, as in `F.grouped_mm`. Offsets that fall or pass M raise on the CPU, and
            fail a device-side assertion on CUDA.
        bias: `[E, N]`.
        weight_scale: makes `weight` a frozen `float8_e4m3fn` one, whose real values are the stored
            ones times their scales. It is `[E, 1, 1]`, `[E, N, 1]`, `[E, N, ceil(K / 128)]` or
            `[E, ceil(N / 128), ceil(K / 128)]`. The input is never cast to FP8.

    Example:
        >>> weight = torch.tensor([[[1.0]], [[10.0]]])
        >>> offsets = torch.tensor([1, 3], dtype=torch.int32)
        >>> lt.grouped_linear(torch.ones(4, 1), weight, offsets).flatten()
        tensor([ 1., 10., 10.,  0.])
    """
    refuse_foreign(input, weight, offsets, bias, weight_scale, rule=_PLAIN_ONLY)
    return _grouped_linear(input, weight, offsets, bias, weight_scale)


def experts(
    input: Tensor,
    index: Tensor,
    routing_weights: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    activation: Activation | Callable[[Tensor], Tensor] = "silu",
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    gate: Gate = "halves",
    limit: float | None = None,
    up_offset: float = 0.0,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of the gated MLPs that `index` names.

    An expert's hidden layer is `activation(gate) * up`. Backward keeps the input and the first
    layer's output, and an expert without tokens gets a zero gradient.

    Args:
        input: `[..., K]`.
        index: int64 or int32 `[..., top]`. An index outside `[0, E)`, such as another rank's
            expert, adds nothing.
        routing_weights: `[..., top]`, of any floating-point dtype. Autocast leaves them alone.
        gate_up_weight, down_weight: `[E, 2H, K]` and `[E, N, H]`, as in `grouped_linear`.
        activation: a name, or a function that is the whole gate. It takes the first layer's output
            `[rows, 2H]` to the hidden layer `[rows, H]`, and must treat each row on its own. It
            gets a row of zeros for each index outside `[0, E)`, and must be finite there.
        gate_up_bias, down_bias: `[E, 2H]` and `[E, N]`.
        gate: `"halves"` has the gate before up, and `"interleaved"` has it in the even columns.
            With `"none"` the first layer has H outputs, and there is no up.
        limit: clamps the gate from above, and up from both sides, before the activation.
        up_offset: added to up after that. gpt-oss has `"quick_gelu"`, a limit of 7 and 1 here.
        gate_up_scale, down_scale: for frozen FP8 weights, as in `grouped_linear`.

    Example:
        >>> x, gate_up, down = torch.randn(5, 16), torch.randn(8, 64, 16), torch.randn(8, 16, 32)
        >>> weights, index = torch.randn(5, 8).softmax(-1).topk(2)
        >>> lt.experts(x, index, weights, gate_up, down).shape
        torch.Size([5, 16])
    """
    first = gate_up_weight, gate_up_bias, gate_up_scale
    down = down_weight, down_bias, down_scale
    refuse_foreign(input, index, routing_weights, *first, *down, rule=_PLAIN_ONLY)
    if callable(activation):
        if gate != "halves" or limit is not None or up_offset != 0:
            raise ValueError(
                "a function as activation is the whole gate, but got it with "
                f"gate={gate!r}, limit={limit} and up_offset={up_offset}"
            )
        return _around_a_function(input, index, routing_weights, first, activation, down)
    return _experts(
        input,
        index,
        routing_weights,
        gate_up_weight,
        down_weight,
        activation,
        gate_up_bias,
        down_bias,
        gate,
        limit,
        up_offset,
        gate_up_scale,
        down_scale,
    )


_Stack = tuple[Tensor, Tensor | None, Tensor | None]  # a weight, its bias and its scale


def _check_routing(input: Tensor, index: Tensor, weights: Tensor) -> None:
    if not (
        input.dim() == index.dim() > 0
        and input.shape[:-1] == index.shape[:-1]
        and index.shape == weights.shape
        and input.device == index.device == weights.device
        and index.dtype in (torch.int64, torch.int32)
        and all(t.is_floating_point() and t.element_size() > 1 for t in (input, weights))
    ):
        given = (f"{t.dtype} {list(t.shape)} on {t.device}" for t in (input, index, weights))
        raise RuntimeError(
            "input [..., K], an integer index [..., top] and routing_weights [..., top] "
            f"do not match: got {', '.join(given)}"
        )


def _around_a_function(
    input: Tensor,
    index: Tensor,
    weights: Tensor,
    first: _Stack,
    gate: Callable[[Tensor], Tensor],
    down: _Stack,
) -> Tensor:
    _check_routing(input, index, weights)
    if not (first[0].dim() == down[0].dim() == 3 and first[0].shape[0] == down[0].shape[0]):
        raise RuntimeError(
            "gate_up_weight [E, 2H, K] and down_weight [E, N, H] do not match: "
            f"got {list(first[0].shape)} and {list(down[0].shape)}"
        )
    count = input.shape[:-1].numel()
    offsets, tokens, slots, places = ops._sort_slots(
        index.reshape(count, index.shape[-1]), first[0].shape[0]
    )
    rows: Tensor = ops._gather_rows(input.reshape(count, input.shape[-1]), tokens, places)
    hidden = gate(_grouped_linear(rows, first[0], offsets, *first[1:]))
    if hidden.shape[:-1] != tokens.shape:
        raise RuntimeError(
            f"the gate must return its {tokens.shape[0]} rows, but gave {list(hidden.shape)}"
        )
    rows = _grouped_linear(hidden, down[0], offsets, *down[1:])
    factors = ops._gather_rows(weights.reshape(-1, 1), slots, places.view(-1, 1))
    out: Tensor = ops._combine_rows((rows * factors).to(rows.dtype), tokens, places)
    return out.view(*input.shape[:-1], out.shape[-1])
