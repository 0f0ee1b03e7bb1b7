"""Loads a published FP8 checkpoint into a model: match, then read, and only then change it."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from .._torch_private import is_in_state_dict
from ..freezing import Model, freeze, plain_weight
from ..functional import Scaling
from ..quantized import WEIGHT_DTYPE, FrozenWeight, QuantizedLinear, scale_shape
from .files import StoredTensor, open_checkpoint
from .formats import Scheme, Schemes, read_schemes
from .meta_buffers import recomputed

_CPU = torch.device("cpu")
_SCALE_DTYPES = ("F64", "F32", "F16", "BF16", "F8_E8M0")
_NAMES_SHOWN = 5


class _Slot(NamedTuple):
    """A parameter or buffer of the model, under one of its names."""

    name: str
    module: nn.Module
    key: str
    tensor: Tensor

    @property
    def is_stored(self) -> bool:
        return is_in_state_dict(self.module, self.key)


class _Scales(NamedTuple):
    weight: Tensor
    input: Tensor | None
    scaling: str
    input_limit: float | None


class _Match(NamedTuple):
    """Where a slot's value is, with the scales if that is an FP8 weight."""

    slot: _Slot
    source: StoredTensor
    scales: _Scales | None


def _slots(model: nn.Module) -> list[_Slot]:
    return [
        _Slot(f"{prefix}.{key}".removeprefix("."), module, key, tensor)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for key, tensor in [*module._parameters.items(), *module._buffers.items()]
        if tensor is not None
        and not (isinstance(module, QuantizedLinear) and key in ("weight_scale", "input_scale"))
    ]


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - _NAMES_SHOWN} more" if len(ordered) > _NAMES_SHOWN else ""
    return ", ".join(ordered[:_NAMES_SHOWN]) + more


def _read_scale(scale: StoredTensor) -> Tensor:
    if scale.dtype not in _SCALE_DTYPES:
        raise ValueError(f"{scale.name} must hold floating-point values, but is {scale.dtype}")
    values = scale.read(_CPU, torch.float32)
    if not values.isfinite().all():
        raise ValueError(f"{scale.name} must be finite, but holds {values[~values.isfinite()][0]}")
    return values


def _weight_scale(scale: StoredTensor, weight: StoredTensor, scheme: Scheme) -> tuple[Tensor, str]:
    """The scale in the shape that `linear_fp8` takes, and its granularity."""
    granularities = [scheme.granularity] if scheme.granularity else ["tensor", "row", "block"]
    shapes = {granularity: scale_shape(granularity, *weight.shape) for granularity in granularities}
    for granularity, shape in shapes.items():
        squeezed = {"tensor": (), "row": shape[:1]}.get(granularity)
        lone = math.prod(scale.shape) == math.prod(shape) == len(shapes) == 1
        if scale.shape in (shape, squeezed) or lone:
            return _read_scale(scale).reshape(shape), granularity
    raise ValueError(
        f"{scale.name} must have the shape {' or '.join(str(list(s)) for s in shapes.values())} "
        f"for a weight of {list(weight.shape)}, but has {list(scale.shape)}"
    )


def _input_scale(scale: StoredTensor) -> Tensor:
    if math.prod(scale.shape) != 1:
        raise ValueError(
            f"{scale.name} must have one element, but has the shape {list(scale.shape)}"
        )
    value = _read_scale(scale).reshape(1)
    if value <= 0:
        raise ValueError(f"{scale.name} must be positive, but is {value.item()}")
    return value


class _Matcher:
    """Pairs a model's tensors with a checkpoint's, reading nothing but the scales."""

    def __init__(self, stored: dict[str, StoredTensor], schemes: Schemes) -> None:
        self.stored = stored
        self.schemes = schemes
        self.unused = set(stored)

    def match_all(self, slots: list[_Slot]) -> list[_Match]:
        aliases = defaultdict(list)  # a file holds a tied tensor under any one of its names
        for slot in slots:
            aliases[id(slot.tensor)].append(slot.name)
        found = [(slot, self._take(slot.name, *aliases[id(slot.tensor)])) for slot in slots]
        if missing := [slot.name for slot, source in found if source is None]:
            others = f" (it has {_some(self.unused)})" if len(missing) == len(slots) else ""
            raise ValueError(f"the checkpoint lacks {_some(missing)}{others}")
        matches = [self._match(slot, source) for slot, source in found if source is not None]
        if self.unused:
            raise ValueError(f"the model has no use for the checkpoint's {_some(self.unused)}")
        return matches

    def _take(self, *names: str) -> StoredTensor | None:
        """The first of `names` that the checkpoint has."""
        for name in names:
            if name in self.stored:
                self.unused.discard(name)
                return self.stored[name]
        return None

    def _match(self, slot: _Slot, source: StoredTensor) -> _Match:
        weight = plain_weight(slot.module) if slot.key == "weight" else None
        is_fp8 = source.dtype.startswith("F8_")
        if is_fp8 and weight is None:
            raise ValueError(
                f"{source.name} is FP8, but {slot.name} belongs to a {type(slot.module).__name__} "
                "and is not the weight of a plain linear layer"
            )
        if (is_fp8 or slot.tensor.dtype == WEIGHT_DTYPE) and source.dtype != "F8_E4M3":
            raise ValueError(f"{source.name} must be F8_E4M3, but is {source.dtype}")
        if slot.tensor.is_floating_point() and not source.dtype.startswith(("F", "BF")):
            raise ValueError(
                f"{source.name} must hold floating-point values, but is {source.dtype}"
            )
        shape = weight.shape if is_fp8 and weight is not None else slot.tensor.shape
        if source.shape != shape:
            raise ValueError(
                f"{source.name} has the shape {list(source.shape)}, but the model needs "
                f"{list(shape)}"
            )
        return _Match(slot, source, self._scales(slot, source) if is_fp8 else None)

    def _scales(self, slot: _Slot, weight: StoredTensor) -> _Scales:
        prefixes = [name.removesuffix("weight") for name in (slot.name, weight.name)]
        scheme = self.schemes(prefixes[1].removesuffix("."))

        def take(*keys: str) -> StoredTensor | None:
            return self._take(*(prefix + key for prefix in prefixes for key in keys))

        # Despite its name, weight_scale_inv multiplies too.
        scale = take("weight_scale", "weight_scale_inv")
        if scale is None:
            raise ValueError(
                f"the checkpoint lacks {weight.name}_scale (or {weight.name}_scale_inv) for its "
                "FP8 weight"
            )
        weight_scale, granularity = _weight_scale(scale, weight, scheme)
        static = None if scheme.static is False else take("input_scale")
        if static is None and scheme.static:
            raise ValueError(f"the checkpoint lacks {prefixes[1]}input_scale for its static inputs")
        if static is None:
            return _Scales(weight_scale, None, scheme.scaling or granularity, scheme.input_limit)
        return _Scales(weight_scale, _input_scale(static), "tensor", scheme.input_limit)


