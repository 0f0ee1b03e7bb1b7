"""The route that puts a gate in the epilogue of our own GEMM, forward and backward."""

import json
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import GATED, PACKED, assert_all_equal, positional, trainable
from tests.support.hopper import (
    EACH_TILE,
    assert_chain_is_ordered,
    carved_out,
    count_changed_repeats,
    fused_in,
    on_hopper,
    routes_in,
)
from tests.support.layouts import LAYOUTS
from tests.support.oracle import (
    ACTIVATIONS,
    HALF_DTYPES,
    assert_equal,
    check,
    integers,
    name_of,
    randn,
)
from torch_ltmatmul._library import ops
from torch_ltmatmul.testing import unmeasured_gpu

pytestmark = on_hopper

BF16 = torch.bfloat16
RAGGED = (333, 200, 520, 136)  # no size is a multiple of a tile's
LARGE = (4096, 1024, 3072, 1024)

each_form = pytest.mark.parametrize("block", [GATED, PACKED], ids=lambda block: block.name)
each_half = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)


@pytest.fixture
def forced():
    with lt.force_route("fused_gate"):
        yield


def both_steps(input, gate_weight, up_weight, grad, down_weight, activation="silu", bias=None):
    kept = ops._gated_forward(input, gate_weight, bias, up_weight, bias, activation, True, True)
    return [*kept, *ops._gated_backward(grad, down_weight, *kept[1:], activation, 0, True)]


def step_operands(m, k, hidden, make=randn, dtype=BF16):
    shapes = (m, k), (hidden, k), (hidden, k), (m, k), (k, hidden)
    return [make(*shape, dtype=dtype, device="cuda") for shape in shapes]


@each_form
@each_half
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_training_and_inference(forced, block, dtype, activation):
    operands = block.operands(RAGGED, dtype, "cuda", activation, residual=True)
    assert fused_in(block.check, operands, activation) == ["forward", "grad_hidden"]
    assert fused_in(block.check, operands, activation, backward=False) == ["forward"]


@pytest.mark.parametrize("kept", [None, "gate_bias", "up_bias"])
def test_each_bias_is_optional(forced, kept):
    operands = GATED.operands(RAGGED, BF16, "cuda")
    operands |= dict.fromkeys(set(GATED.biases) - {kept})
    assert len(fused_in(GATED.check, operands, "silu")) == 2


def test_a_packed_weight_with_the_gate_last(forced):
    operands = PACKED.operands(RAGGED, BF16, "cuda")
    functions = (positional(fn, operands, gate_first=False) for fn in (PACKED.ours, PACKED.stock))
    assert len(fused_in(check, *functions, *operands.values())) == 2


@each_half
@pytest.mark.parametrize("m", [1, 63, 65, 128, 129, 257, 2305, 4224])
def test_whole_numbers_are_exact_at_every_edge(forced, dtype, m):
    sizes = [(8, 8), (64, 96), (72, 104), (328, 184), (456, 200), (1032, 568), (136, 4616)]
    for k, hidden in sizes:
        operands = step_operands(m, k, hidden, partial(integers, bound=1), dtype)
        bias = integers(hidden, dtype=dtype, device="cuda")
        input, gate_weight, up_weight, grad, down_weight = (t.double() for t in operands)
        gate, up = input @ gate_weight.T + bias, input @ up_weight.T + bias
        grad = grad @ down_weight
        exact = gate.relu() * up, gate, up, grad * up * (gate > 0), grad * gate.relu()
        for carved in EACH_TILE:
            with carved_out(carved):
                assert_equal(both_steps(*operands, "relu", bias), [t.to(dtype) for t in exact])


@pytest.mark.parametrize("carved", EACH_TILE)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_gate_has_the_bits_of_the_separate_kernels(forced, activation, carved):
    """`recompute` makes the hidden layer again with those."""
    with carved_out(carved):
        hidden, gate, up, *_ = both_steps(*step_operands(300, 1032, 184), activation)
    assert_equal(hidden, ops._activate(gate, activation, up))


def test_a_row_has_the_same_bits_in_any_batch(forced):
    input, gate_weight, up_weight, grad, down_weight = step_operands(4500, 520, 2056)
    whole = both_steps(input, gate_weight, up_weight, grad, down_weight)
    for rows in (slice(0, 1), slice(77, 300), slice(4000, 4500)):
        part = both_steps(input[rows], gate_weight, up_weight, grad[rows], down_weight)
        assert_equal(part, [result[rows] for result in whole])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nan_or_an_infinity_stays_in_its_row(forced, value):
    operands = step_operands(200, 72, 104)
    operands[0][130, 71] = operands[3][130, 71] = value
    for result in both_steps(*operands):
        assert_equal(result.isfinite().cpu(), (torch.arange(200) != 130)[:, None].expand(200, 104))


@each_form
def test_operands_are_read_in_place_or_left_to_the_library(forced, block):
    operands = block.operands((130, 72, 104, 40), BF16, "cuda")
    for name in ("input", block.weights[0], block.weights[-1]):
        for label, layout in LAYOUTS.items():
            steps = ["forward", "grad_hidden"]
            if label not in ("rows_longer_by_64", "offset_8"):
                del steps[name == block.weights[-1]]
            laid_out = operands | {name: layout(operands[name])}
            assert fused_in(block.check, laid_out, "silu") == steps, (name, label)


