"""The ops of `torch.ops.torch_ltmatmul` as typed functions.

Sizes are row-major: `input [..., K]`, `weight [N, K]`, `bias [N]`. An activation is `"none"`,
`"relu"`, `"gelu"` (exact), `"gelu_tanh"` or `"silu"`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling

from ._library import ops
from .activations import STOCK, checked_name

# Naming the overload saves a microsecond of resolution on every call.
_linear: Callable[..., Tensor] = ops.lt_linear.default
_linear_builtin: Callable[..., Tensor] = ops.lt_linear.default._op  # less a Python frame
_mlp: Callable[..., Tensor] = ops.lt_mlp.default
_gated_mlp: Callable[..., Tensor] = ops.lt_gated_mlp.default
_matmul_epilogue: Callable[..., tuple[Tensor, ...]] = ops.lt_matmul_epilogue.default

_PLAIN = (nn.Parameter, Tensor, type(None), FakeTensor, FunctionalTensor)


def _has_subclass(*operands: Tensor | None) -> bool:
    """Subclasses, such as quantised or distributed tensors, know `F.linear` but not our ops."""
    for operand in operands:  # noqa: SIM110 - a generator would double the time of this check
        if type(operand) not in _PLAIN and isinstance(operand, Tensor):
            return True
    return False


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
        out = STOCK[checked_name(activation)](F.linear(input, weight, bias))
        return out if residual is None else out + residual
    return _linear(input, weight, bias, activation, residual)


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
) -> Tensor:
    """`linear(linear(input, weight1, bias1, activation), weight2, bias2) + residual`.

    With `recompute`, backward works the activation out again and keeps one hidden tensor less.
    """
    if _has_subclass(input, weight1, bias1, weight2, bias2, residual):
        return linear(linear(input, weight1, bias1, activation), weight2, bias2, residual=residual)
    return _mlp(input, weight1, bias1, weight2, bias2, activation, residual, recompute=recompute)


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
) -> Tensor:
    """`down(activation(gate(input)) * up(input)) + residual`: SwiGLU, GeGLU and their kin.

    With `recompute`, backward works the product out again and keeps one hidden tensor less.
    """
    weights = (gate_weight, up_weight, down_weight)
    biases = (gate_bias, up_bias, down_bias)
    if _has_subclass(input, residual, *weights, *biases):
        gate = linear(input, gate_weight, gate_bias, activation)
        hidden = gate * linear(input, up_weight, up_bias)
        return linear(hidden, down_weight, down_bias, residual=residual)
    return _gated_mlp(input, *weights, activation, residual, *biases, recompute=recompute)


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
    alpha: float = 1,
    beta: float = 1,
    out_dtype: torch.dtype | None = None,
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
    """
    out, written, bias_grad, _ = _matmul_epilogue(
        a, b, epilogue, bias, aux, c, alpha=alpha, beta=beta, out_dtype=out_dtype
    )
    return MatmulResult(
        out,
        written if "aux" in epilogue else None,
        bias_grad if "bgrad" in epilogue else None,
        None,
    )
