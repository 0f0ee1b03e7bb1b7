"""The ops of `torch.ops.torch_ltmatmul` as typed functions.

Sizes are row-major: `input [..., K]`, `weight [N, K]`, `bias [N]`. An activation is `"none"`,
`"relu"`, `"gelu"` (exact), `"gelu_tanh"` or `"silu"`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._library import ops
from .._torch_private import FakeTensor, FunctionalTensor, without_python_frame
from ..activations import STOCK, checked_name
from . import _traced

# Naming the overload saves a microsecond of resolution on every call.
_linear: Callable[..., Tensor] = ops.lt_linear.default
_linear_builtin: Callable[..., Tensor] = without_python_frame(_linear)
_linear_fp8: Callable[..., Tensor] = ops.lt_linear_fp8.default
_mlp: Callable[..., Tensor] = ops.lt_mlp.default
_gated_mlp: Callable[..., Tensor] = ops.lt_gated_mlp.default
_matmul_epilogue: Callable[..., tuple[Tensor, ...]] = ops.lt_matmul_epilogue.default

BLOCK = 128  # the side of what a block scale covers
SCALINGS = ("tensor", "row", "block", "weight_only")

_PLAIN = (nn.Parameter, Tensor, type(None), FakeTensor, FunctionalTensor)
_DISTRIBUTED = ("DTensor", "AsyncCollectiveTensor")


def _has_subclass(*operands: Tensor | None) -> bool:
    for operand in operands:  # noqa: SIM110 - a generator would double the time of this check
        if type(operand) not in _PLAIN and isinstance(operand, Tensor):
            return True
    return False


def _is_foreign(operand: Tensor | None) -> bool:
    """Most subclasses, such as quantised tensors, know `F.linear` but not our ops.

    `DTensor` has our sharding rules, and a collective's pending result passes any op on. They go by
    name because their modules are slow to import, and absent from some builds.
    """
    kind = type(operand)
    if kind in _PLAIN or not isinstance(operand, Tensor):
        return False
    return not (kind.__name__ in _DISTRIBUTED and kind.__module__.startswith("torch.distributed."))


def _has_foreign(*operands: Tensor | None) -> bool:
    for operand in operands:  # noqa: SIM110 - as above
        if type(operand) not in _PLAIN and _is_foreign(operand):
            return True
    return False


def _refuse_foreign(*operands: Tensor | None) -> None:
    for operand in operands:
        if type(operand) not in _PLAIN and operand is not None and _is_foreign(operand):
            raise TypeError(
                "FP8 layers take plain tensors and DTensors, but got the subclass "
                f"{type(operand).__name__} of shape {list(operand.shape)}"
            )


def _refuse_dtensor(name: str, *operands: Tensor) -> None:
    for operand in operands:
        if type(operand).__name__ == "DTensor":
            raise TypeError(
                f"{name} has no sharding rule, but got a DTensor of shape {list(operand.shape)}: "
                "call it before the tensor is distributed, or on the local shard"
            )
    _refuse_foreign(*operands)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    *,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(input @ weight.T + bias) + residual`, for whatever `F.linear` accepts.

    `residual` broadcasts to the output's shape. The result is contiguous.
    """
    if (
        residual is None
        and activation == "none"
        and type(input) is Tensor
        and type(weight) in _PLAIN
        and type(bias) in _PLAIN
        and not is_dynamo_compiling()
    ):
        return _linear_builtin(input, weight, bias)  # the common call, with nothing to spare
    if _has_subclass(input, weight, bias, residual):
        if not _has_foreign(input, weight, bias, residual):
            return _linear(input, weight, bias, activation, residual)
        out = STOCK[checked_name(activation)](F.linear(input, weight, bias))
        return out if residual is None else out + residual.expand_as(out)
    if is_dynamo_compiling():
        return _traced.linear(input, weight, bias, activation, residual)
    return _linear(input, weight, bias, activation, residual)


