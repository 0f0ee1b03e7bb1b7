"""Writes small checkpoints in each published FP8 format."""

import json
from typing import NamedTuple

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.frozen import two_layers

safetensors = pytest.importorskip("safetensors.torch")

INPUT_SCALE = 2.0**-6


def group(weights, inputs=None, targets=("Linear",)):
    """A config group of compressed-tensors."""
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    return {
        "targets": targets,
        "weights": fp8 | weights,
        "input_activations": inputs and fp8 | inputs,
    }


def compressed(*groups):
    named = {f"group_{i}": each for i, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": named}


class Format(NamedTuple):
    config: dict | None
    granularity: str
    scaling: str
    static: bool = False
    scale_name: str = "weight_scale"
    scale_dtype: torch.dtype = torch.float32
    squeezed: bool = False
    input_name: str = "input_scale"


PER_TENSOR, PER_CHANNEL = {"strategy": "tensor"}, {"strategy": "channel"}
PER_TOKEN = {"strategy": "token", "dynamic": True}
PER_GROUP = {"strategy": "group", "group_size": 128, "dynamic": True}
PER_BLOCK = {"strategy": "block", "block_structure": [128, 128]}
DEEPSEEK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
PLAIN = {"quant_method": "fp8", "activation_scheme": "dynamic"}
FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}

FORMATS = {
    "ct_tensor": Format(compressed(group(PER_TENSOR, PER_TENSOR)), "tensor", "tensor", True),
    "ct_channel": Format(
        compressed(group(PER_CHANNEL, PER_TOKEN)), "row", "row", scale_dtype=torch.bfloat16
    ),
    "ct_block": Format(compressed(group(PER_BLOCK, PER_GROUP)), "block", "block"),
    "ct_channel_static": Format(compressed(group(PER_CHANNEL, PER_TENSOR)), "row", "tensor", True),
    "ct_tensor_token": Format(compressed(group(PER_TENSOR, PER_TOKEN)), "tensor", "row"),
    "ct_channel_only": Format(compressed(group(PER_CHANNEL)), "row", "weight_only"),
    "ct_block_only": Format(compressed(group(PER_BLOCK)), "block", "weight_only"),
    "deepseek": Format(DEEPSEEK, "block", "block", scale_name="weight_scale_inv"),
    "qwen": Format(DEEPSEEK, "block", "block", False, "weight_scale_inv", torch.bfloat16),
    "plain": Format(PLAIN, "tensor", "row", squeezed=True),
    "plain_static": Format(PLAIN | {"activation_scheme": "static"}, "tensor", "tensor", True),
    "fbgemm": Format(FBGEMM, "row", "row"),
    "ministral": Format(
        PLAIN | {"activation_scheme": "static", "weight_block_size": None},
        *("tensor", "tensor", True, "weight_scale_inv", torch.bfloat16, True, "activation_scale"),
    ),
    "modelopt": Format({"quant_method": "modelopt", "quant_algo": "FP8"}, "tensor", "tensor", True),
    "modelopt_library": Format({"quant_library": "modelopt"}, "tensor", "tensor", True),
    "modelopt_channel": Format(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        *("row", "row"),
        squeezed=True,
    ),
    "comfyui": Format(None, "tensor", "tensor", True, "scale_weight", input_name="scale_input"),
    "bare_tensor": Format(None, "tensor", "tensor", True),
    "bare_row": Format(None, "row", "row", squeezed=True),
    "bare_block": Format(None, "block", "block"),
}


def tensors_of(format):
    """The state of a `two_layers` model in `format`."""
    tensors = two_layers(dtype=torch.bfloat16).state_dict()
    for layer in ("0", "2"):
        weight = tensors[f"{layer}.weight"]
        weight[:, 128:] *= 4  # so that a scale in the wrong place shows
        weight[::2] *= 2
        tensors[f"{layer}.weight"], scale = lt.quantize(weight, format.granularity)
        scale = scale.squeeze() if format.squeezed else scale
        tensors[f"{layer}.{format.scale_name}"] = scale.to(format.scale_dtype)
        if format.static:
            tensors[f"{layer}.{format.input_name}"] = torch.tensor([INPUT_SCALE])
    return tensors


def write(folder, tensors, config=None, shards=1):
    """Shards take the tensors in turn, which parts weights from their scales."""
    if config is not None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    if shards == 1:
        safetensors.save_file(tensors, folder / "model.safetensors")
        return folder
    files = {name: f"part-{i % shards}.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        safetensors.save_file(part, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder
