"""The comparisons with quack, whose calls are stood in for by PyTorch's."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from benchmarks import quack_peer
from benchmarks.report import Report
from benchmarks.suites import PARTS
from tests.benchmarks.stand_ins import TinyTimer, stand_in_for_cuda


class CompilePending(BaseException):
    pass


def gated(hidden):
    return F.silu(hidden[:, ::2]) * hidden[:, 1::2]


@pytest.fixture
def quack(monkeypatch):
    """Each tile is pending once, and the last never compiles."""
    compiled = set()

    def gemm_gated(left, right, activation, config):
        if config.tile_n not in compiled:
            compiled.add(config.tile_n)
            raise CompilePending
        if config.tile_n == 256:
            raise ValueError("too little shared memory")
        return left @ right, gated(left @ right)

    def gemm_dgated(left, right, hidden, activation, config, dynamic_scheduler):
        product, backward = torch.func.vjp(gated, hidden)
        return *backward(left @ right), product

    def loss(input, weight, target, chunk_size, use_scaled_exp):
        assert not (use_scaled_exp and chunk_size == 4096), "a refusal"
        return F.cross_entropy(F.linear(input, weight).float(), target)

    same = {"tile_m": 128, "pingpong": True, "cluster_m": 2, "cluster_n": 1, "device_capacity": 9}
    configs = [SimpleNamespace(tile_n=n, **same) for n in (128, 192, 256)]
    package = SimpleNamespace(
        get_all_configs=lambda epilogue: configs,
        gemm_gated=gemm_gated,
        gemm_dgated=gemm_dgated,
        gemm_tuned=SimpleNamespace(fn=lambda a, b, out, config: torch.mm(a, b, out=out)),
        chunked_linear_cross_entropy=loss,
        pool_scope=nullcontext,
        CompilePending=CompilePending,
        AutotuneConfig=dict,
        do_bench=print,
    )
    for name in ("gemm_config", "gemm_interface", "cache", "autotuner", "linear_cross_entropy"):
        monkeypatch.setitem(sys.modules, f"quack.{name}", package)
    monkeypatch.setitem(sys.modules, "triton.testing", package)
    monkeypatch.setattr(quack_peer, "available", lambda timer, report: True)
    return package


@pytest.fixture
def measure(monkeypatch):
    stand_in_for_cuda(monkeypatch)

    def measure(part):
        report = Report(part)
        PARTS[part](TinyTimer(quick=False), report)
        return report

    return measure


@pytest.mark.parametrize("part", ["gated.quack", "loss.quack"])
def test_a_missing_package_is_skipped(measure, monkeypatch, part):
    monkeypatch.setattr(quack_peer, "installed_version", lambda package: None)
    assert measure(part).skipped == ["SKIPPED: quack, because quack-kernels is not installed."]


def test_every_form_of_the_block_agrees_with_ours(quack, measure, capsys):
    report = measure("gated.quack")
    assert not report.failures()
    assert [target.measured is not None for target in report.targets] == [True] * 3
    assert "cannot run 128x256 ping-pong in 2x1" in capsys.readouterr().err


def test_a_wrong_gemm_costs_only_the_forms_that_use_it(quack, measure, capsys):
    quack.gemm_tuned.fn = lambda left, right, out, config: out.fill_(float("nan"))
    table = measure("gated.quack").tables[0]
    assert table.column("vs quack") == [None] * 3
    assert all(table.column("vs quack + cuBLAS"))
    assert "differs from ours by nan" in capsys.readouterr().err


def test_a_loss_that_fails_costs_only_its_column(quack, measure):
    report = measure("loss.quack")
    assert [label.rpartition(", ")[2] for label in report.failures()] == ["quack scaled 4096"] * 2
    assert all(report.tables[0].column("vs quack's fastest"))
    assert report.tables[0].cell("8192x4096x128256", "quack scaled 2048 µs")
