"""Under autocast the ops cast, and return dtypes, as their stock counterparts do."""

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.oracle import (
    ACTIVATIONS,
    DTYPES,
    HALF_DTYPES,
    assert_equal,
    away_from_kink,
    check,
    linear_operands,
    name_of,
    output_and_gradients,
    randn,
    stock_linear,
)

each_half = pytest.mark.parametrize("half", HALF_DTYPES, ids=name_of)


def check_under_autocast(half, x, w, b, activation="none", residual=None):
    """Only forward runs inside the block. Autocast leaves the float64 reference as it is."""

    def cast(linear):
        block = torch.autocast(x.device.type, half)
        return block(lambda x, w, b, r: linear(x, w, b, activation, residual=r))

    pre_activation = stock_linear(x.double(), w.double(), b.double())
    grad = away_from_kink(torch.randn_like(pre_activation).to(half), pre_activation)
    operands, eps = (x, w, b, residual), torch.finfo(half).eps
    return check(cast(lt.linear), cast(stock_linear), *operands, grad=grad, eps=eps)


@each_half
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(48, 64, 80), (37, 63, 45)], ids=name_of)
def test_float32_operands(device, half, activation, shape):
    operands = linear_operands(*shape, torch.float32, device)
    results = check_under_autocast(half, *operands, activation)
    assert [result.dtype for result in results] == [half, *[torch.float32] * 3]


@each_half
def test_a_half_input_meets_float32_parameters(device, half):
    x, w, b = linear_operands(48, 64, 80, torch.float32, device)
    check_under_autocast(half, x.to(half), w, b)


def test_the_other_half_dtype_is_cast_too(device):
    operands = linear_operands(16, 32, 24, torch.float16, device)
    with torch.autocast(device, torch.bfloat16):
        out = lt.linear(*operands)
    assert_equal(out, lt.linear(*(operand.bfloat16() for operand in operands)))


@pytest.mark.parametrize("activation", ["none", "gelu"])
@pytest.mark.parametrize("residual_dtype", DTYPES[:3], ids=name_of)
def test_a_residual_is_added_with_type_promotion(device, activation, residual_dtype):
    operands = linear_operands(48, 64, 80, torch.float32, device)
    residual = randn(48, 80, dtype=residual_dtype, device=device)
    out, *_ = check_under_autocast(torch.bfloat16, *operands, activation, residual)
    assert out.dtype == torch.promote_types(torch.bfloat16, residual_dtype)


def test_a_float32_residual_keeps_its_precision(device):
    x, w, _ = linear_operands(16, 32, 32, torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        assert_equal(lt.linear(torch.zeros_like(x), w, residual=x), x)


def test_float64_is_not_cast(device):
    operands = linear_operands(16, 32, 24, torch.float64, device)
    with torch.autocast(device, torch.bfloat16):
        out = lt.linear(*operands)
    assert_equal(out, lt.linear(*operands))


def test_a_disabled_block_inside_an_enabled_one(device):
    operands = linear_operands(16, 32, 24, torch.float32, device)
    with torch.autocast(device, torch.bfloat16), torch.autocast(device, enabled=False):
        out = lt.linear(*operands)
    assert_equal(out, lt.linear(*operands))


@each_half
def test_a_layer_used_twice_and_updated_between_blocks(device, half):
    stock, ours = nn.Linear(32, 32, device=device), lt.Linear(32, 32, device=device)
    x = torch.randn(16, 32, device=device)
    for _ in range(2):
        stock.reset_parameters()
        ours.load_state_dict(stock.state_dict())
        results = []
        for layer in (ours, stock):
            with torch.autocast(device, half):
                out = layer(layer(x))
            results.append([out, *torch.autograd.grad(out.sum(), [layer.weight, layer.bias])])
        eps = torch.finfo(half).eps
        torch.testing.assert_close(*results, rtol=4 * eps, atol=16 * eps)


def test_loss_scaling_sees_an_overflow(device):
    layer = lt.LinearActivation(32, 32, "gelu_tanh", device=device)
    before = layer.weight.detach().clone()
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**17)
    with torch.autocast(device, torch.float16):
        loss = layer(torch.full((64, 32), 4.0, device=device)).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**16
    assert_equal(layer.weight.detach(), before)


@each_half
def test_matmul_epilogue_casts_all_its_operands(device, half):
    a, w, bias = linear_operands(16, 32, 24, torch.float32, device)
    operands = a, w.t(), bias, torch.randn(16, 24, device=device)

    def fn(a, b, bias, c):
        return lt.matmul_epilogue(a, b, "gelu_bias", bias=bias, c=c).out

    def cast_by_hand(*tensors):
        return fn(*(tensor.to(half) for tensor in tensors))

    grad = randn(16, 24, dtype=half, device=device)
    actual = output_and_gradients(torch.autocast(device, half)(fn), operands, grad)
    expected = output_and_gradients(cast_by_hand, operands, grad)
    eps = torch.finfo(half).eps
    torch.testing.assert_close(actual, expected, rtol=eps, atol=eps)


@pytest.mark.gpu
@each_half
def test_all_three_gemms_run_in_the_autocast_dtype(half):
    operands = linear_operands(64, 128, 96, torch.float32, "cuda")
    fn, grad = torch.autocast("cuda", half)(lt.linear), torch.randn(64, 96, device="cuda")
    gemms = lt.explain(output_and_gradients, fn, operands, grad)
    assert [gemm.dtype for gemm in gemms] == [half] * 3
