"""Loads a published FP8 checkpoint into a model: match, then read, and only then change it."""

import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._changes import Model, all_or_nothing, check_model
from .._libraries import is_transformers_model
from .._progress import with_progress
from .._stacked import Stack
from .._unscaled import WEIGHT_DTYPE
from ..functional import dequantize
from ..quantized import QuantizedLinear
from ..quantized.experts import thaw_stack, warn_of_wide_state
from ..quantized.offload import Offloads
from ..quantized.readers import read_layers
from ..quantized.selection import as_rows, freeze_layers
from ..quantized.stack_selection import freeze_stacks
from ..quantized.stacks import stored_stack
from ..quantized.weights import FrozenWeight, Scales, narrowed
from .files import find_files, open_files, read_json
from .formats import read_schemes
from .matching import Match, Matcher, Slot, check_values, slots_of
from .meta_buffers import recomputed
from .methods import give_methods
from .names import Names

_CPU = torch.device("cpu")


def _destination(tensor: Tensor, device: torch.device | None) -> torch.device:
    return device or (_CPU if tensor.is_meta else tensor.device)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _value(match: Match, device: torch.device | None) -> Tensor:
    slot, source, scales = match
    device = _destination(slot.tensor, device)
    stack = slot.stack
    if stack is not None and scales is not None:
        dtype = torch.float32 if match.is_widened else WEIGHT_DTYPE
        value = stored_stack(stack, source.read(device, dtype), scales.weight_scale)
    elif stack is not None and stack.is_frozen:
        value = source.read(device, stack.module.compute_dtype)
    elif scales is not None and match.is_widened:
        value = narrowed(source.read(device, torch.float32).t(), scales.weight_scale)
    else:
        value = source.read(device, slot.tensor.dtype if scales is None else WEIGHT_DTYPE)
    if not isinstance(slot.tensor, nn.Parameter):
        return value
    check_values(source.name, value)
    return nn.Parameter(value, scales is None and slot.tensor.requires_grad)


def _read(matches: list[Match], names: Names, device: torch.device | None) -> list[Tensor]:
    """The new tensor of each match. Tied ones get the same object, unless only one is FP8."""
    first: dict[tuple[int, bool], tuple[str, Tensor]] = {}
    tensors = {match.slot.name: match.slot.tensor for match in matches}
    sources = {match.slot.name: match.source for match in matches}
    values = []
    for match in with_progress(matches, "loading"):
        slot, source, scales = match
        # Accelerate's init_empty_weights leaves a model without the ties that it declares.
        tied = [name for name in names.tied_to(slot.name) if sources.get(name) is source]
        tie = id(tensors[min(tied)] if tied else slot.tensor), scales is None
        if tie not in first or first[tie][0] != source.name:
            value = _value(match, device)
            name, earlier = first.setdefault(tie, (source.name, value))
            if earlier is not value and not torch.equal(_bytes(earlier), _bytes(value)):
                raise ValueError(f"the model ties {name} to {source.name}, but their values differ")
        values.append(first[tie][1])
    return values


def frozen_weight(weight: Tensor, scales: Scales) -> FrozenWeight:
    """With the scales on the weight's device. An offloaded layer's move when it is put away."""
    assert isinstance(weight, nn.Parameter)
    device = _destination(weight, None)
    input_scale = None if scales.input_scale is None else scales.input_scale.to(device)
    weight_scale = scales.weight_scale.to(device)
    return FrozenWeight(weight, scales._replace(weight_scale=weight_scale, input_scale=input_scale))


def real_weight(layer: nn.Module, data: Tensor, scales: Scales, dtype: torch.dtype) -> Tensor:
    """What a layer gets in place of FP8 values if other code reads its weight."""
    real = dequantize(data, scales.weight_scale.to(data.device), dtype)
    return as_rows(layer, real).contiguous()


def _assign(slot: Slot, value: Tensor, keeps_object: bool, undo: ExitStack) -> None:
    if slot.stack is not None and slot.stack.is_frozen and isinstance(value, nn.Parameter):
        warn_of_wide_state()
        thaw_stack(slot.stack, value)
    elif keeps_object:
        undo.callback(setattr, slot.tensor, "data", slot.tensor.data)
        slot.tensor.data = value.data  # an optimizer may already hold this Parameter
    else:
        setattr(slot.module, slot.key, value)


