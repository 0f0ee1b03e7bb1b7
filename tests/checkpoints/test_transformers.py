"""`from_pretrained`, and `load_fp8_checkpoint` on the folders that transformers writes."""

import copy
import math
import os

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.checkpoint_files import FORMATS, safetensors, write
from tests.support.frozen import (
    assert_same_model,
    each_scaling,
    quantized_names,
    real_weight,
    relative_error,
    tiny_gpt2,
    tiny_llama,
)
from tests.support.oracle import assert_equal
from tests.support.stock_models import SIZES, everything, llama

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
AUTO = transformers.AutoModelForCausalLM
VISION = {key: value for key, value in SIZES.items() if "size" in key and key != "vocab_size"}
VISION |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}


def into_an_empty_model(kind, folder, **options):
    config = transformers.AutoConfig.from_pretrained(folder)
    with accelerate.init_empty_weights():
        model = kind.from_config(config) if kind is AUTO else kind(config)
    return lt.load_fp8_checkpoint(model, folder, **options).eval()


each_loader = pytest.mark.parametrize("load", [lt.from_pretrained, into_an_empty_model])


def edit(folder, change):
    write(folder, change(safetensors.load_file(folder / "model.safetensors")))


@each_scaling
@pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2, lambda: tiny_llama(tied=True)])
def test_a_16_bit_checkpoint_is_quantised_as_quantize_weights_would(
    device, tmp_path, make, scaling
):
    make().save_pretrained(tmp_path)
    options = {"dtype": torch.bfloat16, "device_map": device}
    model = lt.from_pretrained(AUTO, tmp_path, scaling=scaling, **options)
    expected = lt.quantize_weights(AUTO.from_pretrained(tmp_path, **options), scaling)
    assert_same_model(model, expected)
    tokens = torch.arange(12, device=device)[None]
    assert_equal(model(tokens).logits, expected(tokens).logits)
    assert not hasattr(model.config, "quantization_config")
    assert not getattr(model, "is_quantized", False)


def test_transformers_arguments_reach_it(tmp_path):
    lt.quantize_weights(tiny_llama(pad_token_id=0)).save_pretrained(tmp_path / "inner")
    model, info = lt.from_pretrained(
        transformers.AutoModelForSequenceClassification,
        tmp_path,
        subfolder="inner",
        num_labels=5,
        attn_implementation="eager",
        output_loading_info=True,
    )
    assert (info["missing_keys"], info["unexpected_keys"]) == ({"score.weight"}, {"lm_head.weight"})
    assert model.config._attn_implementation == "eager"
    assert model(torch.arange(1, 9)[None]).logits.shape == (1, 5)
    assert len(quantized_names(model)) == 7


def test_an_fp8_checkpoint_keeps_its_scaling(tmp_path):
    source = lt.quantize_weights(tiny_llama(), "block")
    source.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"keeps its scaling \['block'\]"):
        assert_same_model(lt.from_pretrained(AUTO, tmp_path, scaling="row"), source)


@each_loader
@torch.no_grad()
def test_generation_stops_at_the_checkpoints_second_stop_token(tmp_path, load):
    source, prompt = lt.quantize_weights(tiny_llama()), torch.tensor([[5, 6]])
    source.generation_config.eos_token_id = [2, int(source(prompt).logits[0, -1].argmax())]
    source.save_pretrained(tmp_path)
    assert load(AUTO, tmp_path).generate(prompt, max_new_tokens=8).shape == (1, 3)


def _with_vision(name, text):
    parts = {"text_config": dict(text), "vision_config": dict(VISION)}  # 5.17 writes into them
    config = getattr(transformers, f"{name}Config")(**parts)
    return getattr(transformers, f"{name}ForConditionalGeneration")(config)


MODELS = {
    "gemma3": lambda: _with_vision("Gemma3", SIZES | {"num_key_value_heads": 2}),
    "llava": lambda: _with_vision("Llava", SIZES),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VISION)),
    "neox": lambda: llama("gpt_neox"),
    "experts": lambda: llama("mixtral", num_local_experts=12),
    "tied": lambda: tiny_llama(tied=True),
}


@each_loader
@pytest.mark.parametrize("name", MODELS)
def test_names_and_ties_are_those_of_transformers(tmp_path, load, name):
    source = MODELS[name]()
    kind = type(source)
    lt.quantize_weights(source).save_pretrained(tmp_path)
    model = load(kind, tmp_path)
    assert_same_model(model, source)
    assert len([*model.parameters()]) == len([*source.parameters()])


@each_loader
@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
def test_a_stored_weight_that_the_model_cuts_in_three(tmp_path, load, scaling):
    config = transformers.AutoConfig.for_model("nomic_bert", **SIZES | {"hidden_size": 128})
    stock = transformers.AutoModel.from_config(config)
    stock.save_pretrained(tmp_path)
    state = safetensors.load_file(tmp_path / "model.safetensors")
    (name,) = (key for key in state if key.endswith("Wqkv.weight"))
    data, scale = lt.quantize(state[name] * torch.linspace(1, 9, 384)[:, None], scaling)
    write(tmp_path, state | {name: data, f"{name}_scale": scale})
    model = load(type(stock), tmp_path)
    layers = [model.get_submodule(name) for name in quantized_names(model)]
    real = torch.cat([real_weight(layer.weight, layer.weight_scale) for layer in layers])
    assert_equal(real, real_weight(data, scale))
    lt.save_fp8_checkpoint(model, tmp_path)
    assert_same_model(load(type(stock), tmp_path), model)


