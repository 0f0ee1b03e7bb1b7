"""The cache of plans, and that no result depends on what it holds."""

import itertools
from contextlib import nullcontext
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.layouts import TRANSPOSES
from tests.support.oracle import (
    DTYPES,
    assert_equal,
    check_exact,
    check_linear,
    integers,
    linear_operands,
    name_of,
    offset_copy,
    output_and_gradients,
    randn,
    stock_linear,
)

CALLS_UNTIL_REFINED = 256


@pytest.fixture(autouse=True)
def empty_cache():
    lt.cache_clear()


def run(m, k=64, n=32, dtype=torch.bfloat16):
    """Runs one plain GEMM, and says whether its plan was cached."""
    misses = lt.cache_info().misses
    lt.linear(*linear_operands(m, k, n, dtype, "cuda")[:2])
    return lt.cache_info().misses == misses


def test_the_capacity_is_reported_and_survives_clearing():
    lt.set_cache_capacity(7)
    lt.cache_clear()
    assert lt.cache_info() == lt.CacheInfo(hits=0, misses=0, maxsize=7, currsize=0)


def test_the_cpu_needs_no_plans():
    lt.linear(torch.ones(4, 4), torch.ones(4, 4))
    assert lt.cache_info().misses == 0


@pytest.mark.gpu
def test_counters():
    assert [run(16), run(16), run(16), run(24)] == [False, True, True, False]
    info = lt.cache_info()
    assert (info.hits, info.misses, info.currsize) == (2, 2, 2)
    lt.cache_clear()
    assert lt.cache_info() == (0, 0, info.maxsize, 0)
    assert not run(16)


@pytest.mark.gpu
def test_the_least_recently_used_plan_is_evicted():
    lt.set_cache_capacity(2)
    assert [run(8), run(16), run(8), run(24)] == [False, False, True, False]
    assert [run(8), run(24), run(16)] == [True, True, False]
    lt.set_cache_capacity(1)
    assert lt.cache_info().currsize == 1
    assert run(16)


@pytest.mark.gpu
def test_a_capacity_of_zero_keeps_nothing_and_still_computes():
    lt.set_cache_capacity(0)
    check_linear(*linear_operands(16, 64, 32, torch.bfloat16, "cuda"), "gelu")
    assert [run(16), run(16)] == [False, False]
    assert lt.cache_info().currsize == 0


@pytest.mark.gpu
def test_shape_dtype_layout_alignment_and_epilogue_each_have_their_plan():
    x, w, b = linear_operands(64, 64, 64, torch.bfloat16, "cuda")
    calls = {
        "the first call": (x, w),
        "shape": (x[:32], w),
        "dtype": (x.half(), w.half()),
        "transposed input": (x.t(), w),
        "transposed weight": (x, w.t()),
        "leading dimension": (x.repeat(1, 2)[:, :64], w),
        "input's alignment": (offset_copy(x, 1), w),
        "weight's alignment": (x, offset_copy(w, 1)),
        "bias": (x, w, b),
        "activation": (x, w, b, "relu"),
    }
    with lt.force_route("unpadded", "fused"):
        for change, arguments in calls.items():
            before = lt.cache_info()
            lt.linear(*arguments)
            first = lt.cache_info()
            assert first.currsize > before.currsize, change
            lt.linear(*arguments)
            assert lt.cache_info().misses == first.misses, change


