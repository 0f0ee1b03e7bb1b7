"""`autotune`: what it times, what it leaves alone, and that tuned choices give right values."""

import itertools
import json
import math
import threading

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import ALIGNED, GATED, MLP, UNALIGNED, assert_all_equal, routes_of
from tests.support.oracle import check_linear, linear_operands
from torch_ltmatmul._library import ops

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def untuned():
    lt.cache_clear()
    yield
    lt.cache_clear()


def tuned_count():
    return ops._tuning_progress()[0]


def bfloat16_linear(m=256, k=128, n=192):
    return linear_operands(m, k, n, torch.bfloat16, "cuda")


def reload_edited(path, edit):
    """Saves the tuned choices, and puts an edited copy of them in their place."""
    lt.save_plans(path)
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))
    lt.cache_clear()
    assert lt.load_plans(path) > 0


def test_nothing_is_tuned_or_printed_on_the_cpu(capsys):
    before = tuned_count()
    with lt.autotune(), lt.autotune(progress=False):
        MLP.check(MLP.operands(ALIGNED, torch.float32, "cpu"), "gelu_tanh")
    assert tuned_count() == before
    assert capsys.readouterr() == ("", "")


def test_an_error_passes_through_and_ends_the_bar():
    threads = set(threading.enumerate())
    with pytest.raises(KeyError, match="mine"), lt.autotune():
        raise KeyError("mine")
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize("progress", [True, False])
def test_the_bar_counts_this_blocks_choices(monkeypatch, capsys, progress):
    state = [40, ""]
    monkeypatch.setattr(ops, "_tuning_progress", lambda: tuple(state))
    with lt.autotune(progress):
        state[0] += 3
    out, err = capsys.readouterr()
    assert out == ""
    assert "autotune: 3 choices" in err if progress else err == ""


@gpu
def test_a_problem_is_tuned_once_and_only_when_asked(capsys):
    input, weight, _ = bfloat16_linear()
    start = tuned_count()
    lt.linear(input, weight)
    assert tuned_count() == start
    with lt.autotune():
        lt.linear(input, weight)
        tuned = tuned_count()
        lt.linear(input, weight)
    assert f"autotune: {tuned - start} choices" in capsys.readouterr().err
    lt.linear(input[:8], weight)
    assert tuned_count() == tuned > start


@gpu
@pytest.mark.parametrize(
    ("block", "activation", "sizes"),
    [(MLP, "gelu_tanh", ALIGNED), (MLP, "relu", ALIGNED), (GATED, "silu", UNALIGNED)],
    ids=["gelu", "relu", "gated_unaligned"],
)
def test_a_tuned_step_is_right_and_survives_a_file(tmp_path, block, activation, sizes):
    """Timing repeats each GEMM, so one that accumulates would add its product many times."""
    operands = block.operands(sizes, torch.bfloat16, "cuda", activation, residual=True)
    grad = torch.randn_like(operands["residual"])
    before = {name: tensor.clone() for name, tensor in operands.items()}
    with lt.autotune(progress=False):
        block.check(operands, activation, grad=grad)
    assert_all_equal(operands, before)
    problems, _, steps, _ = ops._tuned_choices()
    assert problems
    assert steps

    records = lt.explain(block.check, operands, activation, grad=grad)
    saved = lt.save_plans(tmp_path / "plans.json")
    lt.cache_clear()
    assert lt.load_plans(tmp_path / "plans.json") == saved == len(problems) + len(steps)
    count = tuned_count()
    with lt.autotune(progress=False):
        assert lt.explain(block.run, operands, activation, grad) == records
    assert tuned_count() == count


@gpu
def test_tuning_does_not_choose_the_coarse_gelu():
    operands = linear_operands(256, 128, 192, torch.float32, "cuda")
    with lt.autotune(progress=False):
        lt.linear(*operands, "gelu_tanh")
    (record,) = lt.explain(check_linear, *operands, "gelu_tanh", backward=False)
    assert "gelu" not in record.epilogue


@gpu
@pytest.mark.parametrize("value", [0, math.nan])
def test_tuning_on_data_that_tells_nothing(value):
    input, weight, bias = bfloat16_linear()
    with lt.autotune(progress=False):
        out = lt.linear(torch.full_like(input, value), weight, bias)
    torch.testing.assert_close(out, (bias + value).expand_as(out), equal_nan=True)
    check_linear(input, weight, bias, backward=False)