@each_loader
def test_kv_scales_and_extra_prediction_layers_are_passed_over(tmp_path, load):
    source = lt.quantize_weights(tiny_llama(num_nextn_predict_layers=1))
    source.save_pretrained(tmp_path)
    names = ["model.layers.0.self_attn.k_scale", "model.layers.1.eh_proj.weight", "mtp.fc.weight"]
    edit(tmp_path, lambda state: state | {name: torch.ones(1) for name in names})
    assert_same_model(load(AUTO, tmp_path), source)


@each_loader
@torch.no_grad()
def test_a_t5_whose_wo_is_stored_in_fp8(tmp_path, load):
    config = transformers.T5Config(vocab_size=32, d_model=32, d_kv=16, d_ff=64, num_layers=1)
    stock, tokens = transformers.T5EncoderModel(config).eval(), torch.randint(32, (2, 9))
    stock.config.quantization_config = FORMATS["plain_static"].config
    stock.save_pretrained(tmp_path)
    name = "encoder.block.0.layer.1.DenseReluDense.wo"
    data, scale = lt.quantize(stock.get_submodule(name).weight, "tensor")
    stock.get_submodule(name).weight.copy_(real_weight(data, scale))
    frozen = {"weight": data, "weight_scale": scale, "input_scale": torch.tensor([0.01])}
    edit(tmp_path, lambda state: state | {f"{name}.{key}": value for key, value in frozen.items()})
    assert relative_error(load(type(stock), tmp_path)(tokens)[0], stock(tokens)[0]) < 1e-5


@each_loader
def test_an_fp8_head_beside_the_embedding_that_it_was_tied_to(tmp_path, load):
    source = tiny_llama(tied=True)
    source.lm_head.weight = copy.deepcopy(source.lm_head.weight)
    source.config.save_pretrained(tmp_path)
    write(tmp_path, lt.quantize_weights(source, filter=everything).state_dict())
    model = load(AUTO, tmp_path)
    assert_same_model(model, source)
    model.save_pretrained(tmp_path)
    assert_same_model(load(AUTO, tmp_path), source)


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("is_frozen", "change", "message"),
    [
        (False, {UP: torch.full((256, 128), math.inf)}, f"{UP} holds an infinity"),
        (False, {UP: torch.ones(128, 256)}, rf"{UP} has the shape \[128, 256\]"),
        (True, {UP: torch.full((256, 128), math.nan).to(torch.float8_e4m3fn)}, f"{UP} holds a NaN"),
        (True, {UP: torch.ones(256, 128, dtype=torch.int8)}, f"{UP}_scale is not F8_E4M3"),
        (True, {f"{UP}_scale": None}, f"lacks {UP}_scale"),
    ],
)
def test_from_pretrained_names_a_bad_tensor(tmp_path, is_frozen, change, message):
    (lt.quantize_weights(tiny_llama()) if is_frozen else tiny_llama()).save_pretrained(tmp_path)
    edit(tmp_path, lambda state: {k: v for k, v in (state | change).items() if v is not None})
    with pytest.raises(ValueError, match=message):
        lt.from_pretrained(AUTO, tmp_path)


@each_loader
def test_fp8_experts_outside_the_interface_are_refused(tmp_path, load):
    llama("llama4_text", intermediate_size_mlp=64).save_pretrained(tmp_path)
    narrow = lambda k, v: v.to(torch.float8_e4m3fn) if "experts" in k else v  # noqa: E731
    edit(tmp_path, lambda state: {key: narrow(key, value) for key, value in state.items()})
    with pytest.raises(ValueError, match=r"belongs to a Llama4TextExperts"):
        load(AUTO, tmp_path)


def test_a_pickled_checkpoint_loads_unless_it_is_fp8(tmp_path):
    source = tiny_llama()
    source.config.save_pretrained(tmp_path)
    torch.save(source.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_model(lt.from_pretrained(AUTO, tmp_path), lt.quantize_weights(source))
    torch.save(source.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin is FP8"):
        lt.from_pretrained(AUTO, tmp_path)


def test_from_pretrained_names_a_bad_file_or_argument(tmp_path):
    tiny_llama(quantization_config={"quant_method": "awq"}).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="but is 'awq'"):
        lt.from_pretrained(AUTO, tmp_path)
    with pytest.raises(TypeError, match="must be a class of transformers, but got 'llama'"):
        lt.from_pretrained("llama", tmp_path)
    with pytest.raises(ValueError, match="got 'channel'"):
        lt.from_pretrained(AUTO, tmp_path, scaling="channel")
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        lt.from_pretrained(AUTO, tmp_path)
    os.truncate(tmp_path / "config.json", 4 << 30)
    with pytest.raises(ValueError, match="over the limit"):
        lt.from_pretrained(AUTO, tmp_path)
