"""Our part in transformers' loading, as one of its quantizers. Importing this registers it.

Layers stay stock while transformers fills them with FP8 values, and are frozen afterwards.
"""

import ctypes
import mmap
import re
import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import ConversionOps
from transformers.modeling_utils import load_state_dict
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._stacked import Stack
from .._unscaled import WEIGHT_DTYPE, plain
from ..functional import Scaling
from ..quantized.offload import Offloads
from ..quantized.readers import read_layers
from ..quantized.selection import (
    as_rows,
    freeze_layers,
    nothing_frozen,
    quantized_layers,
    select,
)
from ..quantized.stack_selection import freeze_stacks, quantized_stacks, select_stacks
from ..quantized.stacks import quantized_stack, stored_stack
from ..quantized.weights import FrozenWeight, Scales, narrowed, quantized
from .files import open_files
from .formats import (
    BYSTANDERS,
    INPUT_SCALES,
    OF_A_STACK,
    OURS,
    STACK_SCALES,
    WEIGHT_SCALES,
    read_schemes,
)
from .loading import frozen_weight, real_weight
from .matching import Match, Matcher, check_values, some
from .methods import give_methods, strip_config
from .names import Names

_MADV_PAGEOUT = 21


@register_quantization_config(OURS)
class Request(QuantizationConfigMixin):
    """What `from_pretrained` was asked, and the errors that it is to raise."""

    def __init__(self, scaling: Scaling | None, config: dict[str, Any], key_mapping: Any) -> None:
        self.quant_method: Any = OURS
        self.scaling, self.config, self.key_mapping = scaling, config, key_mapping
        self.errors: list[Exception] = []

    def __deepcopy__(self, memo: object) -> "Request":
        return self

    def get(self, key: str, default: Any = None) -> Any:
        """transformers takes a config's own `quantization_config` for a dict."""
        return self.to_dict().get(key, default)

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": OURS}


def _page_out(tensor: Tensor) -> None:
    """A file's pages count as this process's memory for as long as any tensor maps the file."""
    if tensor.is_cpu and not tensor.untyped_storage().resizable():
        offset = tensor.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(tensor.data_ptr() - offset), tensor.nbytes + offset
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), _MADV_PAGEOUT)


class _Quantize(ConversionOps):
    def __init__(self, owner: "Quantizer") -> None:
        self.owner = owner

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {name: self.owner.quantize(name, value) for name, value in input_dict.items()}


