"""Operands, float64 references, and the one rule by which all results are judged."""

import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import torch_ltmatmul as lt

HALF_DTYPES = (torch.bfloat16, torch.float16)
DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)

# Spelled out here, so that a mistake in the package's own table cannot hide itself.
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu2": lambda x: F.relu(x) * F.relu(x),  # CUDA's autocast would widen a power
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}
NONLINEAR = [name for name in ACTIVATIONS if name != "none"]
SMOOTH = [name for name in NONLINEAR if name != "relu"]  # their slopes have no jump

TF32_EPS = 2 * 2.0**-10  # both factors of a product may be truncated
FEW_ELEMENTS = 64


def name_of(value):
    """A test id, as in `parametrize("dtype", DTYPES, ids=name_of)`: `bfloat16`, `8x64x32`."""
    if isinstance(value, tuple):
        return "x".join(map(name_of, value))
    return str(value).removeprefix("torch.")


def randn(*shape, dtype, device, scale=1.0):
    return (torch.randn(shape, dtype=torch.float64, device=device) * scale).to(dtype)


def integers(*shape, dtype, device, bound=2):
    """Whole numbers up to `bound` in size. Their products sum exactly, in any order."""
    return torch.randint(-bound, bound + 1, shape, device=device).to(dtype)


def linear_operands(m, k, n, dtype, device):
    """`input [m, k]`, `weight [n, k]` and `bias [n]` that give outputs of about unit size."""
    make = partial(randn, dtype=dtype, device=device)
    return make(m, k), make(n, k, scale=max(k, 1) ** -0.5), make(n)


def offset_copy(tensor, offset):
    """A contiguous copy that starts `offset` elements into a buffer, with NaN on both sides."""
    buffer = tensor.new_full((offset + tensor.numel() + 16,), math.nan)
    return buffer[offset : offset + tensor.numel()].view(tensor.shape).copy_(tensor)


def stock_linear(input, weight, bias=None, activation="none", *, residual=None):
    out = ACTIVATIONS[activation](F.linear(input, weight, bias))
    return out if residual is None else out + residual


def to_float64(*tensors):
    return [None if tensor is None else tensor.detach().double() for tensor in tensors]


def _rms(tensor):
    return tensor.square().mean().sqrt()


def _eps(tensor):
    uses_tf32 = tensor.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    # Stock PyTorch may not use TF32 on a shape where we do, so its error does not show this.
    return max(torch.finfo(tensor.dtype).eps, TF32_EPS if uses_tf32 else 0)


def assert_accurate(actual, stock, exact, *, terms=1, scale=0.0, eps=None, what="the result"):
    """Against `exact`, the error is at most twice `stock`'s plus a few units in the last place.

    That holds for the norm and for each element. An element is compared with stock's worst, since
    stock hits any single one by luck, and its last place is that of its own size plus the typical
    size, since a sum that cancels keeps the error of its terms. The typical size is the tensor's
    root mean square, or `scale` if that is larger.

    The order of a sum is free, which is worth `sqrt(terms)` roundings of the accumulator. That is
    nothing in 16 bits, and all there is in float64, where stock is the reference itself. `eps`
    names the last place of a result that was computed more coarsely than it is stored.
    """
    assert (actual.shape, actual.dtype, actual.device) == (stock.shape, stock.dtype, stock.device)
    eps = eps or _eps(actual)
    accumulator = torch.finfo(torch.promote_types(actual.dtype, torch.float32))
    subnormal = torch.finfo(actual.dtype).tiny * eps
    assert exact.shape == actual.shape
    results = torch.stack(to_float64(actual, stock, exact))
    # One copy is quicker than waiting many times for a GPU that other workers share.
    actual, stock, exact = results.cpu() if results.numel() < 2**16 else results

    finite = exact.isfinite()
    if not finite.all():
        assert not actual[~finite].isfinite().any(), f"{what} hides an infinity or a NaN"
        actual, stock, exact = actual[finite], stock[finite], exact[finite]
    if exact.numel() == 0:
        return

    error, stock_error = (actual - exact).abs(), (stock - exact).abs().nan_to_num(0, 0)
    typical = max(_rms(exact).item(), scale)
    reordering = accumulator.eps * math.sqrt(terms)
    slack = 2 * (eps + reordering) * (exact.abs() + typical) + subnormal
    allowed = 2 * stock_error.max() + slack
    wrong = ~(error <= allowed)
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what} is wrong in {int(wrong.sum())} of {wrong.numel()} elements: at {first} it is "
            f"{actual[first].item()}, not {exact[first].item()} ± {allowed[first].item():.3g}"
        )
    if exact.numel() >= FEW_ELEMENTS:  # the norm of fewer is chance, and no stricter than the above
        limit = 2 * _rms(stock_error) + (eps + reordering) * typical + subnormal
        assert _rms(error) <= limit, f"{what} has an rms error of {_rms(error):.3g} > {limit:.3g}"


