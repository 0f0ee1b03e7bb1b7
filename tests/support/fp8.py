"""FP8 operands, the FP8 ops spelled out in float64 on the CPU, and the rule for judging."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import torch_ltmatmul as lt
from tests.support.blocks import GATED, MLP, PACKED, present
from tests.support.oracle import ACTIVATIONS, assert_equal, integers, linear_operands, randn

E4M3, E5M2 = FORMATS = (torch.float8_e4m3fn, torch.float8_e5m2)
BF16, FP16, FP32 = FLOATS = (torch.bfloat16, torch.float16, torch.float32)
SCALINGS = ("tensor", "row", "block")
BLOCK = 128
DEFAULT_GRAD_DTYPE = E4M3

# The rows and columns that share a scale. None is all of them.
INPUT_GROUPS = {"tensor": (None, None), "row": (1, None), "block": (1, BLOCK)}
WEIGHT_GROUPS = INPUT_GROUPS | {"block": (BLOCK, BLOCK), "weight_only": (1, None)}

ACCUMULATOR_EPS = 2.0**-10  # FP8 tensor cores keep about 13 bits between promotions
FAST_ACCUMULATOR_EPS = 2.0**-8

each_scaling = pytest.mark.parametrize("scaling", SCALINGS)
each_recipe = pytest.mark.parametrize("scaling", WEIGHT_GROUPS)

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
needs_hopper = pytest.mark.skipif(
    torch.cuda.is_available() and not ON_HOPPER, reason="other GPUs have other scale modes"
)


def spread(scale, shape):
    """`scale` with each block's entry repeated, so that it broadcasts to `shape`."""
    if scale.numel() == 1:
        return scale.reshape(())
    for dim in (-2, -1):
        if scale.shape[dim] not in (1, shape[dim]):
            scale = scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, shape[dim])
    return scale


def dynamic_scale(matrix, group, dtype):
    height, width = (size or whole for size, whole in zip(group, matrix.shape, strict=True))
    padded = F.pad(matrix.abs(), (0, -matrix.shape[1] % width, 0, -matrix.shape[0] % height))
    amax = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)).amax((1, 3))
    scale = (amax / torch.finfo(dtype).max).clamp(min=2.0**-126)
    return scale.flatten() if group == (None, None) else scale


def quantized(matrix, group, dtype=E4M3, scale=None):
    """`(data, scale)` on the matrix's device. The CPU does the work: it divides exactly."""
    values, limit = matrix.detach().cpu().float(), torch.finfo(dtype).max
    scale = dynamic_scale(values, group, dtype) if scale is None else scale.cpu().float()
    data = (values / spread(scale, values.shape)).clamp(-limit, limit).to(dtype)
    return data.to(matrix.device), scale.to(matrix.device)


def real(data, scale):
    """The values that FP8 `data` stands for, in float64 on the CPU."""
    return data.cpu().double() * spread(scale.cpu().double(), data.shape)


def bits(data):
    return data.cpu().contiguous().view(torch.uint8)


class Recipe(NamedTuple):
    """How the reference quantises. `dtype` is that of the output and of hidden tensors."""

    scaling: str
    dtype: torch.dtype
    grad_dtype: torch.dtype
    input_scale: torch.Tensor | None = None
    weight_scale: torch.Tensor | None = None
    exact_input: bool = False  # it is FP8 already, or meets the weight unquantised
    frozen: bool = False  # the weight is FP8 already

    def like_input(self, matrix, dtype=E4M3, scale=None):
        return real(*quantized(matrix, INPUT_GROUPS[self.scaling], dtype, scale))

    def like_weight(self, matrix, scale=None):
        return real(*quantized(matrix, WEIGHT_GROUPS[self.scaling], E4M3, scale))


def _if_per_tensor(scale):
    return scale if scale is not None and scale.numel() == 1 else None


