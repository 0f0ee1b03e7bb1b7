"""Every suite runs to its end on the CPU, with tiny tensors and stand-ins for CUDA."""

import json
from dataclasses import asdict, replace

import pytest
import torch

from benchmarks import __main__ as cli
from benchmarks import chart, contenders, demo, races, torchao_peer
from benchmarks.models import ADAPTED_MODELS, LANGUAGE_MODELS, MIXTURES, MODELS
from benchmarks.report import Report
from benchmarks.suites import (
    SUITES,
    drawn,
    experts,
    experts_model,
    fp8_error,
    fp8_quality,
    generation,
    invariant,
    kernels,
    language,
    language_quality,
    lora_model,
    models,
    packed,
    serving,
)
from benchmarks.workloads import Shape
from tests.benchmarks.stand_ins import TinyTimer, stand_in_for_cuda

WIDTHS = {"vocab_size": 97, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY = {
    "gpt2": ({**WIDTHS, "bos_token_id": 0, "eos_token_id": 0}, (2, 24)),
    "bert": ({**WIDTHS, "intermediate_size": 64}, (2, 16)),
    "vit": ({"embed_dim": 32, "depth": 1, "num_heads": 2, "num_classes": 10}, (2, 32)),
    "llama": ({**WIDTHS, "intermediate_size": 64, "num_key_value_heads": 1}, (2, 16)),
}
FEW = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


class LocalWorker:
    """`Worker` without the process."""

    def __init__(self, factory, environment):
        self.target, self.alive = factory(), True

    def result(self, seconds):
        pass

    def call(self, method, *args):
        return getattr(self.target, method)(*args)

    def close(self):
        self.alive = False


@pytest.fixture(autouse=True)
def small(monkeypatch):
    changes = {
        cli: {"Timer": TinyTimer},
        experts_model: {"LAYERS": 2, "PROMPT": 4, "NEW_TOKENS": 2, "STEPS": 1},
        generation: {"PROMPT": 4, "NEW_TOKENS": 2},
        language: {"installed_version": lambda name: "1"},
        language_quality: {"STEPS": 4},
        lora_model: {"installed_version": lambda name: "1"},
        races: {"cuda": stand_in_for_cuda(monkeypatch), "Worker": LocalWorker},
        demo: {"WIDTH": 64, "DEPTH": 1, "CONTEXT": 8, "BATCH": 2, "EVALUATION_BATCHES": 2},
        experts: {"MIXTURES": {experts.Mixture(12, 16, 8, 2, 4): 1.0}, "ROUTINGS": 2},
        drawn: {"COUNT": 8},
        fp8_error: {"TRAINING_STEPS": 6},
        fp8_quality: {"STEPS": 6},
        invariant: {"MAX_TOKENS": 64},
        kernels: {"_resize": lambda *_: None},  # _pad has no CPU kernel
        models: {"PROMPTS": 5, "WARM_UP_PROMPTS": 2},
        packed: {"SHAPES": [Shape(16, 8, 10)]},  # TinyTimer would not keep one size twice another
        serving: {"CHANGES": TINY["llama"][0], "CONTEXT": 8, "NEW_TOKENS": 4},
        torch: {"compile": lambda function, **_: function},
        torch.nn.Module: {"compile": lambda module, **_: None},
        torchao_peer: {
            "installed": lambda: True,
            "linear": lambda *_: torch.nn.functional.linear,
            "convert": lambda *_: None,
        },
    }
    for module, values in changes.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    for name, (config, size) in TINY.items():
        tiny = replace(MODELS[name], config={**MODELS[name].config, **config}, size=size)
        monkeypatch.setitem(MODELS, name, tiny)
    for table in (LANGUAGE_MODELS, ADAPTED_MODELS, MIXTURES):
        for name, model in table.items():
            config = {**model.config, **TINY["llama"][0], **(FEW if table is MIXTURES else {})}
            tiny = replace(model, config=config, size=(2, 16))
            monkeypatch.setitem(table, name, tiny)
    monkeypatch.setitem(contenders.RECIPES, contenders.LIGER, contenders.Recipe())


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_measures_all_its_targets(name):
    if name in ("models", "compiled", "language", "language_quality", "generation", "serving"):
        pytest.importorskip("transformers")
        pytest.importorskip("timm")
    if name == "experts":
        pytest.importorskip("transformers")
    if name in ("lora_model", "experts_model"):
        pytest.importorskip("peft")
        pytest.importorskip("compressed_tensors")
    report = Report(name)
    SUITES[name](TinyTimer(quick=False), report)
    assert not report.failures()
    assert all(table.rows for table in report.tables)
    assert all(target.measured is not None for target in report.targets)
    assert report.markdown()
    run = {"suites": [asdict(report)]}
    for figure in (figure for group in chart.GROUPS.values() for figure in group):
        assert bool(chart._values(figure, [run])) == (figure.suite == name), figure


def test_failing_case_sets_the_exit_code_and_spares_the_rest(monkeypatch, tmp_path, capsys):
    def broken(timer, report):
        table = report.table("Division")
        for divisor in (0, 2):
            with table.case(f"by {divisor}") as row:
                row.cells["vs eager"] = 1 / divisor
        report.at_least(0.1, "worst", table.column("vs eager"))

    monkeypatch.setitem(SUITES, "broken", broken)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")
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
