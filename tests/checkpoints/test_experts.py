"""Checkpoints of mixtures of experts."""

import copy
import re
import warnings

import pytest
import torch

import torch_ltmatmul as lt
from tests.checkpoints.test_transformers import AUTO, each_loader, edit, into_an_empty_model
from tests.support.checkpoint_files import FORMATS, INPUT_SCALE, safetensors
from tests.support.frozen import (
    E4M3,
    assert_same_model,
    each_scaling,
    real_weight,
    relative_error,
    unchanged,
    with_real_weights,
)
from tests.support.mixtures import experts_of, logits, mixture, only_experts

EXPERT = re.compile(r"\.experts\.\d+\.")
DOWN = "model.layers.1.mlp.experts.2.down_proj.weight"


def publish(folder, name="qwen", hidden=256):
    """Writes a Qwen3-MoE with FP8 experts, one by one. Returns the model with their real values."""
    format, real = FORMATS[name], {}
    model = mixture("qwen3_moe", hidden_size=160, moe_intermediate_size=hidden)
    model.save_pretrained(folder / "real")
    model.config.quantization_config = format.config
    model.save_pretrained(folder)

    def narrow(state):
        for key in [*filter(EXPERT.search, state)]:
            weight = state[key] * torch.linspace(0.5, 2, len(state[key]))[:, None]
            state[key], scale = lt.quantize(weight, format.granularity)
            scale, layer = scale.to(format.scale_dtype), key.removesuffix("weight")
            real[key] = real_weight(state[key], scale).float()
            state[layer + format.scale_name] = scale.squeeze() if format.squeezed else scale
            if format.static:
                state[layer + format.input_name] = torch.tensor([INPUT_SCALE])
        return state

    edit(folder, narrow)
    edit(folder / "real", lambda state: state | real)
    return AUTO.from_pretrained(folder / "real")


@each_loader
@pytest.mark.parametrize(
    ("name", "hidden", "scale"),
    [
        ("qwen", 256, (4, 4, 2)),
        ("deepseek", 192, (4, 384, 2)),  # a block of the stack would cover both gate and up
        ("ct_channel", 64, (4, 128, 1)),
        ("plain_static", 64, (4, 128, 1)),  # gate and up have a scale each
    ],
)
def test_published_experts_keep_their_values(tmp_path, load, name, hidden, scale):
    stock, model = publish(tmp_path, name, hidden), load(AUTO, tmp_path)
    module = experts_of(model)
    assert module.gate_up_proj.dtype == E4M3 and module.gate_up_proj_scale.shape == scale
    assert relative_error(logits(model), logits(stock)) < 1e-5
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lt.save_fp8_checkpoint(model, tmp_path)
    assert_same_model(load(AUTO, tmp_path), model)
    assert_same_model(lt.dequantize_weights(model), stock)


def test_they_load_onto_the_device_with_nothing_left_over(tmp_path, device):
    stock = publish(tmp_path).to(device)
    model, info = lt.from_pretrained(AUTO, tmp_path, device_map=device, output_loading_info=True)
    assert not any(info.values())
    assert relative_error(logits(model), logits(stock)) < 1e-4


@each_scaling
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_16_bit_checkpoint_is_quantised_as_it_loads(tmp_path, family, scaling, device):
    mixture(family).save_pretrained(tmp_path)
    options = {"dtype": torch.bfloat16, "device_map": device}
    model = lt.from_pretrained(AUTO, tmp_path, scaling=scaling, **options)
    assert experts_of(model).down_proj.dtype == E4M3
    expected = lt.quantize_weights(AUTO.from_pretrained(tmp_path, **options), scaling)
    assert_same_model(model, expected)