class _Product(torch.autograd.Function):
    """`input @ weight.T`, with the operands of all three GEMMs quantised as the recipe says."""

    @staticmethod
    def forward(ctx, input, weight, recipe):
        left, right = input, weight
        if not recipe.exact_input and recipe.scaling != "weight_only":
            left = recipe.like_input(input, scale=recipe.input_scale)
        if not recipe.frozen:
            right = recipe.like_weight(weight, recipe.weight_scale)
        ctx.save_for_backward(input, weight, right)
        ctx.recipe = recipe
        return left @ right.T

    @staticmethod
    def backward(ctx, grad):
        (input, weight, dequantized), recipe = ctx.saved_tensors, ctx.recipe
        if recipe.frozen or recipe.scaling == "weight_only":
            return grad @ dequantized, grad.T @ input, None
        weight_t = recipe.like_weight(weight.T, _if_per_tensor(recipe.weight_scale))
        input_t = recipe.like_weight(input.T, _if_per_tensor(recipe.input_scale))
        grad, grad_t = (recipe.like_input(matrix, recipe.grad_dtype) for matrix in (grad, grad.T))
        return grad @ weight_t.T, grad_t @ input_t.T, None


class _Stored(torch.autograd.Function):
    """A tensor that passes through memory in `dtype`, as its gradient does."""

    @staticmethod
    def forward(ctx, tensor, dtype):
        ctx.dtype = dtype
        return tensor.to(dtype).double()

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.dtype).double(), None


def emulated_linear(recipe, input, weight, bias=None, activation="none", residual=None):
    pre = _Product.apply(input.reshape(-1, input.shape[-1]), weight, recipe)
    pre = _Stored.apply(pre if bias is None else pre + bias, recipe.dtype)
    out = ACTIVATIONS[activation](pre).view(*input.shape[:-1], -1)
    return out if residual is None else out + residual


def emulated_mlp(recipe, input, weight1, bias1, weight2, bias2, activation, residual=None):
    hidden = _Stored.apply(emulated_linear(recipe, input, weight1, bias1, activation), recipe.dtype)
    return emulated_linear(recipe, hidden, weight2, bias2, residual=residual)


def emulated_gated_mlp(recipe, input, activation, residual=None, **parameters):
    def layer(name, input, **options):
        weight, bias = parameters[f"{name}_weight"], parameters[f"{name}_bias"]
        return emulated_linear(recipe, input, weight, bias, **options)

    product = layer("gate", input, activation=activation) * layer("up", input)
    return layer("down", _Stored.apply(product, recipe.dtype), residual=residual)


def emulated_packed_gated_mlp(recipe, input, activation, residual=None, gate_first=True, **given):
    both = emulated_linear(recipe, input, given["gate_up_weight"], given["gate_up_bias"])
    gate, up = both.chunk(2, -1)[:: 1 if gate_first else -1]
    hidden = _Stored.apply(ACTIVATIONS[activation](gate) * up, recipe.dtype)
    return emulated_linear(
        recipe, hidden, given["down_weight"], given["down_bias"], residual=residual
    )


def eps_of(dtype, device, fast_accum=False):
    """The relative error of one FP8 GEMM whose result is stored in `dtype`."""
    accumulator = FAST_ACCUMULATOR_EPS if fast_accum else ACCUMULATOR_EPS
    return torch.finfo(dtype).eps + (accumulator if torch.device(device).type == "cuda" else 1e-5)


def assert_near(actual, exact, eps, *, outliers=3, what="the result"):
    """The error is under `eps` of the typical size by norm, and `outliers` times that anywhere.

    A few elements may all be sums that cancel, so their typical size counts as at least one.
    """
    assert actual.shape == exact.shape, f"{what} has the shape {actual.shape}, not {exact.shape}"
    actual, exact = actual.detach().cpu().double(), exact.detach().cpu().double()
    few = exact.numel() < 64
    typical = max(exact.square().mean().sqrt().item(), float(few))
    error = (actual - exact).abs()
    wrong = ~(error <= outliers * eps * (exact.abs() + typical))
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what} is wrong in {int(wrong.sum())} of {wrong.numel()} elements: at {first} it is "
            f"{actual[first].item()}, not {exact[first].item()}; the typical size is {typical:.3g}"
        )
    rms = error.square().mean().sqrt().item()
    assert few or rms <= eps * typical, f"{what} is off by {rms / typical:.3g} > {eps:.3g} by norm"


