"""The methods of a transformers model that must know of its frozen layers.

The model gets them through a subclass. On the instance they would make a reference cycle, and keep
the weights alive after `del model`.
"""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

from torch import nn

from .._classes import Method, Override, override_of, replace_class, subclass
from .._libraries import is_transformers_model, live_transformers_models, output_heads
from ..quantized import QuantizedLinear
from ..quantized.experts import frozen_stacks
from ..quantized.layer import was_conv1d
from .description import frozen_layers, has_frozen, quantization_config, with_real_conv1d
from .files import INDEX, SINGLE
from .formats import CONFIG_KEYS
from .names import is_rearranged_when_saved
from .stack_files import stored_stacks


def _configs(model: Any) -> Iterator[Any]:
    yield model.config
    if (text := getattr(model.config, "text_config", None)) is not None:
        yield text


def strip_config(model: Any, undo: ExitStack) -> None:
    """The layers say how a model is quantised, so its config must not say it too."""
    for config in _configs(model):
        for key in CONFIG_KEYS:
            if key in vars(config):
                undo.callback(vars(config).__setitem__, key, vars(config).pop(key))


def _warn_if_stock_cannot_load(model: Any) -> None:
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    for kind in sorted({type(module).__name__ for module in model.modules()}):
        patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(kind)
        if patch and "compressed-tensors" in patch["quantization_methods"]:
            warnings.warn(
                f"in an FP8 folder, transformers expects the weights of {kind} under other names, "
                "so only torch_ltmatmul.from_pretrained can load this one",
                stacklevel=3,
            )


def _make_save_pretrained(stock: type[nn.Module], name: str) -> Method:
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        save, frozen = getattr(stock, name), frozen_layers(self)
        if not has_frozen(self) and getattr(self, "hf_quantizer", None) is not None:
            return save(self, *args, **kwargs)
        call = inspect.signature(save).bind(self, *args, **kwargs)
        options = call.arguments
        experts: dict[str, Any] = {}
        if not getattr(self, "_hf_peft_config_loaded", False):  # which saves the adapter alone
            _warn_if_stock_cannot_load(self)
            if any(map(was_conv1d, frozen.values())):
                state = options.get("state_dict") or self.state_dict()
                options["state_dict"] = with_real_conv1d(self, state)
            if is_rearranged_when_saved(self, [f"{path}.weight" for path in frozen]):
                options["save_original_format"] = False
            if frozen_stacks(self):
                state = options.get("state_dict") or self.state_dict()
                in_original_format = options.get("save_original_format", True)
                options["state_dict"], experts = stored_stacks(self, state, in_original_format)
        single = Path(options["save_directory"], SINGLE)
        index = single.with_name(INDEX)
        written = index.exists() and index.stat().st_mtime_ns
        with ExitStack() as restore:
            strip_config(self, restore)
            if has_frozen(self):
                restore.callback(vars(self.config).pop, CONFIG_KEYS[0], None)
                vars(self.config)[CONFIG_KEYS[0]] = quantization_config(self, experts)
            result = save(*call.args, **call.kwargs)
        if index.exists() and index.stat().st_mtime_ns != written:
            single.unlink(missing_ok=True)  # an old one would win over the new shards
        return result

    return wraps(getattr(stock, name))(save_pretrained)


def _make_resize(stock: type[nn.Module], name: str) -> Method:
    def resize(self: Any, *args: Any, **kwargs: Any) -> Any:
        head, sizes = self.get_output_embeddings(), (*args[:2], *kwargs.values())
        if isinstance(head, QuantizedLinear) and any(type(size) is int for size in sizes):
            head.weight.requires_grad_()  # which thaws it: new rows are there to be trained
        return getattr(stock, name)(self, *args, **kwargs)

    return wraps(getattr(stock, name))(resize)


def _own_classes(model: nn.Module) -> dict[str, type]:
    """Those that `give_methods` has added, by their method's name."""
    overrides = ((kind, override_of(kind)) for kind in type(model).__mro__)
    return {each.name: kind for kind, each in overrides if each and each.lasting}


def _models_around(model: nn.Module, is_whole: bool = False) -> list[Any]:
    """The transformers models in `model`, and those that it is a part of."""
    outer = (each for each in ([] if is_whole else live_transformers_models()) if each is not model)
    around = [each for each in outer if any(module is model for module in each.modules())]
    return [*filter(is_transformers_model, model.modules()), *around]


def give_methods(model: nn.Module, undo: ExitStack, *, is_whole: bool = False) -> None:
    """Makes `save_pretrained` write the `quantization_config` that is true at that moment.

    `is_whole` says that no model lies around this one, which saves a tenth of a second's search.
    """
    for each in _models_around(model, is_whole):
        makers = {"save_pretrained": _make_save_pretrained} if has_frozen(each) else {}
        if any(isinstance(head, QuantizedLinear) for head in output_heads(each, {})):
            makers["resize_token_embeddings"] = _make_resize
        undo.callback(object.__setattr__, each, "__class__", type(each))
        for name in sorted(makers.keys() - _own_classes(each).keys()):
            each.__class__ = subclass(Override(type(each), name, makers[name], lasting=True))


def take_methods(model: nn.Module, undo: ExitStack) -> None:
    """Undoes `give_methods` wherever no frozen layer is left."""
    for each in _models_around(model):
        if _own_classes(each) and not has_frozen(each):
            undo.callback(object.__setattr__, each, "__class__", type(each))
            for kind in _own_classes(each).values():  # from the top down
                replace_class(each, kind, kind.__bases__[0])
            strip_config(each, undo)
