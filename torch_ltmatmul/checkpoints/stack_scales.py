"""Reads the scales of a stack of experts, which a file may hold one by one."""

import torch
from torch import Tensor

from .._stacked import Stack
from ..functional import BLOCK, Scaling
from ..quantized.stacks import by_rows, coarsened, stack_scale_shape, widened_scale_name
from ..quantized.weights import GRANULARITIES, Scales, weight_granularity
from .files import StoredTensor
from .formats import STACK_INPUT_SCALES, STACK_SCALES, Schemes
from .names import Names
from .scales import lacks_scale, read_scale, read_scales


def _misfit(scale: StoredTensor, shapes: str, weight: StoredTensor) -> ValueError:
    return ValueError(
        f"{scale.name} must have {shapes} for a stack of {list(weight.shape)}, but has "
        f"{list(scale.shape)}"
    )


def _rearranged(weight: StoredTensor) -> ValueError:
    return ValueError(
        f"the model rearranges {weight.parts[0].name} across the blocks of its scale: load the "
        "unquantised checkpoint and quantise that"
    )


def _compact(scale: Tensor, columns: int, stated: Scaling) -> Tensor:
    """Gate and up may each have a scale, or blocks of their own. Those then stay by rows."""
    for granularity in dict.fromkeys((stated, "row" if scale.shape[-1] == 1 else "block")):
        if (coarse := coarsened(scale, columns, granularity)) is not None:
            return coarse
    return scale.contiguous()


class StackReader:
    """Takes the names of the scales that it reads out of `unused`."""

    def __init__(self, names: Names, schemes: Schemes, unused: set[str]) -> None:
        self.names, self.schemes, self.unused = names, schemes, unused

    def _take(self, *names: str) -> StoredTensor | None:
        tables = self.names.stored, self.names.renamed
        found = next((table[name] for name in names for table in tables if name in table), None)
        self.unused.discard(found.name if found else "")
        return found

    def _beside(self, weight: StoredTensor, name: str) -> StoredTensor:
        """The scale of a weight that is stored as a stack. Inputs are never cast."""
        self._take(*(each + end for each in (weight.name, name) for end in STACK_INPUT_SCALES))
        scale = self._take(*(each + end for each in (weight.name, name) for end in STACK_SCALES))
        if scale is None:
            raise lacks_scale(weight)
        return scale

    def _whole(self, stack: Stack, weight: StoredTensor, scale: StoredTensor) -> Tensor:
        """For a scale in the model's own layout."""
        shape = stack.as_rows(torch.empty(weight.shape, device="meta")).shape
        shapes = [stack_scale_shape(each, shape) for each in GRANULARITIES]
        shapes.append((*shape[:2], shapes[-1][-1]))
        own = [list(stack.as_rows(torch.empty(each, device="meta")).shape) for each in shapes]
        if scale.shape == shape[:1]:
            return read_scale(scale).reshape(shapes[0])
        if list(scale.shape) not in own:
            raise _misfit(scale, f"the shape {' or '.join(map(str, own[:3]))}", weight)
        return stack.as_rows(read_scale(scale)).contiguous()

    def _one_by_one(self, stack: Stack, weight: StoredTensor) -> Tensor:
        scales, stated = [], set[Scaling]()
        for part in weight.parts:
            if part.dtype != weight.dtype:
                raise ValueError(f"{part.name} must be {weight.dtype}, but is {part.dtype}")
            layer = part.name.removesuffix("weight")
            scheme = self.schemes.of([layer.removesuffix(".")], ["Linear"])
            take = lambda keys, layer=layer: self._take(*(layer + key for key in keys))  # noqa: E731
            found = read_scales(part, scheme, take)
            stated.add(scheme.granularity or weight_granularity(found.scaling))
            scales.append(
                by_rows(found.weight_scale.view(len(found.weight_scale), -1), part.shape[0])
            )
        width = max(each.shape[1] for each in scales)
        scale = stack.as_rows(weight.join(*(each.expand(-1, width) for each in scales)))
        *leading, columns = stack.as_rows(torch.empty(weight.shape, device="meta")).shape
        if scale.shape not in ((*leading, 1), (*leading, -(-columns // BLOCK))):
            raise _rearranged(weight)
        return _compact(scale, columns, max(stated, key=GRANULARITIES.index))

    def _spread(self, part: StoredTensor, name: str) -> Tensor:
        """The scale of each element of a stored stack, whichever way that lies."""
        stored = self._beside(part, name)
        scale = read_scale(stored)
        scale = scale[:, None, None] if scale.dim() == 1 else scale
        sizes = zip(scale.shape[1:], part.shape[1:], strict=False)
        fits = all(size in (1, whole, -(-whole // BLOCK)) for size, whole in sizes)
        if scale.dim() != 3 or len(scale) != part.shape[0] or not fits:
            raise _misfit(stored, "a value for each expert, row or block", part)
        return by_rows(by_rows(scale, part.shape[1]).mT, part.shape[2]).mT

    def _converted(self, stack: Stack, weight: StoredTensor) -> Tensor:
        """For stacks that the model transposes, joins or permutes as it loads them."""
        full = stack.as_rows(weight.join(*(self._spread(p, weight.name) for p in weight.parts)))
        for scale in (full[..., :1], full[..., ::BLOCK]):
            if bool((by_rows(scale.mT, full.shape[2]).mT == full).all()):
                coarse = (coarsened(scale, full.shape[2], each) for each in ("tensor", "block"))
                return next((each for each in coarse if each is not None), scale.contiguous())
        raise _rearranged(weight)

    def is_widened(self, name: str) -> bool:
        return widened_scale_name(name) in self.names.renamed

    def scales(self, name: str, stack: Stack, weight: StoredTensor) -> Scales:
        """For the stack that the model calls `name`, in the model's layout."""
        if not weight.is_fp8:
            stored = self._take(widened_scale_name(name))
            assert stored is not None
            scale = self._whole(stack, weight, stored)
        elif not weight.parts:
            scale = self._whole(stack, weight, self._beside(weight, name))
        elif len(weight.parts[0].shape) == 2:
            scale = self._one_by_one(stack, weight)
        else:
            scale = self._converted(stack, weight)
        return Scales(stack.as_rows(scale).contiguous(), "weight_only")
