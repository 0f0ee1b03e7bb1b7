"""Stock forms of the RMS norm and the rotary embedding, their operands, and checks of both ops."""

from functools import partial

import torch

import torch_ltmatmul as lt
from tests.support.oracle import check, randn


def widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def stock_rms_norm(input, weight=None, *, eps=1e-6, offset=0.0):
    """It rounds once, so it is a stricter judge than the usual spellings, which round twice."""
    x = widened(input)
    out = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    return (out if weight is None else out * (offset + weight.to(x.dtype))).to(input.dtype)


def stock_rotary(input, cos, sin, *, interleaved=False):
    """By each feature's partner and sign, which shares nothing with the package's spelling."""
    width = cos.shape[-1]
    features = torch.arange(width, device=input.device)
    partners = features ^ 1 if interleaved else features.roll(width // 2)
    x = widened(input)
    turned = x[..., partners] * torch.where(features < partners, -1, 1)
    out = x[..., :width] * cos.to(x.dtype) + turned * sin.to(x.dtype)
    return torch.cat([out, x[..., width:]], -1).to(input.dtype)


def heads(batch, tokens, count, width, dtype, device):
    """`[batch, count, tokens, width]`, as a view of a projection's output."""
    return randn(batch, tokens, count, width, dtype=dtype, device=device).transpose(1, 2)


def tables(*shape, dtype, device):
    """No two values are alike, as they would be in the halves of real tables."""
    return [randn(*shape, dtype=dtype, device=device) for _ in range(2)]


def check_rms_norm(input, weight=None, *, grad=None, **options):
    ours, stock = (partial(fn, **options) for fn in (lt.rms_norm, stock_rms_norm))
    return check(ours, stock, input, weight, grad=grad)


def check_rotary(input, cos, sin, *, grad=None, **options):
    """With constant tables, as the kernels need them."""
    ours, stock = (partial(fn, cos=cos, sin=sin, **options) for fn in (lt.rotary, stock_rotary))
    return check(ours, stock, input, grad=grad)
