"""Writes models with frozen layers as compressed-tensors folders."""

import json
import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._changes import check_model
from .._libraries import is_transformers_model
from ..quantized.offload import Offloads
from .description import has_frozen, quantization_config, with_real_conv1d
from .files import INDEX, SINGLE, find_files, read_json, safetensors_library
from .formats import CONFIG_KEYS
from .methods import give_methods


def _write_plain_model(model: nn.Module, folder: Path, config: dict[str, Any]) -> None:
    state, offloads = model.state_dict(keep_vars=True), Offloads(model)
    if offloads:
        raise ValueError("Accelerate has offloaded this model: save it before it is dispatched")
    once = {id(tensor): name for name, tensor in reversed(state.items())}  # ties are stored once
    tensors = {k: v for k, v in model.state_dict().items() if once[id(state[k])] == k}
    for name, tensor in tensors.items():
        if type(tensor) is not Tensor or tensor.is_meta:
            kind = "on the meta device" if type(tensor) is Tensor else f"a {type(tensor).__name__}"
            raise ValueError(f"cannot save {name}, which is {kind}")
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if tensor.nbytes != tensor.untyped_storage().nbytes() or not tensor.is_contiguous()
        else tensor
        for name, tensor in with_real_conv1d(model, tensors).items()
    }
    safetensors_library().torch.save_file(tensors, folder / SINGLE, {"format": "pt"})
    config = {key: value for key, value in config.items() if key not in CONFIG_KEYS}
    text = json.dumps(config | {CONFIG_KEYS[0]: quantization_config(model, {})}, indent=2)
    (folder / "config.json").write_text(text + "\n", encoding="utf-8")


def save_fp8_checkpoint(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a model with frozen layers as a compressed-tensors folder.

    `load_fp8_checkpoint` gets the same bits and scalings back. A transformers model is written by
    its `save_pretrained`, so transformers and `from_pretrained` load it too. Files in the folder
    are replaced only once all the new ones are written.

    Args:
        model: Any module that has a `QuantizedLinear` or frozen experts.
        folder: It is made if need be. The weights of an earlier checkpoint in it are removed.

    Example:
        >>> import os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     lt.save_fp8_checkpoint(lt.quantize_weights(lt.MLP(32, 64)), folder)
        ...     sorted(os.listdir(folder))
        ['config.json', 'model.safetensors']
    """
    check_model(model)
    if not has_frozen(model):
        raise ValueError(
            f"this {type(model).__name__} has no frozen layer: call quantize_weights first"
        )
    if getattr(model, "_hf_peft_config_loaded", False):
        raise ValueError(
            "this model has an adapter. Save that with save_pretrained, or call "
            "dequantize_weights, merge it, and call quantize_weights"
        )
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    stale = [folder / SINGLE, folder / INDEX]
    with suppress(ValueError):
        stale += find_files(folder) if (folder / INDEX).exists() else []
    with tempfile.TemporaryDirectory(dir=folder, prefix=".") as temporary:
        if is_transformers_model(model):
            with ExitStack() as restore:
                give_methods(model, restore, is_whole=True)
                model.save_pretrained(temporary)  # type: ignore[operator]
        else:
            _write_plain_model(model, Path(temporary), read_json(folder / "config.json"))
        written = [file.replace(folder / file.name) for file in sorted(Path(temporary).iterdir())]
    for file in set(stale) - set(written):
        file.unlink(missing_ok=True)
