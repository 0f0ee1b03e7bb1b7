"""What a node does, under one name for all its spellings."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

# By the name of the Tensor method that does the same.
_SPELLINGS: dict[str, tuple[object, ...]] = {
    "add": (operator.add, torch.add),
    "add_": (operator.iadd,),
    "mul": (operator.mul, torch.mul),
    "mul_": (operator.imul,),
    "div": (operator.truediv, torch.div),
    "div_": (operator.itruediv,),
    "pow": (operator.pow, torch.pow),
    "square": (torch.square,),
    "erf": (torch.erf, torch.special.erf),
    "tanh": (torch.tanh, F.tanh),
    "sigmoid": (torch.sigmoid, F.sigmoid),
    "relu": (torch.relu, F.relu, Tensor.relu),
    "relu_": (torch.relu_,),
    "gelu": (F.gelu,),
    "silu": (F.silu,),
}
POINTWISE = frozenset(name.removesuffix("_") for name in _SPELLINGS)
_SPELLINGS |= {
    "chunk": (torch.chunk,),
    "split": (torch.split,),
    "tensor_split": (torch.tensor_split,),
    "getitem": (operator.getitem,),
    "floordiv": (operator.floordiv,),
}
_NAMES = {id(function): name for name, functions in _SPELLINGS.items() for function in functions}


def is_known(function: object) -> bool:
    """Whether `function` can be part of a block."""
    return id(function) in _NAMES


def operation(node: fx.Node) -> str | None:
    """A name that a node's spellings share, such as `mul`. In-place forms end in `_`."""
    return str(node.target) if node.op == "call_method" else _NAMES.get(id(node.target))


def only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def arguments(node: fx.Node, *names: str) -> list[Any]:
    """The arguments in the order of `names`, however they were passed; `None`s if it has others."""
    if len(node.args) > len(names) or not node.kwargs.keys() <= set(names):
        return [None] * len(names)
    return [*node.args, *(node.kwargs.get(name) for name in names[len(node.args) :])]