def _destination(tensor: Tensor, device: torch.device | None) -> torch.device:
    return device or (_CPU if tensor.is_meta else tensor.device)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _read(matches: list[_Match], device: torch.device | None) -> list[Tensor]:
    """The new tensor of each match. Tied ones get the same object, unless only one is FP8."""
    first: dict[tuple[int, bool], tuple[str, Tensor]] = {}
    values = []
    for slot, source, scales in matches:
        tie = id(slot.tensor), scales is None
        if tie not in first or first[tie][0] != source.name:
            dtype = slot.tensor.dtype if scales is None else WEIGHT_DTYPE
            value = source.read(_destination(slot.tensor, device), dtype)
            if isinstance(slot.tensor, nn.Parameter):
                value = nn.Parameter(value, scales is None and slot.tensor.requires_grad)
            name, earlier = first.setdefault(tie, (source.name, value))
            if earlier is not value and not torch.equal(_bytes(earlier), _bytes(value)):
                raise ValueError(f"the model ties {name} to {source.name}, but their values differ")
        values.append(first[tie][1])
    return values


def _frozen(weight: Tensor, scales: _Scales) -> FrozenWeight:
    assert isinstance(weight, nn.Parameter)
    input_scale = None if scales.input is None else scales.input.to(weight.device)
    weight_scale = scales.weight.to(weight.device)
    scaling = cast(Scaling, scales.scaling)
    return FrozenWeight(weight, weight_scale, scaling, input_scale, scales.input_limit)


def _assign(slot: _Slot, value: Tensor) -> None:
    if isinstance(slot.tensor, nn.Parameter) and not slot.tensor.is_meta:
        slot.tensor.data = value.data  # an optimizer may already hold this Parameter
    else:
        setattr(slot.module, slot.key, value)


def load_fp8_checkpoint(
    model: Model,
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    ignore: Callable[[str], bool] | None = None,
) -> Model:
    """Loads a safetensors checkpoint into `model` in place, and returns it.

    Each layer whose stored weight is FP8 becomes a `QuantizedLinear`, with the scaling that
    `config.json` gives, or else the scales' shapes. Other tensors take the dtype that they have in
    the model. If the model is on the meta device, no 16-bit copy of an FP8 weight ever exists.
    Everything is checked and read before anything changes, so an error leaves no trace.

    Args:
        model: Its tensors must have the checkpoint's names.
        path: A folder in the format of compressed-tensors, `fp8` or `fbgemm_fp8`, single or
            sharded, or one `.safetensors` file.
        device: Where the whole model goes. By default tensors stay where they are, and meta
            tensors go to the CPU.
        ignore: True for the names of stored tensors to pass over, such as a KV cache's scales.

    Raises:
        FileNotFoundError: A file is missing.
        ValueError: A file is broken, or a tensor is missing, unused, misshapen or not finite.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {type(model).__name__}")
    path, target = Path(path), None if device is None else torch.device(device)
    slots = _slots(model)
    updates: list[tuple[_Slot, Tensor]] = []
    layers: dict[nn.Module, FrozenWeight] = {}
    with open_checkpoint(path) as stored:
        schemes = read_schemes(path if path.is_dir() else path.parent)
        wanted = {name: tensor for name, tensor in stored.items() if not (ignore and ignore(name))}
        matches = _Matcher(wanted, schemes).match_all([slot for slot in slots if slot.is_stored])
        for slot in slots:
            if not slot.is_stored:
                value = recomputed(model, slot.name) if slot.tensor.is_meta else slot.tensor
                updates.append((slot, value.to(_destination(slot.tensor, target))))
        for (slot, _, scales), value in zip(matches, _read(matches, target), strict=True):
            if scales is None:
                updates.append((slot, value))
            else:
                layers[slot.module] = _frozen(value, scales)
    for slot, value in updates:
        _assign(slot, value)
    freeze(model, layers)
    return model
