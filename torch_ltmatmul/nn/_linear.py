"""Modules of one layer."""

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .._choices import check_choice
from ..activations import Activation, checked_name
from ..functional import SCALINGS, Scaling, linear, linear_fp8
from ._siblings import scope, sibling_linear

_GRAD_DTYPES = (None, torch.float8_e4m3fn, torch.float8_e5m2)


class Linear(nn.Linear):
    """A drop-in for `nn.Linear`, with its constructor, initialisation and `state_dict`.

    Args:
        in_features, out_features, bias, device, dtype: as in `nn.Linear`.

    Example:
        >>> lt.Linear(16, 32).load_state_dict(nn.Linear(16, 32).state_dict())
        <All keys matched successfully>
    """

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not is_dynamo_compiling() and scope.last:
            out = sibling_linear(input, weight, bias)
            if out is not None:
                return out
        return linear(input, weight, bias)


class Float8Linear(nn.Linear):
    """An `nn.Linear` whose three GEMMs run in FP8.

    The parameters keep their dtype and are cast anew on each call, so optimizers and `state_dict`
    see an ordinary `nn.Linear`. For weights that are stored in FP8 see `QuantizedLinear`.

    Args:
        in_features, out_features, bias, device, dtype: as in `nn.Linear`.
        scaling, grad_dtype, fast_accum: as in `linear_fp8`.

    Example:
        >>> layer = lt.Float8Linear(16, 32, dtype=torch.bfloat16, scaling="tensor")
        >>> layer(torch.randn(4, 16).bfloat16()).sum().backward()
        >>> layer.weight.grad.dtype
        torch.bfloat16
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        scaling: Scaling = "row",
        grad_dtype: torch.dtype | None = None,
        fast_accum: bool | None = None,
    ) -> None:
        check_choice("scaling", scaling, SCALINGS)
        check_choice("grad_dtype", grad_dtype, _GRAD_DTYPES)
        check_choice("fast_accum", fast_accum, (None, False, True))
        super().__init__(in_features, out_features, bias, device, dtype)
        self.scaling = scaling
        self.grad_dtype = grad_dtype
        self.fast_accum = fast_accum

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        if not is_dynamo_compiling() and scope.last and is_default_float8(self, self.scaling):
            out = sibling_linear(input, weight, bias, self.scaling)
            if out is not None:
                return out
        return linear_fp8(
            input,
            weight,
            bias,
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
    `forward` takes a residual as its second argument.

    Args:
        in_features, out_features, bias, device, dtype: as in `nn.Linear`.
        activation: as in `linear`.

    Example:
        >>> x = torch.randn(4, 16)
        >>> lt.LinearActivation(16, 16, "silu")(x, residual=x).shape
        torch.Size([4, 16])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        activation: Activation,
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


def is_default_float8(layer: nn.Module, scaling: str) -> bool:
    return (
        type(layer) is Float8Linear
        and layer.scaling == scaling
        and layer.grad_dtype is None
        and layer.fast_accum is None
    )