def assert_all_near(actual, exact, eps, requantized=()):
    """`assert_near` for two dictionaries of results.

    Those named in `requantized` depend on an FP8 cast of a computed tensor. An error of `eps` in
    it moves `eps / step` of the elements by a whole FP8 step, which is `sqrt(eps * step)` by norm.
    One step of a large element stands far out of that, so single results are held only loosely.
    """
    assert actual.keys() == exact.keys()
    for name in exact:
        if name in requantized:
            loose = math.sqrt(max(eps, ACCUMULATOR_EPS) * torch.finfo(E4M3).eps)
            assert_near(actual[name], exact[name], loose, outliers=40, what=name)
        else:
            assert_near(actual[name], exact[name], eps, what=name)


def assert_same(actual, expected):
    """Two dictionaries of results are equal, on whatever devices they are."""
    actual, expected = ({k: t.cpu() for k, t in results.items()} for results in (actual, expected))
    assert_equal(actual, expected)


def assert_refused(fn, *shown):
    """`fn()` raises an error of ours that shows these values."""
    with pytest.raises((RuntimeError, ValueError)) as error:
        fn()
    message = str(error.value).split("Exception raised from")[0]
    assert all(value.lower() in message.lower() for value in shown), message
    assert "INTERNAL ASSERT" not in message


def run(fn, operands, grad=None, **options):
    """`out` and, if there is a `grad`, the gradient of each operand that can have one, by name."""
    if grad is None:
        return {"out": fn(**operands, **options)}
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in present(operands).items()
        if tensor.dtype not in FORMATS and not name.endswith("_scale")
    }
    out = fn(**operands | leaves, **options)
    gradients = torch.autograd.grad(out, list(leaves.values()), grad.to(out))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def widened(operands):
    return {name: None if t is None else t.detach().cpu().double() for name, t in operands.items()}


def ternary(*shape, dtype, device):
    """-1, 0 and 1: every scaling keeps them as they are, and their products sum exactly."""
    return integers(*shape, dtype=dtype, device=device, bound=1)


def lossless_layer(n, k, dtype, device):
    """A weight and a bias that take ternary inputs to exact results of unit size, never zero."""
    step = 2.0 ** -round(math.log2(k) / 2)
    make = partial(ternary, dtype=dtype, device=device)
    return make(n, k) * step, (make(n) + 0.5) * step


def random_linear(m, k, n, dtype, device):
    operands = linear_operands(m, k, n, dtype, device)
    return dict(zip(("input", "weight", "bias"), operands, strict=True))


def lossless_linear(m, k, n, dtype, device):
    weight, bias = lossless_layer(n, k, dtype, device)
    return {"input": ternary(m, k, dtype=dtype, device=device), "weight": weight, "bias": bias}


def with_fp8(operands, name, scaling):
    """The operands with the input or the weight replaced by FP8 data and its scale."""
    groups = INPUT_GROUPS if name == "input" else WEIGHT_GROUPS
    data, scale = quantized(operands[name], groups[scaling])
    return operands | {name: data, f"{name}_scale": scale}


def check_linear(
    operands, scaling, activation="none", *, grad=None, backward=True, exact_input=False, **options
):
    """Judges `lt.linear_fp8` and its gradients, and returns them by name."""
    input, weight = operands["input"], operands["weight"]
    dtype = options.get("out_dtype") or (BF16 if input.dtype in FORMATS else input.dtype)
    wide, scales = widened(operands), {}
    for name in ("input", "weight"):
        scales[f"{name}_scale"] = scale = wide.pop(f"{name}_scale", None)
        if operands[name].dtype in FORMATS:
            wide[name] = real(operands[name], scale)
    recipe = Recipe(
        scaling,
        dtype,
        options.get("grad_dtype", DEFAULT_GRAD_DTYPE),
        exact_input=exact_input or input.dtype in FORMATS,
        frozen=weight.dtype in FORMATS,
        **scales,
    )
    if backward and grad is None:
        pre = emulated_linear(recipe, wide["input"], wide["weight"], wide.get("bias"))
        grad = randn(*pre.shape, dtype=dtype, device="cpu")
        if activation == "relu":  # where rounding may put its input on the other side of zero
            grad[pre.abs() < 0.03] = 0

    actual = run(lt.linear_fp8, operands, grad, activation=activation, scaling=scaling, **options)
    exact = run(partial(emulated_linear, recipe), wide, grad, activation=activation)
    assert (actual["out"].dtype, actual["out"].device) == (dtype, input.device)
    assert actual["out"].is_contiguous()
    coarsest = max(
        (t.dtype for t in actual.values() if t.dtype in FLOATS), key=lambda t: torch.finfo(t).eps
    )
    eps = eps_of(coarsest, input.device, options.get("fast_accum"))
    in_fp8 = not recipe.frozen and scaling != "weight_only"
    requantized = ("input", "weight") if in_fp8 and activation not in ("none", "relu") else ()
    assert_all_near(actual, {name: exact[name] for name in actual}, eps, requantized)
    return actual