def linear_fp8(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    *,
    residual: Tensor | None = None,
    weight_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
    scaling: str = "row",
    out_dtype: torch.dtype | None = None,
    grad_dtype: torch.dtype | None = None,
    fast_accum: bool | None = None,
) -> Tensor:
    """`linear` with its GEMMs in FP8, forward and backward, at any size.

    A real value is the stored value times its scale. An operand that is already `float8_e4m3fn`
    comes with its scale: one element, `[rows, 1]`, `[rows, ceil(K / 128)]` or
    `[ceil(rows / 128), ceil(K / 128)]`. A float operand with a scale is cast with that scale.

    Args:
        scaling: how operands without a scale are cast. `"tensor"`: one scale each. `"row"`: one
            for each token and each output channel. `"block"`: 1x128 blocks of the input and
            128x128 of the weight. `"weight_only"`: rows of the weight, and the input not at all.
        out_dtype: by default the input's, or bfloat16 for an FP8 input.
        grad_dtype: the format that gradients are cast to; by default `float8_e4m3fn`.
        fast_accum: lets the forward GEMM keep its sums in the tensor cores' short accumulator.
            Off by default, and block scaling ignores it.
    """
    _refuse_foreign(input, weight, bias, residual, weight_scale, input_scale)
    if (
        residual is None
        and input_scale is None
        and out_dtype is None
        and grad_dtype is None
        and fast_accum is None
    ):  # defaults are cheaper to fill in than to parse
        return _linear_fp8(input, weight, bias, activation, None, weight_scale, scaling=scaling)
    return _linear_fp8(
        input,
        weight,
        bias,
        activation,
        residual,
        weight_scale,
        input_scale,
        scaling=scaling,
        out_dtype=out_dtype,
        grad_dtype=grad_dtype,
        fast_accum=fast_accum,
    )


_GRAINS = {"tensor": 1, "row": 2, "weight_only": 2}
_BLOCK_GRAINS: dict[tuple[int, ...], int] = {(1, 128): 3, (128, 128): 4}


def quantize(
    tensor: Tensor,
    scaling: str,
    *,
    block_shape: tuple[int, int] = (128, 128),
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, Tensor]:
    """Casts `tensor [..., K]` to FP8, and returns the data and its float32 scale.

    The scale is `[1]`, `[rows, 1]` or one for each block, with the leading dimensions counted as
    rows. `block_shape` is `(128, 128)`, as for weights, or `(1, 128)`, as for inputs.
    """
    if scaling not in SCALINGS:
        raise ValueError(f"scaling must be one of {', '.join(SCALINGS)}, but got {scaling!r}")
    shape = tuple(block_shape)
    if shape not in _BLOCK_GRAINS:
        raise ValueError(f"block_shape must be (128, 128) or (1, 128), but got {block_shape}")
    _refuse_dtensor("quantize", tensor)
    data, scale = ops._quantize(tensor, _GRAINS.get(scaling, _BLOCK_GRAINS[shape]), dtype)
    return data, scale


