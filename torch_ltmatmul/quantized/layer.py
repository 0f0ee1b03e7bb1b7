"""A linear layer whose frozen weight is stored in FP8."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._choices import check_choice
from .._classes import Override, override_of, replace_class, subclass
from .._libraries import conv1d, is_conv1d, is_copying_to_train
from .._pickled_weight import pickled
from .._torch_private import is_under_fsdp, without_subclasses
from .._unscaled import (
    SPARE,
    THAW,
    TRUSTED,
    WEIGHT_DTYPE,
    guard,
    holders,
    is_guarded,
    is_stored_form,
    release,
    unusable,
    unwritable,
)
from ..functional import SCALINGS, Scaling, dequantize, linear_fp8
from .weights import FrozenWeight, Scales, narrowed, scale_shape, weight_granularity

# In a layer's __dict__: its name in the model, and what it was before it was frozen.
_NAME, _BEFORE = "_lt_name", "_lt_before"
_CONVERTED_FROM = "_lt_origin"  # `revert` takes this away

_SAME_SIZE_INTEGER = {1: torch.uint8, 4: torch.int32}


class QuantizedLinear(nn.Linear):
    """A linear layer with a frozen FP8 weight. Gradients reach its input and its bias.

    A new layer holds zeros, for `load_state_dict` to fill; `quantize_weights` and
    `load_fp8_checkpoint` make filled ones. With `static`, inputs are divided by a stored
    `input_scale`. Casting the module changes the bias alone. Asking the weight for a gradient
    turns the layer into an unquantised one, with a warning.

    Args:
        in_features: The width of the input.
        out_features: The width of the output.
        bias: Whether the layer has a bias.
        device: Where its tensors are made.
        dtype: The dtype of the bias, and the `compute_dtype`.
        scaling: `"tensor"`, `"row"`, `"block"` or `"weight_only"`, as in `linear_fp8`.
        static: Whether the layer has an `input_scale`.

    Attributes:
        weight: e4m3 `[out_features, in_features]`. The real weight is this times `weight_scale`.
            A product or a merge that would miss the scale raises.
        weight_scale: float32, with one value for the tensor, each row or each 128 x 128 block.
        input_scale: float32 `[1]`, or `None` where inputs are scaled as they come.
        scaling: How inputs are quantised, as in `linear_fp8`.
        input_limit: Inputs are clamped to this size first, unless it is `None`.
        compute_dtype: The dtype that the weight would have if it were not quantised. `warmup`
            expects inputs of it, and PEFT gives it to adapters. The output has the input's dtype.

    Example:
        >>> layer = lt.QuantizedLinear(32, 8)
        >>> _ = layer.load_state_dict(lt.quantize_weights(nn.Linear(32, 8)).state_dict())
        >>> layer.weight.dtype, layer(torch.randn(4, 32)).shape
        (torch.float8_e4m3fn, torch.Size([4, 8]))
    """

    weight_scale: Tensor
    input_scale: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scaling: Scaling = "row",
        static: bool = False,
    ) -> None:
        check_choice("scaling", scaling, SCALINGS)
        if static and scaling not in ("tensor", "row"):
            raise ValueError(f"static needs scaling 'tensor' or 'row', but got {scaling!r}")
        nn.Module.__init__(self)  # nn.Linear's would allocate the weight unquantised
        shape = scale_shape(weight_granularity(scaling), out_features, in_features)
        weight = torch.empty(out_features, in_features, device=device, dtype=WEIGHT_DTYPE)
        input_scale = weight.new_empty(1, dtype=torch.float32) if static else None
        scales = Scales(weight.new_empty(shape, dtype=torch.float32), scaling, input_scale)
        self.compute_dtype = dtype or torch.get_default_dtype()
        self._hold(FrozenWeight(nn.Parameter(weight, requires_grad=False), scales))
        values = weight.new_empty(out_features, dtype=self.compute_dtype)
        self.register_parameter("bias", nn.Parameter(values) if bias else None)
        self.reset_parameters()

    def _hold(self, frozen: FrozenWeight) -> None:
        self.out_features, self.in_features = frozen.weight.shape
        # Not a buffer, which DDP would broadcast on every step and FSDP would not shard.
        self.weight = frozen.weight
        self.register_buffer("weight_scale", frozen.scales.weight_scale)
        self.register_buffer("input_scale", frozen.scales.input_scale)
        self.scaling = frozen.scales.scaling
        self.input_limit = frozen.scales.input_limit

    def _label(self) -> str:
        name, sizes = vars(self).get(_NAME), f"{self.in_features}, {self.out_features}"
        return f"the layer {name}" if name else f"{type(self).__name__}({sizes})"

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight" and isinstance(param, nn.Parameter):
            if not is_stored_form(param):
                raise unwritable(self._label())
            for donor in holders(param)[:1]:  # a tie to another frozen layer takes its scale too
                self._buffers["weight_scale"] = donor.weight_scale.clone()
            guard(param.requires_grad_(False), self)
        super().register_parameter(name, param)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and not torch.compiler.is_compiling():
            # FSDP and Accelerate put parameters in place without registering them.
            weight = vars(self).get("_parameters", {}).get(name)
            if type(weight) is nn.Parameter:
                guard(weight, self)
        return super().__getattr__(name)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name, tensor in [*self._parameters.items(), *self._buffers.items()]:
            if tensor is not None:
                tensor.fill_(1 if name.endswith("_scale") else 0)

    def forward(self, input: Tensor) -> Tensor:
        # Dictionaries are several times quicker than Module.__getattr__.
        parameters, buffers = self._parameters, self._buffers
        if input.dtype is WEIGHT_DTYPE:
            raise TypeError(
                f"{self._label()} got an input of {input.dtype}, which has no scale. If the model "
                f"casts it to the dtype of the layer's weight, {SPARE}, or {THAW}"
            )
        if type(input) is not Tensor and is_guarded(input):
            raise unusable(vars(input)["_lt_origin"], self._label())
        if self.input_limit is not None:
            input = input.clamp(-self.input_limit, self.input_limit)
        with without_subclasses():
            # A replica of nn.DataParallel has them as plain attributes.
            weight: Any = parameters["weight"] if parameters else self.weight
            if weight.requires_grad or weight.dtype is not WEIGHT_DTYPE:
                weight = checked_weight(self, weight, "weight")
            return linear_fp8(
                input,
                weight,
                parameters["bias"] if "bias" in parameters else self.bias,  # noqa: SIM401
                weight_scale=buffers["weight_scale"],
                input_scale=buffers["input_scale"],
                scaling=self.scaling,
            )

    def _thaw_to_train(self) -> None:
        """The parameter stays the same object, since the caller has it in hand."""
        weight: Any = self.weight
        layers = holders(weight)
        # An adapter around a Conv1D would have to learn of its layout. The forward says what to do.
        if any(type(layer) is not QuantizedLinear or was_conv1d(layer) for layer in layers):
            return
        warnings.warn(
            "a frozen FP8 weight was asked for a gradient, so its layer is now unquantised "
            "and trains. To keep it frozen, leave its requires_grad False",
            stacklevel=5,
        )
        values = thawed(self, weight.detach(), self.weight_scale, self.compute_dtype)
        release(weight)
        weight.data = values
        for layer in layers:
            thaw(layer, weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        frozen = (self.weight, self.weight_scale, self.input_scale)
        with without_subclasses():
            super()._apply(keeping_dtypes(fn, frozen), recurse)  # type: ignore[no-untyped-call]
        guard(self._parameters["weight"], self)
        self.compute_dtype = fn(self.weight.new_empty(0, dtype=self.compute_dtype)).dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with without_subclasses():  # so that it holds plain tensors
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        weight, scale = (state_dict.get(f"{prefix}{key}") for key in ("weight", "weight_scale"))
        is_wide = isinstance(weight, Tensor) and weight.dtype != WEIGHT_DTYPE
        if is_wide and weight is not None and scale is not None and was_conv1d(self):
            state_dict[f"{prefix}weight"] = narrowed(weight.t(), scale)  # as a saved folder has it
        elif is_wide and weight is not None:
            # Copying would round it to FP8 with no regard to the scale.
            error_msgs.append(
                f"{prefix}weight must be {WEIGHT_DTYPE}, but got {weight.dtype}: load unquantised "
                "weights before quantize_weights"
            )
            return
        if faults := misfits(self, state_dict, prefix):  # or the weight would miss its scale
            error_msgs.extend(faults)
            return
        if weight is not None and scale is None:  # which another shard of a checkpoint may hold
            warnings.warn(
                f"{prefix}weight is loaded without its weight_scale, so the layer is wrong until "
                "that is loaded too",
                stacklevel=1,
            )
        for key in (f"{prefix}weight_scale", f"{prefix}input_scale"):
            if isinstance(state_dict.get(key), Tensor):  # assign=True would adopt its dtype
                state_dict[key] = state_dict[key].float()
        bias = self.bias
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        guard(self._parameters["weight"], self)
        if self.bias is not bias:
            self.compute_dtype = self.bias.dtype

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_parameters": {**self._parameters, "weight": pickled(self.weight)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parameters = state["_parameters"] | {"weight": state["_parameters"]["weight"].weight}
        super().__setstate__(state | {"_parameters": parameters})  # type: ignore[no-untyped-call]
        guard(parameters["weight"], self)
        if is_copying_to_train():
            self.weight.requires_grad_().requires_grad_(False)

    def extra_repr(self) -> str:
        static = "" if self.input_scale is None else ", static=True"
        limit = "" if self.input_limit is None else f", input_limit={self.input_limit}"
        return f"{super().extra_repr()}, scaling={self.scaling!r}{static}{limit}"


def checked_weight(module: Any, weight: Tensor, key: str) -> Tensor:
    """A frozen weight that other code has changed, in its stored form. Most changes raise."""
    if weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"the frozen FP8 {key} of {module._label()} is asked for a gradient. To train it, "
            f"{THAW}; otherwise set its requires_grad to False"
        )
    if weight.dtype is WEIGHT_DTYPE:
        return weight
    if not is_under_fsdp(module):  # whose mixed precision widens it, with no loss
        raise unwritable(module._label())
    return weight.detach().to(WEIGHT_DTYPE)


def misfits(module: nn.Module, state: dict[str, Any], prefix: str) -> list[str]:
    """PyTorch would copy the tensors that fit before it raised for the others."""
    own = {prefix + key: each for key, each in (module._parameters | module._buffers).items()}
    given = {name: state[name] for name in own if isinstance(state.get(name), Tensor)}
    return [
        f"size mismatch for {name}: got {list(given[name].shape)}, but need {list(each.shape)}"
        for name, each in own.items()
        if each is not None and name in given and given[name].shape != each.shape
    ]


def keeping_dtypes(
    fn: Callable[[Tensor], Tensor], frozen: Sequence[Tensor | None]
) -> Callable[[Tensor], Tensor]:
    """`fn` of `Module._apply`, but for its casts of the `frozen` tensors."""

    def apply(tensor: Tensor) -> Tensor:
        if not any(tensor is other for other in frozen):
            return fn(tensor)
        # Casts pass integers by, while moves, `to_empty` and `share_memory` still apply.
        bits = tensor.data.view(_SAME_SIZE_INTEGER[tensor.element_size()])
        applied = fn(bits)
        if applied.dtype != bits.dtype:  # Module.type casts integers too
            applied = bits.to(applied.device)
        return applied.view(tensor.dtype)

    return apply


def was_conv1d(layer: nn.Module) -> bool:
    return "nf" in vars(layer)


def freeze(layer: nn.Module, frozen: FrozenWeight, name: str) -> None:
    """Turns a linear layer into a `QuantizedLinear`. It stays the same object, with its hooks."""
    state, kind = vars(layer), type(layer)
    if not isinstance(layer, QuantizedLinear):
        state["compute_dtype"] = layer.get_parameter("weight").dtype
        state[_BEFORE] = override_of(kind) or kind, state.get("scaling"), state.get(_CONVERTED_FROM)
        replace_class(layer, kind, QuantizedLinear)
    assert isinstance(layer, QuantizedLinear)
    state[_NAME] = name
    layer._hold(frozen)


def thawed(layer: QuantizedLinear, stored: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The real values of `layer`'s stored weight, in the layout that it has when not frozen."""
    real = dequantize(stored, scale.to(stored.device), dtype)
    return real.t().contiguous() if was_conv1d(layer) else real


def thaw(layer: nn.Module, weight: nn.Parameter) -> None:
    """Undoes `freeze`, given the real weight."""
    state = vars(layer)
    stock = conv1d() if was_conv1d(layer) else nn.Linear
    kind, scaling, converted_from = state.pop(_BEFORE, (stock, None, None))
    if converted_from is not None and _CONVERTED_FROM not in state:
        kind, scaling = converted_from, None
    kind = subclass(kind) if isinstance(kind, Override) else kind
    replace_class(layer, QuantizedLinear, kind)
    layer._parameters["weight"] = weight
    del layer._buffers["weight_scale"], layer._buffers["input_scale"]
    sizes = ("in_features", "out_features") if is_conv1d(kind) else ()
    for key in (_NAME, TRUSTED, "compute_dtype", "input_limit", "scaling", *sizes):
        state.pop(key, None)
    if scaling is not None:
        state["scaling"] = scaling