@pytest.mark.parametrize("scaling", ["tensor", "row", "block"])
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss"])
def test_a_saved_folder_is_the_same_model_for_us_and_for_transformers(tmp_path, family, scaling):
    pytest.importorskip("compressed_tensors")
    stock = mixture(family, moe_intermediate_size=256)
    experts_of(stock).limit = 7.0  # as gpt-oss has it when it is loaded
    model = lt.quantize_weights(copy.deepcopy(stock), scaling, filter=only_experts)
    lt.quantize_weights(model, "weight_only")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(tmp_path)
    for load in (lt.from_pretrained, into_an_empty_model):
        assert_same_model(load(AUTO, tmp_path), model)
    state = safetensors.load_file(tmp_path / "model.safetensors")
    stored = {v.dtype for k, v in state.items() if EXPERT.search(k) and k.endswith("weight")}
    assert stored == (set() if family == "gpt_oss" else {E4M3})
    is_ours_alone = any("only torch_ltmatmul" in str(each.message) for each in caught)
    assert is_ours_alone == (scaling == "block" and family != "gpt_oss")
    if is_ours_alone:
        with pytest.raises(RuntimeError):
            AUTO.from_pretrained(tmp_path)
        model.save_pretrained(tmp_path, save_original_format=False)
        assert_same_model(lt.from_pretrained(AUTO, tmp_path), model)
    expected = logits(with_real_weights(stock, model))
    # transformers 5.17 rounds the real weights to bfloat16.
    assert relative_error(logits(AUTO.from_pretrained(tmp_path)), expected) < 0.01


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_block_of_experts_outside_a_model(tmp_path, family):
    block, other = (mixture(family, seed=seed).model.layers[0].mlp for seed in (0, 1))
    lt.save_fp8_checkpoint(lt.quantize_weights(block, "block"), tmp_path)
    assert_same_model(lt.load_fp8_checkpoint(other, tmp_path), block)


def test_a_stack_that_the_model_transposes_as_it_loads(tmp_path):
    transformers = pytest.importorskip("transformers")
    text = mixture("qwen3_moe", moe_intermediate_size=256).config.to_dict()
    text = {k: v for k, v in text.items() if k not in ("model_type", "rope_parameters")}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    vision |= {"out_hidden_size": 128, "deepstack_visual_indexes": []}
    kind = transformers.Qwen3VLMoeForConditionalGeneration
    source = kind(kind.config_class(text_config=text, vision_config=vision))
    source.save_pretrained(tmp_path, save_original_format=False)
    state = lt.quantize_weights(source, "block", filter=only_experts).state_dict()
    stacks = {k: v.mT.contiguous() for k, v in state.items() if ".experts." in k}
    edit(tmp_path, lambda old: old | {k.replace("_scale", "_scale_inv"): stacks[k] for k in stacks})
    for load in (lt.from_pretrained, into_an_empty_model):
        assert_same_model(load(kind, tmp_path), source)


def test_a_folder_whose_experts_stayed_wide_loads_as_it_is(tmp_path):
    """As version 0.1.0 wrote it."""
    source = lt.quantize_weights(mixture(), filter=lambda _, name: "self_attn" in name)
    source.save_pretrained(tmp_path)
    assert_same_model(lt.from_pretrained(AUTO, tmp_path), source)
    with pytest.warns(UserWarning, match="unquantised now"):
        model = lt.load_fp8_checkpoint(lt.quantize_weights(mixture(seed=1)), tmp_path)
    assert_same_model(model, source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{DOWN}_scale_inv": None}, f"lacks {DOWN}_scale"),
        ({f"{DOWN}_scale_inv": torch.ones(3, 3)}, rf"{DOWN}_scale_inv must have the shape \[2, 2"),
        ({f"{DOWN}_scale_inv": torch.full((2, 2), torch.inf)}, f"{DOWN}_scale_inv must be finite"),
        ({DOWN: torch.full((160, 256), torch.nan).to(E4M3)}, "down_proj holds a NaN"),
        ({DOWN: torch.ones(160, 256)}, "only some are FP8"),
        ({DOWN: torch.ones(160, 256).to(torch.float8_e5m2)}, f"{DOWN} must be F8_E4M3"),
        ({DOWN: None}, r"down_proj has the shape \[3, 160, 256\]"),
    ],
)
def test_a_bad_expert_is_named(tmp_path, change, message):
    stock = publish(tmp_path)
    edit(tmp_path, lambda state: {k: v for k, v in (state | change).items() if v is not None})
    with pytest.raises(ValueError, match=message):
        lt.from_pretrained(AUTO, tmp_path)
    with unchanged(stock), pytest.raises(ValueError, match=message):
        lt.load_fp8_checkpoint(stock, tmp_path)