def _generation_config(model: Any, folder: Path) -> Any:
    if not (is_transformers_model(model) and model.can_generate()):
        return None
    settings = read_json(folder / "generation_config.json")
    return type(model.generation_config).from_dict(settings) if settings else None


def load_fp8_checkpoint(
    model: Model,
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    ignore: Callable[[str], bool] | None = None,
) -> Model:
    """Loads a safetensors checkpoint into `model` in place, and returns it.

    Each layer whose stored weight is FP8 becomes a `QuantizedLinear`, with the scaling that
    `config.json` gives, or else the scales' shapes. If other code reads its weight, it gets the
    real values instead. FP8 experts are frozen too. Other tensors take the dtype that they have in
    the model. If the model is on the meta device, it never exists in 16 bits. An error or an
    interrupt leaves the model as it was.

    Args:
        model: Its tensors have the checkpoint's names, or those that transformers loads them under.
        path: A folder, single or sharded, or one `.safetensors` file.
        device: Where the whole model goes. By default tensors stay where they are, and meta
            tensors go to the CPU.
        ignore: True for the names of stored tensors to pass over.

    Raises:
        FileNotFoundError: A file is missing.
        ValueError: A file is broken, or a tensor is missing, unused, misshapen or holds a NaN.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     lt.save_fp8_checkpoint(lt.quantize_weights(nn.Linear(32, 8), "block"), folder)
        ...     lt.load_fp8_checkpoint(nn.Linear(32, 8, device="meta"), folder).scaling
        'block'
    """
    check_model(model)
    if Offloads(model):
        raise ValueError(
            "Accelerate has offloaded this model, and would go on using its old weights: load "
            "before dispatching, or use torch_ltmatmul.from_pretrained with a device_map"
        )
    path, target = Path(path), None if device is None else torch.device(device)
    folder = path if path.is_dir() else path.parent
    if not (files := find_files(path)):
        raise FileNotFoundError(f"{path} holds no .safetensors file")
    updates: list[tuple[Slot, Tensor]] = []
    layers: dict[nn.Module, FrozenWeight] = {}
    stacks: dict[Stack, FrozenWeight] = {}
    with open_files(files) as stored:
        schemes, generation = read_schemes(folder), _generation_config(model, folder)
        names = Names(model, {k: v for k, v in stored.items() if not (ignore and ignore(k))})
        matches = Matcher(model, names, schemes).match_all()
        for slot in slots_of(model):
            if not slot.is_stored:
                value = recomputed(model, slot.name) if slot.tensor.is_meta else slot.tensor
                updates.append((slot, value.to(_destination(slot.tensor, target))))
        read = {layer for layer in read_layers(model) if not isinstance(layer, QuantizedLinear)}
        for (slot, _, scales), value in zip(matches, _read(matches, names, target), strict=True):
            if scales is None:
                updates.append((slot, value))
            elif slot.stack is not None:
                stacks[slot.stack] = frozen_weight(value, scales)
            elif slot.module in read:
                real = real_weight(slot.module, value, scales, slot.tensor.dtype)
                updates.append((slot, nn.Parameter(real, slot.tensor.requires_grad)))
            else:
                layers[slot.module] = frozen_weight(value, scales)
    if not any(match.scales for match in matches):
        warnings.warn(f"{path} holds no FP8 weight, so no layer was frozen", stacklevel=2)
    with all_or_nothing(model) as undo:
        owners: dict[int, Tensor] = {}  # a parameter's object goes to the first value meant for it
        for slot, value in updates:
            is_filled = isinstance(slot.tensor, nn.Parameter) and not slot.tensor.is_meta
            keeps = is_filled and owners.setdefault(id(slot.tensor), value) is value
            _assign(slot, value, keeps, undo)
        freeze_layers(model, layers, undo)
        freeze_stacks(model, stacks, undo)
        if generation is not None:
            model.generation_config = generation
        give_methods(model, undo)
    return model
