"""A tensor type for FP8 weights that keeps them from being used without their scale.

To all code the weight stays what it is: e4m3 values to move, save, compare and scale. The type
passes on to whatever is computed from it, until that meets the scale. A product before then, and
a write of other values, raises. Putting in the real weight instead would be wrong for a caller
that scales the product afterwards.
"""

import re
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor, nn

from ._torch_private import mark_as_parameter, only_inlined, outside_dynamo, without_subclasses

WEIGHT_DTYPE = torch.float8_e4m3fn
TRUSTED = "_lt_trusted"  # in the __dict__ of a layer whose model reads the scale itself
THAW = "call torch_ltmatmul.dequantize_weights(model) first"
SPARE = "leave the layer out with the filter of quantize_weights"

_PRODUCT = re.compile(
    r"_*(r?matmul|linalg_matmul|(add|badd)?b?mm|(add)?mv|addr|grouped_mm|(bi)?linear|einsum|inner"
    r"|outer|(tensor|v|linalg_vec|linalg_multi_)?dot|conv\w*|embedding\w*|\w*attention\w*"
    r"|linear_cross_entropy|lt_\w+)_*"
)
_SCALED_PRODUCT = re.compile(
    r"\w*(scaled_(grouped_)?mm\w*|_fp8|dequantize\w*|_matmul_epilogue)|lt_experts"
)
_SCALED_LAYERS = ("lt_linear_fp8", "lt_lora_linear", "lt_grouped_linear")
_AUGMENTED = re.compile(r"__i(add|sub|mul|truediv|div|matmul|pow)__|__setitem__|\w*[^_]_")
_HARMLESS_IN_PLACE = re.compile(r"(zero|detach|share_memory|requires_grad|set|resize)_")
_COPIES = re.compile(
    r"contiguous|data|detach|clone|to|type|type_as|cpu|cuda|pin_memory|b?float(16)?|half|double"
)
_MOVES = re.compile(
    r"T|mT|t|transpose|permute|view|reshape|flatten|unflatten|squeeze|unsqueeze|narrow|select"
    rf"|index_select|__getitem__|chunk|split|unbind|{_COPIES.pattern}"
)
_SHAPE_ONLY = re.compile(r"\w+_like|new(_\w+)?|grad")
_FROM_FIRST = re.compile(r"to|\w+_as")
# What Dynamo may trace. Anything else leaves the graph, so that it is judged on real tensors.
_FACTS = (
    *("dtype", "device", "shape", "ndim", "is_cuda", "is_meta", "requires_grad"),
    *("size", "dim", "numel", "stride", "element_size", "is_contiguous", "is_floating_point"),
)


class _Origin(NamedTuple):
    """It may outlive its layers, as when another module adopts the weight."""

    label: str
    buffers: dict[str, Any]  # the layer's own, which hold the scale for as long as it is frozen
    layers: tuple[ref[nn.Module], ...]
    is_computed: bool = False  # and not merely moved, cut or widened
    key: str = "weight"  # the parameter's name, which is another in a module of experts

    @property
    def scale(self) -> Any:
        return self.buffers.get(f"{self.key}_scale")


