"""`torch.compile`'s caches on disk serve only what this build made with the same options."""

import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import torch_ltmatmul as lt
from tests.support.oracle import output_and_gradients, randn, run_python
from torch_ltmatmul.compilation._caches import fingerprint

SHAPES = (5, 16), (24, 16), (16, 24)
COUNT_HITS = """
import sys, torch
sys.path.insert(0, sys.argv[1])
torch.compiler.config.cache_key_tag = "the user's"
import torch_ltmatmul as lt
from torch._dynamo.utils import counters

assert torch.compiler.config.cache_key_tag.startswith("the user's")
model = lt.convert(torch.nn.Sequential(torch.nn.Linear(16, 24, bias=False)))
torch.compile(model, fullgraph=True)(torch.randn(5, 16)).backward(torch.randn(5, 24))
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.fixture
def installed(tmp_path):
    return shutil.copytree(Path(lt.__file__).parent, tmp_path / "torch_ltmatmul")


def change(path):
    with path.open("ab") as file:
        file.write(b"\n")


def test_a_converted_model_is_compiled_again_after_an_upgrade(installed):
    def hits():
        process = run_python("-c", COUNT_HITS, installed.parent)
        assert process.returncode == 0, process.stderr
        return int(process.stdout)

    assert [hits(), hits()] == [0, 1]
    change(installed / "_C.so")
    assert hits() == 0


def test_the_fingerprint_follows_the_code_and_not_its_place(installed):
    before = fingerprint(installed)
    assert before in torch.compiler.config.cache_key_tag
    change(installed / "compilation/_rewrite.py")
    assert fingerprint(installed) != before


def test_the_pass_names_the_build_whatever_becomes_of_the_tag(installed):
    rewrite = lt.compile_options()["pre_grad_custom_pass"]
    assert rewrite.uuid() == fingerprint(installed)
    assert rewrite.uuid().encode() in pickle.dumps(rewrite)


def test_inductors_caches_keep_rewritten_and_stock_graphs_apart():
    def fn(x, up, down):  # nothing here makes Inductor build a kernel
        return F.linear(F.linear(x, up), down)

    x, up, down = (randn(*shape, dtype=torch.float32, device="cpu") for shape in SHAPES)
    grad = torch.randn_like(x)
    expected = output_and_gradients(fn, (x, up, down), grad)
    counters.clear()
    for options in (None, lt.compile_options(), None, lt.compile_options()):
        torch.compiler.reset()
        compiled = torch.compile(fn, options=options, fullgraph=True)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            actual = output_and_gradients(compiled, (x, up, down), grad)
        torch.testing.assert_close(actual, expected)
        names = {event.name for event in profile.events()}
        ours = {"torch_ltmatmul::lt_linear", "torch_ltmatmul::_linear_backward"}
        assert names & ours == (ours if options else set())
    assert counters["aot_autograd"]["autograd_cache_hit"] == 2
    torch.compiler.reset()
