"""The ops in stock ATen on symbolic sizes, where their CPU kernels cannot be traced."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..activations import STOCK
from . import _stock_fp8
from ._stock_fp8 import as_rows

_MASK_GROUP = 128


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    residual: Tensor | None = None,
) -> Tensor:
    out = STOCK[activation](F.linear(input, weight, bias))
    return out if residual is None else out + residual


def _bit_values(like: Tensor) -> Tensor:
    return 2 ** torch.arange(8, device=like.device)


def _packed(passes: Tensor) -> Tensor:
    bits = torch.unflatten(F.pad(passes.long(), (0, -passes.shape[-1] % _MASK_GROUP)), -1, (-1, 8))
    mask: Tensor = (bits * _bit_values(passes)).sum(-1).to(torch.uint8)
    return mask


def _unpacked(mask: Tensor, columns: int) -> Tensor:
    bits = mask.long().unsqueeze(-1) // _bit_values(mask) % 2
    return bits.flatten(-2)[..., :columns] == 1


def _derivative(grad: Tensor, saved: Tensor | None, activation: str) -> Tensor:
    """`saved` is the pre-activation, or ReLU's mask."""
    if saved is None or activation == "none":
        return grad
    if activation == "relu":
        is_mask = saved.dtype == torch.uint8
        return grad.masked_fill(~_unpacked(saved, grad.shape[-1]) if is_mask else saved <= 0, 0)
    if activation == "silu":
        wide = saved.to(torch.promote_types(saved.dtype, torch.float32))
        sigmoid = wide.sigmoid()
        return (grad * sigmoid * (1 + wide * (1 - sigmoid))).to(grad.dtype)
    form = {"gelu": "none", "gelu_tanh": "tanh"}[activation]
    result: Tensor = torch.ops.aten.gelu_backward(grad, saved.to(grad.dtype), approximate=form)
    return result


def gate_backward(grad: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, ...]:
    grad_up = grad * STOCK[activation](gate)
    return _derivative(grad * up, gate, activation).contiguous(), grad_up.contiguous()


def linear_backward(
    grad: Tensor,
    input: Tensor | None,
    weight: Tensor | None,
    saved: Tensor | None,
    activation: str,
    bias_grad: bool,
    parameter_dtype: torch.dtype,
    next_weight: Tensor | None = None,
    addend: Tensor | None = None,
    transposed: bool = False,
    policy: int = 0,
) -> tuple[Tensor | None, ...]:
    grad = _derivative(grad if next_weight is None else grad @ next_weight, saved, activation)
    rows = as_rows(grad)
    grad_input = grad_weight = None
    if weight is not None:
        grad_input = grad @ weight if addend is None else grad @ weight + addend
    if input is not None:
        grad_weight = (as_rows(input).t() @ rows).t() if transposed else rows.t() @ as_rows(input)
        grad_weight = grad_weight.to(parameter_dtype)
    return grad_input, grad_weight, rows.sum(0, dtype=parameter_dtype) if bias_grad else None


def _real_rows(rows: Tensor, scale: Tensor | None, *, transposed: bool) -> Tensor:
    """The values of a factor with K last. Its scale has the orientation that the caller gave."""
    if scale is None:
        return rows.to(torch.promote_types(rows.dtype, torch.float32))
    if scale.dim() == 1:
        scale = scale.unsqueeze(1)
    elif scale.dim() > 1 and transposed:
        scale = scale.mT
    return _stock_fp8.dequantize_rows(rows, scale, torch.float32)


def matmul_epilogue(
    a: Tensor,
    b: Tensor,
    epilogue: str = "none",
    bias: Tensor | None = None,
    aux: Tensor | None = None,
    c: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    c_scale: Tensor | None = None,
    out_scale: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    out_dtype: torch.dtype | None = None,
    amax: bool = False,
    fast_accum: bool = False,
) -> tuple[Tensor, ...]:
    dtype = out_dtype or _stock_fp8.default_out_dtype(a)
    extra_dtype = torch.bfloat16 if _stock_fp8.is_fp8(dtype) else dtype
    function, *parts = epilogue.split("_")

    left = _real_rows(a, a_scale, transposed=False)
    right = _real_rows(b.mT, b_scale, transposed=True)
    pre = left @ right.mT * alpha
    if c is not None and beta != 0:
        c = c.to(pre.dtype)
        pre = pre.add(c if c_scale is None else c * c_scale.float().reshape(()), alpha=beta)
    if bias is not None:
        pre = pre + bias.to(pre.dtype).unsqueeze(-2)

    activation = {"relu": "relu", "gelu": "gelu_tanh"}.get(function.removeprefix("d"), "none")
    out = STOCK[activation](pre) if aux is None else _derivative(pre, aux, activation)

    has_mask = function == "drelu" or (function == "relu" and "aux" in parts)
    written = out.new_empty(0, dtype=torch.uint8 if has_mask else extra_dtype)
    if "aux" in parts:
        written = _packed(pre >= 0) if has_mask else pre.to(extra_dtype)
    summed = {"bgrada": left, "bgradb": right}.get(function, out.mT if "bgrad" in parts else None)
    sums = out.new_empty(0) if summed is None else summed.sum(-1).expand(*out.shape[:-2], -1)
    largest = _stock_fp8.largest_of(out.abs().flatten()) if amax else out.new_empty(0)
    if _stock_fp8.is_fp8(dtype):
        scale = 1.0 if out_scale is None else out_scale.float().reshape(())
        out = _stock_fp8.saturated(out, scale, dtype)
    results = out.to(dtype), written, sums.to(extra_dtype), largest.float()
    return tuple(result.contiguous() for result in results)
