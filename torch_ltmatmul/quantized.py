"""A linear layer whose frozen weight is stored in FP8."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._choices import check_choice
from ._pickled_weight import pickled
from .functional import BLOCK, SCALINGS, Scaling, linear_fp8

WEIGHT_DTYPE = torch.float8_e4m3fn

_SAME_SIZE_INTEGER = {1: torch.uint8, 4: torch.int32}


def weight_granularity(scaling: Scaling) -> Scaling:
    """What one of a weight's scales covers, where the weight is quantised for `scaling`."""
    return "row" if scaling == "weight_only" else scaling


def scale_shape(granularity: str, rows: int, columns: int) -> tuple[int, ...]:
    """The shape of the scale of a weight `[rows, columns]`."""
    blocks = (-(-rows // BLOCK), -(-columns // BLOCK))
    return {"tensor": (1,), "row": (rows, 1), "block": blocks}[granularity]


class FrozenWeight(NamedTuple):
    """All that a `QuantizedLinear` holds beside its bias."""

    weight: nn.Parameter
    weight_scale: Tensor
    scaling: Scaling
    input_scale: Tensor | None = None
    input_limit: float | None = None


class QuantizedLinear(nn.Linear):
    """A linear layer with a frozen FP8 weight. Gradients reach its input and its bias.

    A new layer holds zeros, for `load_state_dict` to fill; `quantize_weights` and
    `load_fp8_checkpoint` make filled ones. With `static`, inputs are divided by a stored
    `input_scale`. Casting the module changes the bias alone.

    Attributes:
        weight: e4m3 `[out_features, in_features]`. The real weight is this times `weight_scale`.
        weight_scale: float32, with one value for the tensor, each row or each 128 x 128 block.
        input_scale: float32 `[1]`, or `None` where inputs are scaled as they come.
        scaling: How inputs are quantised, as in `linear_fp8`.
        input_limit: Inputs are clamped to this size first, unless it is `None`.
        compute_dtype: The dtype that the weight would have if it were not quantised. `warmup`
            expects inputs of it, and PEFT gives it to adapters. The output has the input's dtype.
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
        frozen = FrozenWeight(
            nn.Parameter(weight, requires_grad=False),
            weight.new_empty(shape, dtype=torch.float32),
            scaling,
            weight.new_empty(1, dtype=torch.float32) if static else None,
        )
        self.compute_dtype = dtype or torch.get_default_dtype()
        self._hold(frozen)
        values = weight.new_empty(out_features, dtype=self.compute_dtype)
        self.register_parameter("bias", nn.Parameter(values) if bias else None)
        self.reset_parameters()

    def _hold(self, frozen: FrozenWeight) -> None:
        self.out_features, self.in_features = frozen.weight.shape
        # Not a buffer, which DDP would broadcast on every step and FSDP would not shard.
        self.weight = frozen.weight
        self.register_buffer("weight_scale", frozen.weight_scale)
        self.register_buffer("input_scale", frozen.input_scale)
        self.scaling = frozen.scaling
        self.input_limit = frozen.input_limit

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for name, tensor in [*self._parameters.items(), *self._buffers.items()]:
            if tensor is not None:
                tensor.fill_(1 if name.endswith("_scale") else 0)

    def forward(self, input: Tensor) -> Tensor:
        if self.input_limit is not None:
            input = input.clamp(-self.input_limit, self.input_limit)
        weight: Tensor = self.weight
        if weight.dtype != WEIGHT_DTYPE:  # FSDP's mixed precision has widened it, with no loss
            weight = weight.detach().to(WEIGHT_DTYPE)
        elif weight.requires_grad and torch.is_grad_enabled():  # after model.requires_grad_()
            weight = weight.detach()  # which a DTensor refuses in inference mode
        return linear_fp8(
            input,
            weight,
            self.bias,
            weight_scale=self.weight_scale,
            input_scale=self.input_scale,
            scaling=self.scaling,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        frozen = (self.weight, self.weight_scale, self.input_scale)

        def keeping_dtype(tensor: Tensor) -> Tensor:
            if not any(tensor is other for other in frozen):
                return fn(tensor)
            # Casts pass integers by, while moves, `to_empty` and `share_memory` still apply.
            bits = tensor.data.view(_SAME_SIZE_INTEGER[tensor.element_size()])
            applied = fn(bits)
            if applied.dtype != bits.dtype:  # Module.type casts integers too
                applied = bits.to(applied.device)
            return applied.view(tensor.dtype)

        super()._apply(keeping_dtype, recurse)  # type: ignore[no-untyped-call]
        self.compute_dtype = fn(self.weight.new_empty(0, dtype=self.compute_dtype)).dtype
        return self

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
        weight = state_dict.get(f"{prefix}weight")
        if isinstance(weight, Tensor) and weight.dtype != WEIGHT_DTYPE:
            # Copying would round it to FP8 with no regard to the scale.
            error_msgs.append(
                f"{prefix}weight must be {WEIGHT_DTYPE}, but got {weight.dtype}: load unquantised "
                "weights before quantize_weights"
            )
            return
        for key in (f"{prefix}weight_scale", f"{prefix}input_scale"):
            if isinstance(state_dict.get(key), Tensor):  # assign=True would adopt its dtype
                state_dict[key] = state_dict[key].float()
        bias = self.bias
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if self.bias is not bias:
            self.compute_dtype = self.bias.dtype

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state | {"_parameters": {**self._parameters, "weight": pickled(self.weight)}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parameters = state["_parameters"] | {"weight": state["_parameters"]["weight"].weight}
        super().__setstate__(state | {"_parameters": parameters})  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        static = "" if self.input_scale is None else ", static=True"
        limit = "" if self.input_limit is None else f", input_limit={self.input_limit}"
        return f"{super().extra_repr()}, scaling={self.scaling!r}{static}{limit}"
