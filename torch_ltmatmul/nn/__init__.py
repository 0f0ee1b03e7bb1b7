"""Modules over the functions of `functional`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from .._torch_private import has_global_hooks, is_intercepted
from ..activations import STOCK, checked_name
from ..functional import SCALINGS, gated_mlp, linear, linear_fp8, mlp

_GRAD_DTYPES = (None, torch.float8_e4m3fn, torch.float8_e5m2)
_BLOCK_FP8 = (None, "tensor", "row", "block")


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, but got {value!r}")


class Linear(nn.Linear):
    """A drop-in for `nn.Linear`, with its constructor, initialisation and `state_dict`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Float8Linear(nn.Linear):
    """An `nn.Linear` whose three GEMMs run in FP8, with the options of `linear_fp8`.

    The parameters keep their dtype and are cast anew on each call, so optimizers and `state_dict`
    see an ordinary `nn.Linear`. For weights that are stored in FP8 see `QuantizedLinear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scaling: str = "row",
        grad_dtype: torch.dtype | None = None,
        fast_accum: bool | None = None,
    ) -> None:
        _check_choice("scaling", scaling, SCALINGS)
        _check_choice("grad_dtype", grad_dtype, _GRAD_DTYPES)
        _check_choice("fast_accum", fast_accum, (None, False, True))
        super().__init__(in_features, out_features, bias, device, dtype)
        self.scaling = scaling
        self.grad_dtype = grad_dtype
        self.fast_accum = fast_accum

    def forward(self, input: Tensor) -> Tensor:
        return linear_fp8(
            input,
            self.weight,
            self.bias,
            scaling=self.scaling,
            grad_dtype=self.grad_dtype,
            fast_accum=self.fast_accum,
        )

    def extra_repr(self) -> str:
        options = {name: getattr(self, name) for name in ("scaling", "grad_dtype", "fast_accum")}
        given = (f"{name}={value!r}" for name, value in options.items() if value is not None)
        return ", ".join([super().extra_repr(), *given])


class LinearActivation(nn.Module):
    """A linear layer with its activation, initialised and stored like `nn.Linear`.

    It is not an `nn.Linear`: an adapter that took it for one would be added after the activation.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: str,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.activation = checked_name(activation)
        stock = nn.Linear(in_features, out_features, bias, device, dtype)
        self.weight = stock.weight
        self.register_parameter("bias", stock.bias)
        self.bias: nn.Parameter | None

    def reset_parameters(self) -> None:
        nn.Linear.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        return linear(input, self.weight, self.bias, self.activation, residual=residual)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"activation={self.activation!r}, bias={self.bias is not None}"
        )


def _is_default_float8(layer: nn.Module, scaling: str) -> bool:
    return (
        type(layer) is Float8Linear
        and layer.scaling == scaling
        and layer.grad_dtype is None
        and layer.fast_accum is None
    )


def _can_bypass(*layers: nn.Module, fp8: str | None) -> bool:
    """Whether a fused op with this `fp8` does all that calling the layers would do."""
    for layer in layers:
        is_plain = _is_default_float8(layer, fp8) if fp8 else type(layer) in (Linear, nn.Linear)
        if not is_plain or is_intercepted(layer):
            return False
    return not has_global_hooks()


class _Block(nn.Module):
    """A fused block. If a layer gains a hook, an adapter or FP8 weights, it calls them in turn."""

    def __init__(self, activation: str, recompute: bool, fp8: str | None) -> None:
        super().__init__()
        _check_choice("fp8", fp8, _BLOCK_FP8)
        self.activation = checked_name(activation)
        self.recompute = recompute
        self.fp8 = fp8

    def _layer_type(self) -> Callable[..., nn.Linear]:
        return Linear if self.fp8 is None else partial(Float8Linear, scaling=self.fp8)

    def extra_repr(self) -> str:
        fp8 = "" if self.fp8 is None else f", fp8={self.fp8!r}"
        return f"activation={self.activation!r}, recompute={self.recompute}{fp8}"


class MLP(_Block):
    """`fc2(activation(fc1(input))) + residual`, through `mlp`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: str = "gelu",
        bias: bool = True,
        recompute: bool = False,
        fp8: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, recompute, fp8)
        layer = self._layer_type()
        out_features = in_features if out_features is None else out_features
        self.fc1 = layer(in_features, hidden_features, bias, device, dtype)
        self.fc2 = layer(hidden_features, out_features, bias, device, dtype)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        if not _can_bypass(fc1, fc2, fp8=self.fp8):
            out: Tensor = fc2(STOCK[self.activation](fc1(input)))
            return out if residual is None else out + residual.expand_as(out)
        return mlp(
            input,
            fc1.weight,
            fc1.bias,
            fc2.weight,
            fc2.bias,
            self.activation,
            residual=residual,
            recompute=self.recompute,
            fp8=self.fp8,
        )


class GatedMLP(_Block):
    """`down_proj(activation(gate_proj(input)) * up_proj(input)) + residual`, by `gated_mlp`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: str = "silu",
        bias: bool = False,
        recompute: bool = False,
        fp8: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, recompute, fp8)
        layer = self._layer_type()
        out_features = in_features if out_features is None else out_features
        self.gate_proj = layer(in_features, hidden_features, bias, device, dtype)
        self.up_proj = layer(in_features, hidden_features, bias, device, dtype)
        self.down_proj = layer(hidden_features, out_features, bias, device, dtype)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if not _can_bypass(gate, up, down, fp8=self.fp8):
            out: Tensor = down(STOCK[self.activation](gate(input)) * up(input))
            return out if residual is None else out + residual.expand_as(out)
        return gated_mlp(
            input,
            gate.weight,
            up.weight,
            down.weight,
            self.activation,
            residual=residual,
            gate_bias=gate.bias,
            up_bias=up.bias,
            down_bias=down.bias,
            recompute=self.recompute,
            fp8=self.fp8,
        )
