"""Functions that apply a rotary embedding, and what runs in their place."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from itertools import product
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._matching.tracing import Doubt
from ...functional import rotary
from .probing import DTYPES, Probe, agrees, drawing

Table = Callable[[Tensor], Tensor]

_WIDTH, _SPARE = 12, 8
_SIZES = {4: (4, 5, 6), 3: (5, 6)}  # by the rank of the input; the tables have one dimension less


def _pairs(table: Tensor) -> Tensor:
    return torch.stack((table, table), dim=-1).flatten(-2)


class Layout(NamedTuple):
    """`widen` makes the op's table of the function's, and `growth` is the ratio of their widths."""

    interleaved: bool
    widen: Table | None = None
    growth: int = 1


_LAYOUTS = (
    Layout(False),
    Layout(True),
    Layout(True, lambda table: _pairs(table[..., : table.shape[-1] // 2])),
    Layout(True, _pairs, 2),
    Layout(False, lambda table: torch.cat((table, table), dim=-1), 2),
)


class Form(NamedTuple):
    """What the function computes for one rank and one value of its option.

    The tables gain a dimension at `axis`. If it `is_partial`, they may be narrower than the input.
    `results` maps the dtypes of input and tables to that of the result.
    """

    layout: Layout
    axis: int
    is_partial: bool
    results: dict[tuple[torch.dtype, torch.dtype], torch.dtype]


class Rotation(NamedTuple):
    """A function of `count` inputs, then two tables, and perhaps an integer `option`."""

    count: int  # type: ignore[assignment]
    is_sin_first: bool
    option: str | None
    default: int | None
    forms: dict[tuple[int, int | None], Form]


def _formula(input: Tensor, cos: Tensor, sin: Tensor, layout: Layout, axis: int) -> Tensor:
    cos, sin = ((layout.widen or Tensor.clone)(each).unsqueeze(axis) for each in (cos, sin))
    x, rest = input.double().tensor_split([cos.shape[-1]], dim=-1)
    if layout.interleaved:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)
    else:
        first, second = x.chunk(2, dim=-1)
        turned = torch.cat((-second, first), dim=-1)
    return torch.cat((x * cos + turned * sin, rest), dim=-1)


def _find_form(
    function: Any, call: Rotation, rank: int, value: int | None, draw: Any
) -> Form | None:
    options = {} if call.option is None else {call.option: value}
    sizes = _SIZES[rank]

    def result(
        layout: Layout, axis: int, spare: int, dtype: torch.dtype, table_dtype: torch.dtype
    ) -> torch.dtype | None:
        inputs = [draw(*sizes, _WIDTH + spare).to(dtype) for _ in range(call.count)]
        shape = (*sizes[:axis], *sizes[axis + 1 :], _WIDTH // layout.growth)
        cos, sin = draw(*shape).to(table_dtype), draw(*shape).to(table_dtype)
        tables, probe = (sin, cos) if call.is_sin_first else (cos, sin), Probe()
        try:
            returned = probe.run(function, *inputs, *tables, **options)
        except Doubt:
            return None
        outputs = (returned,) if call.count == 1 else returned
        if type(outputs) is not tuple or len(outputs) != call.count or probe.heeds_autocast:
            return None
        for input, output in zip(inputs, outputs, strict=True):
            if not agrees(output, _formula(input, cos, sin, layout, axis), dtype, table_dtype):
                return None
        return outputs[0].dtype if outputs[0].dtype == outputs[-1].dtype else None

    for layout, axis in product(_LAYOUTS, range(1, rank - 1)):
        if result(layout, axis, 0, torch.float32, torch.float32):
            is_partial = result(layout, axis, _SPARE, torch.float32, torch.float32) is not None
            results = {}
            for pair in product(DTYPES, DTYPES):
                dtypes = {result(layout, axis, spare, *pair) for spare in {0, _SPARE * is_partial}}
                if len(dtypes) == 1 and (dtype := dtypes.pop()) in (pair[0], torch.float32):
                    results[pair] = dtype
            return Form(layout, axis, is_partial, results)
    return None


@lru_cache(maxsize=1024)
def recognise(function: FunctionType) -> Rotation | None:
    """The names of its parameters only suggest how to call it. What it then returns decides."""
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    count = next((i for i in (1, 2) if set(names[i : i + 2]) == {"cos", "sin"}), None)
    if count is None:
        return None
    rest = list(inspect.signature(function, follow_wrapped=False).parameters.values())[count + 2 :]
    option, default = next(
        ((p.name, p.default) for p in rest if type(p.default) is int), (None,) * 2
    )
    call = Rotation(count, names[count] == "sin", option, default, {})
    with drawing() as draw:
        for rank, value in product(_SIZES, {default, 1, 2} if option else {None}):
            if form := _find_form(function, call, rank, value, draw):
                call.forms[rank, value] = form
    return call if call.forms else None


def _fits(input: Any, dtype: torch.dtype, table: torch.Size, form: Form) -> bool:
    """Whether a table of this shape broadcasts to `input`, without making it larger."""
    if type(input) is not Tensor or input.dtype is not dtype:
        return False
    shape, width = input.shape, table[-1] * form.layout.growth
    if len(shape) != len(table) or width % 2:
        return False
    if shape[-1] != width and not (form.is_partial and shape[-1] > width):
        return False
    for index in range(len(table) - 1):
        if table[index] != 1 and table[index] != shape[index]:
            return False
    return True


def rotate(call: Rotation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the function returns, or `None` where only it is known to be right."""
    count, is_sin_first, option, value, forms = call
    if kwargs:
        value = kwargs.get(option) if len(kwargs) == 1 else None  # type: ignore[arg-type]
        if type(value) is not int:
            return None
    if len(args) != count + 2:
        return None
    first, cos, sin = args[0], args[count + is_sin_first], args[count + 1 - is_sin_first]
    if type(first) is not Tensor or type(cos) is not Tensor or type(sin) is not Tensor:
        return None
    form = forms.get((first.ndim, value))
    if form is None or cos.requires_grad or sin.requires_grad or cos.ndim + 1 != first.ndim:
        return None
    (interleaved, widen, _), axis, _, results = form
    dtype, table_dtype = first.dtype, cos.dtype
    result = results.get((dtype, table_dtype))
    if result is None or sin.dtype is not table_dtype or sin.shape != cos.shape:
        return None
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    inputs, shape = args[:count], cos.shape
    for input in inputs:
        if not _fits(input, dtype, shape, form):
            return None
    if widen is not None:
        cos, sin = widen(cos), widen(sin)
    if result is not dtype:
        inputs = tuple(input.float() for input in inputs)
    rotated = rotary(inputs[0], cos, sin, interleaved=interleaved)
    return (
        rotated if count == 1 else (rotated, rotary(inputs[1], cos, sin, interleaved=interleaved))
    )
