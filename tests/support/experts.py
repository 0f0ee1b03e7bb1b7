"""Operands for mixtures of experts, and the ops as loops of stock PyTorch."""

from functools import partial

import torch
import torch.nn.functional as F

import torch_ltmatmul as lt
from tests.support.oracle import ACTIVATIONS, randn
from torch_ltmatmul._library import ops

GPT_OSS = {"activation": "quick_gelu", "gate": "interleaved", "limit": 1.0, "up_offset": 1.0}

# The rows and columns that one scale covers; 0 is all.
COVERS = {"tensor": (0, 0), "row": (1, 0), "block": (128, 128), "1x128": (1, 128)}


def offsets_of(sizes, device):
    return torch.tensor(sizes).cumsum(0).int().to(device)


def stock_grouped_linear(sizes, input, weight, bias=None):
    *groups, tail = input.split([*sizes, len(input) - sum(sizes)])
    biases = [None] * len(sizes) if bias is None else bias
    outs = [F.linear(*group) for group in zip(groups, weight, biases, strict=True)]
    return torch.cat([*outs, tail.new_zeros(len(tail), weight.shape[1])])


def stock_gate(pre, activation="silu", gate="halves", limit=None, up_offset=0.0):
    if callable(activation):
        return activation(pre)
    if gate == "none":
        return ACTIVATIONS[activation](pre)
    first, up = pre.chunk(2, -1) if gate == "halves" else (pre[..., ::2], pre[..., 1::2])
    if limit is not None:
        # Not `clamp`, whose gradient on a limit is 1 in PyTorch 2.11 and 0 in 2.16. Ours is 1.
        first = first.masked_fill(first > limit, limit)
        up = up.masked_fill(up > limit, limit).masked_fill(up < -limit, -limit)
    return ACTIVATIONS[activation](first) * (up + up_offset)


def stock_experts(index, input, weights, gate_up, down, gate_up_bias=None, down_bias=None, **gate):
    """One expert after another, on the tokens that chose it. The index may be on the CPU."""
    out = input.new_zeros(len(input), down.shape[1])
    for expert in range(len(down)):
        tokens, choices = (t.to(input.device) for t in torch.where(index == expert))
        first, last = (None if b is None else b[expert] for b in (gate_up_bias, down_bias))
        hidden = stock_gate(F.linear(input[tokens], gate_up[expert], first), **gate)
        terms = F.linear(hidden, down[expert], last) * weights[tokens, choices, None]
        out = out.index_add(0, tokens, terms.to(out.dtype))
    return out


def our_experts(index, input, weights, gate_up, down, gate_up_bias=None, down_bias=None, **gate):
    biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
    return lt.experts(input, index.to(input.device), weights, gate_up, down, **biases, **gate)


def both(index, **gate):
    """Our function and the stock one, of the operands that have gradients."""
    return partial(our_experts, index, **gate), partial(stock_experts, index, **gate)


def routing(tokens, top, experts):
    return torch.rand(tokens, experts).topk(top).indices


def stack(experts, n, k, dtype, device, transposed=False):
    weight = randn(experts, n, k, dtype=dtype, device=device, scale=max(k, 1) ** -0.5)
    return weight.mT.contiguous().mT if transposed else weight


def operands(index, experts, k, hidden, dtype, device, *, parts=2, bias=False, transposed=False):
    make = partial(randn, dtype=dtype, device=device)
    return (
        make(len(index), k),
        torch.rand(index.shape).to(device, dtype),
        stack(experts, parts * hidden, k, dtype, device, transposed),
        stack(experts, k, hidden, dtype, device, transposed),
        *((make(experts, parts * hidden), make(experts, k)) if bias else ()),
    )


class Gathering:
    """Each form of product that can gather, on shuffled tokens that have one slot each."""

    def __init__(self, sizes, tail, n, k, dtype, device):
        index = torch.arange(len(sizes) + 1).repeat_interleave(torch.tensor([*sizes, tail]))
        index = index[torch.randperm(len(index)), None].to(device)
        self.offsets, self.sources, _, self.places = ops._sort_slots(index, len(sizes))
        self.tokens = [torch.randn(len(index), width).to(dtype).to(device) for width in (n, k)]
        self.rows = [ops._gather_rows(each, self.sources, self.places) for each in self.tokens]
        self.weight = stack(len(sizes), n, k, dtype, "cpu").to(device)

    def through_numbers(self):
        return self._products(*self.tokens, self.sources, self.places)

    def of_copies(self):
        return self._products(*self.rows, None, None)

    def _products(self, left, right, *numbers):
        return [
            ops._grouped_product(right, self.weight, self.offsets, None, None, *numbers, None),
            ops._grouped_product(left, self.weight.mT, self.offsets, None, None, *numbers, None),
            ops._grouped_outer_products(left, self.rows[1], self.offsets, 0, *numbers, True),
            ops._grouped_outer_products(self.rows[0], right, self.offsets, 0, *numbers, False),
        ]


def frozen(weight, scaling):
    """FP8 values in the weight's layout, scales that are powers of two, and the real weight."""
    covers = [cover or size for cover, size in zip(COVERS[scaling], weight.shape[1:], strict=True)]
    sizes = [-(-size // cover) for size, cover in zip(weight.shape[1:], covers, strict=True)]
    scale = 2.0 ** torch.randint(-7, -3, (len(weight), *sizes)).to(weight.device)
    spread = scale.repeat_interleave(covers[0], 1).repeat_interleave(covers[1], 2)
    data = (weight * 32).to(torch.float8_e4m3fn)
    real = data.float() * spread[:, : weight.shape[1], : weight.shape[2]]
    return data, scale, real.to(weight.dtype)
