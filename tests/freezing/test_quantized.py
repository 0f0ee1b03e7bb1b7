"""`QuantizedLinear`: its values, and what casts, copies and `state_dict` do to it."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ltmatmul as lt
from tests.support.frozen import (
    E4M3,
    contents,
    each_scaling,
    real_weight,
    relative_error,
    unchanged,
)
from tests.support.oracle import DTYPES, assert_equal, name_of

K, N = 200, 136


def quantized(scaling="row", **options):
    return lt.quantize_weights(nn.Linear(K, N, **options), scaling)


def frozen_contents(layer):
    return {name: value for name, value in contents(layer).items() if name != "bias"}


@each_scaling
@pytest.mark.parametrize("tokens", [1, 16, 300])
@pytest.mark.parametrize("dtype", DTYPES[:3], ids=name_of)
def test_output_and_gradients(device, scaling, tokens, dtype):
    layer = quantized(scaling, device=device, dtype=dtype)
    input = torch.randn(tokens, K, device=device, dtype=dtype, requires_grad=True)
    grad = torch.randn(tokens, N, device=device, dtype=dtype)
    out = layer(input)
    out.backward(grad)
    weight = real_weight(layer.weight, layer.weight_scale).to(device)
    expected = F.linear(input.double(), weight, layer.bias.double())
    assert out.dtype == dtype
    # Rounding to e4m3 costs 2.7% on average, and to e5m2 twice that.
    assert relative_error(out, expected) < (0.01 if scaling == "weight_only" else 0.04)
    assert relative_error(input.grad, grad.double() @ weight) < 0.09
    assert relative_error(layer.bias.grad, grad.double().sum(0)) < 0.01
    assert layer.weight.grad is None


@pytest.mark.parametrize(
    ("scaling", "shape"),
    [("tensor", (1,)), ("row", (N, 1)), ("block", (2, 2)), ("weight_only", (N, 1))],
)
def test_what_it_stores(scaling, shape):
    expected = {
        "weight": (E4M3, (N, K)),
        "weight_scale": (torch.float32, shape),
        "bias": (torch.float16, (N,)),
    }
    new = lt.QuantizedLinear(K, N, dtype=torch.float16, scaling=scaling)
    for layer in (new, quantized(scaling, dtype=torch.float16)):
        assert {name: (t.dtype, t.shape) for name, t in layer.state_dict().items()} == expected
        assert layer.weight.untyped_storage().nbytes() == N * K


def test_a_new_layer_gives_zeros(device):
    layer = lt.QuantizedLinear(K, N, device=device, scaling="tensor", static=True)
    assert_equal(layer.input_scale, torch.ones(1, device=device))
    assert_equal(layer(torch.randn(3, K, device=device)), torch.zeros(3, N, device=device))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scaling": "rows"}, "got 'rows'"),
        ({"scaling": "block", "static": True}, "static.*'block'"),
    ],
)
def test_a_bad_option_is_shown(options, message):
    with pytest.raises(ValueError, match=message):
        lt.QuantizedLinear(K, N, **options)


@pytest.mark.parametrize("swap", [False, True], ids=["set_data", "swap_tensors"])
@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (nn.Module.half, torch.float16),
        (nn.Module.bfloat16, torch.bfloat16),
        (nn.Module.double, torch.float64),
        (lambda model: model.half().float(), torch.float32),
        (lambda model: model.to("cpu", torch.bfloat16), torch.bfloat16),
        (lambda model: model.type(torch.float16), torch.float16),
    ],
)
def test_casts_reach_the_bias_alone(request, swap, cast, dtype):
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    torch.__future__.set_swap_module_params_on_conversion(swap)
    layer = quantized()
    layer.input_scale = torch.tensor([1.2345678e-9])  # which no 16-bit dtype holds
    before = frozen_contents(layer)
    cast(nn.Sequential(layer))
    assert frozen_contents(layer) == before
    assert layer.bias.dtype == layer.compute_dtype == dtype
    assert not layer.weight.requires_grad


def test_moves_reach_everything(device):
    layer = quantized()
    before = frozen_contents(layer)
    layer.to(device, torch.bfloat16)
    assert {t.device.type for t in layer.state_dict().values()} == {device}
    assert frozen_contents(layer) == before
    assert all(t.is_shared() for t in layer.cpu().share_memory().state_dict().values())
    assert all(t.is_meta for t in layer.to("meta").state_dict().values())


@each_scaling
@pytest.mark.parametrize("how", ["copy", "assign", "to_empty", "safetensors"])
def test_state_dict_round_trip(device, tmp_path, scaling, how):
    layer = quantized(scaling, device=device, dtype=torch.bfloat16)
    state = layer.state_dict()
    if how == "safetensors":
        safetensors = pytest.importorskip("safetensors.torch")
        safetensors.save_file(state, tmp_path / "layer.safetensors")
        state = safetensors.load_file(tmp_path / "layer.safetensors")
    where = "meta" if how in ("assign", "to_empty") else device
    twin = quantized(scaling, device=where, dtype=torch.bfloat16)
    if how == "to_empty":
        twin.to_empty(device=device)
    twin.load_state_dict(state, assign=how == "assign")
    input = torch.randn(5, K, device=device, dtype=torch.bfloat16)
    assert contents(twin) == contents(layer)
    assert_equal(twin(input), layer(input))


def test_assigned_scales_become_float32():
    state = quantized(dtype=torch.bfloat16).state_dict()
    state["weight_scale"] = state["weight_scale"].bfloat16()
    layer = lt.QuantizedLinear(K, N, device="meta")
    layer.load_state_dict(state, assign=True)
    assert_equal(layer.weight_scale, state["weight_scale"].float())
    assert layer.compute_dtype == state["weight_scale"].dtype == torch.bfloat16


@pytest.mark.parametrize("assign", [False, True])
def test_an_unquantised_weight_is_refused_even_when_not_strict(assign):
    layer = quantized()
    with unchanged(layer), pytest.raises(RuntimeError, match=r"weight must be .*got torch.float32"):
        layer.load_state_dict(nn.Linear(K, N).state_dict(), strict=False, assign=assign)


def test_a_state_of_another_scaling_changes_nothing():
    layer = quantized("row")
    with unchanged(layer), pytest.raises(RuntimeError, match="size mismatch for weight_scale"):
        layer.load_state_dict(quantized("tensor").state_dict())


def test_a_weight_may_come_before_its_scale_with_a_warning():
    layer, source = quantized("row"), quantized("row")
    state = source.state_dict()
    with pytest.warns(UserWarning, match="without its weight_scale"):
        layer.load_state_dict({"weight": state.pop("weight")}, strict=False)
    layer.load_state_dict(state, strict=False)
    assert contents(layer) == contents(source)


@each_scaling
def test_copies_and_pickles(tmp_path, scaling):
    layer, input = quantized(scaling), torch.randn(5, K)
    torch.save(layer, tmp_path / "layer.pt")
    loaded = torch.load(tmp_path / "layer.pt", weights_only=False)
    for twin in (copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), loaded):
        assert repr(twin).endswith(f"bias=True, scaling='{scaling}')")
        assert_equal(twin(input), layer(input))


@each_scaling
def test_it_compiles_as_one_graph(device, scaling):
    layer = quantized(scaling, device=device, dtype=torch.bfloat16)
    input = torch.randn(40, K, device=device, dtype=torch.bfloat16, requires_grad=True)
    torch.compiler.reset()
    outs = [fn(input) for fn in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer)]
    assert_equal(*outs)
    assert_equal(*(torch.autograd.grad(out, input, outs[1].detach()) for out in outs))


@pytest.mark.gpu
@each_scaling
def test_it_takes_half_the_memory_of_bf16(scaling):
    start = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    layer = lt.quantize_weights(nn.Linear(2048, 2048, False, "cuda", torch.bfloat16), scaling)
    taken = torch.cuda.memory_stats()["requested_bytes.all.current"] - start
    assert taken <= 0.51 * 2 * layer.weight.numel()
