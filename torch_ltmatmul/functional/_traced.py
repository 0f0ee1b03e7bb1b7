"""The part of a layer that is left to `torch.compile`, because Inductor does it for less."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._library import ops
from .._torch_private import is_exporting

_linear: Callable[..., Tensor] = ops.lt_linear.default

_MULTIPLE = 8
_FEWEST_TOKENS = 1024
_FEWEST_FEATURES = 256


def _on_gpu(input: Tensor) -> bool:
    return input.is_cuda


def gains_from_padding(
    input: Tensor, weight: Tensor, bias: Tensor | None, *, is_16_bit: bool, trains: bool
) -> bool:
    """Whether the op would pad the output's width. Symbolic sizes get no guard from this.

    `is_16_bit` speaks of the GEMM's dtype, and `trains` of a gradient for the input.
    """
    from torch.fx.experimental.symbolic_shapes import statically_known_true as known  # loads SymPy

    if (
        not (is_16_bit and _on_gpu(input))
        or is_exporting()
        or input.is_nested
        or input.layout != torch.strided
        or weight.dim() != 2
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        return False
    n, k = weight.shape
    if not (
        known(n % _MULTIPLE != 0) and known(n >= _FEWEST_FEATURES) and known(k >= _FEWEST_FEATURES)
    ):
        return False
    if trains:  # an unknown count is then a large one
        return not known(input.numel() < _FEWEST_TOKENS * k)
    return known(input.numel() >= _FEWEST_TOKENS * k)


def padded_linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: str, width: int
) -> Tensor:
    """`lt_linear` at the next aligned width, cropped to `width`. FX proxies serve as tensors."""
    extra = -width % _MULTIPLE
    bias = None if bias is None else F.pad(bias, (0, extra))
    out = _linear(input, F.pad(weight, (0, 0, 0, extra)), bias, activation)
    return torch.clone(out[..., :width], memory_format=torch.contiguous_format)


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: str, residual: Tensor | None
) -> Tensor:
    """`lt_linear`, with the padding of an unaligned width, such as a vocabulary, in the graph.

    Inside the op, cropping the output and padding its gradient are a pass over memory each.
    Inductor folds both into the loss's kernels.
    """
    autocast = torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu")
    is_16_bit = input.element_size() == 2 or (autocast and input.dtype == torch.float32)
    trains = input.requires_grad and torch.is_grad_enabled()
    if residual is None and gains_from_padding(
        input, weight, bias, is_16_bit=is_16_bit, trains=trains
    ):
        return padded_linear(input, weight, bias, activation, weight.shape[0])
    return _linear(input, weight, bias, activation, residual)
