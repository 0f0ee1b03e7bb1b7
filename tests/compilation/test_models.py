"""Whole models under `torch.compile` and `torch.export`, converted or rewritten."""

import copy

import pytest
import torch
from torch.export import Dim, export

import torch_ltmatmul as lt
from tests.support.graphs import STOCK_GEMMS, Recorder, assert_near, op_counts, our_ops
from tests.support.stock_models import FAMILIES, everything, input_for, output_of, results

NAMES = ("gpt2", "llama", "bert", "vit")
CONVERSIONS = [*((name, None) for name in NAMES), ("llama", "tensor")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def stock_model(name, device="cpu", dtype=torch.float32):
    options = {"use_cache": False} if name in ("gpt2", "llama") else {}
    return FAMILIES[name](**options).to(device, dtype)


def converted(name, fp8, device="cpu", dtype=torch.float32):
    options = {"fp8": fp8, "filter": everything} if fp8 else {}
    return lt.convert(stock_model(name, device, dtype), **options)


def tolerance(fp8):
    """A last place that differs before an FP8 cast may become a whole step of FP8."""
    return 0.1 if fp8 else 1e-4


def assert_trains_in_one_compilation(model, recorder, tolerance):
    compiled = torch.compile(model, backend=recorder, fullgraph=True, dynamic=True)
    for length in (12, 21):
        x = input_for(model, length)
        assert_near(results(compiled, x), results(model, x), tolerance)
    (forward,), (backward,) = recorder.forward, recorder.backward
    assert not (forward + backward).keys() & STOCK_GEMMS
    return forward, backward


@pytest.mark.parametrize(("name", "fp8"), CONVERSIONS)
def test_a_converted_model_trains_in_one_compilation(name, fp8):
    model = converted(name, fp8)
    forward, backward = assert_trains_in_one_compilation(model, Recorder(), tolerance(fp8))
    assert forward["_gemm_fp8" if fp8 else "lt_linear"] >= 3
    assert backward["_gemm_fp8" if fp8 else "_linear_backward"] >= 5


@pytest.mark.parametrize(("terms", "is_gemm"), [(1, False), (2, True)])
def test_only_an_outer_product_is_not_counted_as_a_gemm(terms, is_gemm):
    recorder = Recorder()
    torch.compile(torch.bmm, backend=recorder)(torch.ones(3, 4, terms), torch.ones(3, terms, 5))
    assert bool(recorder.forward[0].keys() & STOCK_GEMMS) == is_gemm


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_rewritten_model_trains_in_one_compilation(name):
    recorder = Recorder(lt.compile_options())
    forward, backward = assert_trains_in_one_compilation(stock_model(name), recorder, 1e-4)
    assert forward["_gated_forward" if name == "llama" else "_linear_forward"] >= 1
    assert not forward.keys() & {"gelu", "silu", "tanh"}
    layers = forward["lt_linear"] + forward["_linear_forward"] + 2 * forward["_gated_forward"]
    assert backward["_linear_backward"] == layers


@pytest.mark.parametrize("name", NAMES)
def test_the_rewrite_finds_each_models_block(name):
    model, recorder = stock_model(name), Recorder(lt.compile_options())
    x = input_for(model)
    with torch.no_grad():
        out = output_of(torch.compile(model, backend=recorder, fullgraph=True), x)
        assert_near([out], [output_of(model, x)], 1e-4)
    assert recorder.forward[0]["lt_gated_mlp" if name == "llama" else "lt_mlp"] == 1


@pytest.mark.parametrize(("name", "fp8"), CONVERSIONS)
def test_a_converted_model_exports(name, fp8):
    model = converted(name, fp8)
    sizes = {0: Dim.DYNAMIC} if name == "vit" else {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    program = export(model, (input_for(model),), dynamic_shapes=(sizes,))
    counts = op_counts(program.graph_module)
    assert counts["lt_gated_mlp" if name == "llama" else "lt_mlp"] == 1
    assert not counts.keys() & STOCK_GEMMS

    stock = program.run_decompositions(lt.decompositions())
    assert not our_ops(op_counts(stock.graph_module))
    x = input_for(model, 21)[:2]
    with torch.no_grad():
        outputs = [output_of(each.module(), x) for each in (program, stock)]
        assert_near(outputs, [output_of(model, x)] * 2, tolerance(fp8))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "fp8"), CONVERSIONS)
def test_reduce_overhead_replays_cuda_graphs(name, fp8):
    from torch._dynamo.utils import counters

    if (name, fp8) == ("llama", None):  # the rewrite gives the graph of the converted model
        model = stock_model(name, "cuda", torch.bfloat16)
        options = {"options": lt.compile_options("reduce-overhead")}
    else:
        model, options = converted(name, fp8, "cuda", torch.bfloat16), {"mode": "reduce-overhead"}
    eager = copy.deepcopy(model)
    compiled = torch.compile(model, fullgraph=True, **options)
    counters.clear()
    for step in range(4):  # it warms up, records, and then replays
        x = input_for(model)
        torch.compiler.cudagraph_mark_step_begin()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            actual = [result.clone() for result in results(compiled, x)]
        assert_near(actual, results(eager, x), 0.3 if fp8 else 0.1)
        # A replay calls no op.
        if step in (0, 3):
            called = any(event.name.startswith("torch_ltmatmul::") for event in profile.events())
            assert called == (step == 0)
    assert counters["inductor"]["cudagraph_skips"] == 0
