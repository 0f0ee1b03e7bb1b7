"""The packed gated block in stock PyTorch, and operands for it."""

import torch
import torch.nn.functional as F

from tests.support.oracle import ACTIVATIONS, linear_operands, randn, stock_linear


def packed_operands(m, k, hidden, n, dtype=torch.float64, device="cpu"):
    input, gate_up_weight, gate_up_bias = linear_operands(m, k, 2 * hidden, dtype, device)
    _, down_weight, down_bias = linear_operands(0, hidden, n, dtype, device)
    return {
        "input": input,
        "gate_up_weight": gate_up_weight,
        "down_weight": down_weight,
        "residual": randn(m, n, dtype=dtype, device=device),
        "gate_up_bias": gate_up_bias,
        "down_bias": down_bias,
    }


def stock_packed(
    input,
    gate_up_weight,
    down_weight,
    residual,
    gate_up_bias,
    down_bias,
    activation="silu",
    gate_first=True,
):
    first, second = F.linear(input, gate_up_weight, gate_up_bias).chunk(2, -1)
    gate, up = (first, second) if gate_first else (second, first)
    return stock_linear(
        ACTIVATIONS[activation](gate) * up, down_weight, down_bias, residual=residual
    )
