"""`load_fp8_checkpoint` on good files."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import torch_ltmatmul as lt
from tests.support.checkpoint_files import (
    FBGEMM,
    FORMATS,
    INPUT_SCALE,
    PER_CHANNEL,
    PER_TENSOR,
    PER_TOKEN,
    compressed,
    group,
    safetensors,
    tensors_of,
    write,
)
from tests.support.frozen import (
    E4M3,
    contents,
    quantized_names,
    real_weight,
    relative_error,
    tiny_gpt2,
    tiny_llama,
    two_layers,
)
from tests.support.oracle import assert_equal
from tests.support.stock_models import everything

BLOCK_ONLY = FORMATS["ct_block_only"].config


def empty_model():
    return two_layers(device="meta", dtype=torch.bfloat16)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format(device, tmp_path, name, shards):
    format = FORMATS[name]
    tensors = tensors_of(format)
    model = empty_model()
    path = write(tmp_path, tensors, format.config, shards)
    assert lt.load_fp8_checkpoint(model, str(path), device=device) is model
    assert quantized_names(model) == ["0", "2"]
    assert {t.device.type for t in model.state_dict().values()} == {device}

    layer, scale = model[0], tensors[f"0.{format.scale_name}"]
    assert (layer.scaling, layer.weight_scale.dtype) == (format.scaling, torch.float32)
    assert (layer.input_scale is not None) == format.static
    weight = real_weight(
        tensors["0.weight"], scale.view(-1, 1) if format.granularity == "row" else scale
    )
    assert_equal(real_weight(layer.weight, layer.weight_scale), weight)
    for tokens in (2, 150):
        input = torch.randn(tokens, 200, dtype=torch.bfloat16)
        expected = F.linear(input.double(), weight, tensors["0.bias"].double())
        assert relative_error(layer(input.to(device)), expected) < 0.04


def test_static_inputs_saturate_at_their_scale(device, tmp_path):
    format = FORMATS["plain_static"]
    path = write(tmp_path, tensors_of(format), format.config)
    layer = lt.load_fp8_checkpoint(empty_model(), path, device=device)[0]
    input = torch.full((2, 200), 448 * INPUT_SCALE, device=device, dtype=torch.bfloat16)
    assert_equal(layer(4 * input), layer(input))


def test_fbgemms_bound_caps_the_input(device, tmp_path):
    path = write(tmp_path, tensors_of(FORMATS["fbgemm"]), FBGEMM | {"activation_scale_ub": 8})
    layer = lt.load_fp8_checkpoint(empty_model(), path, device=device)[0]
    input = torch.randn(3, 200, device=device, dtype=torch.bfloat16)
    capped = input.clone()
    input[:2, 0], capped[:2, 0] = -5000, -8
    assert_equal(layer(input), layer(capped))
    input[2, 0] = math.nan
    assert layer(input)[2].isnan().all()


@pytest.mark.parametrize("target", ["2", "re:.*2$"])
def test_each_layer_follows_its_own_group(tmp_path, target):
    config = compressed(group(PER_CHANNEL, PER_TOKEN), group(PER_TENSOR, targets=[target]))
    by_tensor = {k: v for k, v in tensors_of(FORMATS["plain"]).items() if k.startswith("2.")}
    path = write(tmp_path, tensors_of(FORMATS["ct_channel"]) | by_tensor, config)
    model = lt.load_fp8_checkpoint(empty_model(), path)
    assert (model[0].scaling, model[2].scaling) == ("row", "weight_only")


def test_unquantised_tensors_keep_their_parameters_and_dtype(device, tmp_path):
    source = lt.quantize_weights(two_layers(), filter=lambda module, name: name == "0")
    model = two_layers(device=device, dtype=torch.float16)
    kept = model[2].weight
    lt.load_fp8_checkpoint(model, write(tmp_path, source.state_dict()) / "model.safetensors")
    assert model[2].weight is kept
    assert kept.requires_grad
    assert {t.device.type for t in model.state_dict().values()} == {device}
    assert contents(model) == contents(source.half())


def test_a_quantised_model_takes_another_checkpoint(tmp_path):
    source = lt.quantize_weights(two_layers(), "block")
    model = lt.quantize_weights(two_layers(), "tensor")
    lt.load_fp8_checkpoint(model, write(tmp_path, source.state_dict()))
    assert contents(model) == contents(source)
    assert model[0].scaling == "block"


def test_ignored_tensors_are_passed_over(tmp_path):
    path = write(tmp_path, tensors_of(FORMATS["bare_row"]) | {"0.extra": torch.ones(1)})
    model = lt.load_fp8_checkpoint(empty_model(), path, ignore=lambda name: "extra" in name)
    assert quantized_names(model) == ["0", "2"]


@pytest.mark.parametrize("name", ["attention.k_scale", "0.v_scale", "scaled_fp8"])
def test_a_kv_caches_scales_and_comfyuis_marker_are_passed_over(tmp_path, name):
    extra = torch.zeros(0, dtype=E4M3) if name == "scaled_fp8" else torch.ones(1)
    path = write(tmp_path, tensors_of(FORMATS["comfyui"]) | {name: extra})
    assert quantized_names(lt.load_fp8_checkpoint(empty_model(), path)) == ["0", "2"]


@pytest.mark.parametrize(
    ("file", "config", "scaling"),
    [
        ("config.json", {"text_config": {"quantization_config": BLOCK_ONLY}}, "weight_only"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8_PB_WO"}}, "weight_only"),
        ("config.json", {"text_config": None}, "block"),
    ],
)
def test_a_config_is_found_wherever_it_stands(tmp_path, file, config, scaling):
    (write(tmp_path, tensors_of(FORMATS["bare_block"])) / file).write_text(json.dumps(config))
    assert lt.load_fp8_checkpoint(empty_model(), tmp_path)[0].scaling == scaling


def test_a_single_file_wins_over_the_shards_of_an_earlier_save(tmp_path):
    write(tmp_path, tensors_of(FORMATS["bare_row"]), shards=2)
    source = lt.quantize_weights(two_layers(dtype=torch.bfloat16))
    model = lt.load_fp8_checkpoint(empty_model(), write(tmp_path, source.state_dict()))
    assert contents(model) == contents(source)


def test_the_hidden_twins_that_macos_makes_are_passed_over(tmp_path):
    write(tmp_path, tensors_of(FORMATS["bare_row"]), shards=2)
    (tmp_path / "model.safetensors.index.json").unlink()
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\26\7")
    assert quantized_names(lt.load_fp8_checkpoint(empty_model(), tmp_path)) == ["0", "2"]


def test_a_long_load_shows_a_bar_and_a_short_one_does_not(tmp_path, capsys, monkeypatch):
    path = write(tmp_path, tensors_of(FORMATS["bare_row"]))
    monkeypatch.setattr("torch_ltmatmul._progress.QUIET_SECONDS", 600)
    lt.load_fp8_checkpoint(empty_model(), path)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("torch_ltmatmul._progress.QUIET_SECONDS", 0)
    lt.load_fp8_checkpoint(empty_model(), path)
    assert "loading: 100%" in capsys.readouterr().err


def test_the_model_does_not_depend_on_the_file_afterwards(tmp_path):
    file = write(tmp_path, tensors_of(FORMATS["bare_block"])) / "model.safetensors"
    model = lt.load_fp8_checkpoint(empty_model(), tmp_path)
    before = contents(model)
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert contents(model) == before


def test_no_wide_copy_of_a_weight_is_made(tmp_path):
    dtypes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and not out.is_meta and out.numel() >= 24 * 136:
                dtypes.add(out.dtype)
            return out

    path = write(tmp_path, tensors_of(FORMATS["bare_row"]))
    with Watch():
        lt.load_fp8_checkpoint(empty_model(), path)
    assert dtypes - {torch.uint8, torch.int8} == {E4M3}


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("stored", ["once", "under_each_name"])
def test_ties_hold(tmp_path, where, stored):
    def make(**options):
        layers = [nn.Embedding(8, 8, **options), *(nn.Linear(8, 8, **options) for _ in range(3))]
        layers[1].weight, layers[3].weight = layers[0].weight, layers[2].weight
        return nn.Sequential(*layers, layers[2])

    source = lt.quantize_weights(make(), filter=everything)
    assert quantized_names(source) == ["2", "3"]
    if stored == "once":
        safetensors.save_model(source, tmp_path / "model.safetensors")
    else:
        write(tmp_path, {name: tensor.clone() for name, tensor in source.state_dict().items()})
    model = lt.load_fp8_checkpoint(make(device=where), tmp_path)
    assert contents(model) == contents(source)
    assert model[1].weight is model[0].weight
    assert model[3].weight is model[2].weight


def test_a_head_stored_in_fp8_parts_from_its_embedding(tmp_path):
    source = lt.quantize_weights(
        nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8)), filter=everything
    )
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    lt.load_fp8_checkpoint(model, write(tmp_path, source.state_dict()))
    assert contents(model) == contents(source)


def test_reset_parameters_refills_a_meta_buffer_and_no_parameter(device, tmp_path):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.empty(4))
            self.register_buffer("table", torch.empty(4), persistent=False)
            self.reset_parameters()

        def reset_parameters(self):
            nn.init.normal_(self.gain)
            self.table.copy_(torch.arange(4))

    source = Positions()
    with torch.device("meta"):
        model = Positions()
    random_state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="holds no FP8 weight"):
        lt.load_fp8_checkpoint(model, write(tmp_path, source.state_dict()), device=device)
    assert contents(model) == contents(source)
    assert model.table.device.type == device
    assert list(model.state_dict()) == ["gain"]
    assert_equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    "make", [tiny_gpt2, tiny_llama, lambda: tiny_llama(tied=True)], ids=["gpt2", "llama", "tied"]
)
@torch.no_grad()
def test_a_transformers_model_from_the_meta_device(device, tmp_path, make):
    source = lt.quantize_weights(make())
    safetensors.save_model(source, tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = make()
    lt.load_fp8_checkpoint(model, tmp_path, device=device)
    tokens = torch.randint(96, (2, 20), device=device)
    assert_equal(model(tokens).logits, source.to(device)(tokens).logits)