class Unscaled(Tensor):
    """A frozen layer's weight, or something computed from it that has not met the scale."""

    _lt_origin: _Origin

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Any:
        """Accelerate calls a parameter's type to make the next one."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with without_subclasses():
            name = _name_of(func)
            is_safe = _takes_the_scale(name, *args) or _is_from_a_graph(name, func)
            is_traced = torch.compiler.is_dynamo_compiling()
            if name in _FACTS or (is_safe and is_traced):
                return func(*args, **kwargs or {})
            if is_safe:
                return _unguarded(func, args, kwargs or {})
            return (_run_eagerly if is_traced else _run)(name, func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = plain(self).clone()
        vars(twin).update(vars(self))
        twin.__class__ = Unscaled
        return twin

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(plain(self))


# As a frame of its own, Dynamo would compile it for one attribute and then serve that for others.
only_inlined(vars(Unscaled)["__torch_function__"].__func__)


def plain(tensor: Tensor) -> Tensor:
    """The same memory without the guard."""
    with without_subclasses():
        data = tensor.detach()
    return nn.Parameter(data, requires_grad=False) if isinstance(tensor, nn.Parameter) else data


def is_guarded(tensor: object) -> bool:
    return type(tensor) is Unscaled and tensor._lt_origin.scale is not None


def holders(weight: Any) -> list[Any]:
    """The frozen layers that have `weight` as their parameter."""
    if not is_guarded(weight):
        return []
    alive, key = (layer() for layer in weight._lt_origin.layers), weight._lt_origin.key
    return [each for each in alive if each is not None and each._parameters.get(key) is weight]


def guard(weight: Tensor | None, layer: Any, key: str = "weight") -> None:
    """Makes `layer`'s parameter an `Unscaled` in place. Other subclasses stay as they are."""
    if (
        weight is not None
        and type(weight) in (nn.Parameter, Unscaled)
        and TRUSTED not in vars(layer)
    ):
        with without_subclasses():  # which raises now, if the guard could not work later
            layers = [layer, *(other for other in holders(weight) if other is not layer)]
        origin = _Origin(layer._label(), layer._buffers, (*map(ref, layers),), key=key)
        vars(weight)["_lt_origin"] = origin
        mark_as_parameter(weight)
        weight.__class__ = Unscaled


def release(weight: Tensor) -> None:
    weight.__class__ = nn.Parameter
    del vars(weight)["_lt_origin"]


def _name_of(func: Any) -> str:
    name: str = func.__name__
    if name in ("__get__", "__set__"):
        attribute: str = func.__self__.__name__
        return attribute if name == "__get__" else attribute + "="
    return name.partition(".")[0]  # an op's overload follows the dot


def _takes_the_scale(name: str, first: Any = None, second: Any = None, *_: Any) -> bool:
    """Whether this is `dequantize` or one of our layers, which ask for an FP8 weight's scale."""
    is_linear = name in _SCALED_LAYERS and type(first) is not Unscaled and second is not None
    return name == "_dequantize" or (is_linear and second.dtype == WEIGHT_DTYPE)


def _is_from_a_graph(name: str, func: Any) -> bool:
    """Compiled graphs call ops by their overloads. They were judged when they were traced."""
    namespace = getattr(func, "namespace", None)
    if namespace == "torch_ltmatmul":
        return name.startswith("_")  # our private ops all take the scale
    return namespace in ("aten", "prims") and not _PRODUCT.fullmatch(name)


