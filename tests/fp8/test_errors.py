"""A bad argument of an FP8 op raises at once and shows the values, and the next call works."""

from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import BF16, E4M3, E5M2, FP16, FP32, SMALL, assert_refused, each_block
from tests.support.oracle import assert_equal

M, K, N = 19, 272, 141


def ones(*shape, dtype=BF16):
    return torch.ones(shape).to(dtype)


scale = partial(ones, dtype=FP32)

GOOD = {"input": ones(M, K), "weight": ones(N, K), "bias": ones(N), "residual": ones(M, N)}
FROZEN = {"weight": ones(N, K, dtype=E4M3), "weight_scale": scale(N, 1)}

# Each case: the arguments that replace good ones, and what the message must show.
BAD_LINEAR = {
    "inner sizes": ({"weight": ones(N, 31)}, ["272", "31"]),
    "bias size": ({"bias": ones(17)}, ["141", "17"]),
    "residual size": ({"residual": ones(M, 17)}, ["141", "17"]),
    "weight with three dimensions": ({"weight": ones(2, N, K)}, ["141", "272"]),
    "weight dtype": ({"weight": ones(N, K, dtype=FP16)}, ["bfloat16", "float16"]),
    "bias dtype": ({"bias": ones(N, dtype=torch.float64)}, ["float64"]),
    "residual dtype": ({"residual": ones(M, N, dtype=FP16)}, ["bfloat16", "float16"]),
    "float64": ({name: tensor.double() for name, tensor in GOOD.items()}, ["float64"]),
    "integers": ({"weight": ones(N, K, dtype=torch.int8), "weight_scale": scale(1)}, ["int8"]),
    "activation": ({"activation": "swish"}, ["swish", "gelu_tanh"]),
    "scaling": ({"scaling": "channel"}, ["channel", "row", "block"]),
    "grad_dtype": ({"grad_dtype": FP16}, ["float16"]),
    "out_dtype": ({"out_dtype": torch.int32}, ["int"]),
    "weight without a scale": ({"weight": FROZEN["weight"]}, ["weight_scale"]),
    "input without a scale": ({"input": ones(M, K, dtype=E4M3)}, ["input_scale"]),
    "weight scale size": (FROZEN | {"weight_scale": scale(17, 1)}, ["17", "141"]),
    "weight scale along K": (FROZEN | {"weight_scale": scale(1, K)}, ["1, 272"]),
    "weight blocks transposed": (FROZEN | {"weight_scale": scale(3, 2)}, ["3, 2"]),
    "input scale size": ({"input_scale": scale(17, 1)}, ["17", "19"]),
    "input blocks": ({"input_scale": scale(M, 2)}, ["19, 2"]),
    "scale dtype": (FROZEN | {"weight_scale": ones(N, 1, dtype=torch.int32)}, ["int"]),
    "scale that trains": ({"input_scale": scale(1).requires_grad_()}, ["input_scale"]),
    "scale without a cast": ({"input_scale": scale(1), "scaling": "weight_only"}, ["weight_only"]),
    "empty input": ({"input": ones(0, 31), "residual": None}, ["272", "31"]),
}

BAD_QUANTIZE = {
    "scaling": ({"scaling": "channel"}, ["channel", "row"]),
    "block_shape": ({"scaling": "block", "block_shape": (64, 32)}, ["64", "32"]),
    "dtype": ({"dtype": FP16}, ["float16"]),
    "integers": ({"tensor": ones(M, K, dtype=torch.int8)}, ["int8"]),
}


@pytest.fixture(params=["cpu", "meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    return request.param


def moved(arguments, device):
    return {
        name: value.to(device, copy=True) if isinstance(value, torch.Tensor) else value
        for name, value in arguments.items()
    }


@pytest.mark.parametrize("case", BAD_LINEAR)
def test_bad_arguments_of_linear_fp8(any_device, case):
    changes, shown = BAD_LINEAR[case]
    for training in (False, True):
        arguments = moved(GOOD | changes, any_device)
        arguments["bias"].requires_grad_(training)
        assert_refused(partial(lt.linear_fp8, **arguments), *shown)
    out = lt.linear_fp8(**moved(GOOD, any_device))
    assert_equal(out, torch.full((M, N), K + 2, dtype=BF16, device=any_device))


@pytest.mark.parametrize("case", BAD_QUANTIZE)
def test_bad_arguments_of_quantize(any_device, case):
    changes, shown = BAD_QUANTIZE[case]
    arguments = moved({"tensor": ones(M, K), "scaling": "row"} | changes, any_device)
    assert_refused(partial(lt.quantize, **arguments), *shown)


def test_bad_arguments_of_dequantize(any_device):
    data, rows = ones(N, K, dtype=E5M2).to(any_device), scale(N, 1).to(any_device)
    assert_refused(lambda: lt.dequantize(data, rows[:17], BF16), "17", "141")
    assert_refused(lambda: lt.dequantize(data.to(FP16), rows, BF16), "float16")
    assert_refused(lambda: lt.dequantize(data, rows, torch.int8), "int8")


@each_block
def test_bad_arguments_of_a_block(any_device, op):
    operands = op.operands(SMALL, BF16, any_device)
    assert_refused(lambda: op("channel", **operands), "channel", "row")
    assert_refused(lambda: op("weight_only", **operands), "weight_only")
    last = op.weights[-1]
    rows = str(len(operands[op.weights[0]]))
    assert_refused(lambda: op("row", **operands | {last: operands[last][:, :17]}), "17", rows)
    assert_refused(lambda: op("row", **operands | {last: operands[last].half()}), "float16")
    assert_refused(lambda: op("row", **operands | {last: operands[last].to(E4M3)}), "e4m3")


@pytest.mark.parametrize("name", [*GOOD, "weight_scale", "input_scale"])
def test_one_operand_on_another_device(device, name):
    other = "cpu" if device == "cuda" else "meta"
    arguments = moved(GOOD | FROZEN | {"input_scale": scale(M, 1)}, device)
    arguments[name] = arguments[name].to(other)
    assert_refused(partial(lt.linear_fp8, **arguments), device, other)


@pytest.mark.gpu
def test_a_one_element_scale_on_the_cpu():
    """PyTorch's own ops take such a tensor as a number, but a kernel would read its address."""
    arguments, number = moved(GOOD | FROZEN, "cuda"), torch.tensor(1.0)
    assert_refused(partial(lt.linear_fp8, **arguments | {"weight_scale": number}), "cpu", "cuda")
    assert_refused(lambda: lt.dequantize(arguments["weight"], number, BF16), "cpu", "cuda")
