"""Logits that have not been computed, and need not be if they only reach the loss."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._torch_private import is_in_autograd_function

Step = tuple[Callable[..., Tensor], tuple[Any, ...]]


def _is_factor(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < math.inf


def computed(value: Any) -> Any:
    """`value` with real logits for any that are pending in it."""
    if type(value) in (tuple, list):
        return type(value)([computed(each) for each in value])
    return value.compute() if isinstance(value, Pending) else value


def _refuse_autograd_function() -> None:
    """It has taken the pending logits for a constant, and would give them no gradient."""
    if is_in_autograd_function():
        raise RuntimeError(
            "this model passes its logits to an autograd function, which needs them computed: "
            "convert it with logits=True"
        )


class Pending:
    """Stands for `head(input)` after `steps`, and notes a scale and a soft cap on the way.

    Its value is `scale * head(input)`, or with a `cap`, `cap * tanh(scale * head(input))`.
    Whatever else is asked of it, it computes the logits and lets them answer.
    """

    def __init__(
        self,
        head: nn.Module,
        input: Tensor,
        modes: tuple[bool, bool],
        steps: tuple[Step, ...] = (),
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        self.head, self.input, self.modes = head, input, modes
        self.steps, self.scale, self.cap = steps, scale, cap
        self.logits: Tensor | None = None

    @staticmethod
    def modes_for(input: Tensor) -> tuple[bool, bool]:
        return torch.is_grad_enabled(), torch.is_autocast_enabled(input.device.type)

    def compute(self) -> Tensor:
        """The model may have changed the modes since it called its head."""
        grad, autocast = self.modes
        if grad and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
            _refuse_autograd_function()
        if self.logits is None:
            device = self.input.device.type
            with torch.set_grad_enabled(grad), torch.autocast(device, enabled=autocast):
                logits = self.head(self.input)
                for function, args in self.steps:
                    logits = function(logits, *args)
            self.logits = logits
        return self.logits

    def is_fusible(self) -> bool:
        return self.logits is None and self.modes == self.modes_for(self.input)

    def _then(self, step: Step, factor: float = 1.0, is_tanh: bool = False) -> Any:
        if not self.is_fusible() or (is_tanh and self.cap is not None):
            return step[0](self.compute(), *step[1])
        if self.cap is None:
            scale, cap = self.scale * factor, 1.0 if is_tanh else None
        else:
            scale, cap = self.scale, self.cap * factor
        return Pending(self.head, self.input, self.modes, (*self.steps, step), scale, cap)

    def __mul__(self, other: Any) -> Any:
        if _is_factor(other):
            return self._then((operator.mul, (other,)), other)
        return self.compute() * computed(other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        if _is_factor(other):
            return self._then((operator.truediv, (other,)), 1 / other)
        return self.compute() / computed(other)

    def tanh(self) -> Any:
        return self._then((torch.tanh, ()), is_tanh=True)

    def contiguous(self, **kwargs: Any) -> Any:
        return self.compute().contiguous(**kwargs) if kwargs else self

    def float(self) -> Any:
        return self._then((Tensor.float, ()))

    @property
    def device(self) -> torch.device:
        return self.input.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.input.shape[:-1], self.head._parameters["weight"].shape[0]))  # type: ignore[union-attr]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.compute(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        named = {key: computed(value) for key, value in (kwargs or {}).items()}
        return function(*computed(args), **named)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.compute(), name)(*computed(args))


for _name in (
    *("add", "radd", "sub", "rsub", "rtruediv", "pow", "rpow", "neg", "abs", "matmul", "rmatmul"),
    *("lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem", "len", "iter"),
):
    setattr(Pending, f"__{_name}__", _forwarded(f"__{_name}__"))
