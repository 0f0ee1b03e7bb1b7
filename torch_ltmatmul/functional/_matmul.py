"""One GEMM with an epilogue by name."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .._library import ops

Epilogue = Literal[
    "none", "bias", "relu", "relu_bias", "relu_aux", "relu_aux_bias",
    "gelu", "gelu_bias", "gelu_aux", "gelu_aux_bias",
    "drelu", "drelu_bgrad", "dgelu", "dgelu_bgrad", "bgrada", "bgradb",
]  # fmt: skip

_matmul_epilogue: Callable[..., tuple[Tensor, ...]] = ops.lt_matmul_epilogue.default


class MatmulResult(NamedTuple):
    """The outputs of one GEMM. Those that its epilogue does not write are `None`."""

    out: Tensor
    aux: Tensor | None
    bias_grad: Tensor | None
    amax: Tensor | None


def matmul_epilogue(
    a: Tensor,
    b: Tensor,
    epilogue: Epilogue = "none",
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
    """`epilogue(alpha * a @ b + beta * c + bias)`, as one GEMM.

    Epilogues carry cuBLASLt's names, so **here `gelu` is the tanh form**:

    - `none`, `bias`, `relu`, `relu_bias`, `gelu`, `gelu_bias`.
    - `relu_aux`, `relu_aux_bias` also return a mask, `uint8 [..., M, 16 * ceil(N / 128)]` with the
      lowest bit first, set where the pre-activation is zero or more; `gelu_aux`, `gelu_aux_bias`
      the pre-activation `[..., M, N]`.
    - `drelu`, `dgelu` multiply by the derivative at `aux`. `drelu_bgrad`, `dgelu_bgrad` also return
      the result's column sums `[..., N]`.
    - `bgrada` also returns `a` summed over K, `[..., M]`; `bgradb` the same of `b`, `[..., N]`.

    The first two groups are differentiable, unless there are scales.

    Args:
        a, b: `[..., M, K]` and `[..., K, N]`. Batch dimensions broadcast, in `bias` and `c` too.
        epilogue: one of the names above.
        bias: `[..., N]`, for an epilogue whose name has `bias`.
        aux: the mask or the pre-activation that a derivative reads.
        c: broadcasts to the output.
        a_scale, b_scale: of FP8 operands, in their own orientation: one element; `[M, 1]` and
            `[1, N]`; `[M, ceil(K / 128)]` and `[ceil(K / 128), N]`; or 128x128 blocks. Leading
            dimensions make them per-batch.
        c_scale: multiplies `c`.
        out_scale: an FP8 output holds the result divided by it.
        alpha, beta: numbers.
        out_dtype: may be float32 for 16-bit operands. For FP8 ones it is bfloat16, or else
            float16, float32 or FP8.
        amax: also returns the result's largest magnitude.
        fast_accum: as in `linear_fp8`.

    Example:
        >>> a, b, bias = torch.randn(4, 16), torch.randn(16, 32), torch.randn(32)
        >>> result = lt.matmul_epilogue(a, b, "gelu_aux_bias", bias=bias)
        >>> torch.allclose(result.aux, a @ b + bias, atol=1e-2), result.bias_grad
        (True, None)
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
