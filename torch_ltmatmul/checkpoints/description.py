"""A model's frozen layers as a checkpoint states and stores them."""

from typing import Any

import torch
from torch import Tensor, nn

from .._libraries import is_transformers_model
from ..functional import Scaling, dequantize
from ..quantized import QuantizedLinear
from ..quantized.experts import frozen_stacks
from ..quantized.layer import was_conv1d
from ..quantized.offload import Offloads
from ..quantized.weights import GRANULARITIES, scale_shape
from .formats import Scheme, written_config


def frozen_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, QuantizedLinear)}


def has_frozen(model: nn.Module) -> bool:
    return bool(frozen_layers(model) or frozen_stacks(model))


def _scheme(name: str, layer: QuantizedLinear) -> Scheme:
    size, shape = (layer.out_features, layer.in_features), tuple(layer.weight_scale.shape)
    fitting = [each for each in GRANULARITIES if scale_shape(each, *size) == (shape or (1,))]
    if not fitting:
        raise ValueError(f"no format has a scale of {list(shape)} for {name}, of {list(size)}")
    granularity = layer.scaling if layer.scaling in fitting else fitting[0]
    static = layer.input_scale is not None
    # compressed-tensors knows no Conv1D, so transformers can load only its real values.
    return Scheme(granularity, layer.scaling, static, layer.input_limit, was_conv1d(layer))


def quantization_config(model: nn.Module, experts: dict[str, Scaling]) -> dict[str, Any]:
    frozen = frozen_layers(model)
    others = [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if name not in frozen and any(kind.__name__ == "Linear" for kind in type(module).__mro__)
    ]
    prefix = f"{getattr(model, 'base_model_prefix', '')}." if is_transformers_model(model) else "."
    is_base = prefix != "." and not hasattr(model, prefix[:-1])

    def aliases(name: str) -> list[str]:
        """transformers loads a folder into the model with its head, or without."""
        other = prefix + name if is_base else name.removeprefix(prefix)
        is_free = other != name and other not in frozen and other not in others
        return [name, other] if is_free else [name]

    layers = {name: (_scheme(name, layer), layer.in_features) for name, layer in frozen.items()}
    config = written_config(layers, others, aliases, experts)
    if is_base:
        config["ignore"].append("lm_head")
    return config


def with_real_conv1d(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    state, offloads = dict(state), Offloads(model)
    for name, layer in frozen_layers(model).items():
        key = f"{name}.weight".removeprefix(".")
        if was_conv1d(layer) and key in state:
            data = offloads.weight(layer) if state[key].is_meta else state[key]
            # float16 would lose the smallest values, and with them the way back to the same bits.
            dtype = torch.bfloat16 if layer.compute_dtype == torch.float16 else layer.compute_dtype
            real = dequantize(data.cpu(), offloads.stored(layer, "weight_scale").cpu(), dtype)
            state[key] = real.t().contiguous()
    return state
