"""`load_fp8_checkpoint` on bad files: the error names the cause, and the model stays as it was."""

import json
import math
import os
import re
import sys

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.checkpoint_files import (
    DEEPSEEK,
    FBGEMM,
    FORMATS,
    PER_CHANNEL,
    PER_GROUP,
    compressed,
    group,
    tensors_of,
    write,
)
from tests.support.frozen import E4M3, two_layers, unchanged

INDEX = "model.safetensors.index.json"


def assert_refused(path, message, error=ValueError, model=None):
    for each in [two_layers(), two_layers(device="meta")] if model is None else [model]:
        with unchanged(each), pytest.raises(error, match=re.escape(message)):
            lt.load_fp8_checkpoint(each, path)


@pytest.fixture
def sharded(tmp_path):
    format = FORMATS["ct_channel"]
    return write(tmp_path, tensors_of(format), format.config, shards=2)


@pytest.mark.parametrize(
    ("format", "name", "value", "message"),
    [
        ("ct_channel", "2.weight_scale", None, "lacks 2.weight_scale"),
        ("deepseek", "2.weight_scale_inv", None, "2.weight_scale_inv"),
        ("ct_tensor", "2.input_scale", None, "lacks 2.input_scale"),
        ("plain", "0.bias", None, "lacks 0.bias"),
        ("plain", "2.weight", None, "lacks 2.weight"),
        ("plain", "2.input_scale", torch.ones(1), "no use for the checkpoint's 2.input_scale"),
        ("plain", "7.weight_scale", torch.ones(1), "no use for the checkpoint's 7.weight_scale"),
        ("plain", "2.weight_scale_inv", torch.ones(1), "checkpoint's 2.weight_scale_inv"),
        ("plain", "2.weight", torch.ones(24, 136), "no use for the checkpoint's 2.weight_scale"),
        ("plain", "2.weight_scale", torch.ones(24, 1), "2.weight_scale must have the shape [1]"),
        ("fbgemm", "2.weight_scale", torch.ones(1, 24), "[24, 136], but has [1, 24]"),
        ("ct_block", "2.weight_scale", torch.ones(2, 1), "must have the shape [1, 2]"),
        ("bare_row", "2.weight_scale", torch.ones(5), "[1] or [24, 1] or [1, 2]"),
        ("ct_tensor", "2.input_scale", torch.ones(2), "2.input_scale must have one element"),
        ("ct_tensor", "2.input_scale", torch.zeros(1), "2.input_scale must be positive"),
        ("ct_tensor", "2.input_scale", torch.tensor([math.inf]), "2.input_scale must be finite"),
        ("ct_block", "2.weight_scale", torch.tensor([[1, math.nan]]), "finite, but holds nan"),
        ("plain", "2.weight_scale", torch.tensor(1e300, dtype=torch.float64), "must be finite"),
        ("plain", "2.weight_scale", torch.tensor(1), "2.weight_scale must hold floating-point"),
        (
            "plain",
            "2.weight",
            torch.ones(136, 24).to(E4M3),
            "[136, 24], but the model needs [24, 136]",
        ),
        ("plain", "2.weight", torch.ones(24, 136).to(torch.float8_e5m2), "but is F8_E5M2"),
        ("plain", "2.weight", torch.ones(24, 136, dtype=torch.int8), "2.weight must hold floating"),
        ("plain", "0.bias", torch.ones(136).to(E4M3), "0.bias is FP8"),
        ("plain", "2.weight", torch.full((24, 136), math.nan).to(E4M3), "2.weight holds a NaN"),
        ("plain", "2.weight", torch.full((24, 136), -math.nan).to(E4M3), "2.weight holds a NaN"),
        ("plain", "0.bias", torch.tensor([1] * 135 + [math.nan]), "0.bias holds a NaN"),
        ("plain", "0.bias", torch.ones(1), "0.bias has the shape [1]"),
    ],
)
def test_a_bad_tensor(tmp_path, format, name, value, message):
    tensors = tensors_of(FORMATS[format]) | {name: value}
    tensors = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    assert_refused(write(tmp_path, tensors, FORMATS[format].config), message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "awq"}, "but is 'awq'"),
        (DEEPSEEK | {"weight_block_size": [64, 64]}, "but is [64, 64]"),
        (DEEPSEEK | {"activation_scheme": "delayed"}, "but is 'delayed'"),
        (FBGEMM | {"activation_scale_ub": -1}, "positive number, but is -1"),
        (compressed(group(PER_CHANNEL | {"type": "int"})), "weights.type must be 'float'"),
        (compressed(group(PER_CHANNEL | {"num_bits": 4})), "weights.num_bits must be 8"),
        (compressed(group(PER_CHANNEL | {"symmetric": False})), "weights.symmetric"),
        (compressed(group(PER_GROUP)), "but is 'group'"),
        (compressed(group(PER_CHANNEL, PER_GROUP | {"group_size": 32})), "but is 32"),
        (compressed(group(PER_CHANNEL)) | {"transform_config": {"a": 1}}, "transform_config"),
        (compressed(group(PER_CHANNEL, targets=["re:("])), "malformed quantization_config"),
        (compressed(group(PER_CHANNEL, targets=["re:.*proj"])), "['re:.*proj'] match no layer"),
        (compressed(group(PER_CHANNEL), group(PER_CHANNEL, targets=["3"])), "['3'] match no layer"),
        (compressed(group(PER_CHANNEL, targets=["0"])), "2 is stored in FP8, but matches none"),
        (compressed(group(PER_CHANNEL)) | {"torch_ltmatmul": {"0": {"scaling": 1}}}, "but is 1"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "but is 'NVFP4'"),
        ({"quant_method": "compressed-tensors"}, "config_groups"),
        ("fp8", "config.json has a malformed quantization_config"),
    ],
)
def test_a_bad_config(tmp_path, config, message):
    assert_refused(write(tmp_path, tensors_of(FORMATS["ct_channel"]), config), message)


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_truncated_file(sharded, kept):
    file = sharded / "part-1.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    assert_refused(sharded, "part-1.safetensors is truncated")


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("text", [b'{"weight_map": {', b"[]", b"\xff\xfe\xfd"])
def test_broken_json(sharded, name, text):
    (sharded / name).write_bytes(text)
    assert_refused(sharded, name)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"ghost": "part-0.safetensors"}, "part-0.safetensors lacks ghost"),
        ({"0.bias": "../part-0.safetensors"}, "must name a file in its folder for 0.bias"),
        ({"0.bias": 3}, "must name a file in its folder for 0.bias"),
    ],
)
def test_a_wrong_index(sharded, entry, message):
    weight_map = json.loads((sharded / INDEX).read_text())["weight_map"]
    (sharded / INDEX).write_text(json.dumps({"weight_map": weight_map | entry}))
    assert_refused(sharded, message)


