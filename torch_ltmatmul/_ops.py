"""One row for each op. FLOP counts, export, sharding, warm-up and the rewrite read these rows.

As in PyTorch's own FLOP formulas, only matrix products count, at two FLOPs a term.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Literal, NamedTuple

from torch import Tensor

from ._library import ops
from .functional import (
    experts,
    gated_mlp,
    grouped_linear,
    linear,
    linear_fp8,
    lora_linear,
    matmul_epilogue,
    mlp,
    packed_gated_mlp,
    rms_norm,
    rotary,
)
from .functional._blocks import unfused_gated_mlp, unfused_mlp, unfused_packed_gated_mlp
from .functional._loss import cross_entropy, linear_cross_entropy

Formula = Callable[..., int]  # of an op's arguments and `out_val`, its result


class Layer(NamedTuple):
    """The op's names for a weight and its bias, and the labels of the weight's dimensions."""

    weight: str
    bias: str
    labels: tuple[str, str]


class Op(NamedTuple):
    """A public op.

    Attributes:
        name: `lt.<name>` is the function, and `lt_<name>` the op.
        function: has the parameters of the op's schema, in their order.
        layers: those that each row of `input` passes through, with the output layer last.
        sharding: the rule in `distributed/_rules.py`. Without one, the op refuses a `DTensor`.
        unfused: a block as calls of its layers, for shardings under which it cannot stay fused.
        flops: by default, those of `layers`.
    """

    name: str
    function: Callable[..., Any]
    layers: tuple[Layer, ...] = ()
    sharding: Literal["layer", "block", "loss"] | None = None
    unfused: Callable[..., Tensor] | None = None
    flops: Formula | None = None

    @property
    def overload(self) -> Any:
        return getattr(ops, f"lt_{self.name}").default

    def bind(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """All the function's arguments by name, from those that a kernel is handed."""
        defaults = _defaults(self.function)
        return defaults | dict(zip(defaults, args, strict=False)) | kwargs

    def operands(self, pairs: Iterable[tuple[Tensor, Tensor | None]]) -> dict[str, Tensor | None]:
        """A weight and a bias for each layer, as the function's arguments."""
        named: dict[str, Tensor | None] = {}
        for layer, (weight, bias) in zip(self.layers, pairs, strict=True):
            named |= {layer.weight: weight, layer.bias: bias}
        return named

    def count_flops(self, *args: Any, out_val: Any, **kwargs: Any) -> int:
        if self.flops is not None:
            return self.flops(*args, out_val=out_val, **kwargs)
        given = self.bind(*args, **kwargs)
        return _layer_flops(given["input"], *(given[layer.weight] for layer in self.layers))


@cache
def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


def _layer_flops(input: Tensor, *weights: Tensor | None) -> int:
    return 2 * math.prod(input.shape[:-1]) * sum(w.numel() for w in weights if w is not None)


def _matmul_flops(a: Tensor, *_: Any, out_val: tuple[Tensor, ...], **__: Any) -> int:
    return 2 * out_val[0].numel() * a.shape[-1]


def _fp8_flops(*args: Any, out_val: tuple[Tensor, ...], **_: Any) -> int:
    """The operands' rows end in a cast's zeros, which `depth` leaves out where it is given."""
    depth: int = args[13] if len(args) > 13 else args[0].shape[1]
    return 2 * out_val[0].numel() * depth


