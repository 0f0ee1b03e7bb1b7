"""Each route of the grouped products, on whole numbers, for which every sum is exact."""

from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.experts import (
    COVERS,
    Gathering,
    both,
    frozen,
    offsets_of,
    operands,
    our_experts,
    routing,
    stack,
    stock_grouped_linear,
)
from tests.support.fp8 import BF16, FP16, FP32, needs_hopper
from tests.support.graphs import assert_near
from tests.support.hopper import (
    assert_chain_is_ordered,
    carved_out,
    count_changed_repeats,
    routes_in,
)
from tests.support.oracle import (
    assert_equal,
    check,
    integers,
    name_of,
    offset_copy,
    output_and_gradients,
    randn,
)

pytestmark = pytest.mark.gpu

ROUTES = ("tiled", "looped", "streamed", "grouped_mm", "grouped")
HOPPERS = ("grouped_mm", "grouped")
each_route = pytest.mark.parametrize(
    "route", [pytest.param(r, marks=needs_hopper) if r in HOPPERS else r for r in ROUTES]
)

# The groups' sizes, the tail, N and K.
CASES = {
    "one_row": ((0, 1, 0), 0, 8, 8),
    "edges": ((0, 64, 65, 1, 0, 128, 129, 15, 16, 17, 0), 70, 512, 256),
    "ragged_weights": ((37, 0, 200, 3), 5, 328, 136),
    "odd_tiles": ((130, 61), 0, 768, 384),
    "wide": ((9, 150), 1, 2312, 2056),
    "one_takes_all": ((0, 2100, 0), 0, 1024, 72),
    "many_groups": (tuple(i * 7 % 23 for i in range(203)), 0, 264, 64),
    "only_a_tail": ((0, 0), 140, 64, 64),
}


def grouped(sizes, **options):
    offsets = offsets_of(sizes, "cuda")
    return lambda input, weight, *bias: lt.grouped_linear(input, weight, offsets, *bias, **options)


def whole_operands(case, dtype, transposed=False):
    sizes, tail, n, k = CASES[case]
    make = partial(integers, dtype=dtype, device="cuda", bound=1)
    weight = make(len(sizes), k, n).mT if transposed else make(len(sizes), n, k)
    rows = sum(sizes) + tail
    return sizes, (make(rows, k), weight, make(len(sizes), n)), make(rows, n)


def assert_exact(sizes, given, grad):
    actual = output_and_gradients(grouped(sizes), given, grad)
    wide = [tensor.float() for tensor in given]
    expected = output_and_gradients(partial(stock_grouped_linear, sizes), wide, grad)
    names = "output", "grad_input", "grad_weight", "grad_bias"
    wrong = {n: int((a != e).sum()) for n, a, e in zip(names, actual, expected, strict=True)}
    assert wrong == dict.fromkeys(names, 0)
    assert actual[2].stride() == given[1].stride()


@each_route
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(route, case):
    for dtype, transposed in ((BF16, False), (BF16, True), (FP16, False)):
        with lt.force_route(route):
            assert_exact(*whole_operands(case, dtype, transposed))


@each_route
def test_a_forced_route_runs_also_in_a_later_backward(route):
    sizes, given, grad = whole_operands("odd_tiles", BF16)
    leaves = [tensor.requires_grad_() for tensor in given]
    with lt.force_route(route):
        assert set(routes_in(grouped(sizes), *leaves)) == {route}
        out = grouped(sizes)(*leaves)
    if route != "streamed":
        assert set(routes_in(out.backward, grad)) == {route}


@each_route
def test_a_nan_stays_in_its_group(route):
    sizes, (input, weight, bias), grad = whole_operands("ragged_weights", BF16)
    with lt.force_route(route):
        clean = output_and_gradients(grouped(sizes), (input, weight, bias), grad)
        for tensor in (input[37:237], grad[37:237], input[240:], grad[240:], weight[1:3]):
            tensor.fill_(torch.nan)
        results = output_and_gradients(grouped(sizes), (input, weight, bias), grad)
    for result, expected, spoilt in zip(results, clean, [slice(37, 237)] * 2 + [2, 2], strict=True):
        assert result[spoilt].isnan().all()
        result[spoilt] = expected[spoilt]
        assert_equal(result, expected)


@each_route
@pytest.mark.parametrize("case", CASES)
def test_gathering_gives_the_bits_of_a_copy(route, case):
    for dtype in (BF16, FP16):
        gathering = Gathering(*CASES[case], dtype, "cuda")
        with lt.force_route(route):
            assert_equal(gathering.through_numbers(), gathering.of_copies())


@each_route
def test_a_nan_stays_in_its_group_beside_a_gathered_operand(route):
    case = Gathering(*CASES["ragged_weights"], BF16, "cuda")
    with lt.force_route(route):
        clean = case.through_numbers()
        for rows, tokens in zip(case.rows, case.tokens, strict=True):
            rows[37:237] = tokens[case.sources[37:237]] = torch.nan
        results = case.through_numbers()
    for result, expected in zip(results[2:], clean[2:], strict=True):
        assert result[2].isnan().all()
        assert_equal(result[[0, 1, 3]], expected[[0, 1, 3]])


