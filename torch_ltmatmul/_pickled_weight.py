"""PyTorch 2.11 cannot read an FP8 tensor back from `pickle.dumps`, so weights travel as bytes."""

import copy
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn


class PickledWeight:
    """Stands for an FP8 parameter in a module's pickled state."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def __getstate__(self) -> tuple[Tensor, torch.dtype]:
        return self.weight.data.view(torch.uint8), self.weight.dtype

    def __setstate__(self, state: tuple[Tensor, torch.dtype]) -> None:
        data, dtype = state
        self.weight = nn.Parameter(data.view(dtype), requires_grad=False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PickledWeight":
        return PickledWeight(copy.deepcopy(self.weight, memo))


_in_use: WeakValueDictionary[int, PickledWeight] = WeakValueDictionary()


def pickled(weight: Tensor) -> PickledWeight:
    """The same stand-in for as long as a pickler holds it, so that tied weights stay tied."""
    return _in_use.setdefault(id(weight), PickledWeight(weight))
