"""What the benchmarks measure with, on a real GPU."""

import pytest
import torch

from benchmarks import demo, footprint, profiling, timer

pytestmark = pytest.mark.gpu


def test_captured_training_matches_eager(monkeypatch):
    monkeypatch.setattr(demo, "WIDTH", 64)
    losses = []
    with timer.Timer(quick=True).session():
        corpus = demo.load_corpus(30, torch.device("cuda"))
        for eager_steps in (3, 30):
            monkeypatch.setattr(demo, "_EAGER_STEPS", eager_steps)
            losses.append(demo.train(demo.OURS, corpus.training).evaluate(corpus.held_out[:2]))
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_peak_memory_and_kernels_of_a_step():
    input = torch.ones(2**20, device="cuda")

    def step():
        return input.neg().neg()

    assert footprint.peak_bytes(step) == 2 * input.nbytes
    (kernel,) = [total for total in profiling.kernel_totals(step) if "neg" in total.name]
    assert kernel.launches == 2