@each_route
@pytest.mark.parametrize("scaling", COVERS)
def test_frozen_weights(route, scaling):
    sizes = (3, 0, 70, 9)
    for k, dtype, transposed in ((400, BF16, False), (4240, FP16, False), (272, BF16, True)):
        data, scale, real = frozen(stack(4, 264, k, dtype, "cuda", transposed), scaling)
        ours = grouped(sizes, weight_scale=scale)
        with lt.force_route(route):
            check(
                lambda x, b, ours=ours, data=data: ours(x, data, b),
                lambda x, b, real=real: stock_grouped_linear(sizes, x, real.to(x.dtype), b),
                randn(85, k, dtype=dtype, device="cuda"),
                randn(4, 264, dtype=dtype, device="cuda"),
            )


@each_route
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_experts(route, bias, transposed):
    index = routing(150, 3, 7)
    given = operands(index, 6, 264, 136, BF16, "cuda", bias=bias, transposed=transposed)
    with lt.force_route(route):
        check(*both(index), *given)


@pytest.mark.parametrize("route", ["looped", "tiled"])
@pytest.mark.parametrize("dtype", [BF16, FP32, torch.float64], ids=name_of)
def test_unaligned_operands(route, dtype):
    make = partial(integers, dtype=dtype, device="cuda")
    given = [offset_copy(make(*shape), 1) for shape in ((90, 67), (3, 131, 67), (3, 131))]
    with lt.force_route(route):
        assert_exact((70, 0, 11), given, make(90, 131))


@pytest.mark.parametrize("route", [pytest.param("grouped", marks=needs_hopper), "looped", "tiled"])
def test_frozen_weights_are_dequantized_a_few_experts_at_a_time(route):
    """Two of these fill the room for copies."""
    sizes, side = (2, 0, 1, 3, 1), 16384
    data = torch.ones(5, side, side, dtype=torch.float8_e4m3fn, device="cuda")
    scale = 2.0 ** torch.arange(-14.0, -9, device="cuda").view(5, 1, 1)
    input = torch.ones(8, side, dtype=BF16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with lt.force_route(route):
        out = grouped(sizes, weight_scale=scale)(input, data)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * 2**30
    assert_equal(out, out.new_tensor([1, 1, 4, 8, 8, 8, 16, 0])[:, None].expand_as(out))


def test_more_elements_than_32_bits_count():
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    index = torch.arange(4, device="cuda").expand(2**17 + 8, 4)
    row, weights, *stacks = operands(index[:1], 4, 4096, 8, BF16, "cuda")

    def last_row(tokens):
        input = torch.cat([row.new_zeros(tokens - 1, 4096), row])
        given = input, weights.expand(tokens, 4), *stacks
        out, grad, _, *rest = output_and_gradients(
            partial(our_experts, index[:tokens]), given, input
        )
        assert not out[:-1].any()
        return [out[-1].clone(), grad[-1].clone(), *rest]

    assert_near(last_row(len(index)), last_row(1), 0.02)
    torch.cuda.empty_cache()


@needs_hopper
@pytest.mark.parametrize(("tokens", "route"), [(1, "streamed"), (8, "streamed"), (512, "grouped")])
def test_default_routes(tokens, route):
    index = routing(tokens, 4, 32)
    assert routes_in(our_experts, index, *operands(index, 32, 64, 32, BF16, "cuda")) == [route] * 2


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
def test_a_captured_step_follows_new_routing(dtype):
    index = routing(100, 2, 8).cuda()
    given = operands(index, 8, 64, 32, dtype, "cuda", bias=True)
    grad = torch.randn_like(given[0])
    ours, stock = both(index)
    output_and_gradients(ours, given, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = output_and_gradients(ours, given, grad)
    index.copy_(routing(100, 2, 3))
    graph.replay()
    assert_near(results, output_and_gradients(stock, given, grad), 0.03 if dtype == BF16 else 1e-5)


@pytest.mark.parametrize("tokens", [4, 300])
def test_kernels_that_overlap_wait_for_each_other(tokens):
    index = routing(tokens, 2, 8).cuda()
    input, *rest = operands(index, 8, 512, 256, BF16, "cuda")
    assert_chain_is_ordered(lambda x: [our_experts(index, x, *rest)], input)


@needs_hopper
@pytest.mark.parametrize("gathers", [False, True])
def test_repeats_give_the_same_bits(gathers):
    case = Gathering([i * 37 % 300 for i in range(40)], 0, 512, 520, BF16, "cuda")
    products = case.through_numbers if gathers else case.of_copies
    assert count_changed_repeats(products, 200) == 0
    expected = products()
    for multiprocessors in (100, 1000):
        with carved_out(multiprocessors):
            assert_equal(products(), expected)


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=name_of)
def test_batch_invariance(dtype):
    index = routing(300, 2, 4)
    input, weights, *stacks = operands(index, 4, 264, 136, dtype, "cuda", bias=True)
    grad = torch.randn_like(input)

    def rows(part):
        given = input[part], weights[part], *stacks
        with lt.batch_invariant():
            return output_and_gradients(partial(our_experts, index[part]), given, grad[part])[:2]

    assert_equal(rows(slice(200, 201)), [result[200:201] for result in rows(slice(None))])