@pytest.mark.parametrize("name", ["config.json", INDEX, "part-1.safetensors"])
def test_a_git_lfs_pointer_or_a_dangling_link(sharded, name):
    (sharded / name).write_text("version https://git-lfs.github.com/spec/v1\nsize 1\n")
    assert_refused(sharded, f"{name} is a Git LFS pointer")
    (sharded / name).unlink()
    (sharded / name).symlink_to("gone")
    assert_refused(sharded, f"{name} does not exist: it is a link to gone", FileNotFoundError)


@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_a_huge_json_file_is_not_read(sharded, name):
    os.truncate(sharded / name, 4 << 30)
    assert_refused(sharded, f"{name} has 4294967296 bytes, over the limit of 67108864")


def test_missing_files(sharded):
    (sharded / "part-1.safetensors").unlink()
    assert_refused(sharded, "part-1.safetensors does not exist", FileNotFoundError)
    assert_refused(sharded / "typo", "typo does not exist", FileNotFoundError)
    (sharded / "empty").mkdir()
    assert_refused(sharded / "empty", "empty holds no .safetensors file", FileNotFoundError)


def test_a_tensor_in_two_files(sharded):
    (sharded / INDEX).unlink()
    (sharded / "copy.safetensors").write_bytes((sharded / "part-0.safetensors").read_bytes())
    assert_refused(sharded, "0.bias is in both")


def test_another_models_names_are_shown_beside_ours(sharded):
    assert_refused(sharded, "lacks bias, weight (it has 0.bias, 0.weight", model=nn.Linear(2, 2))


def test_an_fp8_weight_for_an_unknown_subclass(sharded):
    model = two_layers()
    model[2] = type("Custom", (nn.Linear,), {})(136, 24, bias=False)
    assert_refused(sharded, "2.weight belongs to a Custom", model=model)


def test_an_unquantised_weight_for_a_quantised_layer(tmp_path):
    path = write(tmp_path, two_layers().state_dict())
    assert_refused(path, "0.weight must be F8_E4M3", model=lt.quantize_weights(two_layers()))


def test_tied_tensors_that_differ(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    write(tmp_path, model.state_dict())
    model[1].weight = model[0].weight
    assert_refused(tmp_path, "ties 0.weight to 1.weight, but their values differ", model=model)


def test_a_meta_buffer_that_nothing_fills(sharded):
    model = two_layers(device="meta")
    model[0].register_buffer("table", torch.ones(4, device="meta"), persistent=False)
    assert_refused(sharded, "the buffer 0.table is on the meta device", model=model)


def test_without_safetensors_the_remedy_is_named(sharded, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert_refused(sharded, "pip install safetensors", ImportError)
