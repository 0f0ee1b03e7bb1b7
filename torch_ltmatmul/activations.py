"""The activations' names, and their counterparts in PyTorch."""

from collections.abc import Callable

from torch import Tensor, nn

from ._activation_table import FORMULAS
from ._activation_table import Activation as Activation
from ._matching.formulas import name_of

STOCK: dict[str, Callable[[Tensor], Tensor]] = {name: row[0] for name, row in FORMULAS.items()}


def checked_name(activation: Activation) -> Activation:
    """Returns `activation`, or raises if it is not one of the names."""
    if not isinstance(activation, str) or activation not in FORMULAS:
        raise ValueError(f"activation must be one of {', '.join(STOCK)}, but got {activation!r}")
    return activation


def activation_name(fn: object) -> Activation | None:
    """Our name for the activation that `fn` computes, or `None` if that is another or in doubt.

    Args:
        fn: a function, `functools.partial` or module of one tensor, from any library. It is traced
            on stand-ins, as in `convert`, and its hooks are not looked at.

    Example:
        >>> lt.activation_name(nn.GELU("tanh"))
        'gelu_tanh'
        >>> lt.activation_name(lambda x: x * torch.sigmoid(x))
        'silu'
        >>> print(lt.activation_name(nn.ReLU6()))
        None
    """
    return "none" if type(fn) is nn.Identity else name_of(fn)