def _forward_flops(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> int:
    return _layer_flops(input, weight)


def _gated_forward_flops(*args: Any, **_: Any) -> int:
    input, gate_weight, up_weight = args[0], args[1], args[3]
    return _layer_flops(input, gate_weight, up_weight)


def _backward_flops(*args: Any, out_val: tuple[Tensor | None, ...], **__: Any) -> int:
    grad, weight, next_weight, grad_weight = args[0], args[2], args[7:8], out_val[1]
    return _layer_flops(grad, weight, *next_weight, grad_weight)


def _head_flops(*args: Any, **_: Any) -> int:
    """Ignored tokens count too, since a formula sees only shapes."""
    input, weight, wanted, defers = args[0], args[1], args[5], args[6]
    gemms: int = 1 + wanted[0] + (wanted[1] and not defers)
    return gemms * _layer_flops(input, weight)


def _lora_flops(*args: Any, **_: Any) -> int:
    input, weight, lora_a, lora_b = args[0], args[1], args[3], args[4]
    return _layer_flops(input, weight, lora_a, lora_b)


def _lora_block_flops(
    input: Tensor, tensors: list[Tensor], given: list[int], *_: Any, **__: Any
) -> int:
    """Each layer's bits stand for its weight, bias, two factors and two scales."""
    places = [place for bits in given for place in range(6) if bits >> place & 1]
    matrices = [t for t, place in zip(tensors, places, strict=True) if place in (0, 2, 3)]
    return _layer_flops(input, *matrices)


def _product_flops(a: Tensor, *_: Any, out_val: Tensor, **__: Any) -> int:
    return 2 * a.numel() * out_val.shape[-1]


def _matmul_rows_flops(a: Tensor, *_: Any, out_val: Tensor, **__: Any) -> int:
    """For a product that may read a row of `a` several times."""
    return 2 * out_val.numel() * a.shape[-1]


def _outer_flops(left: Tensor, right: Tensor, *rest: Any, **_: Any) -> int:
    sources = rest[2] if len(rest) > 2 else None
    rows = left if sources is None else sources
    return 2 * rows.shape[0] * left.shape[1] * right.shape[1]


def _hidden_flops(*args: Any, **_: Any) -> int:
    first, first_b, up_b, last_a = args[0], args[2], args[5], args[6]
    return _layer_flops(first, first_b, up_b, last_a)


def _experts_flops(*args: Any, **_: Any) -> int:
    """Slots that name no expert count too, since a formula sees only shapes."""
    index, weights = args[1], args[3:5]
    count: int = 2 * index.numel() * sum(math.prod(weight.shape[1:]) for weight in weights)
    return count


_ONE_LAYER = (Layer("weight", "bias", ("N", "K")),)
_DOWN = Layer("down_weight", "down_bias", ("N", "H"))

_ROWS = (
    Op("linear", linear, _ONE_LAYER, "layer"),
    Op("linear_fp8", linear_fp8, _ONE_LAYER, "layer"),
    Op(
        "mlp",
        mlp,
        (Layer("weight1", "bias1", ("H", "K")), Layer("weight2", "bias2", ("N", "H"))),
        "block",
        unfused_mlp,
    ),
    Op(
        "gated_mlp",
        gated_mlp,
        (
            Layer("gate_weight", "gate_bias", ("H", "K")),
            Layer("up_weight", "up_bias", ("H", "K")),
            _DOWN,
        ),
        "block",
        unfused_gated_mlp,
    ),
    Op(
        "packed_gated_mlp",
        packed_gated_mlp,
        (Layer("gate_up_weight", "gate_up_bias", ("2H", "K")), _DOWN),
        "block",
        unfused_packed_gated_mlp,
    ),
    Op("lora_linear", lora_linear, flops=_lora_flops),
    Op("grouped_linear", grouped_linear, flops=_matmul_rows_flops),
    Op("experts", experts, flops=_experts_flops),
    Op("cross_entropy", cross_entropy, sharding="loss"),
    Op("linear_cross_entropy", linear_cross_entropy, _ONE_LAYER, "loss"),
    Op("matmul_epilogue", matmul_epilogue, flops=_matmul_flops),
    Op("rms_norm", rms_norm),
    Op("rotary", rotary),
)
OPS = {op.name: op for op in _ROWS}

# The private ops on tensors, with a formula for those that hold a GEMM.
PRIVATE_OPS: dict[str, Formula | None] = {
    "_linear_forward": _forward_flops,
    "_linear_backward": _backward_flops,
    "_gated_forward": _gated_forward_flops,
    "_gated_backward": _forward_flops,
    "_gemm_fp8": _fp8_flops,
    "_weight_only_linear": _forward_flops,
    "_weight_only_backward": _product_flops,
    "_head_loss": _head_flops,
    "_lora_block": _lora_block_flops,
    "_lora_product": _product_flops,
    "_lora_hidden": _hidden_flops,
    "_lora_hidden_backward": lambda *args, **_: 2 * _hidden_flops(*args),
    "_grouped_product": _matmul_rows_flops,
    "_grouped_outer_products": _outer_flops,
    "_sort_slots": None,
    "_gather_rows": None,
    "_combine_rows": None,
    "_group_sums": None,
    "_expert_gate": None,
    "_expert_gate_backward": None,
    "_lora_factors": None,
    "_lora_dropout": None,
    "_cross_entropy_forward": None,
    "_cross_entropy_backward": None,
    "_scale_cast": None,
    "_activate": None,
    "_gate_backward": None,
    "_rms_norm_backward": None,
    "_rotary_backward": None,
    "_cast_fp8": None,
    "_dequantize_rows": None,
    "_quantize": None,
    "_dequantize": None,
}

OVERLOADS = [op.overload for op in _ROWS] + [getattr(ops, name).default for name in PRIVATE_OPS]
