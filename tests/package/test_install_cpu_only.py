"""What a build for a PyTorch without CUDA does with the features that are about cuBLASLt."""

import json

import pytest
import torch

import torch_ltmatmul as lt
from torch_ltmatmul.__main__ import main

pytestmark = pytest.mark.skipif(torch.version.cuda is not None, reason="needs a CPU-only PyTorch")


def test_self_check_passes(capsys):
    assert main([]) == 0
    assert "built without CUDA" in capsys.readouterr().out
    assert lt.cublaslt_version() == 0


@pytest.mark.parametrize("make", [lt.Linear, lt.MLP, lt.GatedMLP, lt.Float8Linear])
def test_blocks_change_nothing_and_nothing_is_planned(make):
    layer, x = make(32, 64), torch.randn(5, 32)
    expected = layer(x)
    with lt.autotune(), lt.force_route("unfused", "padded"), lt.batch_invariant():
        assert torch.equal(layer(x), expected)
        assert lt.warmup(layer, 20) == [1, 8, 16, 24]
        assert lt.explain(lambda: layer(x).sum().backward()) == []
    assert all(parameter.grad is not None for parameter in layer.parameters())
    lt.cache_clear()
    assert lt.cache_info().currsize == lt.cache_info().misses == 0


def test_capacity_is_checked_and_kept():
    lt.set_cache_capacity(7)
    with pytest.raises(ValueError, match="0 or more, but got -1"):
        lt.set_cache_capacity(-1)
    assert lt.cache_info() == lt.CacheInfo(hits=0, misses=0, maxsize=7, currsize=0)


def test_plan_is_refused():
    matrix = torch.empty(16, 16, device="meta")
    assert not lt.supported(matrix, matrix)
    with pytest.raises(lt.UnsupportedError, match="built for a PyTorch without CUDA"):
        lt.Plan(matrix, matrix)


def test_plan_file_of_a_gpu_is_skipped(tmp_path):
    path = tmp_path / "plans.json"
    assert lt.save_plans(path) == lt.load_plans(path) == 0
    step = dict.fromkeys(("step", "m", "k", "n", "dtype", "activation", "variant"), 1)
    document = json.loads(path.read_text()) | {"steps": [{"step": step, "route": "fused"}]}
    path.write_text(json.dumps(document))
    with pytest.raises(ValueError, match="no CUDA, so it cannot use 1 tuned choices"):
        lt.load_plans(path)
    path.write_text(json.dumps(document | {"gpu": "NVIDIA H100", "cublaslt_version": 130100}))
    with pytest.warns(UserWarning, match="tuned on 'NVIDIA H100'"):
        assert lt.load_plans(path) == 0
