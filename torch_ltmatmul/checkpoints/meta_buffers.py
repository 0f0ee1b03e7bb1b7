"""Recomputes the non-persistent buffers of a model built on the meta device: no file has them."""

import copy
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn


def _initialisers(model: nn.Module, name: str) -> Iterator[Callable[[nn.Module], object]]:
    """What may fill the named module: its own method, then those of transformers' models."""
    if reset := getattr(type(model.get_submodule(name)), "reset_parameters", None):
        yield reset
    parts = name.split(".")
    for depth in range(len(parts), -1, -1):
        if initialise := getattr(
            model.get_submodule(".".join(parts[:depth])), "_init_weights", None
        ):
            yield initialise


@torch.no_grad()
def _initialised(
    module: nn.Module, key: str, initialise: Callable[[nn.Module], object], fill: int
) -> Tensor:
    """The buffer after `initialise` has run on a copy of `module` whose other tensors are meta."""
    stand_ins: dict[int, object] = {
        id(tensor): nn.Parameter(tensor.detach().to("meta"), requires_grad=False)
        for tensor in module.parameters()
    }
    stand_ins |= {id(tensor): tensor.detach().to("meta") for tensor in module.buffers()}
    buffer = module.get_buffer(key)
    stand_ins[id(buffer)] = torch.full_like(buffer, fill, device="cpu")
    twin = copy.deepcopy(module, stand_ins)
    initialise(twin)
    return twin.get_buffer(key)


def recomputed(model: nn.Module, name: str) -> Tensor:
    """The value that `model`'s own initialisation gives to the buffer `name`."""
    owner, _, key = name.rpartition(".")
    module = model.get_submodule(owner)
    for initialise in _initialisers(model, owner):
        # If two different fillings end the same, every element was written.
        first, second = (_initialised(module, key, initialise, fill) for fill in (0, 1))
        if not first.is_meta and torch.equal(first, second):
            return first
    raise ValueError(
        f"the buffer {name} is on the meta device, checkpoints do not store it, and "
        f"{type(module).__name__} has no reset_parameters that fills it: give it a value first"
    )
