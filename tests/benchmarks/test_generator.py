"""The benchmark's models go through the compiled path of transformers' `generate`."""

import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks.generator import Generator
from benchmarks.models import MODELS
from benchmarks.suites import serving
from tests.benchmarks.stand_ins import stand_in_for_cuda

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 97, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture
def make(monkeypatch, tmp_path):
    stand_in_for_cuda(monkeypatch)
    torch.compiler.reset()
    counters.clear()

    def build(variant):
        module = serving._build(MODELS["llama"], SIZES, variant)
        config = transformers.CompileConfig(backend="aot_eager", mode=None)
        config._compile_all_devices = True  # or it compiles only on a GPU
        module.generation_config.compile_config = config
        return module

    cpu, lock = torch.device("cpu"), tmp_path / "lock"
    yield lambda variant: Generator(lambda: build(variant), (2, 3), 6, cpu, lock)
    torch.compiler.reset()


def weights(generator):
    return {layer.mlp.up_proj.weight.data_ptr() for layer in generator.module.model.layers}


@pytest.mark.parametrize("variant", serving.VARIANTS)
def test_one_graph_serves_the_warm_up_and_the_filled_model(make, variant):
    generator = make(variant)
    assert len(weights(generator)) == 1
    generator.fill()
    assert len(weights(generator)) == 2
    assert generator.time_calls(2) > 0
    cells = generator.examine()
    assert (cells["graphs"], cells["graph breaks"]) == (1, 0)


def test_the_profile_is_that_of_one_token(make):
    counts = {total.name: total.launches for total in make(serving.STOCK).kernels()}
    assert counts["aten::embedding"] == 1
