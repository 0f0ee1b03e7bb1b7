"""What the benchmarks measure with, on a real GPU."""

from dataclasses import replace

import pytest
import torch

from benchmarks import contenders, demo, footprint, profiling, races, timer
from benchmarks.environment import installed_version
from benchmarks.model_tables import ModelTables
from benchmarks.models import ADAPTED_MODELS
from benchmarks.report import Report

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


EAGER = [contenders.STOCK, contenders.NO_LOGITS, contenders.FROZEN_ROW, contenders.FROZEN_BLOCK]
EAGER += [contenders.LIGER] * bool(installed_version("liger-kernel"))


@pytest.mark.parametrize(
    "names", [EAGER, [contenders.STOCK, contenders.OURS_LAYERWISE]], ids=["eager", "compiled"]
)
def test_the_variants_of_the_lora_model_agree(names):
    for package in ("transformers", "peft"):
        pytest.importorskip(package)
    sizes = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 1024}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 8}
    model = replace(ADAPTED_MODELS[16], config=sizes, size=(2, 128))
    tables, variants = ModelTables(Report("")), {"": dict.fromkeys(names, False)}
    with races.started(timer.Timer(quick=True), tables, {"": model}, variants) as workers:
        stock, *others = (worker.call("examine") for worker in workers[""].values())
    for name, cells in zip(names[1:], others, strict=True):
        for column, tolerance in ("loss", 0.005), ("gradient norm", 0.05):
            assert float(cells[column]) == pytest.approx(float(stock[column]), rel=tolerance), name
