"""Everything that a `Plan` can compute."""

import itertools

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.layouts import column_major
from tests.support.oracle import DTYPES, HALF_DTYPES, TF32_EPS, name_of, offset_copy
from tests.support.plans import K, M, N, assert_right, check_plan, epilogue_operands, matrices

pytestmark = pytest.mark.gpu

EPILOGUES = [
    "none",
    "bias",
    *(
        f"{f}{aux}{bias}"
        for f in ("relu", "gelu")
        for aux in ("", "_aux")
        for bias in ("", "_bias")
    ),
    *("drelu", "drelu_bgrad", "dgelu", "dgelu_bgrad", "bgrada", "bgradb"),
]
COMPLEX_DTYPES = (torch.complex64, torch.complex128)


def allocations():
    return torch.cuda.memory_stats()["allocation.all.allocated"]


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_every_epilogue(dtype, epilogue):
    a, b, inputs = epilogue_operands(epilogue, dtype)
    # Outside 16 bits, the filter may refuse every ReLU kernel for hiding a NaN.
    check_plan(a, b, epilogue, inputs, certain=dtype in HALF_DTYPES or "relu" not in epilogue)


@pytest.mark.parametrize("epilogue", ["none", "bgrada", "bgradb"])
def test_transposed_operands(epilogue):
    a, b = matrices()
    for left, right in itertools.product([a, column_major(a)], [b, column_major(b)]):
        check_plan(left, right, epilogue, certain=epilogue == "none")


def test_bias_runs_along_the_columns():
    zeros, bias = torch.zeros(8, 8, device="cuda"), torch.arange(8.0, device="cuda")
    for a, b in itertools.product([zeros, zeros.T], repeat=2):
        assert torch.equal(lt.Plan(a, b, "bias", bias=bias)(a, b, bias=bias).out, bias.expand(8, 8))


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_alpha_scales_the_product_and_not_the_bias(dtype):
    ones = torch.ones(16, 16, dtype=dtype, device="cuda")
    inputs = {"bias": ones[0], "c": 3 * ones}
    plan = lt.Plan(ones, ones, "bias", alpha=0.5, beta=2, **inputs)
    assert torch.equal(plan(ones, ones, **inputs).out, 15 * ones)
    assert torch.equal(plan(ones, ones, alpha=1, beta=-1, **inputs).out, 14 * ones)
    assert torch.equal(plan(ones, ones, **inputs).out, 15 * ones)


def test_accumulation_in_place():
    a, b = matrices()
    total = torch.randn(M, N, device="cuda")
    plan = lt.Plan(a, b, c=total, out=total, out_dtype=torch.float32)
    for _ in range(2):
        before = total.clone()
        result = plan(a, b, c=total, out=total)
        assert result.out.data_ptr() == total.data_ptr()
        assert_right(result, a, b, c=before, eps=1e-5)


def test_operands_and_output_inside_wider_tensors():
    a, b = (torch.cat([matrix, matrix], 1)[:, : matrix.shape[1]] for matrix in matrices())
    wide = a.new_full((M, N + 64), 7)
    out = wide[:, :N]
    assert_right(lt.Plan(a, b, out=out)(a, b, out=out), a, b)
    assert wide[:, N:].eq(7).all()
    assert not out.eq(7).any()


@pytest.mark.parametrize("offset", [1, 2, 4])
def test_misaligned_examples(offset):
    a, b = matrices()
    check_plan(a, b)
    check_plan(offset_copy(a, offset), b)
    check_plan(a, offset_copy(b, offset))
    bias = offset_copy(torch.randn_like(b[0]), offset)
    check_plan(a, b, "bias", {"bias": bias}, certain=False)


def test_rows_of_odd_length():
    a, b = matrices()
    check_plan(torch.cat([a, a[:, :1]], 1)[:, :K], b)
    check_plan(a[:37, :45].contiguous(), b[:45, :27].contiguous())


@pytest.mark.parametrize("sizes", [(1, K, N), (M, 1, N), (M, K, 1)], ids=name_of)
def test_a_size_of_one(sizes):
    m, k, n = sizes
    check_plan(torch.randn(m, k, device="cuda"), torch.randn(k, n, device="cuda"), certain=False)


