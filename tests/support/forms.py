"""Every op and module as one linear layer, so that a case is written once for all of them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.fp8 import SCALINGS, WEIGHT_GROUPS, ternary
from tests.support.oracle import ACTIVATIONS, stock_linear
from torch_ltmatmul.functional import LoraLayer, lora_block

EPILOGUE_OF = {"none": "bias", "relu": "relu_bias", "gelu_tanh": "gelu_bias"}


class Form(NamedTuple):
    """`build(weight, bias)` gives a function of the input. Most take an `activation` too."""

    name: str
    build: Callable
    scaling: str | None = None
    trains: tuple[str, ...] = ("input", "weight", "bias")


def _function(fn, weight, bias, activation="none", **options):
    return partial(fn, weight=weight, bias=bias, activation=activation, **options)


def _identity(weight):
    return torch.eye(len(weight), dtype=weight.dtype, device=weight.device)


def _mlp(weight, bias, activation="none", *, fp8=None):
    second = _identity(weight)
    return lambda input: lt.mlp(input, weight, bias, second, None, activation, fp8=fp8)


def _gated_mlp(weight, bias, activation="none", *, fp8=None):
    weights = weight, torch.zeros_like(weight), _identity(weight)
    biases = {"gate_bias": bias, "up_bias": torch.ones_like(bias)}
    return lambda input: lt.gated_mlp(input, *weights, activation, **biases, fp8=fp8)


def _packed_gated_mlp(weight, bias, activation="none", *, fp8=None):
    def layer(input):
        packed = torch.cat([weight, torch.zeros_like(weight)])
        options = {"gate_up_bias": torch.cat([bias, torch.ones_like(bias)]), "fp8": fp8}
        return lt.packed_gated_mlp(input, packed, down, activation, **options)

    down = _identity(weight)
    return layer


def _adapter(weight):
    """One that adds nothing, so that its layer stays exact."""
    return weight.new_zeros(2, weight.shape[1]), weight.new_ones(len(weight), 2)


def _lora_linear(weight, bias, activation="none"):
    layer = partial(lt.lora_linear, weight=weight, bias=bias)
    lora_a, lora_b = _adapter(weight)
    return lambda input: ACTIVATIONS[activation](layer(input, lora_a=lora_a, lora_b=lora_b))


def _lora_block(weight, bias, activation="none"):
    bases = (weight, bias), (_identity(weight), None)
    layers = [LoraLayer(*base, *_adapter(base[0])) for base in bases]
    return lambda input: lora_block("mlp", input, layers, activation)


def _grouped_linear(weight, bias, activation="none"):
    """Two groups with one weight, of which the first is empty."""

    def layer(input):
        rows = input.flatten(0, -2)
        offsets = torch.arange(2, dtype=torch.int32, device=rows.device) * len(rows)
        out = lt.grouped_linear(rows, weight.expand(2, -1, -1), offsets, bias.expand(2, -1))
        return ACTIVATIONS[activation](out.unflatten(0, input.shape[:-1]))

    return layer


def _experts(weight, bias, activation="none"):
    """Each token chooses the only expert, and one of another rank."""

    def layer(input):
        index = torch.arange(2, device=input.device).expand(*input.shape[:-1], 2)
        given = input, index, input.new_ones(index.shape), weight[None], down, activation
        return lt.experts(*given, gate_up_bias=bias[None], gate="none")

    down = _identity(weight)[None]
    return layer


def _matmul(weight, bias, activation="none", *, scaling=None, planned=False):
    arguments = {"b": weight.T, "bias": bias}
    if scaling:
        data, scale = lt.quantize(weight.detach(), scaling)
        arguments = {"b": data.T, "b_scale": scale.t(), "bias": bias.detach()}
    options = {"epilogue": EPILOGUE_OF[activation], "out_dtype": bias.dtype if scaling else None}
    plans, rows = {}, {"block_shape": (1, 128)} if scaling == "block" else {}

    def layer(input):
        operands = arguments | {"a": input}
        if scaling:
            operands["a"], scale = lt.quantize(input.detach(), scaling, **rows)
            operands["a_scale"] = scale.unflatten(0, input.shape[:-1]) if scale.dim() > 1 else scale
        if not planned:
            return lt.matmul_epilogue(**operands, **options).out
        if input.shape not in plans:
            plans[input.shape] = lt.Plan(**operands, **options)
        return plans[input.shape](**operands).out

    return layer


def _quantized_linear(weight, bias, *, scaling):
    layer = nn.Linear(1, 1, dtype=weight.dtype, device=weight.device)
    layer.out_features, layer.in_features = weight.shape
    layer.weight = nn.Parameter(weight.detach())
    layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias)
    return lt.quantize_weights(layer, scaling)


def _in_fp8(name, build, option, scalings, **fields):
    return [Form(f"{name}-{s}", partial(build, **{option: s}), s, **fields) for s in scalings]


MATMUL = Form("matmul_epilogue", _matmul)
QUANTIZED = _in_fp8(
    "QuantizedLinear", _quantized_linear, "scaling", WEIGHT_GROUPS, trains=("input", "bias")
)
FP8_MATMULS = _in_fp8("matmul_epilogue", _matmul, "scaling", SCALINGS, trains=())
FORMS = [
    Form("linear", partial(_function, lt.linear)),
    Form("mlp", _mlp),
    Form("gated_mlp", _gated_mlp),
    Form("packed_gated_mlp", _packed_gated_mlp),
    Form("lora_linear", _lora_linear, trains=("input",)),
    Form("lora_block", _lora_block, trains=("input",)),
    Form("grouped_linear", _grouped_linear),
    Form("experts", _experts),
    MATMUL,
    *_in_fp8("linear_fp8", partial(_function, lt.linear_fp8), "scaling", WEIGHT_GROUPS),
    *_in_fp8("mlp", _mlp, "fp8", SCALINGS),
    *_in_fp8("gated_mlp", _gated_mlp, "fp8", SCALINGS),
    *_in_fp8("packed_gated_mlp", _packed_gated_mlp, "fp8", SCALINGS),
    *FP8_MATMULS,
    *QUANTIZED,
]
# They pad nothing, so they take only the cases whose widths are multiples of 16.
PLANS = [
    Form("Plan", partial(_matmul, planned=True), trains=()),
    *_in_fp8("Plan", partial(_matmul, planned=True), "scaling", ["tensor"], trains=()),
]


def each(forms, devices=("cpu", "cuda")):
    """Parametrizes `form` and `device`."""
    pairs = [
        pytest.param(form, device, id=f"{form.name}-{device}", marks=[pytest.mark.gpu] * on_gpu)
        for form in forms
        for device in devices
        if (on_gpu := device == "cuda") or form not in PLANS
    ]
    return pytest.mark.parametrize(("form", "device"), pairs)


def lossless_operands(tokens, k, n, device, dtype=torch.bfloat16):
    """Each output takes one input, so that no scaling rounds a hidden tensor or its gradient."""
    make = partial(ternary, dtype=dtype, device=device)
    chosen = (torch.randperm(max(k, n))[:n, None] == torch.arange(k)).to(device)
    weight = chosen * (2 * make(n, k).abs() - 1)
    return {"input": make(*tokens, k), "weight": weight, "bias": make(n), "grad": make(*tokens, n)}


def results_of(form, input, weight, bias, grad, context=torch.enable_grad):
    """The output, and the gradient of each operand that the form trains, by name."""
    operands = {"input": input, "weight": weight, "bias": bias}
    leaves = {name: nn.Parameter(t.detach(), name in form.trains) for name, t in operands.items()}
    layer = form.build(leaves["weight"], leaves["bias"])
    with context():
        out = layer(leaves["input"])
    trained = [leaves[name] for name in form.trains]
    gradients = torch.autograd.grad(out, trained, grad.to(out.dtype)) if trained else []
    return {"out": out.detach(), **dict(zip(form.trains, gradients, strict=True))}


def assert_only_rounded(actual, exact, rtol=2.0**-7):
    """Whole numbers or powers of two, but for the last place of an FP8 scale."""
    exact = torch.as_tensor(exact, dtype=torch.float64, device=actual.device)
    exact = exact.expand(actual.shape) if exact.dim() < 2 else exact
    torch.testing.assert_close(actual.double(), exact, rtol=rtol, atol=1e-3)


def check_form(form, operands, **options):
    """Judges a form on operands that FP8 holds exactly, and returns its results."""
    stock = form._replace(build=partial(_function, stock_linear))
    exact = results_of(stock, **{name: tensor.double() for name, tensor in operands.items()})
    actual = results_of(form, **operands, **options)
    for name, result in actual.items():
        assert result.shape == exact[name].shape, name
        assert_only_rounded(result, exact[name])
    return actual
