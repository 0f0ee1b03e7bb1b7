"""Frozen stacks of experts as a folder of transformers holds them.

compressed-tensors knows experts only as linear layers, stored one by one. Where transformers does
not store them so, it would take FP8 values for real ones, and the file gets the real ones.
"""

import re
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._stacked import Stack
from ..functional import Scaling
from ..quantized.experts import frozen_stacks
from ..quantized.offload import Offloads
from ..quantized.stacks import by_rows, coarsened, granularity_of, thawed_stack, widened_scale_name

_EXPERT = re.compile(r"\\\.\d+(?=\\\.\w+$)")


class Stored(NamedTuple):
    """What to save, and the granularity of the FP8 experts that each pattern names in the file."""

    state: dict[str, Tensor]
    targets: dict[str, Scaling]


def _as_saved(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    saved: dict[str, Tensor] = revert_weight_conversion(model, state)
    return saved


def _one_by_one(model: Any, name: str, stack: Stack, scale: Tensor) -> dict[str, Tensor] | None:
    """The scale of each expert by its name in the file, if the format has such a scale."""
    _, rows, columns = shape = stack.weight.shape
    if stack.module.is_transposed:
        return None
    try:
        parts = _as_saved(model, {name: torch.empty(shape, device="meta")})
    except (ValueError, RuntimeError):  # a rule that wants the stacks of two modules at once
        return None
    if not all(k.endswith(".weight") and v.shape[1:] == (columns,) for k, v in parts.items()):
        return None
    scales, granularity = {}, granularity_of(stack)
    for key, part in _as_saved(model, {name: by_rows(scale.cpu(), rows)}).items():
        part = part.reshape(-1, scale.shape[-1])  # transformers 5.17 squeezes it
        if (coarse := coarsened(part, columns, granularity)) is None:
            return None
        scales[f"{key}_scale"] = coarse.reshape(1) if granularity == "tensor" else coarse
    first = dict([next(iter(scales.items()))])
    return scales if _as_saved(model, first).keys() == first.keys() else None


def stored_stacks(model: Any, state: dict[str, Tensor], in_original_format: bool) -> Stored:
    """`state` as `save_pretrained` is to get it, which then cuts the weights up itself."""
    state, offloads, targets = dict(state), Offloads(model), {}
    stacks = {name: stack for name, stack in frozen_stacks(model).items() if name in state}
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    real: dict[int, Tensor] = {}
    for name, stack in stacks.items():
        scale = state.pop(f"{name}_scale")
        scale = offloads.stored(stack.module, stack.scale_key) if scale.is_meta else scale
        if state[name].is_meta:
            state[name] = offloads.weight(*stack)
        is_cut = in_original_format and name not in tied
        if is_cut and (scales := _one_by_one(model, name, stack, scale)):
            state |= scales
            for layer in {_EXPERT.sub(r"\\.\\d+", re.escape(k.rpartition(".")[0])) for k in scales}:
                targets[f"re:{layer}$"] = granularity_of(stack)
            continue
        if id(stack.weight) not in real:
            # float16 would lose the smallest values, and with them the way back to the same bits.
            dtype = stack.module.compute_dtype
            dtype = torch.bfloat16 if dtype == torch.float16 else dtype
            real[id(stack.weight)] = thawed_stack(stack, state[name], scale, dtype).cpu()
        state[name], state[widened_scale_name(name)] = real[id(stack.weight)], scale.clone()
    if "block" in targets.values():
        warnings.warn(
            "transformers cannot read experts with block scales from a compressed-tensors folder, "
            "so only torch_ltmatmul.from_pretrained can load this one. With "
            "save_original_format=False, save_pretrained writes their real values, which it reads",
            stacklevel=3,
        )
    return Stored(state, dict(sorted(targets.items())))
