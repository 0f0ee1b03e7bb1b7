"""A plan's candidates: listing, selecting and timing them, and that each one is safe."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import ERRORS, assert_all_equal
from tests.support.layouts import column_major
from tests.support.oracle import DTYPES, HALF_DTYPES, integers, name_of
from tests.support.plans import assert_right, epilogue_operands, matrices

pytestmark = pytest.mark.gpu


def outputs_of_candidates(plan, a, b, **inputs):
    """Each candidate's algorithm, and its output."""
    for i, candidate in enumerate(plan.candidates(32)):
        plan.select(i)
        assert (plan.algorithm, plan.workspace_size) == candidate[:2]
        yield candidate.algorithm, plan(a, b, **inputs).out


def failing_candidates(plan, a, b, is_right, **inputs):
    verdicts = {
        name: is_right(out).all() for name, out in outputs_of_candidates(plan, a, b, **inputs)
    }
    passed = torch.stack(list(verdicts.values())).tolist()
    return [name for name, right in zip(verdicts, passed, strict=True) if not right]


def long_sum():
    """Operands that invite a split of K, with partial sums that bfloat16 holds exactly."""
    a = integers(16, 16384, dtype=torch.bfloat16, device="cuda", bound=1)
    b = integers(64, 16384, dtype=torch.bfloat16, device="cuda", bound=1).T
    return a * (torch.rand_like(a) < 0.03), b


def test_candidates_are_distinct_and_start_with_the_default():
    plan = lt.Plan(*matrices())
    default, candidates = plan.algorithm, plan.candidates(8)
    assert 2 <= len(candidates) <= 8
    assert len(set(candidates)) == len(candidates)
    assert candidates[0] == lt.Candidate(default, plan.workspace_size, None)
    plan.select(1)
    assert plan.candidates(2) == candidates[:2]
    assert plan.algorithm == candidates[1].algorithm


def test_a_selection_is_what_runs_and_belongs_to_its_plan():
    a, b = matrices()
    plan, other = lt.Plan(a, b), lt.Plan(a, b)
    default, second = (candidate.algorithm for candidate in plan.candidates(2))
    plan.select(1)
    lt.cache_clear()
    records = lt.explain(lambda: (plan(a, b), other(a, b)))
    assert [record.algorithm for record in records] == [second, default]


@pytest.mark.parametrize("index", [-977, 977])
def test_selecting_what_is_not_listed(index):
    plan = lt.Plan(*matrices())
    default = plan.algorithm
    with pytest.raises((*ERRORS, IndexError), match=str(index)):
        plan.select(index)
    assert plan.algorithm == default


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
@pytest.mark.parametrize(("size", "k"), [(64, 11528), (64, 4104), (256, 11528), (768, 8200)])
def test_no_candidate_drops_the_end_of_k(size, k, dtype):
    a = torch.zeros(size, k, dtype=dtype, device="cuda")
    a[:, -8:] = 1
    b = torch.ones(k, size, dtype=dtype, device="cuda")
    for left, right in itertools.product([a, column_major(a)], [b, column_major(b)]):
        assert failing_candidates(lt.Plan(left, right), left, right, lambda out: out == 8) == []


def test_no_candidate_reduces_in_float16_when_that_is_switched_off():
    a = torch.full((16, 16384), 16, dtype=torch.float16, device="cuda")
    a[:, 8192:] = -16
    b = torch.full((64, 16384), 16, dtype=torch.float16, device="cuda").T
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True
    lt.Plan(a, b)(a, b)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    assert failing_candidates(lt.Plan(a, b), a, b, lambda out: out == 0) == []


@pytest.mark.parametrize("epilogue", ["relu", "relu_bias", "relu_aux_bias", "gelu_bias"])
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_no_candidate_hides_a_nan(dtype, epilogue):
    """Alignment and the number of rows decide which family of kernels runs."""
    planned = []
    for m, k, n in [(128, 64, 256), (1, 64, 256), (37, 45, 27), (38, 44, 26), (16, 8192, 64)]:
        a, b = (torch.randn(rows, k, dtype=dtype, device="cuda") for rows in (m, n))
        a[0, 3] = math.nan
        inputs = {"bias": b.new_ones(n)} if epilogue.endswith("bias") else {}
        if lt.supported(a, b.T, epilogue, **inputs):
            plan = lt.Plan(a, b.T, epilogue, **inputs)
            hiding = failing_candidates(plan, a, b.T, lambda out: out[0].isnan(), **inputs)
            assert hiding == [], (m, k, n)
            planned.append((m, k, n))
    assert (128, 64, 256) in planned or dtype not in HALF_DTYPES


@pytest.mark.parametrize("cap", [0, 1 << 14, 1 << 25])
def test_workspace_cap(cap):
    a, b = long_sum()
    plan = lt.Plan(a, b, max_workspace=cap)
    assert max(candidate.workspace_size for candidate in plan.candidates(32)) <= cap
    exact = a.double() @ b.double()
    assert failing_candidates(plan, a, b, lambda out: out == exact) == []


def test_a_given_workspace_is_checked_and_not_overrun():
    a, b = long_sum()
    plan = lt.Plan(a, b)
    sizes = [candidate.workspace_size for candidate in plan.candidates(32)]
    plan.select(sizes.index(size := max(sizes)))
    assert size > 0
    buffer = torch.full((2 * size + 256,), 255, dtype=torch.uint8, device="cuda")
    with pytest.raises(ERRORS, match=str(size)):
        plan(a, b, workspace=buffer[: size - 1])
    for unfit in (buffer[16:], buffer[::2], buffer.cpu()):
        with pytest.raises(ERRORS, match="workspace"):
            plan(a, b, workspace=unfit)
    out = plan(a, b, workspace=buffer[:size]).out
    assert torch.equal(out.double(), a.double() @ b.double())
    assert buffer[size:].eq(255).all()


def test_one_plan_serves_several_threads_and_streams():
    cases = [long_sum() for _ in range(4)]
    plan = lt.Plan(*cases[0])
    torch.cuda.synchronize()

    def is_always_exact(operands):
        a, b = operands
        with torch.cuda.stream(torch.cuda.Stream()):
            outputs = torch.stack([plan(a, b).out for _ in range(250)])
            return outputs.eq(a.double() @ b.double()).all().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_always_exact, cases)) == [True] * 4


def test_autotune_selects_a_timed_candidate_and_writes_nothing():
    a, b, inputs = epilogue_operands("gelu_aux_bias", torch.bfloat16)
    total, aux = (a.new_ones(a.shape[0], b.shape[1]) for _ in range(2))
    plan = lt.Plan(a, b, "gelu_aux_bias", c=total, out=total, **inputs)
    tensors = {"a": a, "b": b, "c": total, "out": total, "aux": aux, **inputs}
    before = {name: tensor.clone() for name, tensor in tensors.items()}

    timed = plan.autotune(**tensors, n=4)
    assert_all_equal(tensors, before)
    assert [entry[:2] for entry in timed] == [entry[:2] for entry in plan.candidates(4)]
    times = {entry.algorithm: entry.microseconds for entry in timed}
    assert 0 < times[plan.algorithm] <= timed[0].microseconds < math.inf
    assert_right(plan(**tensors), a, b, "gelu_aux_bias", c=before["c"], **inputs)
