"""Modules over the functions of `functional`."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from .activations import STOCK, checked_name
from .functional import gated_mlp, linear, mlp


class Linear(nn.Linear):
    """A drop-in for `nn.Linear`, with its constructor, initialisation and `state_dict`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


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


def _can_bypass(*layers: nn.Module) -> bool:
    """Whether reading the layers' parameters does all that calling the layers would do."""
    if (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        return False
    for layer in layers:
        if (
            type(layer) not in (Linear, nn.Linear)
            or "forward" in layer.__dict__
            or layer._forward_hooks
            or layer._forward_pre_hooks
            or layer._backward_hooks
            or layer._backward_pre_hooks
        ):
            return False
    return True


class _Block(nn.Module):
    """A fused block. If an inner layer gains a hook or an adapter, it calls them one by one."""

    def __init__(self, activation: str, recompute: bool) -> None:
        super().__init__()
        self.activation = checked_name(activation)
        self.recompute = recompute

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, recompute={self.recompute}"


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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, recompute)
        out_features = in_features if out_features is None else out_features
        self.fc1 = Linear(in_features, hidden_features, bias, device, dtype)
        self.fc2 = Linear(hidden_features, out_features, bias, device, dtype)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        if not _can_bypass(fc1, fc2):
            out: Tensor = fc2(STOCK[self.activation](fc1(input)))
            return out if residual is None else out + residual
        return mlp(
            input,
            fc1.weight,
            fc1.bias,
            fc2.weight,
            fc2.bias,
            self.activation,
            residual=residual,
            recompute=self.recompute,
        )


class GatedMLP(_Block):
    """`down_proj(activation(gate_proj(input)) * up_proj(input)) + residual`, through `gated_mlp`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: str = "silu",
        bias: bool = False,
        recompute: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, recompute)
        out_features = in_features if out_features is None else out_features
        self.gate_proj = Linear(in_features, hidden_features, bias, device, dtype)
        self.up_proj = Linear(in_features, hidden_features, bias, device, dtype)
        self.down_proj = Linear(hidden_features, out_features, bias, device, dtype)

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        gate, up, down = self.gate_proj, self.up_proj, self.down_proj
        if not _can_bypass(gate, up, down):
            out: Tensor = down(STOCK[self.activation](gate(input)) * up(input))
            return out if residual is None else out + residual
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
        )
