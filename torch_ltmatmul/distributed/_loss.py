"""The losses on `DTensor`s. Each rank takes whole rows of logits, for its share of the tokens.

A mesh dimension that splits the vocabulary splits the tokens instead: a head's weight is gathered,
and given logits are exchanged.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from .._ops import Op
from ..functional._loss import Reduction, checked_reduction
from ._operands import Operand, Operands
from ._shards import Label, Labels, Split, from_plain, sharded_label


def _split(operands: Operands, tokens: Labels, factors: list[Operand]) -> Split:
    def label(dim: int) -> Label:
        cuts = [cut for factor in factors if (cut := sharded_label(*factor, dim)) is not None]
        if not cuts or not tokens:
            return None
        longest = max(tokens, key=lambda token: operands.shape((token,))[0])
        return next((cut for cut in cuts if cut in tokens), longest)

    return Split(operands.mesh, tuple(map(label, range(operands.mesh.ndim))))


def _gathered(split: Split, parameter: Operand) -> Tensor:
    """Through `redistribute`, whose backward leaves the gradient placed as the parameter is."""
    tensor, labels = parameter
    if any(not placement.is_replicate() for placement in tensor.placements):
        tensor = tensor.redistribute(placements=[Replicate()] * split.mesh.ndim)
    return split.local(tensor, labels)


def _reduced(
    run: Callable[[Reduction], Tensor],
    split: Split,
    target: Operand,
    reduction: Reduction,
    ignore_index: int,
    saved: list[Tensor],
) -> Tensor:
    if checked_reduction(reduction) == "none":
        return split.whole(run("none"), target.tensor.shape, target.labels, saved=saved)
    summed = Split(split.mesh, tuple(label and "tokens" for label in split.labels))
    everywhere = Split(split.mesh, (None,) * split.mesh.ndim)

    def total(local: Tensor) -> Tensor:
        return everywhere.local(summed.whole(local, (), (), "tokens", saved=saved), ())

    loss = total(run("sum"))
    if reduction == "mean":
        count = total((split.local(*target) != ignore_index).sum())
        loss = loss / count.clamp(min=1) + 0 / count  # of no tokens, NaN with gradients of zero
    return everywhere.whole(loss, (), ())


def loss(op: Op, target: Tensor, reduction: Reduction, **arguments: Any) -> Tensor:
    """The rule of both losses. A plain target stands for the whole one."""
    first, last = ("input", "K") if op.layers else ("logits", "V")
    rows = arguments.pop(first)
    given = {name: arguments.pop(name, None) for name in ("weight", "bias")}
    operands = Operands(rows, target, *given.values())
    tokens = tuple(f"dimension {dim}" for dim in range(rows.dim() - 1))
    x = operands.factor(first, rows, (*tokens, last))
    if not isinstance(target, DTensor):
        target = from_plain(target, operands.mesh)
    t = operands.factor("target", target, tokens)
    parameters = {
        name: operands.factor(name, tensor, ("V", "K") if name == "weight" else ("V",))
        for name, tensor in given.items()
        if tensor is not None
    }
    factors = [x, t, *parameters.values()]
    split = _split(operands, tokens, factors)

    def run(local_reduction: Reduction) -> Any:
        shards = {name: _gathered(split, parameter) for name, parameter in parameters.items()}
        shards |= {first: split.local(*x), "target": split.local(*t)}
        return op.function(**shards, reduction=local_reduction, **arguments)

    saved: list[Tensor] = [factor.tensor for factor in factors]
    return _reduced(run, split, t, reduction, arguments["ignore_index"], saved)
