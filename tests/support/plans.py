"""Operands and a float64 reference for the tests of `Plan`."""

import pytest
import torch
import torch.nn.functional as F

import torch_ltmatmul as lt
from tests.support.blocks import EPILOGUE_GELU_EPS
from tests.support.layouts import column_major
from tests.support.oracle import assert_accurate, randn

M, K, N = 128, 64, 256


def matrices(dtype=torch.bfloat16, a_batch=(), b_batch=(), device="cuda"):
    """Row-major `a` and `b` whose product has entries of about unit size."""
    a = torch.randn(*a_batch, M, K, dtype=dtype, device=device)
    return a, torch.randn(*b_batch, K, N, dtype=dtype, device=device) * K**-0.5


def unpack_mask(mask):
    bits = torch.arange(8, dtype=torch.uint8, device=mask.device)
    return (mask.unsqueeze(-1) >> bits & 1).flatten(-2)[..., :N].bool()


def epilogue_operands(epilogue, dtype):
    """`a`, `b` and the epilogue's inputs, in the layouts that a linear layer has for it."""
    a, b = matrices(dtype)
    inputs = {}
    if epilogue == "bgrada":
        a = column_major(a)
    elif epilogue.startswith("drelu"):
        inputs["aux"] = torch.randint(256, (M, N // 8), dtype=torch.uint8, device="cuda")
    elif epilogue.startswith("dgelu"):
        inputs["aux"] = randn(M, N, dtype=dtype, device="cuda")
    elif epilogue != "bgradb":
        b = column_major(b)
    if epilogue.endswith("bias"):
        inputs["bias"] = randn(N, dtype=dtype, device="cuda")
    return a, b, inputs


def _wide(value):
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(torch.complex128 if value.is_complex() else torch.float64)


def reference(a, b, epilogue="none", *, bias=None, aux=None, c=None, alpha=1, beta=1):
    """The output, the value before the activation, and the epilogue's sum or `None`."""
    out = before = (
        _wide(alpha) * (_wide(a) @ _wide(b))
        + (0 if c is None else _wide(beta) * _wide(c))
        + (0 if bias is None else _wide(bias).unsqueeze(-2))
    )
    function = epilogue.split("_")[0]
    if function == "relu":
        out = before.relu()
    elif function == "gelu":
        out = F.gelu(before, approximate="tanh")
    elif function == "drelu":
        out = before * unpack_mask(aux)
    elif function == "dgelu":
        out = torch.ops.aten.gelu_backward(before, _wide(aux), approximate="tanh")
    summed = {"bgrad": out.mT, "bgrada": _wide(a), "bgradb": _wide(b).mT}.get(
        epilogue.split("_")[-1]
    )
    return out, before, None if summed is None else summed.sum(-1)


def assert_rounds_to(actual, exact, eps=None):
    """`actual` is within a few units in the last place of `exact`."""
    if actual.is_complex():
        actual, exact = torch.view_as_real(actual), torch.view_as_real(exact)
    assert_accurate(actual, exact.to(actual.dtype), exact, terms=max(M, K), eps=eps)


def assert_right(result, a, b, epilogue="none", *, eps=None, **inputs):
    """Judges every output of a plan's call."""
    if "gelu" in epilogue:
        eps = eps or EPILOGUE_GELU_EPS.get(result.out.dtype)
    out, before, sums = reference(a, b, epilogue, **inputs)
    assert_rounds_to(result.out, out, eps)
    assert (result.aux is not None) == ("aux" in epilogue)
    assert (result.bias_grad is not None) == (sums is not None)
    if epilogue.startswith("gelu_aux"):
        assert_rounds_to(result.aux, before)
    if epilogue.startswith("relu_aux"):
        assert (result.aux.dtype, result.aux.shape[-1]) == (torch.uint8, N // 8)
        assert ((unpack_mask(result.aux) == (before > 0)) | (before.abs() < 0.01)).all()
    if sums is not None:  # a wide sum may be taken over rounded terms
        assert_rounds_to(result.bias_grad, sums, eps or torch.finfo(a.dtype).eps)


def check_plan(a, b, epilogue="none", inputs=None, *, certain=True, eps=None, **options):
    """Builds, runs and judges a plan, and returns its result.

    Unless the request is `certain` to exist on every GPU, a consistent refusal passes too, and
    gives `None`.
    """
    inputs = inputs or {}
    if not lt.supported(a, b, epilogue, **inputs, **options) and not certain:
        with pytest.raises(lt.UnsupportedError):
            lt.Plan(a, b, epilogue, **inputs, **options)
        return None
    result = lt.Plan(a, b, epilogue, **inputs, **options)(a, b, **inputs)
    assert_right(result, a, b, epilogue, eps=eps, **inputs)
    return result
