"""A style for `parallelize_module` under which a block stays fused."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from ..nn import LinearActivation
from ._shards import from_plain


def _output_dim(layer: nn.Module) -> int | None:
    """The dimension of a linear layer's weight that counts outputs; `None` for other modules."""
    if any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__):  # GPT-2's
        return 1
    return 0 if isinstance(layer, nn.Linear | LinearActivation) else None


def _distribute_inputs(
    mesh: DeviceMesh,
    input_layout: Placement,
    output_layout: Placement,
    _: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The first argument is the input. Another tensor is a residual, which lies like the output."""
    layouts = iter([input_layout])

    def distributed(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        layout = next(layouts, output_layout)
        return value if isinstance(value, DTensor) else from_plain(value, mesh, layout)

    named = sorted(kwargs, key=lambda name: name == "residual")
    return tuple(map(distributed, args)), {name: distributed(kwargs[name]) for name in named}


def _place_output(layout: Placement, local: bool, _: nn.Module, __: Any, out: DTensor) -> Tensor:
    if out.placements != (layout,):
        out = out.redistribute(placements=[layout], async_op=True)
    return out.to_local() if local else out


class BlockParallel(ParallelStyle):
    """Splits the hidden units of an MLP block over a 1-D mesh, and keeps the block fused.

    It shards as `ColwiseParallel` and `RowwiseParallel` would on the block's layers, but hooks the
    block and not them. It serves `MLP`, `GatedMLP` and converted blocks, GPT-2's too.

    Args:
        input_layouts: how a plain input lies. `Shard(1)` is sequence parallelism.
        output_layouts: how the output is to lie, and how a plain residual does.
        use_local_output: returns the local shard in the place of a `DTensor`.
        output_layer: the name of the layer that reads the hidden units; by default the last one.

    Example:
        >>> from torch.distributed.tensor import Shard
        >>> style = lt.distributed.BlockParallel(input_layouts=Shard(1), output_layouts=Shard(1))
        >>> plan = {"mlp": style}  # for parallelize_module(layer, mesh, plan)
    """

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
        output_layer: str | None = None,
    ) -> None:
        super().__init__()
        self.input_layouts = input_layouts or Replicate()
        self.output_layouts = output_layouts or Replicate()
        self.use_local_output = use_local_output
        self.output_layer = output_layer

    def _placements(self, block: nn.Module) -> dict[tuple[nn.Module, str], Placement]:
        children = {name: (layer, _output_dim(layer)) for name, layer in block.named_children()}
        layers = {name: (layer, dim) for name, (layer, dim) in children.items() if dim is not None}
        last = self.output_layer or next(reversed(layers), None)
        if len(layers) not in (2, 3) or last not in layers:
            raise ValueError(
                "BlockParallel needs a block of two or three linear layers with output_layer="
                f"{last!r} among them, but {type(block).__name__} has {list(layers)}"
            )
        placements: dict[tuple[nn.Module, str], Placement] = {}
        for name, parameter in block.named_parameters(remove_duplicate=False):
            owner, _, kind = name.rpartition(".")
            if isinstance(parameter, DTensor):
                raise ValueError(f"{name} is distributed already, as {parameter.placements}")
            if owner not in layers or kind not in ("weight", "bias"):
                raise ValueError(f"BlockParallel shards weights and biases alone, but found {name}")
            layer, dim = layers[owner]
            if kind == "weight":
                placements[layer, kind] = Shard(1 - dim if owner == last else dim)
            else:
                placements[layer, kind] = Replicate() if owner == last else Shard(0)
        return placements

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        sharded = {}
        for (layer, name), placement in self._placements(module).items():
            whole = layer.get_parameter(name)
            shard = distribute_tensor(
                whole.detach(), device_mesh, [placement], src_data_rank=self.src_data_rank
            )
            sharded[layer, name] = nn.Parameter(shard, whole.requires_grad)
        for (layer, name), parameter in sharded.items():
            layer.register_parameter(name, parameter)
        module.register_forward_pre_hook(
            partial(_distribute_inputs, device_mesh, self.input_layouts, self.output_layouts),
            with_kwargs=True,
        )
        module.register_forward_hook(
            partial(_place_output, self.output_layouts, self.use_local_output)
        )
        return module