def dequantize(data: Tensor, scale: Tensor, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """The real values of FP8 `data`: each element times its scale, rounded once to `dtype`."""
    _refuse_dtensor("dequantize", data, scale)
    values: Tensor = ops._dequantize(data, scale, dtype)
    return values


def mlp(
    input: Tensor,
    weight1: Tensor,
    bias1: Tensor | None,
    weight2: Tensor,
    bias2: Tensor | None,
    activation: str = "gelu",
    *,
    residual: Tensor | None = None,
    recompute: bool = False,
    fp8: str | None = None,
) -> Tensor:
    """`linear(linear(input, weight1, bias1, activation), weight2, bias2) + residual`.

    With `recompute`, backward works the activation out again and keeps one hidden tensor less.
    `fp8` is `"tensor"`, `"row"` or `"block"`: every GEMM then runs as in `linear_fp8`.
    """
    if fp8 is not None:
        _refuse_foreign(input, weight1, bias1, weight2, bias2, residual)
    elif _has_foreign(input, weight1, bias1, weight2, bias2, residual):
        return linear(linear(input, weight1, bias1, activation), weight2, bias2, residual=residual)
    return _mlp(
        input, weight1, bias1, weight2, bias2, activation, residual, recompute=recompute, fp8=fp8
    )


def gated_mlp(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    activation: str = "silu",
    *,
    residual: Tensor | None = None,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    recompute: bool = False,
    fp8: str | None = None,
) -> Tensor:
    """`down(activation(gate(input)) * up(input)) + residual`: SwiGLU, GeGLU and their kin.

    With `recompute`, backward works the product out again and keeps one hidden tensor less.
    `fp8` is `"tensor"`, `"row"` or `"block"`: every GEMM then runs as in `linear_fp8`.
    """
    weights = (gate_weight, up_weight, down_weight)
    biases = (gate_bias, up_bias, down_bias)
    if fp8 is not None:
        _refuse_foreign(input, residual, *weights, *biases)
    elif _has_foreign(input, residual, *weights, *biases):
        gate = linear(input, gate_weight, gate_bias, activation)
        hidden = gate * linear(input, up_weight, up_bias)
        return linear(hidden, down_weight, down_bias, residual=residual)
    return _gated_mlp(input, *weights, activation, residual, *biases, recompute=recompute, fp8=fp8)


class MatmulResult(NamedTuple):
    """The outputs of one GEMM. Those that its epilogue does not write are `None`."""

    out: Tensor
    aux: Tensor | None
    bias_grad: Tensor | None
    amax: Tensor | None


def matmul_epilogue(
    a: Tensor,
    b: Tensor,
    epilogue: str = "none",
    *,
    bias: Tensor | None = None,
    aux: Tensor | None = None,
    c: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    c_scale: Tensor | None = None,
    out_scale: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    out_dtype: torch.dtype | None = None,
    amax: bool = False,
    fast_accum: bool = False,
) -> MatmulResult:
    """`epilogue(alpha * a @ b + beta * c + bias)` for `a [..., M, K]` and `b [..., K, N]`.

    Epilogues carry cuBLASLt's names, so **here `gelu` is the tanh form**:

    - `none`, `bias`, `relu`, `relu_bias`, `gelu`, `gelu_bias`.
    - `relu_aux`, `relu_aux_bias` also return a mask, `uint8 [..., M, 16 * ceil(N / 128)]` with the
      lowest bit first, set where the pre-activation is zero or more; `gelu_aux`, `gelu_aux_bias`
      the pre-activation `[..., M, N]`.
    - `drelu`, `dgelu` multiply by the derivative at `aux`. `drelu_bgrad`, `dgelu_bgrad` also return
      the result's column sums `[..., N]`.
    - `bgrada` also returns `a` summed over K, `[..., M]`; `bgradb` the same of `b`, `[..., N]`.

    The first two groups are differentiable. Batch dimensions broadcast, in `bias [..., N]` and `c`
    too. `out_dtype` may be `float32` for 16-bit inputs.

    FP8 operands come with scales in their own orientation: one element; `[M, 1]` and `[1, N]`;
    `[M, ceil(K / 128)]` and `[ceil(K / 128), N]`; or 128x128 blocks. Leading dimensions make them
    per-batch. The output is then bfloat16 unless `out_dtype` says float16, float32 or FP8; an FP8
    output holds the result divided by `out_scale`. `c_scale` multiplies `c`, and `amax` also
    returns the result's largest magnitude. With scales the op is not differentiable.
    """
    tensors = (bias, aux, c, a_scale, b_scale, c_scale, out_scale)
    out, written, bias_grad, largest = _matmul_epilogue(
        a,
        b,
        epilogue,
        *tensors,
        alpha=alpha,
        beta=beta,
        out_dtype=out_dtype,
        amax=amax,
        fast_accum=fast_accum,
    )
    return MatmulResult(
        out,
        written if "aux" in epilogue else None,
        bias_grad if "bgrad" in epilogue else None,
        largest if amax else None,
    )
