"""Saved folders: transformers loads them to the same model, and we get the same bits back."""

import copy
import json
import pickle
import weakref

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.checkpoint_files import FORMATS, safetensors, tensors_of, write
from tests.support.frozen import (
    assert_same_model,
    each_scaling,
    relative_error,
    tiny_gpt2,
    tiny_llama,
    two_layers,
)
from tests.support.stock_models import everything, llama

transformers = pytest.importorskip("transformers")
AUTO = transformers.AutoModelForCausalLM
TOKENS = torch.arange(48).view(2, 24)


def stated(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


@torch.no_grad()
def assert_ships(model, folder, tolerance=0.05):
    assert stated(folder)["quant_method"] == "compressed-tensors"
    assert_same_model(lt.from_pretrained(AUTO, folder), model)
    with torch.device("meta"):
        empty = AUTO.from_config(transformers.AutoConfig.from_pretrained(folder))
    assert_same_model(lt.load_fp8_checkpoint(empty, folder), model)
    pytest.importorskip("compressed_tensors")
    stock = AUTO.from_pretrained(folder)
    assert relative_error(stock(TOKENS).logits, model(TOKENS).logits) < tolerance


def ragged_llama():
    return llama(hidden_size=192, intermediate_size=320, initializer_range=0.02)


@each_scaling
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
@pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2, ragged_llama])
def test_save_pretrained(tmp_path, make, scaling, dtype):
    make().save_pretrained(tmp_path)
    model = lt.quantize_weights(AUTO.from_pretrained(tmp_path, dtype=dtype), scaling)
    model.save_pretrained(tmp_path, max_shard_size="100KB")  # over the single file
    assert_ships(model, tmp_path, 0.003 if scaling == "weight_only" else 0.05)


def test_layers_of_several_kinds_in_one_model(tmp_path):
    model = lt.convert(tiny_llama())
    for scaling, part in [
        ("block", "up"),
        ("weight_only", "gate"),
        ("tensor", "q_"),
        ("row", "k_"),
    ]:
        lt.quantize_weights(model, scaling, filter=lambda _, name, part=part: part in name)
    lt.quantize_weights(model, filter=lambda _, name: name == "lm_head")
    attention = model.model.layers[0].self_attn
    attention.q_proj.input_scale, attention.k_proj.input_scale = torch.full((2, 1), 0.02).unbind()
    attention.q_proj.input_scale = attention.q_proj.input_scale.clone()
    attention.k_proj.input_limit = 1200.0
    lt.save_fp8_checkpoint(model, tmp_path)
    assert_ships(model, tmp_path)


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0.mlp.up_proj"])
def test_a_model_of_which_only_a_part_was_handed_over(tmp_path, part):
    model = tiny_llama()
    sibling = type(model)(model.config)
    lt.quantize_weights(model.get_submodule(part))
    model.save_pretrained(tmp_path)
    assert_ships(model, tmp_path)
    sibling.save_pretrained(tmp_path)
    assert stated(tmp_path) is None


@pytest.mark.parametrize("load", ["from_pretrained", "load_fp8_checkpoint"])
def test_a_loaded_checkpoint_is_saved_as_what_it_has_become(tmp_path, load):
    source, published, saved = tiny_llama(), tmp_path / "published", tmp_path / "saved"
    source.config.quantization_config = FORMATS["deepseek"].config
    source.config.save_pretrained(published)
    state = lt.quantize_weights(source, "block").state_dict()
    write(published, {k.replace("_scale", "_scale_inv"): v for k, v in state.items()})
    if load == "from_pretrained":
        model = lt.from_pretrained(AUTO, published)
    else:
        model = AUTO.from_config(transformers.AutoConfig.from_pretrained(published)).eval()
        lt.load_fp8_checkpoint(model, published)
    assert_same_model(model, source)
    model.save_pretrained(saved)
    assert_ships(model, saved)
    lt.dequantize_weights(model).save_pretrained(saved)
    assert stated(saved) is None
    assert_same_model(AUTO.from_pretrained(saved), model)


@torch.no_grad()
def test_a_folder_loads_with_or_without_the_head(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = lt.quantize_weights(tiny_llama(tied=True), filter=lambda _, name: "mlp" in name)
    for saved in (model, model.model):
        saved.save_pretrained(tmp_path)
        for auto, expected in [(AUTO, model), (transformers.AutoModel, model.model)]:
            assert_same_model(lt.from_pretrained(auto, tmp_path), expected)
            assert (
                relative_error(auto.from_pretrained(tmp_path)(TOKENS)[0], expected(TOKENS)[0])
                < 0.05
            )


def test_copies_save_themselves_and_nothing_keeps_the_model_alive(tmp_path):
    model = lt.quantize_weights(tiny_llama(), filter=everything)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert isinstance(twin, transformers.LlamaForCausalLM)
        twin.save_pretrained(tmp_path)
        assert_ships(model, tmp_path)
    alive = weakref.ref(lt.quantize_weights(tiny_llama()))
    assert alive() is None


def test_the_file_of_a_gpt2_loads_as_a_state_dict(tmp_path):
    """The Trainer resumes in this way."""
    source, model = (lt.quantize_weights(tiny_gpt2()) for _ in range(2))
    source.save_pretrained(tmp_path)
    model.load_state_dict(safetensors.load_file(tmp_path / "model.safetensors"), strict=False)
    assert_same_model(model, source)


@pytest.mark.parametrize("name", FORMATS)
def test_any_model_from_any_format_comes_back(device, tmp_path, name):
    write(tmp_path, tensors_of(FORMATS[name]), FORMATS[name].config, shards=2)
    model = lt.load_fp8_checkpoint(two_layers(), tmp_path, device=device)
    lt.save_fp8_checkpoint(model, tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert_same_model(lt.load_fp8_checkpoint(two_layers(device="meta"), tmp_path), model)


def test_ties_and_the_rest_of_a_config_stay(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        model[1].weight = model[0].weight
        return model

    (tmp_path / "config.json").write_text('{"width": 8}')
    source = lt.quantize_weights(make())
    lt.save_fp8_checkpoint(source, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["width"] == 8
    assert_same_model(lt.load_fp8_checkpoint(make(), tmp_path), source)


def test_a_refused_save_leaves_the_folder_as_it_was(tmp_path):
    lt.save_fp8_checkpoint(lt.quantize_weights(two_layers()), tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="Sequential has no frozen layer"):
        lt.save_fp8_checkpoint(two_layers(), tmp_path)
    with pytest.raises(ValueError, match=r"cannot save 0\.weight, which is on the meta device"):
        lt.save_fp8_checkpoint(lt.quantize_weights(two_layers(device="meta")), tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
