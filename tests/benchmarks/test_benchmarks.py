"""Runs every suite on the CPU, with tiny tensors and a stand-in for CUDA's graphs and clocks."""

import json
from collections import Counter
from itertools import count
from unittest.mock import MagicMock

import pytest
import torch

from benchmarks import __main__ as cli
from benchmarks import demo, footprint, profiling, timer, torchao_peer
from benchmarks.report import Report, summary
from benchmarks.suites import (
    SUITES,
    fp8,
    fp8_error,
    fp8_quality,
    fresh,
    others,
    routes,
)
from benchmarks.workloads import FP8_SHAPES, GATED_SHAPES, MLP_SHAPES
from tests.benchmarks.stand_ins import TinyTimer, assert_charted, stand_in_for_cuda


@pytest.fixture
def cuda(monkeypatch):
    return stand_in_for_cuda(monkeypatch)


@pytest.fixture
def small_fp8(cuda, monkeypatch):
    """A tiny GPT, and a stand-in for torchao."""
    sizes = {"WIDTH": 64, "DEPTH": 1, "CONTEXT": 8, "BATCH": 2, "EVALUATION_BATCHES": 2}
    for name, size in sizes.items():
        monkeypatch.setattr(demo, name, size)
    monkeypatch.setattr(fp8_quality, "STEPS", 6)
    monkeypatch.setattr(fp8_error, "TRAINING_STEPS", 6)
    monkeypatch.setattr(torchao_peer, "installed", lambda: True)
    monkeypatch.setattr(torchao_peer, "linear", lambda *_: torch.nn.functional.linear)
    monkeypatch.setattr(fp8, "compile_static", lambda layer: layer)


@pytest.mark.parametrize("name", [name for name in SUITES if name not in ("models", "compiled")])
def test_suite_measures_all_its_targets(small_fp8, name):
    report = Report(name)
    SUITES[name](TinyTimer(quick=False), report)
    assert not report.failures()
    assert all(table.rows for table in report.tables)
    assert all(target.measured is not None for target in report.targets)
    assert report.markdown()
    assert_charted(report)


@pytest.mark.parametrize(("quick", "why"), [(True, "quick run"), (False, "not installed")])
def test_absent_peer_is_announced(small_fp8, monkeypatch, quick, why):
    monkeypatch.setattr(torchao_peer, "installed", lambda: quick)
    report = Report("fp8")
    fp8.run(TinyTimer(quick), report)
    assert not report.failures()
    assert why in summary([report])
    assert all((t.measured is None) == ("torchao" in t.description) for t in report.targets)


def test_failing_peer_spares_our_figures(small_fp8, monkeypatch):
    monkeypatch.setattr(torchao_peer, "linear", lambda *_: lambda *_: 1 / 0)
    report = Report("fp8")
    fp8.run(TinyTimer(quick=False), report)
    assert all(label.endswith("torchao") for label in report.failures())
    assert all((t.measured is None) == ("torchao" in t.description) for t in report.targets)


@pytest.mark.gpu
def test_captured_training_matches_eager(monkeypatch):
    monkeypatch.setattr(demo, "WIDTH", 64)
    losses = []
    with timer.Timer(quick=True).session():
        corpus = demo.load_corpus(30, torch.device("cuda"))
        for eager_steps in (3, 30):
            monkeypatch.setattr(demo, "_EAGER_STEPS", eager_steps)
            losses.append(demo.train(demo.OURS, corpus.training).evaluate(corpus.held_out[:2]))
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


@pytest.mark.gpu
def test_peak_memory_and_kernels_of_a_step():
    input = torch.ones(2**20, device="cuda")

    def step():
        return input.neg().neg()

    assert footprint.peak_bytes(step) == 2 * input.nbytes
    (kernel,) = [total for total in profiling.kernel_totals(step) if "neg" in total.name]
    assert kernel.launches == 2


def test_failing_case_sets_the_exit_code_and_spares_the_rest(cuda, monkeypatch, tmp_path, capsys):
    def broken(timer, report):
        table = report.table("Division")
        for divisor in (0, 2):
            with table.case(f"by {divisor}") as row:
                row.cells["vs eager"] = 1 / divisor
        report.at_least(0.1, "worst", table.column("vs eager"))

    monkeypatch.setitem(SUITES, "broken", broken)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")
    monkeypatch.setattr(cli, "Timer", TinyTimer)
    path = tmp_path / "new" / "results.json"

    assert cli.main(["broken", "gelu", "--quick", "--json", str(path)]) == 1

    out, err = capsys.readouterr()
    assert "ZeroDivisionError" in err
    assert "| by 2 | **0.500** |" in out
    assert "FAILED: Division: by 0" in out
    results = json.loads(path.read_text())
    assert results["environment"]["GPU"] == "a stand-in"
    first, second = results["suites"]
    assert first["targets"][0]["met"] is None
    assert second["targets"][0]["measured"] == pytest.approx(1)


def test_unknown_suite_is_refused(capsys):
    with pytest.raises(SystemExit):
        cli.main(["liner"])
    assert "'liner'" in capsys.readouterr().err


def test_steady_drift_favours_no_variant(cuda, monkeypatch):
    ticks = count(1000)
    monkeypatch.setattr(timer, "_gpu_clock", lambda turns: [next(ticks) for _ in turns])
    timing = TinyTimer(quick=False).gpu_time(dict.fromkeys("abc", torch.neg), [(torch.ones(1),)])
    # In a fixed order the first and the last would be three ticks apart.
    assert max(timing.microseconds.values()) - min(timing.microseconds.values()) <= 1
    assert abs(timing.control) <= 0.001


def test_rounds_are_added_until_the_control_agrees(cuda, monkeypatch):
    cuda.CUDAGraph.side_effect = MagicMock
    seen = Counter()

    def clock(turns):
        """One of the two graphs runs slow for a while."""
        times = []
        for turn in turns:
            seen[turn] += 1
            times.append(2000 if turn is list(seen)[-1] and 1 < seen[turn] < 12 else 1000)
        return times

    monkeypatch.setattr(timer, "_gpu_clock", clock)
    timing = TinyTimer(quick=False).gpu_time({"a": torch.neg}, [(torch.ones(1),)], patience=100)
    assert timing.rounds > 12
    assert timing.control == 0


def test_fresh_shapes_are_twenty_new_ones():
    shapes = [workload.shape for *_, workload in (*fresh.FORWARD, *fresh.TRAINING)]
    used = [*MLP_SHAPES, *GATED_SHAPES, *FP8_SHAPES, *others.UNALIGNED, *routes.SHAPES]
    used += [workload.shape for *_, workload in others.WORKLOADS]
    assert len({shape[1:] for shape in shapes} - {shape[1:] for shape in used}) == 20
