"""The suites of whole models, on the CPU with tiny models."""

from dataclasses import replace

import pytest
import torch

import torch_ltmatmul as lt
from benchmarks import contenders, models, torchao_peer
from benchmarks.compiled_contender import CompiledContender
from benchmarks.contenders import FP8, OURS, STOCK, TORCHAO, Contender
from benchmarks.models import MODELS, Scope
from benchmarks.report import Report, summary
from benchmarks.suites import compiled
from benchmarks.suites import models as eager
from benchmarks.worker import WorkerError
from tests.benchmarks.stand_ins import TinyTimer, assert_charted, stand_in_for_cuda

pytest.importorskip("transformers")
pytest.importorskip("timm")

WIDTHS = {"vocab_size": 97, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY = {
    "gpt2": ({**WIDTHS, "bos_token_id": 0, "eos_token_id": 0}, (2, 24)),
    "bert": ({**WIDTHS, "intermediate_size": 64}, (2, 16)),
    "vit": ({"embed_dim": 32, "depth": 1, "num_heads": 2, "num_classes": 10}, (2, 32)),
    "llama": ({**WIDTHS, "intermediate_size": 64, "num_key_value_heads": 1}, (2, 16)),
}
CPU = torch.device("cpu")


def tiny(name):
    config, size = TINY[name]
    return replace(MODELS[name], config={**MODELS[name].config, **config}, size=size)


class LocalWorker:
    """`Worker` without the process."""

    def __init__(self, factory, environment):
        self.factory, self.alive = factory, True

    def _attempt(self, action):
        try:
            return action()
        except Exception as error:
            self.close()
            raise WorkerError from error

    def result(self, seconds):
        self.target = self._attempt(self.factory)

    def call(self, method, *args):
        return self._attempt(lambda: getattr(self.target, method)(*args))

    def close(self):
        self.alive = False


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Tiny models, in this process, with neither a compiler nor torchao."""
    monkeypatch.setattr(compiled, "cuda", stand_in_for_cuda(monkeypatch))
    for name in MODELS:
        monkeypatch.setitem(MODELS, name, tiny(name))
    monkeypatch.setattr(eager, "PROMPTS", 5)
    monkeypatch.setattr(eager, "WARM_UP_PROMPTS", 2)
    monkeypatch.setattr(compiled, "Worker", LocalWorker)
    monkeypatch.setattr(torch, "compile", lambda module, **_: module)
    monkeypatch.setattr(torchao_peer, "installed", lambda: True)
    monkeypatch.setattr(torchao_peer, "convert", lambda *_: None)


def run(suite, scope=models.EVERYTHING, quick=False):
    report = Report(suite.__name__.rpartition(".")[2])
    suite.run(TinyTimer(quick), report, scope)
    return report


def unmeasured(report):
    return [target.description for target in report.targets if target.measured is None]


@pytest.mark.parametrize(("suite", "targets"), [(eager, 10), (compiled, 11)])
def test_suite_measures_all_its_targets(suite, targets):
    report = run(suite)
    assert not report.failures()
    assert len(report.targets) == targets
    assert not unmeasured(report)
    assert_charted(report)
    stock = None
    for cells in (row.cells for row in report.tables[1].rows):
        outcome = float(cells["loss"]), float(cells["gradient norm"])
        stock = outcome if cells["case"].endswith(STOCK) else stock
        assert outcome == pytest.approx(stock, rel=0.03), cells["case"]


@pytest.mark.parametrize("suite", [eager, compiled])
def test_scope_chooses_models_and_lists_kernels(suite):
    report = run(suite, Scope(("vit",), kernels=True))
    assert not report.failures()
    assert all("ViT" in target.description for target in report.targets)
    listings = [table for table in report.tables if table.title.startswith("Costliest")]
    assert [len(table.rows) for table in listings] == [25, 25]
    assert listings[0].column("µs") == sorted(listings[0].column("µs"), reverse=True)


@pytest.mark.parametrize("suite", [eager, compiled])
def test_failing_variant_spares_the_others(suite, monkeypatch):
    monkeypatch.setitem(contenders.RECIPES, OURS, contenders.Recipe(lambda module: 1 / 0))
    report = run(suite, Scope(("llama",)))
    (failure,) = report.failures()
    assert failure.endswith(OURS)
    assert [OURS in description for description in unmeasured(report)] == [True, True]


def test_rounds_start_again_without_a_worker_that_fails_in_them(monkeypatch):
    def time_steps(self, count):
        return 1 / (self.variant != OURS)

    def remember(self, model, variant, *_):
        self.variant = variant

    monkeypatch.setattr(CompiledContender, "__init__", remember)
    monkeypatch.setattr(CompiledContender, "examine", lambda self: {"peak GiB": 1.0})
    monkeypatch.setattr(CompiledContender, "time_steps", time_steps)
    report = run(compiled, Scope(("llama",)))
    assert len(report.failures()) == 1
    assert unmeasured(report) == [f"4-layer Llama 8B, {OURS} vs stock"]


def test_no_prompt_length_is_seen_twice_before_its_row(monkeypatch):
    lengths = []
    monkeypatch.setattr(eager, "_next_token", lambda _, i, *p: lengths.append(p[i].shape[1]))
    run(eager, Scope(("gpt2",)), quick=True)
    warm_up, unseen, again = lengths[:-30], lengths[-30:-15], lengths[-15:]
    assert len(set(unseen) - set(warm_up)) == 15
    assert again == unseen


@pytest.mark.parametrize("suite", [eager, compiled])
def test_absent_package_is_announced(suite, monkeypatch):
    monkeypatch.setattr(models, "installed_version", lambda package: None)
    report = run(suite)
    assert "SKIPPED: ViT-B/16, because timm is not installed" in summary([report])
    assert len(report.skipped) == len(MODELS)


def test_absent_torchao_is_announced(monkeypatch):
    monkeypatch.setattr(torchao_peer, "installed", lambda: False)
    report = run(compiled, Scope(("llama",)))
    assert report.skipped == ["SKIPPED: torchao, because it is not installed."]
    assert not report.failures()


def test_torchao_gets_our_layers_or_all_but_the_head(monkeypatch):
    given = []
    monkeypatch.setattr(torchao_peer, "convert", lambda _, names: given.append(names))
    llama = replace(MODELS["llama"], config=models._LLAMA)
    meta = torch.device("meta")
    for variant in TORCHAO:
        module = Contender(llama, variant, meta).module
        assert all(type(module.get_submodule(name)) is torch.nn.Linear for name in given[-1])
    same, all_but_the_head = given
    assert len(all_but_the_head) == 7 * 4
    assert {name for name in all_but_the_head if ".mlp." in name} <= same <= all_but_the_head
    ours = Contender(llama, FP8, meta).module
    assert all(isinstance(ours.get_submodule(name), lt.Float8Linear) for name in same)