@pytest.mark.parametrize(
    ("a_batch", "b_batch", "bias_batch"),
    [((3,), (3,), (3,)), ((3,), (3,), ()), ((3,), (), (3,)), ((), (3,), ()), ((2, 3),) * 3],
    ids=str,
)
def test_strided_batches(a_batch, b_batch, bias_batch):
    a, b = matrices(a_batch=a_batch, b_batch=b_batch)
    bias = torch.randn(*bias_batch, N, dtype=a.dtype, device="cuda")
    c = torch.randn(*(a_batch or b_batch), M, N, dtype=a.dtype, device="cuda")
    check_plan(a, b, "bias", {"bias": bias, "c": c, "beta": 0.5})


@pytest.mark.parametrize("epilogue", ["gelu_aux", "relu_aux", "bgradb"])
def test_batched_side_outputs(epilogue):
    check_plan(*matrices(a_batch=(3,), b_batch=(3,)), epilogue, certain=False)


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES, ids=name_of)
def test_complex_operands_and_scalars(dtype):
    a, b = matrices(dtype)
    c = torch.randn(M, N, dtype=dtype, device="cuda")
    check_plan(a, b, inputs={"c": c, "alpha": 0.5 - 2j, "beta": 1j})
    alpha, beta = (torch.tensor([z], dtype=dtype, device="cuda") for z in (0.5 - 2j, 1j))
    check_plan(a, b, inputs={"c": c, "alpha": alpha, "beta": beta})
    check_plan(a, b, "bias", {"bias": c[0]}, certain=False)


@pytest.mark.parametrize("dtype", COMPLEX_DTYPES, ids=name_of)
def test_conjugated_operands(dtype):
    a, b = matrices(dtype)
    adjoint_a, adjoint_b = column_major(a).conj(), column_major(b).conj()
    for left, right in [(adjoint_a, b), (a, adjoint_b), (adjoint_a, adjoint_b)]:
        check_plan(left, right)
    check_plan(a.conj(), b, certain=False)
    check_plan(a, b.conj(), certain=False)


