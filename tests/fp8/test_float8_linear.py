"""`Float8Linear`, and the blocks with `fp8=`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.blocks import each_unpacked_block
from tests.support.frozen import each_scaling, relative_error
from tests.support.oracle import assert_equal

TRAINING_SCALINGS = ("tensor", "row", "block")


def results(fn, input, parameters):
    """The output, and the gradients of the input and the parameters."""
    input = input.detach().requires_grad_()
    out = fn(input)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [out, *torch.autograd.grad(out, [input, *parameters], grad)]


def ops_called(model, input):
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        model(input)
    return {event.name.removeprefix("torch_ltmatmul::") for event in profile.events()}


@pytest.mark.parametrize("bias", [False, True])
def test_it_starts_and_is_stored_as_nn_linear(bias):
    torch.manual_seed(1)
    stock = nn.Linear(24, 40, bias, None, torch.bfloat16)
    torch.manual_seed(1)
    layer = lt.Float8Linear(24, 40, bias, None, torch.bfloat16)
    assert isinstance(layer, nn.Linear)
    assert layer.scaling == "row"
    assert_equal(layer.state_dict(), stock.state_dict())


@each_scaling
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"grad_dtype": torch.float8_e4m3fn},
        {"grad_dtype": torch.float8_e5m2},
        {"fast_accum": False},
    ],
    ids=["default", "e4m3", "e5m2", "slow_accum"],
)
def test_it_is_linear_fp8_with_its_options(device, scaling, options):
    options = {"scaling": scaling, **options}
    layer = lt.Float8Linear(200, 136, device=device, dtype=torch.bfloat16, **options)
    input = torch.randn(3, 7, 200, device=device, dtype=torch.bfloat16)
    parameters = list(layer.parameters())
    assert_equal(
        results(layer, input, parameters),
        results(lambda x: lt.linear_fp8(x, *parameters, **options), input, parameters),
    )


@pytest.mark.parametrize(
    ("make", "option"),
    [
        (lt.Float8Linear, {"scaling": "column"}),
        (lt.Float8Linear, {"grad_dtype": torch.int8}),
        (lt.Float8Linear, {"fast_accum": "always"}),
        (lt.MLP, {"fp8": "weight_only"}),
        (lt.GatedMLP, {"fp8": True}),
    ],
)
def test_a_bad_option_is_shown_at_once(make, option):
    [(name, value)] = option.items()
    with pytest.raises(ValueError, match=f"{name} must be one of .*{value}"):
        make(8, 8, **option)


def test_copies_and_pickles_keep_the_options():
    layer = lt.Float8Linear(16, 8, scaling="tensor", fast_accum=False)
    input = torch.randn(5, 16)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert repr(twin).endswith("bias=True, scaling='tensor', fast_accum=False)")
        assert_equal(twin(input), layer(input))


@pytest.mark.parametrize("scaling", TRAINING_SCALINGS)
@pytest.mark.parametrize("update", ["fused_adamw", "data", "load_state_dict"])
def test_no_stale_cast_outlives_an_update(device, scaling, update):
    def make():
        return lt.Float8Linear(64, 32, device=device, scaling=scaling)

    layer, input = make(), torch.randn(40, 64, device=device)
    before = layer(input)
    if update == "fused_adamw":
        before.sum().backward()
        torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True).step()
    elif update == "data":
        layer.weight.data.mul_(2)
    else:
        layer.load_state_dict(make().state_dict())
    fresh = make()
    fresh.load_state_dict(layer.state_dict())
    assert_equal(layer(input), fresh(input))
    assert not torch.equal(layer(input), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dtypes_under_autocast_are_those_of_nn_linear(device, dtype):
    layer = lt.Float8Linear(64, 32, device=device)
    input = torch.randn(40, 64, device=device, requires_grad=True)
    with torch.autocast(device, dtype):
        out = layer(input)
    out.sum().backward()
    assert out.dtype == dtype
    assert {t.grad.dtype for t in (input, *layer.parameters())} == {torch.float32}


@each_unpacked_block
@pytest.mark.parametrize("fp8", TRAINING_SCALINGS)
def test_a_block_passes_fp8_to_its_op(device, block, fp8):
    model = block.module(64, 144, bias=True, fp8=fp8, device=device, dtype=torch.bfloat16)
    layers = [model.get_submodule(name) for name in block.layers]
    operands = dict(zip(block.weights, [layer.weight for layer in layers], strict=True))
    operands |= zip(block.biases, [layer.bias for layer in layers], strict=True)
    input = torch.randn(40, 64, device=device, dtype=torch.bfloat16)
    assert f"fp8='{fp8}'" in repr(model)
    assert_equal(model(input), getattr(lt, block.name)(input, **operands, fp8=fp8))


@each_unpacked_block
@pytest.mark.parametrize("fp8", TRAINING_SCALINGS)
def test_layers_called_one_by_one_still_compute_in_fp8(device, block, fp8):
    model = block.module(64, 144, bias=True, fp8=fp8, device=device, dtype=torch.bfloat16)
    input = torch.randn(40, 64, device=device, dtype=torch.bfloat16)
    fused = results(model, input, model.parameters())
    calls = []
    for layer in model.children():
        layer.register_forward_hook(lambda layer, args, out: calls.append((layer, *args, out)))
    one_by_one = results(model, input, model.parameters())
    assert len(calls) == len(block.layers)
    for layer, x, out in calls:
        assert_equal(out, lt.linear_fp8(x, layer.weight, layer.bias, scaling=fp8))
    # A value that moves by a bf16 rounding can land on the neighbouring FP8 number.
    assert max(map(relative_error, one_by_one, fused)) < 0.1


@each_unpacked_block
@pytest.mark.parametrize(
    "option", [("scaling", "tensor"), ("grad_dtype", torch.float8_e5m2), ("fast_accum", False)]
)
def test_a_layer_with_options_of_its_own_is_not_fused_over(block, option):
    model, input = block.module(16, 32, fp8="row"), torch.randn(4, 16)
    assert f"lt_{block.name}" in ops_called(model, input)
    setattr(model.get_submodule(block.layers[0]), *option)
    assert f"lt_{block.name}" not in ops_called(model, input)


@each_unpacked_block
@pytest.mark.parametrize(("fp8", "other"), [("row", nn.Linear), (None, lt.Float8Linear)])
def test_a_layer_of_the_other_kind_keeps_its_precision(block, fp8, other):
    model = block.module(16, 32, fp8=fp8)
    setattr(model, block.layers[0], other(16, 32))
    called = ops_called(model, torch.randn(4, 16))
    assert "lt_linear_fp8" in called
    assert f"lt_{block.name}" not in called


@each_unpacked_block
def test_fp8_does_not_change_a_blocks_state_dict(block):
    torch.manual_seed(1)
    plain = block.module(16, 32)
    torch.manual_seed(1)
    assert_equal(block.module(16, 32, fp8="block").state_dict(), plain.state_dict())
