"""Frozen stacks of experts."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support import zoo
from tests.support.frozen import (
    E4M3,
    assert_same_model,
    each_scaling,
    quantized_names,
    real_weight,
    relative_error,
    unchanged,
    with_real_weights,
)
from tests.support.kinds import assert_same_step, step
from tests.support.mixtures import (
    TOKENS,
    each_family,
    experts_of,
    logits,
    mixture,
    only_experts,
    routed,
)
from tests.support.oracle import assert_equal

KEYS = ("gate_up_proj", "down_proj")
each_layout = pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])


def pair(family="mixtral", scaling="row", device="cpu"):
    """A model with frozen experts, and the stock one with their real weights."""
    stock = mixture(family).to(device)
    model = lt.quantize_weights(copy.deepcopy(stock), scaling, filter=only_experts)
    for key in KEYS:
        getattr(experts_of(stock), key).requires_grad_(False)
    return model, with_real_weights(stock, model)


@each_layout
@each_scaling
def test_each_expert_is_quantised_as_a_linear_layer(family, scaling, device):
    stock = experts_of(mixture(family)).to(device)
    module = lt.quantize_weights(copy.deepcopy(stock), scaling)
    state = module.state_dict()
    for key in KEYS:
        stacks = getattr(stock, key), state[key], state[f"{key}_scale"]
        assert stacks[1].shape == stacks[0].shape and stacks[1].dtype == E4M3
        assert all(each.is_contiguous() for each in stacks)  # as FSDP2 and safetensors need
        for wide, data, scale in zip(*(s.mT if stock.is_transposed else s for s in stacks)):  # noqa: B905
            expected = real_weight(*lt.quantize(wide.contiguous(), scaling))
            assert_equal(
                real_weight(data, scale.squeeze() if scale.numel() == 1 else scale), expected
            )


@pytest.mark.parametrize(
    ("family", "scaling"),
    [
        *((family, s) for family in ("mixtral", "gpt_oss") for s in ("tensor", "row", "block")),
        *((family, "block") for family in ("qwen3_moe", "deepseek_v3", "glm4_moe")),
    ],
)
def test_a_step_is_that_of_the_real_weights(family, scaling, device):
    model, stock = pair(family, scaling, device)
    assert_same_step(step(model.train()), step(stock.train()))
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    assert_equal(*(each.eval().generate(TOKENS.to(device), **options) for each in (model, stock)))


@each_layout
@pytest.mark.parametrize("scaling", ["row", "block"])
@pytest.mark.parametrize("tokens", [1, 200])
def test_in_bfloat16(family, scaling, tokens, device):
    module, stock = map(experts_of, pair(family, scaling, device))
    input, index, weights = routed(module, tokens)
    expected = stock(input, index, weights)
    with torch.autocast(device, torch.bfloat16):
        assert relative_error(module(input, index, weights), expected) < 0.02
    output = module.bfloat16()(input.bfloat16(), index, weights)
    assert output.dtype == module.compute_dtype == torch.bfloat16
    assert (module.down_proj.dtype, module.down_proj_scale.dtype) == (E4M3, torch.float32)
    assert relative_error(output, expected) < 0.02


def test_mixtral_takes_one_byte_a_weight():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig()).bfloat16()
    gigabytes = lambda: sum(each.nbytes for each in model.state_dict().values()) / 1e9  # noqa: E731
    assert round(gigabytes()) == 93
    lt.quantize_weights(model)
    assert round(gigabytes()) == 47
    assert str(lt.report(model)).startswith("GEMM work: 99% runs our ops, 99% in FP8")


def test_the_filter_sees_linear_layers_and_may_take_one_stack():
    stock, seen = mixture(), {}

    def only_down(layer, name):
        seen[name] = layer.in_features, layer.out_features
        return name.endswith("down_proj")

    model = lt.quantize_weights(copy.deepcopy(stock), filter=only_down)
    module = experts_of(model)
    assert seen["model.layers.0.mlp.experts.gate_up_proj"] == (128, module.gate_up_proj.shape[1])
    assert (module.gate_up_proj.dtype, module.down_proj.dtype) == (torch.float32, E4M3)
    assert relative_error(logits(model), logits(with_real_weights(stock, model))) < 1e-5
    assert experts_of(lt.quantize_weights(model)).gate_up_proj.dtype == E4M3


def test_experts_that_stay_wide_are_named():
    pytest.importorskip("transformers")
    with pytest.warns(UserWarning, match=r"layers\.1\.feed_forward\.experts: it does not follow"):
        lt.quantize_weights(zoo.language_model("llama4_text"))


def test_a_bad_expert_changes_nothing():
    model = mixture()
    experts_of(model).down_proj.data[2, 0, 0] = torch.inf
    with unchanged(model), pytest.raises(ValueError, match=r"down_proj\[2\] holds an infinity"):
        lt.quantize_weights(model)


USES = {
    "bmm": lambda m: torch.bmm(torch.ones(4, 1, 128), m.gate_up_proj.float().mT),
    "linear": lambda m: nn.functional.linear(torch.ones(128), m.gate_up_proj[1].float()),
    "stock": lambda m: type(m).forward.__wrapped__(m, *routed(m)),
    "merge": lambda m: m.down_proj.data.add_(1),
    "copy": lambda m: m.down_proj.data.copy_(torch.ones(m.down_proj.shape)),
    "reorder": lambda m: setattr(m.down_proj, "data", m.down_proj.data[[1, 0, 2, 3]]),
    "prune": lambda m: setattr(m, "down_proj", nn.Parameter(m.down_proj[:2], False)),
    "assign": lambda m: setattr(m, "down_proj", nn.Parameter(torch.ones(m.down_proj.shape))),
}


@pytest.mark.parametrize("name", USES)
def test_a_stack_is_never_used_without_its_scale(name):
    module = experts_of(pair()[0])
    message = r"experts model\.layers\.0\.mlp\.experts.*dequantize_weights"
    with unchanged(module), pytest.raises(RuntimeError, match=message):
        USES[name](module)


def test_with_its_scale_it_may_be():
    module, stock = map(experts_of, pair())
    assert_equal(module.down_proj.float() * module.down_proj_scale, stock.down_proj)
    call, scales = routed(module), {f"{k[:-5]}_scale": getattr(module, f"{k}_scale") for k in KEYS}
    assert_equal(lt.experts(*call, module.gate_up_proj, module.down_proj, **scales), module(*call))
    offsets = torch.tensor([9] * 4, dtype=torch.int32)
    rows = lt.grouped_linear(
        call[0], module.gate_up_proj, offsets, weight_scale=module.gate_up_proj_scale
    )
    assert relative_error(rows, call[0] @ stock.gate_up_proj[0].T) < 1e-5


@each_layout
def test_copies_and_states_keep_the_bits_and_the_guard(family):
    model = lt.quantize_weights(mixture(family), "block")
    empty = lt.quantize_weights(mixture(family).to("meta"), "block")
    empty.load_state_dict(model.state_dict(), assign=True)
    empty.model.rotary_emb = model.model.rotary_emb
    filled = lt.quantize_weights(mixture(family, seed=1), "block")
    filled.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), empty, filled):
        assert_same_model(twin, model)
        assert_equal(logits(twin), logits(model))
        with pytest.raises(RuntimeError, match="cannot merge"):
            experts_of(twin).down_proj.data.add_(1)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_whose_experts_stayed_wide_loads_as_it_is(assign):
    """As version 0.1.0 wrote it."""
    source = lt.quantize_weights(mixture(), filter=lambda _, name: "self_attn" in name)
    model = lt.quantize_weights(mixture(seed=1))
    with pytest.warns(UserWarning, match="unquantised now"):
        model.load_state_dict(source.state_dict(), assign=assign)
    assert_same_model(model, source)
    assert type(experts_of(model)) is type(experts_of(source))


def _without(state, end):
    return {name: each for name, each in state.items() if not name.endswith(end)}


BAD_STATES = {
    "cast": lambda other: {
        k: v.bfloat16() for k, v in lt.quantize_weights(other).state_dict().items()
    },
    "other scaling": lambda other: lt.quantize_weights(other, "tensor").state_dict(),
    "no scale": lambda other: _without(lt.quantize_weights(other).state_dict(), "down_proj_scale"),
    "misshapen": lambda other: other.state_dict() | {"down_proj": torch.ones(4, 2, 2)},
}


@pytest.mark.parametrize("name", BAD_STATES)
def test_a_bad_state_changes_nothing(name):
    module, state = experts_of(pair()[0]), BAD_STATES[name](experts_of(mixture(seed=1)))
    with unchanged(module), pytest.raises(RuntimeError, match="down_proj"):
        module.load_state_dict(state, strict=False)


def test_a_folders_real_values_load_frozen_as_a_trainer_resumes(tmp_path):
    source, model = (lt.quantize_weights(mixture("gpt_oss", seed=seed)) for seed in (0, 1))
    source.save_pretrained(tmp_path)
    state = pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors")
    model.load_state_dict(state)
    assert_same_model(model, source)


def test_a_filter_that_looks_its_layer_up_leaves_them_wide():
    model = mixture()
    with pytest.warns(UserWarning, match="stay unquantised.*the filter raised AttributeError"):
        lt.quantize_weights(model, filter=lambda _, name: model.get_submodule(name).in_features)
    assert quantized_names(model) and experts_of(model).down_proj.dtype == torch.float32


@pytest.mark.parametrize("how", ["implementation", "class"])
def test_other_code_for_the_experts_is_never_passed_over(how):
    moe = pytest.importorskip("transformers.integrations.moe")
    frozen, stock = pair()
    module, mine = experts_of(stock), lambda self, input, *_: input
    if how == "class":
        patch = mock.patch.object(type(module), "forward", mine)
    else:
        patch = mock.patch.dict(moe.ExpertsInterface._global_mapping, {"mine": mine})
        frozen.config._experts_implementation = stock.config._experts_implementation = "mine"
    with patch:
        with pytest.warns(UserWarning, match="stay unquantised"):
            lt.quantize_weights(stock)
        assert module.down_proj.dtype == torch.float32
        with pytest.raises(RuntimeError, match=f"{how}.*dequantize_weights"):
            logits(frozen)
        assert [row.status for row in lt.report(frozen) if "Experts" in row.type] == ["unfused"]
        assert logits(lt.dequantize_weights(frozen)).isfinite().all()


def test_an_adapter_on_frozen_stacks_runs_under_a_compiler():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_parameters=["experts.down_proj"], init_lora_weights=False)
    block = peft.get_peft_model(pair()[0].model.layers[0].mlp, config)
    input = torch.randn(2, 5, 128)
    torch._dynamo.reset()
    assert relative_error(torch.compile(block, backend="eager")(input), block(input)) < 1e-6


@each_family
def test_dequantize_weights_gives_the_stock_module_back(family, device):
    model, stock = pair(family, "block", device)
    assert_same_model(lt.dequantize_weights(model), stock)
    assert type(model) is type(stock) and type(experts_of(model)) is type(experts_of(stock))
    assert vars(experts_of(model)).keys() == vars(experts_of(stock)).keys()


def test_converting_and_freezing_are_undone_in_either_order():
    frozen, stock = pair()
    for undo in ((lt.revert, lt.dequantize_weights), (lt.dequantize_weights, lt.revert)):
        model = lt.quantize_weights(lt.convert(mixture()), filter=only_experts)
        for call in undo:
            assert relative_error(logits(call(model)), logits(frozen)) < 1e-5
        assert type(experts_of(model)) is type(experts_of(stock))


def test_asking_for_a_gradient_thaws_them():
    model, stock = pair()
    with pytest.warns(UserWarning, match="now unquantised"):
        model.requires_grad_()
    assert_same_step(step(model), step(stock.requires_grad_()))


def test_tied_stacks_stay_tied():
    first, second = (experts_of(mixture()) for _ in range(2))
    second.down_proj = first.down_proj
    model = lt.quantize_weights(nn.ModuleList([first, second]))
    assert first.down_proj is second.down_proj and first.down_proj.dtype == E4M3
    lt.dequantize_weights(model)
    assert first.down_proj is second.down_proj and first.down_proj.dtype == torch.float32


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"], ids=["rest", "stacks"])
def test_lora_trains_and_merges(targets, device):
    peft = pytest.importorskip("peft")
    stock = mixture().to(device)
    model = lt.quantize_weights(copy.deepcopy(stock), "weight_only")
    assert quantized_names(model)
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    stock = peft.get_peft_model(with_real_weights(stock, model), copy.deepcopy(config)).train()
    model = lt.convert(peft.get_peft_model(model, config)).train()
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(stock))
    assert_same_step(step(model), step(stock), 1e-3)
    if targets == "all-linear":
        with pytest.raises(RuntimeError, match="dequantize_weights"):
            model.get_base_model().model.layers[0].mlp.experts.merge()
    merged = lt.dequantize_weights(model).merge_and_unload()
    assert relative_error(logits(merged), logits(stock)) < 1e-4


def test_an_adapter_that_transformers_loads_onto_the_stacks_is_not_rounded(tmp_path):
    peft = pytest.importorskip("peft")
    model, stock = pair()
    stock = peft.get_peft_model(stock, peft.LoraConfig(target_modules="all-linear"))
    for matrix in (each for name, each in stock.named_parameters() if "lora_" in name):
        nn.init.normal_(matrix, std=0.05)
    stock.save_pretrained(tmp_path)
    model.load_adapter(str(tmp_path))
    assert relative_error(logits(model), logits(stock)) < 1e-4
