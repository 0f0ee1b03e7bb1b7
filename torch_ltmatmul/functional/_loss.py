"""The cross-entropy loss, on given logits or together with the layer that makes them."""

from collections.abc import Callable
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from .._library import ops
from ._subclasses import has_foreign

Reduction = Literal["mean", "sum", "none"]
_REDUCTIONS = get_args(Reduction)

_cross_entropy: Callable[..., Tensor] = ops.lt_cross_entropy.default
_linear_cross_entropy: Callable[..., Tensor] = ops.lt_linear_cross_entropy.default


def checked_reduction(name: Reduction) -> Reduction:
    if name not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but got {name!r}")
    return name


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`F.cross_entropy` over the last dimension, in float32 but with no float32 copy.

    The softmax sees `softcap * tanh(scale * logits / softcap)`. The result is float32, or float64
    for float64 logits.

    Args:
        logits: `[..., V]`. Rows may lie any distance apart.
        target: `[...]`, int64 classes in `range(V)`.
        ignore_index: tokens with this target add nothing, and the mean does not count them.
        reduction: `"none"` gives each token's loss, in the target's shape.
        label_smoothing: the share of each target that is spread evenly over all classes.
        z_loss: adds this times the squared `logsumexp` to each token's loss.
        scale: multiplies the logits, as the reciprocal of a temperature does.
        softcap: the bound of the scaled logits, or `None` for no bound.

    Example:
        >>> logits = torch.zeros(2, 3, 100, dtype=torch.bfloat16)
        >>> lt.cross_entropy(logits, torch.randint(100, (2, 3)))
        tensor(4.6052)
    """
    if not has_foreign(logits, target):
        return _cross_entropy(
            logits,
            target,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            z_loss=z_loss,
            scale=scale,
            softcap=softcap,
        )
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32)) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    losses = F.cross_entropy(
        scores.reshape(-1, scores.shape[-1]),
        target.reshape(-1),
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=label_smoothing,
    ).view(target.shape)
    counts = target != ignore_index
    if z_loss:
        losses = losses + torch.where(counts, z_loss * scores.logsumexp(-1).square(), 0)
    if checked_reduction(reduction) == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / counts.sum()


def linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, weight, bias), target)`, with the logits made in chunks.

    A chunk has 4,096 tokens, or takes less room than the weight's gradient would in float32.
    A mean or a sum works out its gradients during the forward, so call it under `torch.no_grad()`
    if no backward follows. Outside `torch.compile` and CUDA graphs, it waits once for the GPU to
    count the ignored tokens, which then cost no GEMM time.

    Args:
        input: `[..., K]`.
        weight: `[V, K]`.
        target: `[...]`, int64 classes in `range(V)`.
        bias: `[V]`.
        ignore_index: tokens with this target add nothing, and the mean does not count them.
        reduction: `"none"` gives each token's loss, in the target's shape. Its backward makes the
            logits again, which is a fourth GEMM.
        label_smoothing: the share of each target that is spread evenly over all classes.
        z_loss: adds this times the squared `logsumexp` to each token's loss.
        scale: multiplies the logits, as the reciprocal of a temperature does.
        softcap: the bound of the scaled logits, or `None` for no bound.

    Example:
        >>> hidden, weight = torch.randn(2, 3, 16), torch.zeros(100, 16, requires_grad=True)
        >>> loss = lt.linear_cross_entropy(hidden, weight, torch.randint(100, (2, 3)))
        >>> loss.backward()
        >>> loss.detach(), weight.grad.shape
        (tensor(4.6052), torch.Size([100, 16]))
    """
    run = _linear_cross_entropy
    operands: tuple[Tensor | None, ...] = input, weight, target, bias
    if has_foreign(*operands):
        run, operands = cross_entropy, (F.linear(input, weight, bias), target)
    return run(
        *operands,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        scale=scale,
        softcap=softcap,
    )