@each_form
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((40, 36, 64, 20), BF16), ((40, 64, 36, 64), BF16), ((0, 64, 64, 64), BF16),
     ((40, 64, 64, 64), torch.float32)],
    ids=name_of,
)  # fmt: skip
def test_other_sizes_and_types_are_left_to_the_library(forced, block, sizes, dtype):
    assert fused_in(block.check, block.operands(sizes, dtype, "cuda"), "silu") == []


def test_mismatched_gradients_are_refused(forced):
    *_, grad, down_weight = step_operands(16, 32, 64)
    gate = randn(8, 64, dtype=BF16, device="cuda")
    with pytest.raises(RuntimeError, match=r"\[8, 64\]"):
        ops._gated_backward(grad, down_weight, gate, gate, "silu", 0, True)


@each_form
def test_it_is_the_default_for_a_large_block_on_a_measured_gpu(block):
    operands = block.operands(LARGE, BF16, "cuda", bias=False)
    step = partial(block.run, operands, "silu", torch.randn_like(operands["input"]))
    gemms = [gemm for gemm in lt.explain(block.check, operands, "silu") if gemm.algorithm == "ours"]
    assert [(gemm.m, gemm.k, gemm.n, gemm.route, gemm.epilogue) for gemm in gemms] == [
        (4096, 1024, 6144, "fused_gate", "gate_aux"),
        (4096, 1024, 3072, "fused_gate", "dgate"),
    ]
    for setting in (unmeasured_gpu, lt.batch_invariant, partial(lt.force_route, "unfused")):
        with setting():
            assert fused_in(step) == []


def test_backward_keeps_the_route_of_its_forward():
    operands = trainable(GATED.operands((16, 32, 64, 32), BF16, "cuda"))
    with lt.force_route("fused_gate"):
        out = GATED.ours(**operands)
    assert fused_in(out.backward, torch.ones_like(out)) == ["grad_hidden"]


@pytest.mark.parametrize("route", ["fused_gate", "unfused"])
def test_both_steps_are_tuned_and_follow_a_plan_file(request, tmp_path, route):
    request.addfinalizer(lt.cache_clear)
    lt.cache_clear()
    operands, path = step_operands(256, 128, 192), tmp_path / "plans.json"
    with lt.autotune(progress=False):
        both_steps(*operands)
    lt.save_plans(path)
    document = json.loads(path.read_text())
    document["steps"] = [entry | {"route": route} for entry in document["steps"]]
    path.write_text(json.dumps(document))
    lt.load_plans(path)
    assert routes_in(both_steps, *operands).count("fused_gate") == 2 * (route == "fused_gate")


@pytest.mark.parametrize("carved", [7, 100, 1000])
def test_a_carve_out_shrinks_the_grid_and_keeps_the_bits(forced, tmp_path, carved):
    operands = step_operands(2100, 136, 3080)
    expected = both_steps(*operands)
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with carved_out(carved), torch.profiler.profile(activities=activities) as profile:
        assert_equal(both_steps(*operands), expected)
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    grids = [event["args"]["grid"][0] for event in events if "ping_pong_kernel" in event["name"]]
    left = torch.cuda.get_device_properties().multi_processor_count - carved
    assert len(grids) == 2
    assert max(grids) <= max(left, 2)


@each_form
def test_a_graph_reads_new_values(forced, block):
    operands = block.operands(RAGGED, BF16, "cuda", residual=True)
    grad, graph = torch.randn_like(operands["residual"]), torch.cuda.CUDAGraph()
    block.run(operands, "silu", grad)
    with torch.cuda.graph(graph):
        results = block.run(operands, "silu", grad)
    operands["input"].normal_()
    graph.replay()
    assert_all_equal(results, block.run(operands, "silu", grad))


def test_more_than_two_billion_elements(forced):
    input, gate_weight, up_weight, grad, down_weight = step_operands(524304, 8, 4096)
    with torch.no_grad():
        last = [
            t[-3:].clone() for t in both_steps(input, gate_weight, up_weight, grad, down_weight)
        ]
    torch.cuda.empty_cache()
    assert_equal(last, both_steps(input[-3:], gate_weight, up_weight, grad[-3:], down_weight))


def test_a_kernel_that_starts_early_waits_for_its_operands(forced):
    input, gate_weight, up_weight, _, down_weight = step_operands(1100, 1024, 1024)
    gate_weight, up_weight, down_weight = (t / 32 for t in (gate_weight, up_weight, down_weight))

    def step(input):
        kept = ops._gated_forward(input, gate_weight, None, up_weight, None, "silu", True, True)
        yield kept[0]
        yield from ops._gated_backward(kept[0], down_weight, *kept[1:], "silu", 0, True)

    assert_chain_is_ordered(step, input)


@pytest.mark.parametrize(
    ("sizes", "carved", "repeats"),
    [((100, 520, 392), 0, 5000), ((1100, 72, 3080), 0, 2000), ((2200, 456, 2056), 0, 1000),
     ((1100, 200, 1032), 120, 2000), ((2305, 1032, 568), 1000, 1000)],
    ids=name_of,
)  # fmt: skip
def test_repeats_under_load_have_the_same_bits(forced, sizes, carved, repeats):
    """The carve-out gives each block many tiles."""
    with carved_out(carved):
        assert count_changed_repeats(partial(both_steps, *step_operands(*sizes)), repeats) == 0