@register_quantizer(OURS)
class Quantizer(HfQuantizer):
    """Serves one load. The model that comes out does not refer to it."""

    quantization_config: Request

    def __init__(self, quantization_config: Request, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.scaling = quantization_config.scaling or "row"
        self.matches: list[Match] = []  # of an FP8 checkpoint
        self.chosen: dict[str, Any] = {}  # in any other, by the names of their weights
        self.later: dict[str, nn.Module] = {}  # those of them that wait for the end of the load
        self.scales: dict[nn.Module, Scales] = {}
        self.stacks: dict[str, Stack] = {}  # the experts to freeze, by the names of their weights
        self.stack_scales: dict[str, Scales] = {}  # from the checkpoint, or as they are quantised
        self.to_narrow: set[str] = set()  # the stacks that become FP8 as they are loaded

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = [Path(file) for file in kwargs["checkpoint_files"]]
        _refuse_pickled_fp8([file for file in files if file not in _readable(files)])
        with torch.device("cpu"), open_files(_readable(files)) as stored:
            self._match(model, stored, files[0].parent)
        self.dtypes = {name: tensor.dtype for name, tensor in model.state_dict().items()}
        self.is_fp8 = bool(self.matches)
        if self.is_fp8:
            self._prepare_for_fp8(model)
        else:
            self._choose(model)
        # Only without this does transformers hand us the tensors that we ask for.
        self.pre_quantized = self.is_fp8 and not self.to_narrow

    def _match(self, model: Any, stored: dict[str, Any], folder: Path) -> None:
        request = self.quantization_config
        schemes = read_schemes(folder, request.config)
        names = Names(model, stored, get_model_conversion_mapping(model, request.key_mapping))
        matcher, plain = Matcher(model, names, schemes), set()
        for slot in matcher.slots:
            source = matcher.source(slot)
            if source is not None and matcher.is_frozen(slot, source):
                self.matches.append(matcher.match(slot, source))
            elif source is not None:
                plain |= {part.name for part in source.parts or [source]}
        scales = {name.removesuffix("weight") + key for name in plain for key in WEIGHT_SCALES}
        scales |= {name + end for name in plain if name.endswith("_proj") for end in STACK_SCALES}
        if stray := scales & matcher.unused:
            raise ValueError(f"the weight beside the checkpoint's {some(stray)} is not F8_E4M3")
        layers = [match for match in self.matches if match.slot.stack is None]
        found = {match.scales.scaling for match in layers or self.matches if match.scales}
        if found and request.scaling is not None and found != {request.scaling}:
            message = f"this checkpoint is FP8 already, so it keeps its scaling {sorted(found)}"
            warnings.warn(f"{message} and does not get {request.scaling!r}", stacklevel=1)
        ours = rf"\.({'|'.join((*WEIGHT_SCALES, *INPUT_SCALES, *BYSTANDERS))})$|{OF_A_STACK}"
        ignored = model._keys_to_ignore_on_load_unexpected
        self.ignored, model._keys_to_ignore_on_load_unexpected = ignored, {*(ignored or ()), ours}

    def _prepare_for_fp8(self, model: Any) -> None:
        """transformers gives each tensor the dtype and shape of the parameter that waits for it."""
        sources = {match.slot.name: match.source for match in self.matches}
        for slot, source, scales in self.matches:
            if slot.stack is not None and scales is not None:
                self.stacks[slot.name], self.stack_scales[slot.name] = slot.stack, scales
                self.to_narrow |= set() if source.is_fp8 else {slot.name}
            if source.is_fp8:
                empty = torch.empty(source.shape, dtype=WEIGHT_DTYPE, device="meta")
                setattr(slot.module, slot.key, nn.Parameter(empty, requires_grad=False))
        for name, first in list(model.all_tied_weights_keys.items()):
            if sources.get(name) is not sources.get(first):  # an FP8 head beside its embedding
                del model.all_tied_weights_keys[name]
                model.config.tie_word_embeddings = False

    def _choose(self, model: Any) -> None:
        ties = model.all_tied_weights_keys
        chosen, left = select(model, None)
        self.stacks = select_stacks(model, None)
        if not chosen and not self.stacks:
            warnings.warn(nothing_frozen("from_pretrained", left), stacklevel=1)
        tied = {*ties, *ties.values()}
        self.to_narrow = self.stacks.keys() - tied
        for name, layer in chosen.items():
            (self.later if f"{name}.weight" in tied else self.chosen)[f"{name}.weight"] = layer

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self.chosen or param_name in self.to_narrow

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if self.param_needs_quantization(model, param_name) else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def _quantize_layer(self, name: str, weight: Tensor) -> Tensor:
        layer = self.chosen[name]
        data, scale = quantized(name, as_rows(layer, weight), self.scaling)
        self.scales[layer] = Scales(scale, self.scaling)
        return as_rows(layer, data)

    def _quantize_stack(self, name: str, weight: Tensor) -> Tensor:
        stack = self.stacks[name]
        if self.is_fp8:
            return stored_stack(stack, weight, self.stack_scales[name].weight_scale)
        data, scale = quantized_stack(name, stack, weight, self.scaling)
        self.stack_scales[name] = Scales(scale, self.scaling)
        return data

    def quantize(self, name: str, value: Any) -> Any:
        is_stack, weight = name in self.to_narrow, value[0] if isinstance(value, list) else value
        owner = self.stacks[name] if is_stack else self.chosen.get(name)
        if owner is None:
            return value
        try:
            if weight.shape != owner.weight.shape:
                shapes = f"{list(weight.shape)}, but the model needs {list(owner.weight.shape)}"
                raise ValueError(f"{name} has the shape {shapes}")
            data = (self._quantize_stack if is_stack else self._quantize_layer)(name, weight)
        except Exception as error:
            self.quantization_config.errors.append(error)
            raise
        _page_out(weight)
        return data

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        undo, offloads = ExitStack(), Offloads(model)  # a failed load returns no model to restore
        model._keys_to_ignore_on_load_unexpected = self.ignored
        for key in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(key, None)
        strip_config(model, undo)
        frozen = self._loaded(model, offloads) if self.is_fp8 else self._made(model, offloads)
        freeze_layers(model, frozen, undo)
        stacks = self._frozen_stacks(offloads)
        freeze_stacks(model, stacks, undo)
        plan = model._get_dtype_plan(model.config.dtype)
        for name, tensor in model.state_dict(keep_vars=True).items():
            kept = [dtype for key, dtype in plan.items() if re.search(key.replace("*", ".*"), name)]
            dtype = [*kept, self.dtypes.get(name, tensor.dtype)][0]
            path, _, key = name.rpartition(".")
            layer = model.get_submodule(path)
            if (layer in frozen and key == "weight") or (layer, key) in stacks:
                layer.compute_dtype = dtype
            elif tensor.dtype != dtype:  # transformers 5.17 does not cast what it has renamed
                tensor.data = tensor.data.to(dtype)
            if isinstance(tensor, nn.Parameter):
                check_values(name, plain(tensor))
        give_methods(model, undo, is_whole=True)

    def _loaded(self, model: Any, offloads: Offloads) -> dict[nn.Module, FrozenWeight]:
        read, frozen = read_layers(model), {}
        weights: dict[str, nn.Parameter] = {}
        for match in self.matches:
            if match.slot.stack is not None:
                continue
            (name, layer, *_), source, scales = match
            assert scales is not None
            if source.name not in weights:
                if match.is_widened:
                    data = narrowed(offloads.weight(layer).t(), scales.weight_scale)
                else:
                    data = (
                        offloads.weight(layer)
                        if layer in read
                        else layer.get_parameter("weight").detach()
                    )
                weights[source.name] = nn.Parameter(data.to(WEIGHT_DTYPE), requires_grad=False)
            if layer in read:
                real = real_weight(layer, weights.pop(source.name), scales, self.dtypes[name])
                layer.weight = nn.Parameter(real)
                offloads.put_away(layer, ExitStack())
            else:
                frozen[layer] = frozen_weight(weights[source.name], scales)
        return frozen

    def _frozen_stacks(self, offloads: Offloads) -> dict[Stack, FrozenWeight]:
        frozen, later = {}, {}
        weights: dict[int, nn.Parameter] = {}
        for name, stack in self.stacks.items():
            scales = self.stack_scales.get(name)
            # A weight that goes to disk may be read from the checkpoint again, as it was.
            stored = offloads.stored(*stack)
            if scales is None or not (self.is_fp8 or stored.dtype == WEIGHT_DTYPE):
                later[name] = stack
                continue
            if self.is_fp8 and name not in self.to_narrow:  # transformers may have widened it
                stored = stored.to(WEIGHT_DTYPE)
            if id(stack.weight) not in weights:
                data = stored_stack(stack, stored, scales.weight_scale)
                weights[id(stack.weight)] = nn.Parameter(data, requires_grad=False)
            frozen[stack] = frozen_weight(weights[id(stack.weight)], scales)
        return frozen | quantized_stacks(later, self.scaling, offloads)

    def _made(self, model: Any, offloads: Offloads) -> dict[nn.Module, FrozenWeight]:
        frozen, later = {}, {}
        still_chosen = set(select(model, None).chosen.values()) if self.later else set()
        for name, layer in (self.chosen | self.later).items():
            stored = offloads.stored(layer)
            # A weight that goes to disk may be read from the checkpoint again, as it was.
            if layer in self.scales and stored.dtype == WEIGHT_DTYPE:
                data = nn.Parameter(as_rows(layer, stored).contiguous(), requires_grad=False)
                frozen[layer] = frozen_weight(data, self.scales[layer])
            elif layer in self.scales or (name in self.later and layer in still_chosen):
                later[name.removesuffix(".weight")] = layer
        return frozen | quantized_layers(later, self.scaling, offloads)


def _refuse_pickled_fp8(files: list[Path]) -> None:
    for file in files:
        for name, tensor in load_state_dict(str(file), map_location="meta").items():
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.itemsize == 1:
                raise ValueError(
                    f"{name} in {file} is FP8, and only safetensors files are read with their "
                    "scales. Load it by quantize_weights and load_state_dict, and save it again"
                )


def _readable(files: list[Path]) -> dict[Path, list[str]]:
    return {file: [] for file in files if file.suffix == ".safetensors"}
