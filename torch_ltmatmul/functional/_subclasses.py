"""Which tensor subclasses our ops take."""

from torch import Tensor, nn

from .._torch_private import FakeTensor, FunctionalTensor
from .._unscaled import Unscaled

PLAIN = (nn.Parameter, Tensor, type(None), FakeTensor, FunctionalTensor)
_FOR_FP8 = (*PLAIN, Unscaled)
_DISTRIBUTED = ("DTensor", "AsyncCollectiveTensor")


def has_subclass(*operands: Tensor | None) -> bool:
    for operand in operands:  # noqa: SIM110 - a generator would double the time of this check
        if type(operand) not in PLAIN and isinstance(operand, Tensor):
            return True
    return False


def _is_foreign(operand: Tensor | None) -> bool:
    """Most subclasses, such as quantised tensors, know `F.linear` but not our ops.

    `DTensor` has our sharding rules, and a collective's pending result passes any op on. They go by
    name because their modules are slow to import, and absent from some builds.
    """
    kind = type(operand)
    if kind in PLAIN or not isinstance(operand, Tensor):
        return False
    return not (kind.__name__ in _DISTRIBUTED and kind.__module__.startswith("torch.distributed."))


def has_foreign(*operands: Tensor | None) -> bool:
    for operand in operands:  # noqa: SIM110 - as above
        if type(operand) not in PLAIN and _is_foreign(operand):
            return True
    return False


def refuse_foreign(
    *operands: Tensor | None, rule: str = "FP8 layers take plain tensors and DTensors"
) -> None:
    for operand in operands:
        if type(operand) not in _FOR_FP8 and operand is not None and _is_foreign(operand):
            raise TypeError(
                f"{rule}, but got the subclass "
                f"{type(operand).__name__} of shape {list(operand.shape)}"
            )


def refuse_dtensor(name: str, *operands: Tensor) -> None:
    for operand in operands:
        if type(operand).__name__ == "DTensor":
            raise TypeError(
                f"{name} has no sharding rule, but got a DTensor of shape {list(operand.shape)}: "
                "call it before the tensor is distributed, or on the local shard"
            )
    refuse_foreign(*operands)