def _unguarded(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """AOTInductor runs real weights under fake tensors' mode, which refuses any subclass."""
    weights = [each for each in args if type(each) is Unscaled]
    try:
        for weight in weights:
            weight.__class__ = nn.Parameter  # type: ignore[assignment]
        return func(*args, **kwargs)
    finally:
        for weight in weights:
            weight.__class__ = Unscaled


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []


def _is_wide(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def _is_scale(operand: object, scale: Tensor) -> bool:
    """By value, since callers cast, move, reshape and repeat a scale."""
    if not isinstance(operand, Tensor):
        return isinstance(operand, float) and scale.numel() == 1 and scale.item() == operand
    if type(operand) is Unscaled or not _is_wide(operand):
        return False
    if operand.is_meta or scale.is_meta or operand.data_ptr() == scale.data_ptr():
        return True
    values = scale.to(operand.device, operand.dtype).float()
    return bool(torch.isin(operand.flatten()[:4096].float(), values).all())


def is_stored_form(tensor: Tensor) -> bool:
    """Whether `tensor` holds FP8 values as they were stored, here or elsewhere."""
    is_computed = type(tensor) is Unscaled and tensor._lt_origin.is_computed
    return tensor.dtype == WEIGHT_DTYPE and not is_computed


def unwritable(label: str) -> RuntimeError:
    return RuntimeError(
        f"cannot merge into or overwrite the frozen FP8 weight of {label}, because its "
        f"values belong to a scale. To merge an adapter or to change the weight, {THAW}"
    )


def unusable(origin: _Origin, name: str) -> RuntimeError:
    remedy = "use torch_ltmatmul.dequantize(layer.weight, layer.weight_scale, dtype)"
    if origin.key != "weight":
        remedy = f"give {origin.key} and {origin.key}_scale to torch_ltmatmul.grouped_linear"
    return RuntimeError(
        f"{name.strip('_')} got the frozen FP8 weight of {origin.label} without its scale. Call "
        f"the layer, or {remedy}. "
        f"For code that you cannot change, such as an adapter's merge, {THAW}, or {SPARE}"
    )


def _write(name: str, func: Any, args: Any, kwargs: dict[str, Any], label: str) -> Any:
    """Writes into FP8 values, which may take nothing but other FP8 values and zeros."""
    value = args[-1] if name == "__setitem__" else args[1] if len(args) > 1 else None
    if name in ("data=", "copy_", "__setitem__") and isinstance(value, Tensor):
        if is_stored_form(value):
            return func(*args, **kwargs)
        if name == "data=" and type(value) is Unscaled and not value._lt_origin.is_computed:
            return func(args[0], value.to(WEIGHT_DTYPE))  # a cast, which passes the weight by
    elif name in ("fill_", "__setitem__") and value == 0:
        return func(*args, **kwargs)
    raise unwritable(label)


def _run(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = _tensors([*args, *kwargs.values()])
    ours: list[Any] = [tensor for tensor in tensors if is_guarded(tensor)]
    if not ours or _SHAPE_ONLY.fullmatch(name) or _HARMLESS_IN_PLACE.fullmatch(name):
        if ours and name == "requires_grad_":
            _on_request_to_train(args[0], [True, *args[1:], *kwargs.values()][-1])
        return func(*args, **kwargs)
    first, origin = ours[0], ours[0]._lt_origin
    label, scale = origin.label, origin.scale
    if name == "requires_grad=":
        _on_request_to_train(*args)
        return func(*args)
    if _FROM_FIRST.fullmatch(name) and first is not tensors[0]:
        result = func(*args, **kwargs)
        if result.dtype == WEIGHT_DTYPE and _is_wide(tensors[0]):  # cast "like the weight"
            dtypes = [layer.compute_dtype for layer in holders(first)]
            return tensors[0].to(first.device, [*dtypes, tensors[0].dtype][0])
        return result
    if _SCALED_PRODUCT.fullmatch(name) and not any(map(_is_wide, ours)):
        return func(*args, **kwargs)

    writes = name == "data=" or _AUGMENTED.fullmatch(name)
    target: Any = next(iter(_tensors(kwargs.get("out")) or tensors[: bool(writes)]), None)
    if target is first and not _is_wide(first):
        return _write(name, func, args, kwargs, label)
    numbers = [each for each in args if isinstance(each, float)]
    if any(_is_scale(each, scale) for each in tensors + numbers if each is not target):
        if target is first and not isinstance(first, nn.Parameter):
            first.__class__ = Tensor
        return _explained(name, func, args, kwargs, origin)
    spills = target is not None and _is_wide(target) and type(target) is not Unscaled
    if spills or _PRODUCT.fullmatch(name):
        raise unusable(origin, name)

    result = _explained(name, func, args, kwargs, origin)
    # Experts that were picked out of a stack or reordered have left their scales behind.
    keeping = _MOVES if origin.key == "weight" else _COPIES
    origin = origin if keeping.fullmatch(name) else origin._replace(is_computed=True)
    for tensor in _tensors(result):
        is_new = type(tensor) is Tensor and tensor is not target
        # A single number is a statistic of the stored values, such as their norm.
        if (is_new and tensor.is_floating_point() and tensor.dim()) or tensor is target is first:
            tensor.__class__ = Unscaled
            vars(tensor)["_lt_origin"] = origin
    return result


_run_eagerly = outside_dynamo(_run)


def _explained(name: str, func: Any, args: Any, kwargs: dict[str, Any], origin: _Origin) -> Any:
    """PyTorch has little arithmetic on FP8, and says so without naming a layer."""
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if "Float8" not in str(error):
            raise
        raise unusable(origin, name) from error


def _on_request_to_train(weight: Tensor, requires_grad: bool) -> None:
    if requires_grad and holders(weight) and weight.dtype == WEIGHT_DTYPE and not weight.is_meta:
        holders(weight)[0]._thaw_to_train()
