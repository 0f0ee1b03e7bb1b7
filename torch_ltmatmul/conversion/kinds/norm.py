"""Modules that compute an RMS norm over the last dimension."""

import warnings
from functools import partial
from inspect import getattr_static
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._classes import Method
from ..._matching.tracing import Doubt, takes_one_argument
from ...functional import rms_norm
from .patches import WATCH, Watch, is_unpatched, passing_for, watch
from .probing import DTYPES, Probe, agrees, drawing, is_constant

NORM = "_lt_norm"  # in a module's __dict__

_PLAIN = nn.Parameter, Tensor
_ANY_WIDTH = 24
_LEADING_SIZES = (20,), (4, 5), (4, 5, 4)


class Norm(NamedTuple):
    """What a module computes for as long as it has `attributes`.

    `weight` names its parameter. `results` maps the dtypes of input and weight to that of the
    result, and to whether autocast would change it. A `width` of `None` stands for any. It
    `copies` a 16-bit input that the model may overwrite: our op keeps its input for backward,
    where the stock code keeps a float32 copy.
    """

    weight: str | None
    width: int | None
    eps: float
    offset: float
    attributes: tuple[tuple[str, object], ...]
    results: dict[tuple[torch.dtype, torch.dtype | None], tuple[torch.dtype, bool]]
    copies: bool = False


def _formula(input: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    input = input.double()
    normed = input * (input.square().mean(-1, keepdim=True) + eps).rsqrt()
    return normed if weight is None else normed * (offset + weight.double())


def _recognise(module: nn.Module, kind: type, key: str | None, width: int | None) -> Norm:
    attributes: dict[str, object] = {}

    def run(input: Tensor, weight: Tensor | None) -> tuple[Any, Probe]:
        probe = Probe()
        tensors = {name: weight if name == key else None for name in module._parameters}
        result = probe.run(
            getattr_static(kind, "forward"), probe.module(module, kind, tensors), input
        )
        attributes.update(probe.attributes)
        return result, probe

    with drawing() as draw:
        weight = None if key is None else draw(width)
        # In the small rows eps outweighs the values, and in the large ones it vanishes.
        inputs = [draw(*sizes, width or _ANY_WIDTH) for sizes in _LEADING_SIZES]
        inputs[0] *= torch.logspace(-8, 4, len(inputs[0]), dtype=torch.float32)[:, None]
        runs = [run(input, weight) for input in inputs]
        default = torch.finfo(torch.float32).eps  # of F.rms_norm
        for eps, offset in product(sorted({*runs[0][1].numbers, 0.0, default}), (0.0, 1.0)):
            expected = (_formula(input, weight, eps, offset) for input in inputs)
            if all(agrees(a, b, torch.float32) for (a, _), b in zip(runs, expected, strict=True)):
                break
        else:
            raise Doubt("it is not an RMS norm")
        results = {}
        rows = inputs[1] * torch.logspace(-2, 1, inputs[1].shape[1], dtype=torch.float32)[:, None]
        for dtype, weight_dtype in product(DTYPES, (None,) if key is None else DTYPES):
            operands = rows.to(dtype), None if weight is None else weight.to(weight_dtype)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # F.rms_norm has one for mixed dtypes
                    result, probe = run(*operands)
            except Doubt:
                continue
            if agrees(result, _formula(*operands, eps, offset), dtype, weight_dtype or dtype):
                results[dtype, weight_dtype] = result.dtype, probe.heeds_autocast
    return Norm(key, width, eps, offset, tuple(attributes.items()), results)


def recognise(module: nn.Module, kind: type, known: dict[object, Norm | None]) -> Norm | None:
    """What `module` computes as an instance of `kind`. `known` holds the verdicts so far."""
    weights = {name: each for name, each in module._parameters.items() if each is not None}
    if module._modules or len(weights) > 1:
        return None
    if not takes_one_argument(getattr_static(kind, "forward")):
        return None
    key, width = next(iter(weights), None), None
    if key is not None:
        if nn.parameter.is_lazy(weights[key]) or weights[key].dim() != 1:
            return None
        width = len(weights[key])
    elif isinstance(shape := vars(module).get("normalized_shape"), tuple) and shape:
        width = shape[-1]
    state = tuple((k, v if is_constant(v) else ...) for k, v in vars(module).items() if k != NORM)
    case = kind, key, width, state
    if case not in known:
        try:
            known[case] = _recognise(module, kind, key, width)
        except Doubt:
            known[case] = None
    return known[case]


def _has_settings(state: dict[str, Any], norm: Norm) -> bool:
    for name, expected in norm.attributes:
        value = state.get(name)
        if value is not expected and not (type(value) is type(expected) and value == expected):
            return False
        if value is None and state["_buffers"].get(name) is not None:
            return False
    # Assigning a parameter or a child to a name that was None takes that name out of __dict__.
    for name, parameter in state["_parameters"].items():
        if parameter is not None and name != norm.weight:
            return False
    return not state["_modules"]


def would_run(module: nn.Module) -> bool:
    """For an input of its weight's dtype. FSDP makes a plain weight of its shards for each call."""
    norm = vars(module)[NORM]
    weight = module._parameters.get(norm.weight)
    is_known = weight is not None and (weight.dtype, weight.dtype) in norm.results
    return _has_settings(vars(module), norm) and (norm.weight is None or is_known)


def _run(state: dict[str, Any], input: Tensor) -> Tensor | None:
    """`None` where only the stock method is known to be right."""
    norm = state.get(NORM)
    if norm is None or not _has_settings(state, norm) or input.is_nested:
        return None
    key, width, eps, offset, _, results, copies = norm
    weight = state["_parameters"].get(key)
    if key is not None and (type(weight) not in _PLAIN or weight.shape != (width,)):
        return None
    dtype, weight_dtype = input.dtype, None if weight is None else weight.dtype
    result, heeds_autocast = results.get((dtype, weight_dtype), (None, False))
    shape = input.shape
    if result is None or not shape or (width is not None and shape[-1] != width):
        return None
    if heeds_autocast and not input.is_meta and torch.is_autocast_enabled(input.device.type):
        return None
    if copies and dtype is not torch.float32 and torch.is_grad_enabled():
        input = input.clone()
    if result is dtype:
        return rms_norm(input, weight, eps=eps, offset=offset)
    if result is torch.float32:
        input = input.float()
    return rms_norm(input, weight, eps=eps, offset=offset).to(result)


def make_forward(stock: type[nn.Module], name: str) -> Method:
    """Inductor fuses the stock code with its neighbours, so that is what a compiler gets."""
    recognised = getattr(stock, name)
    watched: Watch = ((partial(getattr, stock), name, recognised), *watch(recognised, stock))

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_plain = not is_compiling() and len(args) == 1 and type(args[0]) is Tensor and not kwargs
        if is_plain and is_unpatched(watched):
            result = _run(self.__dict__, args[0])
            if result is not None:
                return result
        return getattr(stock, name)(self, *args, **kwargs)

    setattr(passing_for(recognised, forward), WATCH, watched)
    return forward