def output_and_gradients(fn, inputs, grad=None):
    """`[fn(*inputs)]`, followed if there is a `grad` by the gradient of each tensor in `inputs`."""
    if grad is None:
        return [fn(*inputs)]
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in inputs]
    out = fn(*leaves)
    tensors = [leaf for leaf in leaves if leaf is not None]
    return [out.detach(), *torch.autograd.grad(out, tensors, grad.to(out.dtype))]


def _sizes_of_terms(reference, inputs, grad, exact):
    """The size each result has when its terms do not cancel: how far it moves with its inputs.

    A few elements cannot tell this themselves, because all may be near zero; nor can a larger
    gradient of which they are a factor.
    """
    if all(result.numel() >= FEW_ELEMENTS for result in exact):
        return [0.0] * len(exact)
    step, distances = 2.0**-36, []
    for _ in range(3):
        *moved, moved_grad = [
            None if tensor is None else tensor * (1 + step * torch.randn_like(tensor))
            for tensor in (*inputs, grad)
        ]
        results = output_and_gradients(reference, moved, moved_grad)
        distances += [_rms(new - old) for new, old in zip(results, exact, strict=True)]
    return (torch.stack(distances).nan_to_num(0, 0).view(3, -1).amax(0) / step / 2).tolist()


def check(fn, reference, *inputs, backward=True, grad=None, eps=None):
    """Judges `fn(*inputs)` and its gradients by `assert_accurate`, and returns them in a list.

    `reference` is the same function in stock PyTorch. It runs on the inputs as they are, and again
    on their float64 copies. An input may be `None`; `grad` is random unless it is given.
    """
    if backward and grad is None:
        out = reference(*inputs)
        grad = randn(*out.shape, dtype=out.dtype, device=out.device)
    grad = grad if backward else None
    actual = output_and_gradients(fn, inputs, grad)
    stock = output_and_gradients(reference, inputs, grad)
    *inputs64, grad64 = to_float64(*inputs, grad)
    exact = output_and_gradients(reference, inputs64, grad64)
    scales = _sizes_of_terms(reference, inputs64, grad64, exact)

    given = {i: tensor for i, tensor in enumerate(inputs) if tensor is not None}
    names = ["the output", *(f"the gradient of operand {i}" for i in given)]
    columns = [tensor.shape[-1] for tensor in given.values() if tensor.dim()]
    rows = [math.prod(tensor.shape[:-1]) for tensor in given.values()]
    terms = max(columns + rows)
    for *results, scale, name in zip(actual, stock, exact, scales, names, strict=False):
        assert_accurate(*results, terms=terms, scale=scale, eps=eps, what=name)
    return actual


def away_from_kink(grad, pre_activation):
    """`grad` with zeros where rounding may put ReLU's input on the other side of zero."""
    return grad.masked_fill(pre_activation.abs() < 0.05, 0)


def check_linear(input, weight, bias=None, activation="none", residual=None, *, fn=None, **options):
    """`check` for `lt.linear`, or for an `fn` with its signature."""
    if activation == "relu" and options.get("backward", True) and "grad" not in options:
        pre_activation = F.linear(*to_float64(input, weight, bias))
        grad = randn(*pre_activation.shape, dtype=input.dtype, device=input.device)
        options["grad"] = away_from_kink(grad, pre_activation)

    def bind(linear):
        return lambda x, w, b, r: linear(x, w, b, activation, residual=r)

    operands = input, weight, bias, residual
    results = check(bind(fn or lt.linear), bind(stock_linear), *operands, **options)
    assert results[0].is_contiguous()
    return results


def assert_equal(actual, expected):
    """The same shapes, dtypes and values, for tensors or for lists of them."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check_exact(fn, reference, *inputs, grad=None):
    """`check` for whole numbers whose sums are small enough that no order of adding rounds."""
    actual = output_and_gradients(fn, inputs, grad)
    *inputs64, grad64 = to_float64(*inputs, grad)
    assert_equal(to_float64(*actual), output_and_gradients(reference, inputs64, grad64))


def library_gelu_eps(dtype, device):
    """The stated tolerance of cuBLASLt's own GELU, where it is coarser than the dtype."""
    return {torch.float32: 1e-5, torch.float64: 1e-9}.get(dtype) if device == "cuda" else None


def run_python(*arguments, timeout=None):
    """A new interpreter that finds the package and these modules. Its output is captured."""
    paths = [str(Path(lt.__file__).parents[1]), str(Path(__file__).parents[2]), *sys.path]
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        check=False,
        timeout=timeout,
    )
