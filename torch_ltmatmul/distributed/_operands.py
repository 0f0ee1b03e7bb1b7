"""Labels the operands of a call, and checks them whole, so that all ranks raise the same error."""

from typing import NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .._torch_private import replicates_implicitly
from ..functional import BLOCK
from ._shards import Label, Labels, Split, from_plain


class Operand(NamedTuple):
    tensor: DTensor
    labels: Labels


def describe(tensor: Tensor) -> str:
    if isinstance(tensor, DTensor):
        return f"a DTensor {list(tensor.shape)} placed {tensor.placements} on {tensor.device_mesh}"
    return f"a {type(tensor).__name__} {list(tensor.shape)}"


class Operands:
    """The operands of one call, and the size behind each label."""

    def __init__(self, *tensors: Tensor | None) -> None:
        self.mesh: DeviceMesh = next(t.device_mesh for t in tensors if isinstance(t, DTensor))
        self._sizes: dict[Label, int] = {}
        self._shown: dict[Label, tuple[str, Tensor]] = {}

    def _on_mesh(self, name: str, tensor: Tensor, may_be_plain: bool = False) -> DTensor:
        if isinstance(tensor, DTensor):
            if tensor.device_mesh == self.mesh:
                return tensor
        elif may_be_plain or tensor.dim() == 0 or replicates_implicitly():
            if tensor.is_meta or tensor.device.type == self.mesh.device_type:
                return from_plain(tensor, self.mesh)
            raise RuntimeError(
                f"{name} must be on {self.mesh.device_type}, but is on {tensor.device}"
            )
        raise RuntimeError(
            f"{name} must be a DTensor on {self.mesh}, as another operand is, but got "
            f"{describe(tensor)}"
        )

    def shape(self, labels: Labels) -> list[int]:
        return [self._sizes[label] for label in labels]

    def factor(self, name: str, tensor: Tensor, labels: Labels) -> Operand:
        """An input or a weight. Its sizes must be those of the operands before it."""
        if tensor.dim() != len(labels):
            raise RuntimeError(
                f"{name} must be [{', '.join(map(str, labels))}] with {len(labels)} "
                f"dimensions, but got {describe(tensor)}"
            )
        for label, size in zip(labels, tensor.shape, strict=True):
            other_name, other = self._shown.setdefault(label, (name, tensor))
            if self._sizes.setdefault(label, size) != size:
                raise RuntimeError(
                    f"{other_name} and {name} do not match in {label}: got {describe(other)} and "
                    f"{describe(tensor)}"
                )
        return Operand(self._on_mesh(name, tensor), labels)

    def addend(self, name: str, tensor: Tensor | None, labels: Labels) -> Operand | None:
        """A bias or a residual, which broadcasts to a result with these labels."""
        if tensor is None:
            return None
        pairs = list(zip(reversed(labels), reversed(tensor.shape), strict=False))[::-1]
        if len(pairs) < tensor.dim() or any(n not in (self._sizes[at], 1) for at, n in pairs):
            raise RuntimeError(
                f"{name} must broadcast to {self.shape(labels)}, but got {describe(tensor)}"
            )
        own = tuple(label if size == self._sizes[label] else None for label, size in pairs)
        return Operand(self._on_mesh(name, tensor), own)

    def local_scale(
        self, name: str, scale: Tensor | None, operand: Operand, split: Split
    ) -> Tensor | None:
        """The part of an FP8 scale that covers this rank's shard. A plain scale is a whole one."""
        if scale is None or (scale.numel() == 1 and not isinstance(scale, DTensor)):
            return scale
        scale = self._on_mesh(name, scale, may_be_plain=True)
        if scale.numel() == 1:
            return split.local(scale, (None,) * scale.dim())

        *leading, columns = operand.tensor.shape
        *row_labels, column_label = operand.labels
        rows = operand.tensor.shape[:-1].numel()
        width = scale.shape[-1] if scale.dim() > 1 or not leading else 1
        height = scale.numel() // max(width, 1)
        down, across = -(-rows // BLOCK), -(-columns // BLOCK)
        if (height, width) not in ((rows, 1), (rows, across), (down, across)):
            raise RuntimeError(
                f"{name} must have one element, or one for each row or block of "
                f"{describe(operand.tensor)}, but got {describe(scale)}"
            )

        def blocks_along(labels: list[Label], count: int) -> Label:
            cut = [label for label in labels if count > 1 and split.ways(label) > 1]
            if cut and (len(labels) > 1 or self._sizes[cut[0]] % (BLOCK * split.ways(cut[0]))):
                raise RuntimeError(
                    f"{name} has blocks of {BLOCK}, so each rank must hold "
                    f"whole blocks, but {cut[0]} = {self._sizes[cut[0]]} of "
                    f"{list(operand.tensor.shape)} is split {split.ways(cut[0])} ways"
                )
            return cut[0] if cut else None

        if height != rows:
            leading, row_labels = [height], [blocks_along(row_labels, height)]
        labels = (*row_labels, blocks_along([column_label], width))
        shape = (*leading, width)
        if scale.shape != shape:
            scale = DTensor.from_local(scale.full_tensor().reshape(shape), self.mesh)
        return split.local(scale, labels)