@pytest.mark.gpu
def test_a_missing_kernel_is_asked_for_once():
    a, b = torch.randn(2, 64, 64, dtype=torch.bfloat16, device="cuda")
    refused = partial(lt.matmul_epilogue, a, b, "bgrada")  # it exists only for a transposed a
    (gemm,) = lt.explain(refused)
    misses = lt.cache_info().misses
    refused()
    assert gemm.route == "unfused"
    assert lt.cache_info().misses == misses


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_results_do_not_depend_on_earlier_token_counts(dtype):
    x, w, b = linear_operands(1100, 2048, 256, dtype, "cuda")
    grad = randn(1100, 256, dtype=dtype, device="cuda")
    counts = [1, 2, 3, 9, 15, 16, 17, 31, 100, 120, 128, 129, 900, 1000, 1024, 1025, 1100]

    def results(order):
        lt.cache_clear()
        return {m: output_and_gradients(lt.linear, (x[:m], w, b), grad[:m]) for m in order}

    assert_equal(results(counts), results(reversed(counts)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=name_of)
@pytest.mark.parametrize("layout", TRANSPOSES)
def test_a_buckets_algorithm_is_right_for_each_of_its_token_counts(dtype, layout):
    make = partial(integers, dtype=dtype, device="cuda", bound=1)
    w, b = make(72, 520), make(72)
    for m in (*range(1, 70), *range(250, 265), *range(1017, 1033), *range(4000, 4200, 23)):
        x, grad = TRANSPOSES[layout](make(m, 520)), TRANSPOSES[layout](make(m, 72))
        check_exact(lt.linear, stock_linear, x, w, b, grad=grad)


def assert_same_bits_later_and_in_a_graph(step):
    """A problem that is used often or captured may get a tile of its own, but no other bits."""
    lt.cache_clear()
    first = step()
    for _ in range(CALLS_UNTIL_REFINED):
        step()
    assert_equal(step(), first)
    lt.cache_clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    graph.replay()
    assert_equal(replayed, first)


@pytest.mark.gpu
@pytest.mark.parametrize("m", [1, 3, 17, 100, 257, 777, 2049, 4099])
@pytest.mark.parametrize(("k", "n"), [(768, 2304), (4096, 1024), (11528, 64), (255, 1001)])
def test_frequent_use_changes_no_bit_of_training(m, k, n):
    operands = linear_operands(m, k, n, torch.bfloat16, "cuda")
    grad = randn(m, n, dtype=torch.bfloat16, device="cuda")
    assert_same_bits_later_and_in_a_graph(partial(output_and_gradients, lt.linear, operands, grad))


@pytest.mark.gpu
@pytest.mark.parametrize("m", [4, 18, 72, 400])
@pytest.mark.parametrize("n", [1024, 4608])
@pytest.mark.parametrize("mode", [nullcontext, lt.batch_invariant], ids=["default", "invariant"])
def test_frequent_use_changes_no_bit_over_a_long_k(m, n, mode):
    """Here the heuristic splits K for some counts and workspaces, and not for others."""
    input, weight, bias = linear_operands(m, 8192, n, torch.bfloat16, "cuda")
    with mode():
        assert_same_bits_later_and_in_a_graph(
            lambda: [lt.linear(input, weight, bias), lt.linear(input, weight)]
        )
        check_linear(input, weight, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [*DTYPES, "tf32"], ids=name_of)
@pytest.mark.parametrize("m", [5, 136, 1160])
@pytest.mark.parametrize("activation", ["none", "relu", "gelu_tanh"])
def test_frequent_use_changes_no_bit_of_any_epilogue_or_layout(dtype, m, activation):
    torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
    x, w, b = linear_operands(m, 1024, 520, torch.float32 if dtype == "tf32" else dtype, "cuda")
    residual = randn(m, 520, dtype=x.dtype, device="cuda") if activation == "none" else None
    layouts = itertools.product(TRANSPOSES.values(), repeat=2)
    pairs = [(of_input(x), of_weight(w)) for of_input, of_weight in layouts]
    with lt.force_route("fused"):
        assert_same_bits_later_and_in_a_graph(
            lambda: [lt.linear(*pair, b, activation, residual=residual) for pair in pairs]
        )


@pytest.mark.gpu
@pytest.mark.parametrize("m", [24, 136, 1160])
@pytest.mark.parametrize("epilogue", ["gelu_aux", "relu_aux", "dgelu_bgrad", "bgrada", "bgradb"])
def test_frequent_use_changes_no_bit_of_aux_or_sums(m, epilogue):
    make = partial(randn, dtype=torch.bfloat16, device="cuda")
    a, b = make(1000, m).t(), make(1000, 512, scale=0.03)
    aux = make(m, 512) if epilogue == "dgelu_bgrad" else None
    assert_same_bits_later_and_in_a_graph(partial(lt.matmul_epilogue, a, b, epilogue, aux=aux))
