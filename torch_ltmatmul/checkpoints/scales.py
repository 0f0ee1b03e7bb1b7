"""Reads a layer's scales, and checks them against its weight and its scheme."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..functional import BLOCK, Scaling
from ..quantized.weights import GRANULARITIES, Scales, scale_shape, spread
from .files import StoredTensor
from .formats import INPUT_SCALES, WEIGHT_SCALES, Scheme

Take = Callable[[tuple[str, ...]], StoredTensor | None]  # a layer's tensor, by any of its names

_CPU = torch.device("cpu")
_SCALE_DTYPES = ("F64", "F32", "F16", "BF16", "F8_E8M0")


def read_scale(scale: StoredTensor) -> Tensor:
    if scale.dtype not in _SCALE_DTYPES:
        raise ValueError(f"{scale.name} must hold floating-point values, but is {scale.dtype}")
    values = scale.read(_CPU, torch.float32)
    if not values.isfinite().all():
        raise ValueError(f"{scale.name} must be finite, but holds {values[~values.isfinite()][0]}")
    return values


def _weight_scale(
    scale: StoredTensor, size: tuple[int, ...], scheme: Scheme
) -> tuple[Tensor, Scaling]:
    """The scale in the shape that `linear_fp8` takes, and its granularity."""
    granularities = [scheme.granularity] if scheme.granularity else GRANULARITIES
    shapes = {granularity: scale_shape(granularity, *size) for granularity in granularities}
    for granularity, shape in shapes.items():
        other = {"tensor": (), "row": shape[:1], "block": (shape[0], 1, shape[-1], 1)}[granularity]
        lone = math.prod(scale.shape) == math.prod(shape) == len(shapes) == 1
        if scale.shape in (shape, other) or lone:
            return read_scale(scale).reshape(shape), granularity
    raise ValueError(
        f"{scale.name} must have the shape {' or '.join(str(list(s)) for s in shapes.values())} "
        f"for a weight of {list(size)}, but has {list(scale.shape)}"
    )


def _input_scale(scale: StoredTensor) -> Tensor:
    if math.prod(scale.shape) != 1:
        raise ValueError(
            f"{scale.name} must have one element, but has the shape {list(scale.shape)}"
        )
    value = read_scale(scale).reshape(1)
    if value <= 0:
        raise ValueError(f"{scale.name} must be positive, but is {value.item()}")
    return value


def lacks_scale(weight: StoredTensor) -> ValueError:
    return ValueError(
        f"the checkpoint lacks {weight.name}_scale (or {weight.name}_scale_inv) for its FP8 weight"
    )


def read_scales(weight: StoredTensor, scheme: Scheme, take: Take) -> Scales:
    scale = take(WEIGHT_SCALES)
    if scale is None:
        raise lacks_scale(weight)
    size = weight.shape[::-1] if scheme.widened else weight.shape
    weight_scale, granularity = _weight_scale(scale, size, scheme)
    static = None if scheme.static is False else take(INPUT_SCALES)
    if static is None and scheme.static:
        name = weight.name.removesuffix("weight") + INPUT_SCALES[0]
        raise ValueError(f"the checkpoint lacks {name} for its static inputs")
    if static is None:
        return Scales(weight_scale, scheme.scaling or granularity, None, scheme.input_limit)
    scaling: Scaling = "row" if scheme.scaling == "row" else "tensor"
    return Scales(weight_scale, scaling, _input_scale(static), scheme.input_limit)


def joined_scales(weight: StoredTensor, parts: list[Scales]) -> Scales:
    """The scales of a weight that the model cuts, joins or permutes from stored ones."""
    pairs = zip(parts, weight.parts, strict=True)
    full = weight.join(*(spread(scales.weight_scale, part.shape) for scales, part in pairs))
    corners = {"tensor": full[0, :1], "row": full[:, :1], "block": full[::BLOCK, ::BLOCK]}
    static = [scales.input_scale for scales in parts if scales.input_scale is not None]
    for granularity in sorted(corners, key=lambda each: each != parts[0].scaling):
        scale = corners[granularity].clone(memory_format=torch.contiguous_format)
        if torch.equal(spread(scale, weight.shape), full):
            return parts[0]._replace(weight_scale=scale, input_scale=max(static, default=None))
    raise ValueError(
        f"the model rearranges {weight.parts[0].name} across the blocks of its scale: load the "
        "unquantised checkpoint and quantise that"
    )
