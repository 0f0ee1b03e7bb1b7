"""Layers whose weights Accelerate keeps elsewhere, and fetches for each call."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._libraries import chained_hooks
from .._unscaled import guard, plain


class _Place(NamedTuple):
    hook: Any
    prefix: str  # of the layer's tensors in the hook's weights_map


def _places(model: nn.Module) -> Iterator[tuple[nn.Module, _Place]]:
    for module in model.modules():
        for hook in chained_hooks(module):
            if getattr(hook, "offload", False):
                for path, inner in (
                    module.named_modules() if hook.place_submodules else [("", module)]
                ):
                    yield inner, _Place(hook, path and f"{path}.")


class Offloads(dict[nn.Module, _Place]):
    """The offloaded modules of a model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(_places(model))

    def stored(self, layer: nn.Module, key: str = "weight") -> Tensor:
        """One of `layer`'s tensors with its values, wherever they are."""
        tensor = getattr(layer, key)
        if layer in self and tensor.is_meta:
            hook, prefix = self[layer]
            tensor = hook.weights_map[prefix + key]
        return plain(tensor).detach()

    def weight(self, layer: nn.Module, key: str = "weight") -> Tensor:
        """The weight, in the dtype that the layer gets it in."""
        return self.stored(layer, key).to(layer.get_parameter(key).dtype)

    def put_away(self, layer: nn.Module, undo: ExitStack, weight: str = "weight") -> None:
        """Hands a layer's new weight and scales to its hook, which then keeps them in RAM."""
        if layer not in self:
            return
        hook, prefix = self[layer]
        store, prefix = hook.weights_map, getattr(hook.weights_map, "prefix", "") + prefix
        store = getattr(store, "dataset", store)
        entries = store.state_dict if hasattr(store, "all_keys") else store
        for key in (weight, f"{weight}_scale", "input_scale"):
            tensor = layer._parameters.get(key, layer._buffers.get(key))
            if tensor is None or tensor.is_meta:  # a file holds these values already
                continue
            name = prefix + key
            if name in entries:
                undo.callback(entries.__setitem__, name, entries[name])
            else:
                undo.callback(entries.pop, name, None)
            entries[name] = plain(tensor).detach().cpu()
            if key == weight:
                layer._parameters[key] = nn.Parameter(
                    tensor.new_empty(tensor.shape, device="meta"), requires_grad=False
                )
            else:
                layer._buffers[key] = tensor.to(hook.execution_device)
        if f"{weight}_scale" in layer._buffers:
            guard(layer._parameters[weight], layer, weight)
