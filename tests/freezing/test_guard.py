"""Code that uses a frozen weight takes the scale too, or gets an error with the remedy."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ltmatmul as lt
from tests.support.frozen import E4M3, real_weight, relative_error, unchanged
from tests.support.oracle import assert_equal

K, N = 200, 136
REMEDY = r"the layer 0\b.*dequantize_weights\(model\)"


def frozen(scaling="row", **options):
    model = lt.quantize_weights(nn.Sequential(nn.Linear(K, N, **options)), scaling)
    return model[0]


def cases(**table):
    return pytest.mark.parametrize("use", table.values(), ids=table)


@pytest.mark.parametrize("autocast", [False, True])
@cases(
    linear=lambda x, w: F.linear(x, w),
    keyword=lambda x, w: F.linear(x, weight=w),
    ours=lambda x, w: lt.linear(x, w),
    op=lambda x, w: torch.ops.torch_ltmatmul.lt_linear(x, w),
    on_the_left=lambda x, w: w @ x.T,
    transposed=lambda x, w: x @ w.data.T,
    sliced=lambda x, w: x.mm(w.detach()[130:].t().contiguous()),
    chunked=lambda x, w: F.linear(x, w.chunk(2)[1]),
    einsum=lambda x, w: torch.einsum("mk,hnk->mhn", x, w.view(2, -1, K)),
    convolution=lambda x, w: F.conv1d(x[..., None], w[..., None]),
    embedding=lambda x, w: F.embedding(torch.tensor([3, 135], device=x.device), w),
)
def test_a_product_with_the_weight_itself_is_refused(device, autocast, use):
    layer, x = frozen(device=device), torch.randn(5, K, device=device)
    with (
        torch.autocast(device, torch.bfloat16, autocast),
        pytest.raises(RuntimeError, match=REMEDY),
    ):
        use(x, layer.weight)


def test_the_guard_outlives_its_layer():
    adopter = nn.Linear(K, N)
    adopter.weight = frozen().weight
    with pytest.raises(RuntimeError, match=REMEDY):
        adopter.bfloat16()(torch.randn(5, K).bfloat16())


def test_a_tie_between_frozen_layers_takes_the_scale_along():
    first, second, x = frozen(bias=False), frozen(bias=False), torch.randn(5, K)
    first.weight_scale *= 5
    second.weight = first.weight
    assert_equal(second(x), first(x))


def test_real_values_cannot_stand_in_for_one_call():
    with pytest.raises(RuntimeError, match=REMEDY):
        torch.func.functional_call(frozen(), {"weight": torch.randn(N, K)}, torch.randn(5, K))


@pytest.mark.gpu
def test_a_replica_of_data_parallel_runs():
    layer, x = frozen(device="cuda"), torch.randn(5, K, device="cuda")
    (replica,) = nn.parallel.replicate(layer, [0])
    assert_equal(replica(x), layer(x))


@cases(
    widened=lambda x, w: F.linear(x, w.to(x.dtype)),
    widened_view=lambda x, w: x @ w.float().T,
    joined=lambda x, w: F.linear(x, torch.cat([w, w]).float()),
    folded=lambda x, w: F.linear(x, w.float() * x[0]),
    halved=lambda x, w: F.linear(x, w.float().mul_(0.5)),
    summed=lambda x, w: F.linear(x, w.float() + x[0]),
    copied=lambda x, w: F.linear(x, copy.deepcopy(w).float()),
    as_input=lambda x, w: nn.Linear(K, 2)(x * w.float()[0]),
    into_a_frozen_layer=lambda x, w: lt.QuantizedLinear(K, 2)(w.float()[:5]),
    in_our_block=lambda x, w: lt.mlp(x, w.float(), None, torch.ones(2, N), None),
    in_fp8=lambda x, w: lt.linear_fp8(x, w.float()),
    narrowed_input=lambda x, w: F.linear(x.to(w.dtype), w),
    into_a_wide_tensor=lambda x, w: x.copy_(w[:5]),
    added_to_a_wide_tensor=lambda x, w: x.add_(w[:5].float()),
    arithmetic=lambda x, w: w + x[0],
)
def test_other_uses_without_the_scale_are_refused(use):
    layer = frozen()
    with pytest.raises(RuntimeError, match=REMEDY):
        use(torch.randn(5, K), layer.weight)


@cases(
    add=lambda layer, delta: layer.weight.data.add_(delta),
    add_fp8=lambda layer, delta: layer.weight.data.__iadd__(delta.to(E4M3)),
    scale=lambda layer, delta: layer.weight.data.mul_(2),
    copy=lambda layer, delta: layer.weight.data.copy_(delta),
    rows=lambda layer, delta: layer.weight.data.__setitem__(0, delta[0]),
    out=lambda layer, delta: torch.neg(delta.to(E4M3), out=layer.weight.data),
    initialise=lambda layer, delta: nn.init.normal_(layer.weight),
    data=lambda layer, delta: setattr(layer.weight, "data", delta),
    rounded=lambda layer, d: setattr(layer.weight, "data", (layer.weight.float() + d).to(E4M3)),
    parameter=lambda layer, delta: setattr(layer, "weight", nn.Parameter(delta)),
    rounded_parameter=lambda layer, delta: setattr(
        layer, "weight", nn.Parameter((layer.weight.float() + delta).to(E4M3))
    ),
)
def test_a_merge_is_refused_and_changes_nothing(use):
    layer = frozen()
    with unchanged(layer), pytest.raises(RuntimeError, match=f"cannot merge into.*{REMEDY}"):
        use(layer, torch.randn(N, K))


@cases(
    dequantize=lambda w, s: lt.dequantize(w, s, torch.float32),
    times=lambda w, s: w.float() * s,
    reflected=lambda w, s: s.double().expand(N, K).clone() * w.double(),
    in_place=lambda w, s: w.float().mul_(s),
    rounded_scale=lambda w, s: (w.bfloat16().T * s.bfloat16().T).T,
    through_the_op=lambda w, s: lt.linear_fp8(torch.eye(K), w, weight_scale=s).T,
)
def test_the_weight_times_its_scale_is_the_real_one(use):
    layer, x = frozen(), torch.randn(5, K)
    real = use(layer.weight, layer.weight_scale)
    assert type(real) is torch.Tensor
    expected = F.linear(x.double(), real_weight(layer.weight, layer.weight_scale))
    assert relative_error(F.linear(x, real.float()), expected) < 0.01


def test_the_weight_is_still_a_parameter_of_e4m3_values():
    stock = nn.Linear(K, N)
    data, _ = lt.quantize(stock.weight.detach(), "row")
    layer = lt.quantize_weights(stock)
    assert isinstance(layer.weight, nn.Parameter)
    assert layer.weight is next(layer.parameters())
    assert torch.zeros(()).add_(layer.weight.float().norm()) == data.float().norm()
    assert (layer.weight.float() - data.float()).abs().max().item() == 0
    assert_equal(layer.weight.view(torch.uint8), data.view(torch.uint8))
    assert "float8_e4m3fn" in repr(layer.weight)
    file = io.BytesIO()
    torch.save([layer.state_dict(), layer.weight, layer.weight.data], file)
    state, parameter, tensor = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert [*map(type, (state["weight"], parameter, tensor))] == [
        *(torch.Tensor, nn.Parameter, torch.Tensor)
    ]


@cases(
    copy=lambda layer, data: layer.weight.data.copy_(data),
    data=lambda layer, data: setattr(layer.weight, "data", data),
    parameter=lambda layer, data: setattr(layer, "weight", nn.Parameter(data)),
)
def test_fp8_values_can_be_put_in_with_their_scale(use):
    layer, weight, x = frozen("weight_only", bias=False), torch.randn(N, K), torch.randn(5, K)
    data, layer.weight_scale = lt.quantize(weight, "row")
    use(layer, data)
    layer.weight.data = layer.weight.data.to(torch.bfloat16)  # as loops over parameters do
    assert layer.weight.dtype == E4M3
    assert relative_error(layer(x), F.linear(x, weight)) < 0.04


def _assigned(layer):
    twin = lt.quantize_weights(nn.Sequential(nn.Linear(K, N, device="meta")))[0]
    twin.load_state_dict(layer.state_dict(), assign=True)
    return twin


def _unregistered(layer):
    layer._parameters["weight"] = nn.Parameter(layer.state_dict()["weight"], requires_grad=False)
    return layer


@cases(
    deepcopy=copy.deepcopy,
    pickle=lambda layer: pickle.loads(pickle.dumps(layer)),
    cast=lambda layer: layer.half().float(),
    assigned=_assigned,
    unregistered=_unregistered,
)
def test_the_guard_outlasts(use):
    layer = use(frozen())
    with pytest.raises(RuntimeError, match=REMEDY):
        F.linear(torch.randn(5, K), layer.weight.float())


@pytest.mark.parametrize("static", [False, True])
def test_an_input_cast_to_the_weights_dtype_is_refused(static):
    layer, x = frozen("tensor"), torch.randn(5, K)
    layer.input_scale = torch.tensor([0.01]) if static else None
    with pytest.raises(TypeError, match=r"the layer 0 got an input of torch\.float8.*filter"):
        layer(x.to(layer.weight.dtype))
    assert_equal(
        [layer(x.double().to(layer.weight)), layer(x.type_as(layer.weight))], [layer(x)] * 2
    )


@cases(
    module=lambda layer: layer.requires_grad_(),
    method=lambda layer: layer.weight.requires_grad_(requires_grad=True),
    attribute=lambda layer: [setattr(p, "requires_grad", True) for p in layer.parameters()],
)
def test_a_weight_that_is_asked_to_train_does(device, use):
    model = nn.Sequential(nn.Linear(K, K), nn.Linear(K, K)).to(device, torch.bfloat16)
    model[1].weight = weight = model[0].weight
    weight = lt.quantize_weights(model)[0].weight
    real = lt.dequantize(weight, model[0].weight_scale)
    with pytest.warns(UserWarning, match="is now unquantised and trains"):
        use(model[0])
    assert [type(layer) for layer in model] == [nn.Linear] * 2
    assert model[0].weight is model[1].weight is weight
    assert_equal(weight.detach(), real)
    model[1](torch.ones(3, K).to(real)).sum().backward()
    assert_equal(weight.grad, torch.full_like(real, 3))


def test_one_that_cannot_train_says_so():
    layer = type("Own", (lt.QuantizedLinear,), {})(K, N).requires_grad_()
    with pytest.raises(RuntimeError, match=r"Own\(200, 136\) is asked for a gradient"):
        layer(torch.randn(5, K))


def test_compiled_code_is_guarded_too():
    layer, x = frozen(), torch.randn(5, K)
    expected = F.linear(x.double(), real_weight(layer.weight, layer.weight_scale))

    def run(fn, **options):
        torch.compiler.reset()
        return torch.compile(fn, backend="aot_eager", **options)(x)

    def by_hand(x):
        weight = layer.weight
        return lt.linear_fp8(x.to(weight.device), weight, weight_scale=layer.weight_scale)

    assert relative_error(run(by_hand, fullgraph=True), expected) < 0.04
    real = lambda x: F.linear(x, lt.dequantize(layer.weight, layer.weight_scale, x.dtype))  # noqa: E731
    assert relative_error(run(real, fullgraph=True), expected) < 1e-5
    assert (
        relative_error(run(lambda x: x @ (layer.weight.float() * layer.weight_scale).T), expected)
        < 1e-5
    )
    with pytest.raises(RuntimeError, match=REMEDY):
        run(lambda x: F.linear(x, layer.weight.float()))
