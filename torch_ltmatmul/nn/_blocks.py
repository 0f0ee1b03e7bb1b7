"""Modules of fused blocks."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from .._choices import check_choice
from .._torch_private import has_global_hooks, is_intercepted
from ..activations import STOCK, Activation, checked_name
from ..functional import BLOCK_SCALINGS, BlockScaling, gated_mlp, mlp
from ._linear import Float8Linear, Linear, is_default_float8


def can_bypass(*layers: nn.Module, fp8: BlockScaling | None) -> bool:
    """Whether a fused op with this `fp8` does all that calling the layers would do."""
    for layer in layers:
        is_plain = is_default_float8(layer, fp8) if fp8 else type(layer) in (Linear, nn.Linear)
        if not is_plain or is_intercepted(layer):
            return False
    return not has_global_hooks()


class Block(nn.Module):
    """A fused block.

    It calls its layers in turn if one has a hook, an adapter or frozen FP8 weights. After
    `convert`, a block with LoRA adapters is one op again.
    """

    op_name: ClassVar[str]
    layer_names: ClassVar[tuple[str, ...]]  # in the order of the op's layers

    def __init__(self, activation: Activation, recompute: bool, fp8: BlockScaling | None) -> None:
        super().__init__()
        check_choice("fp8", fp8, (None, *BLOCK_SCALINGS))
        self.activation = checked_name(activation)
        self.recompute = recompute
        self.fp8 = fp8

    def _layer_type(self) -> Callable[..., nn.Linear]:
        return Linear if self.fp8 is None else partial(Float8Linear, scaling=self.fp8)

    def extra_repr(self) -> str:
        fp8 = "" if self.fp8 is None else f", fp8={self.fp8!r}"
        return f"activation={self.activation!r}, recompute={self.recompute}{fp8}"


class MLP(Block):
    """`fc2(activation(fc1(input))) + residual`, through `mlp`.

    Args:
        in_features, hidden_features: the widths before and after `fc1`.
        out_features: by default `in_features`.
        activation, recompute, fp8: as in `mlp`.
        bias, device, dtype: of both layers, as in `nn.Linear`.

    Example:
        >>> x = torch.randn(4, 16)
        >>> lt.MLP(16, 64, activation="gelu_tanh")(x, residual=x).shape
        torch.Size([4, 16])
    """

    op_name, layer_names = "mlp", ("fc1", "fc2")

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Activation = "gelu",
        bias: bool = True,
        recompute: bool = False,
        fp8: BlockScaling | None = None,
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
        if not can_bypass(fc1, fc2, fp8=self.fp8):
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


class GatedMLP(Block):
    """`down_proj(activation(gate_proj(input)) * up_proj(input)) + residual`, by `gated_mlp`.

    Args:
        in_features, hidden_features: the widths before and after `gate_proj` and `up_proj`.
        out_features: by default `in_features`.
        activation, recompute, fp8: as in `gated_mlp`.
        bias, device, dtype: of all three layers, as in `nn.Linear`.

    Example:
        >>> lt.GatedMLP(16, 64, 8)(torch.randn(4, 16)).shape
        torch.Size([4, 8])
    """

    op_name, layer_names = "gated_mlp", ("gate_proj", "up_proj", "down_proj")

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Activation = "silu",
        bias: bool = False,
        recompute: bool = False,
        fp8: BlockScaling | None = None,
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
        if not can_bypass(gate, up, down, fp8=self.fp8):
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
