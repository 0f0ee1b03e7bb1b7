"""`quantize_weights`: which layers it takes, and that the model around them keeps working."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import torch_ltmatmul as lt
from tests.support.blocks import each_unpacked_block
from tests.support.frozen import (
    contents,
    each_scaling,
    quantized_names,
    real_weight,
    relative_error,
    tiny_gpt2,
    tiny_llama,
    two_layers,
    unchanged,
)
from tests.support.oracle import assert_equal


@each_scaling
def test_weights_are_rounded_and_no_more(device, scaling):
    model = two_layers(device=device)
    weight, bias = model[0].weight, model[0].bias
    assert lt.quantize_weights(model, scaling) is model
    assert quantized_names(model) == ["0", "2"]
    assert relative_error(real_weight(model[0].weight, model[0].weight_scale), weight) < 0.03
    assert model[0].bias is bias


def test_the_filter_sees_each_candidate_with_its_name():
    model = nn.ModuleDict({"body": two_layers(), "a": lt.Linear(4, 4), "b": lt.Float8Linear(4, 4)})
    seen = {}

    def all_but_one(module, name):
        seen[name] = module
        return name != "body.2"

    lt.quantize_weights(model, filter=all_but_one)
    assert seen == {name: model.get_submodule(name) for name in ("body.0", "body.2", "a", "b")}
    assert quantized_names(model) == ["body.0", "a", "b"]


def test_a_second_call_changes_nothing():
    model = lt.quantize_weights(two_layers())
    with unchanged(model), pytest.warns(UserWarning, match="2 because it is frozen already"):
        lt.quantize_weights(model, "tensor")


def test_hooks_and_mode_stay():
    model, outputs = two_layers().eval(), []
    model[2].register_forward_hook(lambda module, args, out: outputs.append(out))
    out = lt.quantize_weights(model)(torch.randn(3, 200))
    assert_equal(outputs, [out])
    assert not model[2].training


def test_layers_that_may_compute_something_else_are_left_alone():
    class Doubled(nn.Linear):
        def forward(self, input):
            return 2 * super().forward(input)

    patched = nn.Linear(8, 8)
    patched.forward = torch.sin
    model = nn.ModuleList(
        [
            Doubled(8, 8),
            patched,
            parametrize.register_parametrization(nn.Linear(8, 8), "weight", nn.Tanh()),
            prune.identity(nn.Linear(8, 8), "weight"),
            nn.MultiheadAttention(8, 2),
            lt.LinearActivation(8, 8, "relu"),
        ]
    )
    model[4].out_proj = nn.Linear(8, 8)
    with unchanged(model), pytest.warns(UserWarning, match="4 because it is a subclass"):
        lt.quantize_weights(model)


def test_a_model_without_a_linear_layer_gets_a_warning():
    with pytest.warns(UserWarning, match="froze no linear layer: the model has none"):
        lt.quantize_weights(nn.ReLU())


@pytest.mark.parametrize(
    ("filter", "is_frozen"),
    [
        (None, False),
        (lambda layer, name: "attn" not in name, False),
        (lambda layer, name: True, True),
        (lambda layer, name: name == "lm_head", True),
    ],
)
def test_the_head_is_frozen_only_where_the_filter_means_it(filter, is_frozen):
    model = lt.quantize_weights(tiny_llama(), filter=filter)
    assert isinstance(model.lm_head, lt.QuantizedLinear) == is_frozen


@each_scaling
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_large_weight_gets_the_bits_that_quantize_gives(scaling, dtype):
    layer = nn.Linear(1100, 1000, dtype=dtype)
    layer.weight.data[700, 3] = -9
    data, scale = lt.quantize(layer.weight.detach(), scaling)
    lt.quantize_weights(layer, scaling)
    assert_equal(
        [layer.weight.view(torch.uint8), layer.weight_scale], [data.view(torch.uint8), scale]
    )


def test_a_weight_tied_to_an_unquantised_module_stays_as_it_is():
    model = nn.Sequential(nn.Embedding(8, 8), *(nn.Linear(8, n) for n in (8, 8, 8, 5)))
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    lt.quantize_weights(model, filter=lambda module, name: name != "3")
    assert quantized_names(model) == ["4"]
    assert model[1].weight is model[0].weight


def test_ties_among_quantised_layers_hold(device):
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    model = lt.quantize_weights(nn.Sequential(first, second, first)).to(device, torch.bfloat16)
    assert quantized_names(model) == ["0", "1"]
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert each[0] is each[2]
        assert each[0].weight is each[1].weight
        assert (each[0].weight is model[0].weight) == (each is model)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_non_finite_weight_is_named_and_nothing_changes(device, value):
    model = two_layers(device=device)
    model[2].weight.data[3, 5] = value
    with unchanged(model), pytest.raises(ValueError, match=r"2\.weight holds an infinity or a NaN"):
        lt.quantize_weights(model)


def test_other_failures_change_nothing_either():
    model = two_layers()
    model[2].double()
    with unchanged(model):
        with pytest.raises(TypeError, match=r"2\.weight .*float64"):
            lt.quantize_weights(model)
        with pytest.raises(ValueError, match="got 'channel'"):
            lt.quantize_weights(model, "channel")
        with pytest.raises(KeyError):
            lt.quantize_weights(model, filter=lambda module, name: {"0": True}[name])
        with pytest.raises(TypeError, match="list"):
            lt.quantize_weights([model])


@each_unpacked_block
@pytest.mark.parametrize("fp8", [None, "row"])
def test_blocks_call_their_quantised_layers(device, block, fp8):
    model = block.module(64, 144, fp8=fp8, device=device, dtype=torch.bfloat16)
    input = torch.randn(40, 64, device=device, dtype=torch.bfloat16)
    expected = model(input, residual=input) - input
    lt.quantize_weights(model)
    assert quantized_names(model) == list(block.layers)
    assert relative_error(model(input, residual=input) - input, expected) < 0.12


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_the_transformer_encoders_fast_path_does_not_skip_the_scales(device):
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True, device=device)
    model = nn.TransformerEncoder(layer, 2).eval()
    input = torch.randn(2, 6, 64, device=device)
    padding = torch.arange(6, device=device) >= torch.tensor([[6], [4]], device=device)
    expected = model(input, src_key_padding_mask=padding)
    out = lt.quantize_weights(model)(input, src_key_padding_mask=padding)
    assert len(quantized_names(model)) == 4
    assert 0 < relative_error(out[~padding], expected[~padding]) < 0.05


@each_scaling
@torch.no_grad()
def test_gpt2(device, scaling):
    model, tokens = tiny_gpt2().to(device), torch.randint(96, (2, 20), device=device)
    expected, weight = model(tokens).logits, model.transformer.h[0].attn.c_proj.weight
    lt.quantize_weights(model, scaling)
    layers = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    assert quantized_names(model) == [f"transformer.h.0.{name}" for name in layers]
    square = model.transformer.h[0].attn.c_proj  # whose shape would not show a missed transpose
    assert relative_error(real_weight(square.weight, square.weight_scale), weight.T) < 0.03
    assert relative_error(model(tokens).logits, expected) < 0.06


@torch.no_grad()
def test_t5_keeps_the_layer_whose_dtype_it_reads():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=32, d_model=32, d_kv=16, d_ff=64, num_layers=1)
    model, tokens = transformers.T5EncoderModel(config).eval(), torch.randint(32, (2, 9))
    expected = model(tokens).last_hidden_state
    names = quantized_names(lt.quantize_weights(model))
    assert [name.split(".")[-1] for name in names] == ["q", "k", "v", "o", "wi"]
    assert relative_error(model(tokens).last_hidden_state, expected) < 0.1


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:quantize_weights froze no")
@pytest.mark.parametrize("order", ["quantize_first", "adapt_first"])
@pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2])
def test_lora_trains_on_top(device, order, make):
    peft = pytest.importorskip("peft")
    model = make().to(device, torch.bfloat16)
    expected = len(quantized_names(lt.quantize_weights(copy.deepcopy(model))))
    if order == "quantize_first":
        lt.quantize_weights(model)
    targets = ["q_proj", "up_proj", "c_attn", "c_fc"]
    model = lt.quantize_weights(peft.get_peft_model(model, peft.LoraConfig(target_modules=targets)))
    frozen = [model.get_submodule(name) for name in quantized_names(model)]
    assert len(frozen) == expected

    before, losses = list(map(contents, frozen)), []
    tokens = torch.randint(96, (2, 12), device=device)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trained, lr=0.02)
    for _ in range(12):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert len(trained) == 4
    assert all(parameter.grad.any() for parameter in trained)
    assert losses[-1] < losses[0] - 0.1
    assert list(map(contents, frozen)) == before
