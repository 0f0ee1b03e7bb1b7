"""PEFT's LoRA layers, and our own blocks that have them as layers."""

from functools import cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._classes import Method, override_of
from ..._torch_private import has_global_hooks
from ..._unscaled import WEIGHT_DTYPE
from ...nn import MLP, GatedMLP
from ..adapters import (
    LORA_A,
    REPLACES,
    Operands,
    Replaced,
    bypassing,
    can_take,
    inside,
    is_taken,
    run_block,
    run_layer,
    safe_to_keep,
)
from .patches import instructions, passing_for
from .probing import agrees, drawing

# All that the forward of PEFT 0.18 to 0.22 reads. Another name may be another option.
_NAMES = (
    "_check_forward_args pop VARIANT_KWARG_KEYS _mixed_batch_forward disable_adapters merged "
    "unmerge base_layer dtype to keys active_adapters lora_A lora_B lora_dropout scaling weight "
    "_cast_input_dtype lora_variant forward"
)
_READS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "IMPORT_NAME")


def _matrix(weight: Tensor) -> Any:
    call: Any = partial(F.linear, weight=weight)
    call.weight = weight
    return call


def _adds_the_adapter(forward: FunctionType) -> bool:
    """Runs it on a stand-in for a layer, in each state that we compute."""
    with drawing() as draw:
        input, mask, weight, down, up = draw(4, 6), draw(4, 6), draw(5, 6), draw(2, 6), draw(5, 2)
        layer = {
            "base_layer": _matrix(weight),
            "lora_A": {"own": _matrix(down)},
            "lora_B": {"own": _matrix(up)},
            "lora_dropout": {"own": mask.mul},
            "scaling": {"own": 0.75},
            "lora_variant": {},
            "active_adapters": ["another layer's", "own"],
        }
        helpers = SimpleNamespace(
            _check_forward_args=lambda *_, **__: None, _cast_input_dtype=lambda x, dtype: x
        )
        base = input @ weight.T
        adapted = base + 0.75 * (input * mask) @ down.T @ up.T
        for merged, disabled in (False, False), (True, False), (False, True):
            state = {"merged": merged, "disable_adapters": disabled}
            result = forward(SimpleNamespace(**layer, **vars(helpers), **state), input)
            expected = base if merged or disabled else adapted
            if not agrees(result, expected.double(), torch.float32):
                return False
    return True


@cache
def is_known(forward: Any) -> bool:
    """Whether the forward of PEFT's layer computes what `adapters` takes it to, and no more."""
    if not isinstance(forward, FunctionType) or forward.__closure__:
        return False
    for each in instructions(forward.__code__):
        is_new = each.opname in _READS and each.argval not in _NAMES.split()
        if is_new or each.opname in _WRITES:
            return False
    try:
        return _adds_the_adapter(forward)
    except Exception:  # the stand-in lacks whatever we do not know of
        return False


def is_known_class(kind: Any) -> bool:
    """Its forward hands the input to one more method, which must be PEFT's own cast."""
    scope = getattr(getattr(kind, "_cast_input_dtype", None), "__globals__", {})
    return str(scope.get("__name__")).startswith("peft.") and is_known(kind.forward)


def check_matrices(layer: Any, name: str) -> None:
    """Older releases of PEFT give an adapter the dtype of the weight, also of a frozen one."""
    for matrix in layer.lora_A.parameters():
        if matrix.dtype is WEIGHT_DTYPE:
            raise TypeError(
                f"the adapter of {name} has matrices of {matrix.dtype}, which cannot run or train. "
                "PEFT before 0.19 makes them so on a frozen layer: upgrade it, or add the adapters "
                "before quantize_weights"
            )


def make_forward(stock: type[nn.Module], name: str) -> Method:
    original = getattr(stock, name)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and can_take(args[0]) and not has_global_hooks():
            found = inside(self, args[0].device, replaced)
            if not isinstance(found, str) and found[LORA_A] is not None:
                return run_layer(safe_to_keep(args[0], self), found)
        return getattr(stock, name)(self, *args, **kwargs)

    # A pickle may come from a process with another release of PEFT.
    cast = getattr(stock, "_cast_input_dtype", None)
    replaced = Replaced(stock, original if is_known_class(stock) else None, cast, forward)
    setattr(passing_for(original, forward), REPLACES, replaced)
    return forward


def is_adapted_block(module: nn.Module) -> bool:
    return type(module) in (MLP, GatedMLP) and any(map(is_taken, module.children()))


def has_block_forward(block: nn.Module) -> bool:
    override = override_of(type(block))
    return override is not None and override.make is make_block_forward


def block_layers(block: Any, device: torch.device) -> list[Operands] | None:
    """Those of one of our own blocks, if it has an active adapter and can run as one op."""
    layers, is_adapted = [], False
    for name in block.layer_names:
        found = bypassing(block._modules[name], device)
        if isinstance(found, str):
            return None
        layers.append(found)
        is_adapted = is_adapted or found[LORA_A] is not None
    return layers if is_adapted and not has_global_hooks() else None


def make_block_forward(stock: type[nn.Module], name: str) -> Method:
    def forward(self: Any, input: Tensor, residual: Tensor | None = None) -> Any:
        layers = block_layers(self, input.device) if can_take(input) else None
        if layers is None:
            return getattr(stock, name)(self, input, residual)
        return run_block(self.op_name, safe_to_keep(input, self), layers, self.activation, residual)

    return passing_for(getattr(stock, name), forward)  # type: ignore[no-any-return]