@pytest.mark.parametrize(
    ("dtype", "scalar_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float64, torch.float64)],
    ids=name_of,
)
def test_a_replayed_graph_reads_device_scalars_anew(dtype, scalar_dtype):
    a, b = matrices(dtype)
    c = torch.randn(M, N, dtype=dtype, device="cuda")
    alpha, beta = (torch.ones(1, dtype=scalar_dtype, device="cuda") for _ in range(2))
    plan = lt.Plan(a, b, c=c, alpha=alpha, beta=beta)
    plan(a, b, c=c)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = plan(a, b, c=c)
    lt.cache_clear()
    for new_alpha, new_beta in [(2, 0.5), (-1, 0)]:
        alpha.fill_(new_alpha)
        beta.fill_(new_beta)
        graph.replay()
        assert_right(result, a, b, c=c, alpha=new_alpha, beta=new_beta)


def test_device_alpha_without_c():
    check_plan(*matrices(), inputs={"alpha": torch.tensor(0.25, device="cuda")})


@pytest.mark.parametrize(
    ("compute", "dtype", "eps"),
    [
        ("fp32", torch.float32, None),
        ("fp32", torch.bfloat16, None),
        ("tf32", torch.float32, 2 * TF32_EPS),
        ("fast_fp16", torch.float32, 2 * TF32_EPS),
        ("fast_bf16", torch.float32, 2.0**-6),
        ("bf16x9", torch.float32, 1e-6),
        ("fp16", torch.float16, 2.0**-8),
        ("fp64", torch.float64, None),
    ],
    ids=name_of,
)
def test_compute_types(compute, dtype, eps):
    inputs = {"alpha": 0.5, "c": torch.randn(M, N, dtype=dtype, device="cuda"), "beta": 2}
    check_plan(
        *matrices(dtype), "none", inputs, compute=compute, eps=eps, certain=compute != "bf16x9"
    )


def test_tf32_switch_is_read_when_the_plan_is_built():
    """TF32 keeps 10 bits of each operand's fraction."""
    a, identity = (
        torch.full((512, 512), 1 + 2.0**-20, device="cuda"),
        torch.eye(512, device="cuda"),
    )
    strict, asked_for = lt.Plan(a, identity), lt.Plan(a, identity, compute="tf32")
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    switched, overridden = lt.Plan(a, identity), lt.Plan(a, identity, compute="fp32")
    plans = strict, overridden, asked_for, switched
    assert [torch.equal(plan(a, identity).out, a) for plan in plans] == [True, True, False, False]


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
def test_float32_output(dtype):
    a, b = matrices(dtype)
    options = {"out_dtype": torch.float32, "eps": 1e-5}
    assert check_plan(a, b, **options).out.dtype == torch.float32
    for bias_dtype in (dtype, torch.float32):
        bias = torch.randn(N, dtype=bias_dtype, device="cuda")
        check_plan(a, b, "bias", {"bias": bias}, certain=False, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=name_of)
@pytest.mark.parametrize(
    ("epilogue", "option", "output"),
    [("bgrada", "bias_dtype", "bias_grad"), ("gelu_aux_bias", "aux_dtype", "aux")],
)
def test_dtypes_of_side_outputs(epilogue, option, output, dtype):
    a, b, inputs = epilogue_operands(epilogue, torch.bfloat16)
    result = check_plan(a, b, epilogue, inputs, certain=dtype == a.dtype, **{option: dtype})
    assert result is None or getattr(result, output).dtype == dtype


def test_meta_tensors_serve_as_examples():
    a, b, inputs = epilogue_operands("gelu_aux_bias", torch.bfloat16)
    examples = a.to("meta"), b.to("meta"), "gelu_aux_bias"
    real = lt.Plan(a, b, "gelu_aux_bias", **inputs)
    for device in (None, "cuda", 0):
        plan = lt.Plan(*examples, bias=inputs["bias"].to("meta"), device=device)
        assert (plan.algorithm, plan.workspace_size) == (real.algorithm, real.workspace_size)
    assert_right(plan(a, b, **inputs), a, b, "gelu_aux_bias", **inputs)


@pytest.mark.parametrize("epilogue", ["none", "gelu_aux_bias", "relu_aux", "dgelu_bgrad", "bgrada"])
def test_a_call_with_every_buffer_allocates_nothing(epilogue):
    a, b, inputs = epilogue_operands(epilogue, torch.bfloat16)
    plan = lt.Plan(a, b, epilogue, **inputs)
    shaped = plan(a, b, **inputs)._asdict()
    buffers = {name: torch.zeros_like(t) for name, t in shaped.items() if t is not None}
    workspace = torch.empty(plan.workspace_size, dtype=torch.uint8, device="cuda")
    before = allocations()
    result = plan(a, b, **inputs, **buffers, workspace=workspace)
    assert allocations() == before
    assert all(getattr(result, name).data_ptr() == t.data_ptr() for name, t in buffers.items())
    assert_right(result, a, b, epilogue, **inputs)


def test_a_call_is_one_gemm_and_no_autograd_node():
    a, b = matrices()
    plan, results = lt.Plan(a.requires_grad_(), b, "gelu"), []
    (record,) = lt.explain(lambda: results.append(plan(a, b)))
    assert (record.op, record.m, record.k, record.n) == ("plan", M, K, N)
    assert (record.epilogue, record.algorithm) == ("gelu", plan.algorithm)
    assert plan.algorithm in repr(plan)
    assert not results[0].out.requires_grad


def test_a_call_runs_on_the_current_stream():
    """A launch on any other stream would be missing from the graph."""
    a, b = matrices()
    plan, graph = lt.Plan(a, b), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = plan(a, b)
    a.normal_()
    graph.replay()
    assert_right(result, a, b)


def test_planning_launches_nothing():
    a, b = matrices()
    before = allocations()
    assert lt.explain(lambda: (lt.supported(a, b), lt.Plan(a, b).candidates())) == []
    assert allocations() == before
