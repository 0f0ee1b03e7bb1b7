"""What we know of transformers, timm, PEFT and Accelerate, without importing them up front."""

import gc
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress, islice
from typing import Any

import torch
from torch import nn

from ._torch_private import has_hooks

_HEAD_GETTERS = ("get_output_embeddings", "get_classifier")  # of transformers and of timm
_HEAD_NAMES = ("lm_head", "head", "classifier", "score")


def is_conv1d(kind: type) -> bool:
    """GPT-2's linear layer, which stores its weight transposed. `convert` keeps these names."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def conv1d() -> type[nn.Module]:
    from transformers.pytorch_utils import Conv1D

    return Conv1D


def _transformers_base() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def is_transformers_model(module: object) -> bool:
    return isinstance(module, _transformers_base() or ())


def trains_its_layers(kind: type) -> bool:
    """Whether its code is known to overwrite no input of a linear layer, as full training needs."""
    return kind.__module__.startswith(("transformers.", "timm."))


def live_transformers_models() -> list[nn.Module]:
    """All of them in this process. A module has no other way to find the model around it."""
    if _transformers_base() is None:
        return []
    kinds = [_transformers_base()]
    for kind in kinds:  # grows meanwhile
        kinds += kind.__subclasses__()
    objects = gc.get_objects()
    is_model = map(set(map(id, kinds)).__contains__, map(id, map(type, objects)))
    return [model for model in compress(objects, is_model) if "_modules" in vars(model)]


def features(layer: Any) -> tuple[int, int]:
    """K and N. The weight cannot tell them: it may be flattened, or computed when it is read."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    return layer.nx if hasattr(layer, "nx") else layer.weight.shape[0], layer.nf


def output_heads(model: nn.Module, layers: dict[str, nn.Module]) -> Iterator[nn.Module]:
    """The modules that give `model`'s logits. `layers` are its linear ones by name, in order."""
    for module in model.modules():
        for getter in _HEAD_GETTERS:
            if hasattr(type(module), getter):
                with suppress(NotImplementedError, AttributeError):  # models without a head
                    yield from getattr(module, getter)().modules()
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    tables = {id(table) for each in embeddings for table in each.parameters()}
    for name, layer in layers.items():
        is_named_so = name.replace(".base_layer", "").rpartition(".")[2] in _HEAD_NAMES
        if is_named_so or id(layer._parameters.get("weight")) in tables:
            yield layer
    for last in list(layers.values())[-1:]:
        if any(features(last)[1] == embedding.num_embeddings for embedding in embeddings):
            yield last


def spared_heads(
    model: nn.Module, layers: dict[str, nn.Module], accepted: set[nn.Module] | None
) -> set[nn.Module]:
    """The heads to keep out of FP8, given the layers that a filter accepts, if there is one."""
    heads = set(output_heads(model, layers))
    # A filter that is about other layers lets the head through without meaning to.
    is_meant = accepted is not None and (len(accepted) == len(layers) or accepted <= heads)
    return set() if is_meant else heads


def unwrapped(module: nn.Module) -> nn.Module:
    """The layer inside PEFT's wrappers, which takes their place again when they are unloaded."""
    inner = dict(module.named_children()).get("base_layer")  # a ScriptModule's are in no dict
    return module if inner is None else unwrapped(inner)


def is_peft_model(module: object) -> bool:
    return isinstance(module, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))


def is_lora_linear(kind: type) -> bool:
    """PEFT's LoRA layer around an `nn.Linear` or a `Conv1D`. `convert` keeps these names."""
    return kind.__name__ == "Linear" and kind.__module__ == "peft.tuners.lora.layer"


def adapter_modules(parent: nn.Module) -> Iterator[nn.Module]:
    """The modules that hold the matrices of PEFT's adapters, if `parent` is such a wrapper."""
    for name, child in parent.named_children():
        if name in getattr(parent, "adapter_layer_names", ()):
            yield from child.modules()


def active_matrices(layer: Any) -> list[nn.Module]:
    """The modules that hold the matrices of the active adapters of a LoRA layer."""
    tables = layer.lora_A, layer.lora_B
    return [table[name] for table in tables for name in layer.active_adapters if name in table]


def is_copying_to_train() -> bool:
    """Whether PEFT is making its copy of one of the `modules_to_save`.

    When it loads an adapter for inference it gives no other sign, though the copy is to take
    trained values.
    """
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "update")
    return any(type(f.f_locals.get("self")).__name__ == "ModulesToSaveWrapper" for f in frames)


def is_placing_adapter() -> bool:
    """Whether PEFT reads a parameter only to give a new adapter its device and its dtype."""
    frames = islice(traceback.walk_stack(inspect.currentframe()), 5)
    names = (frame.f_code.co_name for frame, _ in frames)
    return "_move_adapter_to_device_of_base_layer" in names


def accelerate_hook(module: nn.Module) -> Any:
    """The hook that Accelerate's dispatch runs around `module`'s forward, or `None`."""
    return vars(module).get("_hf_hook")


def chained_hooks(module: nn.Module) -> Any:
    hook = accelerate_hook(module)
    return () if hook is None else getattr(hook, "hooks", (hook,))


def is_offloaded(module: nn.Module) -> bool:
    """Whether Accelerate loads `module`'s weights anew for each call."""
    return any(getattr(hook, "offload", False) for hook in chained_hooks(module))


def _is_only_placed(module: nn.Module) -> bool:
    """Whether Accelerate does no more for `module` than choose the device of its input."""
    hook = accelerate_hook(module)
    if hook is None:
        return True
    kind = type(hook)
    aligns = kind.__name__ == "AlignDevicesHook" and kind.__module__ == "accelerate.hooks"
    return aligns and not (hook.offload or hook.no_grad)


def moves_input(module: nn.Module, device: torch.device) -> bool:
    """Whether Accelerate would move an input of `module` that lies on `device`."""
    for hook in chained_hooks(module):
        target = getattr(hook, "execution_device", None)
        if target is not None:
            target = torch.device(target)
            if target.type == "cuda" and target.index is None:
                target = torch.device("cuda", torch.cuda.current_device())
            if target != device:
                return True
    return False


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether the instance's `forward` is more than its class's inside Accelerate's wrapper.

    Removing a hook leaves the bound method itself on the instance.
    """
    forward = vars(module).get("forward")
    if forward is None:
        return False
    if getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks":
        forward = vars(module).get("_old_forward")
    is_bound = getattr(forward, "__self__", None) is module
    return not (is_bound and getattr(forward, "__func__", None) is type(module).forward)


def is_hooked(module: nn.Module) -> bool:
    """Whether a call does more than run the class's `forward` on Accelerate's choice of device."""
    return has_hooks(module) or has_foreign_forward(module) or not _is_only_placed(module)