@gpu
def test_nothing_is_timed_during_capture():
    input, weight, bias = bfloat16_linear()
    expected = lt.linear(input, weight, bias, "gelu_tanh")
    graph, before = torch.cuda.CUDAGraph(), tuned_count()
    with lt.autotune(progress=False), torch.cuda.graph(graph):
        out = lt.linear(input, weight, bias, "gelu_tanh")
    graph.replay()
    assert tuned_count() == before
    assert torch.equal(out, expected)


@gpu
def test_nothing_is_timed_inside_batch_invariant():
    before = tuned_count()
    with lt.autotune(progress=False), lt.batch_invariant():
        check_linear(*bfloat16_linear(), "gelu_tanh")
    assert tuned_count() == before


def test_nothing_is_timed_in_deterministic_mode(device):
    before = tuned_count()
    torch.use_deterministic_algorithms(True)
    with pytest.warns(UserWarning, match="deterministic mode"), lt.autotune(progress=False):
        lt.linear(*linear_operands(256, 128, 192, torch.bfloat16, device), "gelu_tanh")
    assert tuned_count() == before


@gpu
def test_a_loaded_route_is_taken_unless_another_is_forced(tmp_path):
    operands = bfloat16_linear()
    with lt.autotune(progress=False):
        lt.linear(*operands, "gelu_tanh")

    def taken():
        return routes_of(lt.explain(lt.linear, *operands, "gelu_tanh"), "forward")

    for loaded, forced in itertools.permutations(["fused", "unfused"]):

        def edit(document, route=loaded):
            for entry in document["steps"]:
                if entry["step"]["step"] == 0:
                    entry["route"] = route

        reload_edited(tmp_path / "plans.json", edit)
        assert taken() == [loaded]
        with lt.force_route(forced):
            assert taken() == [forced]


def with_algorithm(fields):
    def edit(document):
        for entry in document["problems"]:
            entry["algorithm"] |= fields

    return edit


def fields_of(algorithm):
    """The attributes in an algorithm's description, which leaves out the defaults."""
    named = {name: int(value) for name, value in (part.split("=") for part in algorithm.split())}
    return dict.fromkeys(ops._tuned_fields()[1], 0) | {"splits": 1} | named


@gpu
def test_a_loaded_algorithm_runs_unless_it_is_invalid(tmp_path):
    input, weight, _ = bfloat16_linear()
    (default,) = lt.explain(lt.linear, input, weight)
    listed = [candidate.algorithm for candidate in lt.Plan(input, weight.T).candidates()]
    other = next(algorithm for algorithm in listed if algorithm != default.algorithm)
    with lt.autotune(progress=False):
        lt.linear(input, weight)
    for fields, expected in [
        (fields_of(other), other),
        (fields_of(other) | {"id": 9977}, default.algorithm),
        (fields_of(other) | {"tile": 9977}, default.algorithm),
        (fields_of(other) | {"cluster": 2**40}, default.algorithm),
    ]:
        reload_edited(tmp_path / "plans.json", with_algorithm(fields))
        (record,) = lt.explain(check_linear, input, weight, backward=False)
        assert record.algorithm == expected


@gpu
def test_neither_tuning_nor_a_file_brings_back_the_split_k_fault(tmp_path):
    weight = torch.ones(64, 11528, dtype=torch.bfloat16, device="cuda")
    input = torch.zeros_like(weight)
    with lt.autotune(progress=False):
        lt.linear(input, weight)  # on zeros, a faulty candidate agrees with the default
    input[:, -8:] = 1
    assert lt.linear(input, weight).eq(8).all()
    listed = [fields_of(entry.algorithm) for entry in lt.Plan(input, weight.T).candidates(32)]
    base = max(listed, key=lambda fields: (fields["id"] == 66, fields["splits"]))
    for splits in (9, 10, 12, 15):  # each leaves whole stages of 64, and 8 columns over
        faulty = base | {"splits": splits, "reduction": base["reduction"] or 2}
        reload_edited(tmp_path / "plans.json", with_algorithm(faulty))
        assert lt.linear(input, weight).eq(8).all(), splits
