"""What `Plan` and `supported` refuse, and how."""

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import ERRORS
from tests.support.layouts import column_major
from tests.support.oracle import offset_copy
from tests.support.plans import K, M, N, assert_right, matrices


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


# Arguments that replace those of a good request, and a value that the error must show.
MALFORMED = {
    "inner_sizes": ({"b": meta(977, N)}, "977"),
    "vector": ({"a": meta(977)}, "977"),
    "batches": ({"a": meta(977, M, K), "b": meta(3, K, N)}, "977"),
    "dtypes": ({"b": meta(K, N, dtype=torch.float64)}, "(?i)double|float64"),
    "epilogue": ({"epilogue": "swoosh"}, "swoosh"),
    "missing_bias": ({"epilogue": "gelu_bias"}, "bias"),
    "unused_bias": ({"bias": meta(N)}, "bias"),
    "bias_size": ({"epilogue": "bias", "bias": meta(977)}, "977"),
    "missing_aux": ({"epilogue": "dgelu"}, "aux"),
    "aux_size": ({"epilogue": "dgelu", "aux": meta(M, 977)}, "977"),
    "mask_size": ({"epilogue": "drelu", "aux": meta(M, 977, dtype=torch.uint8)}, "977"),
    "c_size": ({"c": meta(M, 977)}, "977"),
    "out_size": ({"out": meta(977, N)}, "977"),
    "compute": ({"compute": "fp977"}, "fp977"),
    "workspace_cap": ({"max_workspace": -977}, "-977"),
    "alpha_size": ({"alpha": meta(977, dtype=torch.float32)}, "977"),
    "alpha_dtype": ({"alpha": meta(1, dtype=torch.float64)}, "(?i)double|float64"),
    "mixed_scalars": ({"c": meta(M, N), "alpha": meta(1, dtype=torch.float32)}, "alpha|beta"),
}


@pytest.mark.parametrize("case", MALFORMED)
@pytest.mark.parametrize("ask", [lt.Plan, lt.supported], ids=["Plan", "supported"])
def test_a_malformed_request_raises_with_or_without_a_gpu(ask, case):
    changes, shown = MALFORMED[case]
    with pytest.raises(ERRORS, match=shown) as caught:
        ask(**{"a": meta(M, K), "b": meta(K, N)} | changes)
    assert not isinstance(caught.value, lt.UnsupportedError)


def test_a_plain_gemm_is_supported_wherever_there_is_a_gpu():
    assert lt.supported(meta(M, K), meta(K, N)) is torch.cuda.is_available()


def test_the_batches_of_a_gelu_aux_lie_a_multiple_of_8_apart():
    a, b = meta(2, M, K).float(), meta(K, N).float()
    aux = torch.empty_strided((2, M, N), (M * N + 4, N, 1), device="meta")
    with pytest.raises(lt.UnsupportedError, match="cannot take aux"):
        lt.Plan(a, b, "dgelu", aux=aux)


def test_what_cublaslt_lacks_is_unsupported():
    """Its DGELU has no kernel for an inner size of 1."""
    arguments, aux = (meta(M, 1), meta(1, N), "dgelu"), meta(M, N)
    assert lt.supported(*arguments, aux=aux) is False
    with pytest.raises(lt.UnsupportedError):
        lt.Plan(*arguments, aux=aux)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"a": meta(M, 2 * K)[:, ::2]}, id="no_dense_dimension"),
        pytest.param({"a": meta(2, 3, M, K).transpose(0, 1)}, id="two_batch_strides"),
        pytest.param({"out": meta(N, M).T}, id="transposed_out"),
        pytest.param({"c": meta(N, M).T}, id="transposed_c"),
        pytest.param({"a": meta(2**31, K)}, id="size_over_int32"),
        pytest.param({"compute": "tf32", "out_dtype": torch.float32}, id="tf32_of_bfloat16"),
    ],
)
def test_what_one_call_cannot_do_is_refused(changes):
    with pytest.raises(ERRORS):
        lt.Plan(**{"a": meta(M, K), "b": meta(K, N)} | changes)


@pytest.mark.gpu
def test_examples_on_two_devices():
    a, b = matrices()
    with pytest.raises(ERRORS, match=r"(?i)cpu"):
        lt.Plan(a, b, "bias", bias=b[0].cpu())


BROKEN_PROMISES = {
    "size": lambda t: t[:-8],
    "stride": lambda t: torch.stack([t, t], 1)[:, 0],
    "dtype": lambda t: t.half(),
    "alignment": lambda t: offset_copy(t, 1),
    "cpu": lambda t: t.cpu(),
    "meta": lambda t: t.to("meta"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("promise", BROKEN_PROMISES)
def test_each_operand_must_match_its_example(promise):
    a, b = matrices()
    inputs = {"bias": torch.randn_like(b[0]), "c": a.new_ones(M, N)}
    plan = lt.Plan(a, b, "gelu_aux_bias", **inputs)
    operands = {"a": a, "b": b, "out": a.new_zeros(M, N), "aux": a.new_zeros(M, N), **inputs}
    for name, tensor in operands.items():
        with pytest.raises(ERRORS, match=rf"\b{name}\b"):
            plan(**operands | {name: BROKEN_PROMISES[promise](tensor)})
    assert not operands["out"].any()
    assert_right(plan(**operands), a, b, "gelu_aux_bias", **inputs)


@pytest.mark.gpu
def test_transposition_and_conjugation_must_match():
    a, b = matrices(torch.complex64)
    adjoint = column_major(a).conj()
    plan = lt.Plan(adjoint, b)
    for other in (a, adjoint.conj()):
        with pytest.raises(ERRORS, match=r"\ba\b"):
            plan(other, b)
    assert_right(plan(adjoint, b), adjoint, b)


@pytest.mark.gpu
def test_an_output_must_not_overlap_an_input():
    a, b = (torch.ones(64, 64, device="cuda") for _ in range(2))
    plan = lt.Plan(a, b)
    for out in (a, b):
        with pytest.raises(ERRORS, match=r"\bout\b"):
            plan(a, b, out=out)
    assert plan(a, b).out.eq(64).all()


@pytest.mark.gpu
def test_a_call_has_the_operands_of_its_plan():
    a, b = matrices()
    bias, c, one = (torch.randn_like(b[0]), a.new_ones(M, N), torch.ones(1, device="cuda"))
    for name, epilogue, operand in [("bias", "bias", bias), ("c", "none", c)]:
        with pytest.raises(ERRORS, match=rf"\b{name}\b"):
            lt.Plan(a, b, epilogue, **{name: operand})(a, b)
        with pytest.raises(ERRORS, match=rf"\b{name}\b"):
            lt.Plan(a, b)(a, b, **{name: operand})
    for planned, given in [(1, one), (one, 1), (one, one.cpu()), (one, one.double()), (1, 1j)]:
        plan = lt.Plan(a, b, alpha=planned)
        with pytest.raises(ERRORS, match="alpha"):
            plan(a, b, alpha=given)