class Op(NamedTuple):
    """One of the FP8 ops behind the interface of all."""

    name: str
    ours: Callable
    emulated: Callable
    weights: tuple[str, ...]
    biases: tuple[str, ...]
    stacked: int = 1  # how many layers the first weight holds

    def option(self, scaling):
        return {"scaling" if self.name == "linear_fp8" else "fp8": scaling}

    def __call__(self, scaling, activation="silu", **arguments):
        return self.ours(activation=activation, **arguments, **self.option(scaling))

    def operands(self, sizes, dtype, device, *, lossless=False):
        """For `(tokens, inputs, hidden units, outputs)`, with every bias and a residual."""
        m, k, hidden, n = sizes
        shapes = [(self.stacked * hidden, k)] * (len(self.weights) - 1)
        shapes.append((n, hidden if shapes else k))
        make = partial(ternary if lossless else randn, dtype=dtype, device=device)
        operands = {"input": make(m, k), "residual": make(m, n)}
        for weight, bias, (rows, columns) in zip(self.weights, self.biases, shapes, strict=True):
            if lossless:
                operands[weight], operands[bias] = lossless_layer(rows, columns, dtype, device)
            else:
                _, operands[weight], operands[bias] = linear_operands(
                    0, columns, rows, dtype, device
                )
        return operands

    def run(self, operands, scaling, grad=None, **options):
        return run(self, operands, grad, scaling=scaling, **options)


LINEAR = Op("linear_fp8", lt.linear_fp8, emulated_linear, ("weight",), ("bias",))
BLOCKS = (
    Op("mlp", lt.mlp, emulated_mlp, MLP.weights, MLP.biases),
    Op("gated_mlp", lt.gated_mlp, emulated_gated_mlp, GATED.weights, GATED.biases),
)
PACKED_BLOCK = Op(
    PACKED.name, PACKED.ours, emulated_packed_gated_mlp, PACKED.weights, PACKED.biases, 2
)


def id_of(value):
    return value.name if isinstance(value, Op) else str(value)


each_op = pytest.mark.parametrize("op", [LINEAR, *BLOCKS, PACKED_BLOCK], ids=id_of)
each_op_and_recipe = pytest.mark.parametrize(
    ("op", "scaling"),
    [*itertools.product([LINEAR, *BLOCKS, PACKED_BLOCK], SCALINGS), (LINEAR, "weight_only")],
    ids=id_of,
)
each_block = pytest.mark.parametrize("op", [*BLOCKS, PACKED_BLOCK], ids=id_of)

# Tokens, inputs, hidden units and outputs. No two are equal, so a mix-up cannot pass.
ALIGNED = (144, 160, 272, 176)
UNALIGNED = (133, 141, 259, 137)
SMALL = (24, 48, 80, 32)


def step_operands(op, sizes, device, dtype=BF16, **options):
    """An op's operands, and a gradient for its output."""
    operands = op.operands(sizes, dtype, device, **options)
    return operands, torch.randn_like(operands["residual"])


def assert_ran_in_fp8(records):
    assert records, "no GEMM ran"
    for gemm in records:
        assert gemm.dtype in FORMATS, records
        assert not gemm.route.startswith(("dequantized", "weight_only", "widened")), records
