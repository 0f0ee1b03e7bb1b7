"""FP8 operands and a float64 reference for `matmul_epilogue` and `Plan`."""

import math

import pytest
import torch

from tests.matmul.test_matmul_epilogue import (
    EPILOGUES,
    operands_for,
    stock_matmul_epilogue,
    unpack_mask,
)
from tests.support.fp8 import BF16, BLOCK, E4M3, FORMATS, FP32, assert_near, eps_of, real
from tests.support.oracle import assert_equal

# What one scale covers: a number of rows of `a` or columns of `b`, and a length of K. None is all.
GRAINS = {"tensor": (None, None), "row": (1, None), "1x128": (1, BLOCK), "128x128": (BLOCK, BLOCK)}
USUAL = [("tensor", "tensor"), ("row", "row"), ("1x128", "128x128")]

each_epilogue = pytest.mark.parametrize("epilogue", EPILOGUES)
each_usual_pair = pytest.mark.parametrize("grains", USUAL, ids="-".join)


def random_scale(grain, outer, k, batch, device):
    """`[..., outer groups, K groups]`, of about 1/16 and all different."""
    sizes = zip((outer, k), GRAINS[grain], strict=True)
    shape = [1 if group is None else math.ceil(size / group) for size, group in sizes]
    return (torch.rand(*batch, *shape, device=device) + 0.5) / 16


def fp8_operands(
    epilogue,
    shape,
    grains,
    device,
    *,
    dtype=BF16,
    formats=(E4M3, E4M3),
    batches=((), ()),
    **options,
):
    """`dtype` is that of the output and of the epilogue's operands."""
    m, k, n = shape
    operands = operands_for(epilogue, shape, dtype, device, *batches, **options)
    for name, fp8 in zip("ab", formats, strict=True):
        operands[name] = (operands[name] * 16).to(fp8)
    operands["a_scale"] = random_scale(grains[0], m, k, batches[0], device)
    operands["b_scale"] = random_scale(grains[1], n, k, batches[1], device).mT.contiguous()
    return operands


def exact_results(epilogue, operands, **scalars):
    wide = {k: t.cpu().double() if t.is_floating_point() else t.cpu() for k, t in operands.items()}
    for name in "abc":
        if f"{name}_scale" in wide:
            wide[name] = real(wide[name], wide.pop(f"{name}_scale"))
    return stock_matmul_epilogue(**wide, epilogue=epilogue, **scalars)


def assert_stored_in_fp8(data, scale, exact):
    """Within half a step of the format, and saturated at its ends."""
    limit = torch.finfo(data.dtype).max * scale.item()
    rtol = torch.finfo(data.dtype).eps / 2 + torch.finfo(BF16).eps
    torch.testing.assert_close(real(data, scale), exact.clamp(-limit, limit), rtol=rtol, atol=0.02)


def assert_right(result, epilogue, operands, *, alpha=1, beta=1, **options):
    """Judges every output of a call with these arguments."""
    out, pre_activation, sums = exact_results(epilogue, operands, alpha=alpha, beta=beta)
    assert result.out.dtype == options.get("out_dtype", BF16)
    assert result.out.is_contiguous()
    wide = BF16 if result.out.dtype in FORMATS else result.out.dtype
    eps = eps_of(wide, result.out.device, options.get("fast_accum"))

    if result.out.dtype in FORMATS:
        assert_stored_in_fp8(result.out, options["out_scale"], out)
    else:
        assert_near(result.out, out, eps, what="out")
    assert (result.aux is not None) == ("aux" in epilogue)
    assert (result.bias_grad is not None) == ("bgrad" in epilogue)
    assert (result.amax is not None) == options.get("amax", False)
    if epilogue.startswith("relu_aux"):
        clear = pre_activation.abs() > 0.05
        assert_equal(unpack_mask(result.aux.cpu(), out.shape[-1])[clear], pre_activation[clear] > 0)
    if epilogue.startswith("gelu_aux"):
        assert_near(result.aux, pre_activation, eps, what="aux")
    if result.bias_grad is not None:
        assert_near(result.bias_grad, sums, eps, what="bias_grad")
    if result.amax is not None:
        assert result.amax.dtype == FP32
        assert result.amax.item() == pytest.approx(out.abs().max().item(), rel=2 * eps)
