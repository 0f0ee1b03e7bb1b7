"""The sharding rules that the ops' rows name. Each takes a row and the op's arguments by name.

A rule picks the label that each mesh dimension splits, and runs the op on the local shards. The
labels are the input's leading dimensions, `K` for its features, `H` for a block's hidden units and
`N` for the outputs. A sharded weight stays where it is, and the input moves to meet it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._ops import Op
from ..activations import STOCK, Activation, checked_name
from ..functional import BLOCK_SCALINGS, linear, linear_fp8
from ._loss import loss  # noqa: F401 - a rule
from ._operands import Operand, Operands, describe
from ._shards import Label, Labels, Split, sharded_label


def _tokens(input: Tensor) -> Labels:
    return tuple(f"dimension {dim}" for dim in range(input.dim() - 1))


def _saved(input: Operand, weights: Sequence[Operand], casts_input: bool) -> list[Tensor]:
    """The operands whose shards the local op's backward reads."""
    saved: list[Tensor] = []
    tracked = input.tensor.requires_grad
    for weight, labels in weights:
        if tracked or labels == ("N", "H"):
            saved.append(weight)
    if not casts_input and any(w.requires_grad for w, labels in weights if "K" in labels):
        saved.append(input.tensor)
    return saved


def _finish(
    operands: Operands,
    split: Split,
    last_layer: Callable[[Activation, Tensor | None], Tensor],
    labels: Labels,
    summed: Label,
    activation: Activation,
    residual: Operand | None,
    saved: Sequence[Tensor],
) -> DTensor:
    """Runs `last_layer(activation, residual)`, unless those two must wait for a reduction."""
    shape = operands.shape(labels)
    relu = checked_name(activation) == "relu" and residual is None  # backward reads the output
    if summed not in split.labels or (activation == "none" and residual is None):
        local = last_layer(activation, split.addend(residual))
        return split.whole(local, shape, labels, summed, saved=saved, saves_output=relu)

    parts = split.whole(last_layer("none", None), shape, labels, summed, saved=saved)
    promotes = torch.is_autocast_enabled(split.mesh.device_type)
    if residual is not None and residual.tensor.dtype != parts.dtype and not promotes:
        raise RuntimeError(
            f"residual must have the output's dtype, {parts.dtype}, but got {residual.tensor.dtype}"
        )

    def after_sum(dim: int, label: Label) -> Label:
        if label != summed:
            return label
        return None if residual is None else sharded_label(*residual, dim)  # a reduce-scatter

    reduced = Split(split.mesh, tuple(after_sum(*pair) for pair in enumerate(split.labels)))
    local = STOCK[activation](reduced.local(parts, labels))
    if (addend := reduced.addend(residual)) is not None:
        local = local + addend
    return reduced.whole(local, shape, labels, saves_output=relu)


def layer(
    op: Op,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation,
    residual: Tensor | None,
    **options: Any,
) -> DTensor:
    operands = Operands(
        input, weight, bias, residual, options.get("weight_scale"), options.get("input_scale")
    )
    outputs: Labels = () if weight.dim() == 1 else ("N",)
    labels = (*_tokens(input), *outputs)
    x = operands.factor("input", input, (*_tokens(input), "K"))
    w = operands.factor("weight", weight, (*outputs, "K"))
    b = operands.addend("bias", bias, labels)
    r = operands.addend("residual", residual, labels)
    dims = range(operands.mesh.ndim)
    split = Split(operands.mesh, tuple(sharded_label(*w, d) or sharded_label(*x, d) for d in dims))

    shards = split.local(*x), split.local(*w), split.addend(b, "K")
    for name, operand, shard in [("weight_scale", w, shards[1]), ("input_scale", x, shards[0])]:
        if (part := operands.local_scale(name, options.get(name), operand, split)) is not None:
            # An empty shard has no block, and its rank alone would refuse one that spans all ranks.
            options[name] = part if shard.numel() else part.new_ones(1)

    def run(activation: Activation, residual: Tensor | None) -> Any:
        return op.function(*shards, activation, residual=residual, **options)

    saved = _saved(x, [w], casts_input=options.get("scaling") in BLOCK_SCALINGS)
    return _finish(operands, split, run, labels, "K", activation, r, saved)


def block(
    op: Op,
    input: Tensor,
    activation: Activation,
    residual: Tensor | None,
    recompute: bool,
    fp8: Any,
    **options: Any,
) -> Tensor:
    pairs = [(options.pop(layer.weight), options.pop(layer.bias)) for layer in op.layers]
    operands = Operands(input, residual, *(tensor for pair in pairs for tensor in pair))
    tokens = _tokens(input)
    x = operands.factor("input", input, (*tokens, "K"))
    weights: dict[str, Operand] = {}
    biases: dict[str, Operand | None] = {}
    for (weight_name, bias_name, labels), (weight, bias) in zip(op.layers, pairs, strict=True):
        weights[weight_name] = operands.factor(weight_name, weight, labels)
        biases[bias_name] = operands.addend(bias_name, bias, (*tokens, labels[0]))
    r = operands.addend("residual", residual, (*tokens, "N"))

    dims = range(operands.mesh.ndim)
    cuts = [{sharded_label(*weight, dim) for weight in weights.values()} - {None} for dim in dims]
    # Along a label that a layer lacks, the hidden layer would be a partial sum, or needed whole.
    fuses = all(cut <= set(layer.labels) & {"H"} for cut in cuts for layer in op.layers)
    if not fuses and fp8 in (None, *BLOCK_SCALINGS):  # the op itself refuses any other
        assert op.unfused is not None
        run_layer = linear if fp8 is None else partial(linear_fp8, scaling=fp8)
        return op.unfused(input, pairs, activation, residual, run_layer, **options)
    by_tokens = (sharded_label(x.tensor, (*tokens, None), dim) for dim in dims)
    chosen = ("H" if cut and fuses else label for cut, label in zip(cuts, by_tokens, strict=True))
    split = Split(operands.mesh, tuple(chosen))

    def run(_: Activation, residual: Tensor | None) -> Any:
        *hidden, last = biases
        shards = {name: split.local(*weight) for name, weight in weights.items()}
        addends = {name: split.addend(biases[name]) for name in hidden}
        addends |= {last: split.addend(biases[last], "H"), "residual": residual}
        common = {"activation": activation, "recompute": recompute, "fp8": fp8}
        return op.function(split.local(*x), **shards, **addends, **common, **options)

    saved = _saved(x, list(weights.values()), fp8 is not None)
    return _finish(operands, split, run, (*tokens, "N"), "H", "none", r, saved)


def refuse(op: Op, **arguments: Any) -> NoReturn:
    given = next(value for value in arguments.values() if isinstance(value, DTensor))
    raise NotImplementedError(
        f"{op.name} has no sharding rule, but got {describe(given)}: give it the local "
        "shards, or use linear"
    )
