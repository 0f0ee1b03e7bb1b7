"""Programs written against a release keep working, and the files that it wrote keep opening.

`record.py` wrote the folder `a8d70d0` with that commit's library. Those files never change.
"""

import copy
import json
import pickle
import pkgutil
from pathlib import Path

import pytest
import torch

import torch_ltmatmul as lt
from tests.compat import models, surface

RELEASED = Path(__file__).with_name("a8d70d0")


def stored(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "schema"), stored("schemas").items(), ids=stored("schemas"))
def test_an_op_takes_what_it_took(name, schema):
    current = getattr(torch.ops.torch_ltmatmul, name).default._schema
    assert current.is_backward_compatible_with(torch._C.parse_schema(schema))


@pytest.mark.parametrize(("path", "before"), stored("callables").items(), ids=stored("callables"))
def test_a_name_is_where_it_was_and_takes_what_it_took(path, before):
    value = pkgutil.resolve_name(path)
    if before is not None:
        now = surface.parameters(value)
        assert now[: len(before)] == before
        assert [each for each in now[len(before) :] if len(each) == 2] == [], "newly required"


@pytest.mark.parametrize(("kind", "names"), stored("options").items(), ids=stored("options"))
def test_an_option_keeps_its_names(kind, names):
    assert set(names) <= set(surface.options()[kind])


@pytest.mark.parametrize("file", sorted(RELEASED.glob("*.pickle")), ids=lambda file: file.stem)
def test_a_pickle_opens_and_runs_as_it_did(file):
    if "gpt2" in file.stem or "llama" in file.stem:
        pytest.importorskip("transformers")
    module, input, expected, fused = pickle.loads(file.read_bytes())
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(each(input), expected)
        assert [record.name for record in lt.report(each) if record.status == "fused"] == fused
    if file.stem == "quantized_tied":
        assert module[0].weight is module[1].weight
    if file.stem.startswith("converted"):
        assert {record.status for record in lt.report(lt.revert(module))} == {"skipped"}


@pytest.mark.parametrize("where", ["cpu", "meta"])
@pytest.mark.parametrize("scaling", models.SCALINGS)
def test_a_state_dict_loads_by_the_documented_recipe(scaling, where):
    pytest.importorskip("transformers")
    state, tokens, expected = torch.load(RELEASED / f"state_{scaling}.pt")
    model = models.llama()
    for part in (model.model.layers, model.lm_head):  # no file holds the rotary table
        part.to(where)
    lt.quantize_weights(model, scaling).load_state_dict(state, assign=where == "meta")
    assert isinstance(model.lm_head, lt.QuantizedLinear)
    assert_close(model(tokens).logits, expected)


def test_a_saved_folder_loads():
    transformers = pytest.importorskip("transformers")
    _, tokens, expected = torch.load(RELEASED / "state_row.pt")
    config = transformers.AutoConfig.from_pretrained(RELEASED / "saved_row")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    lt.load_fp8_checkpoint(model, RELEASED / "saved_row")
    assert_close(model.eval()(tokens).logits, expected)


def test_a_saved_folder_loads_through_transformers():
    transformers = pytest.importorskip("transformers")
    _, tokens, expected = torch.load(RELEASED / "state_row.pt")
    model = lt.from_pretrained(transformers.AutoModelForCausalLM, RELEASED / "saved_row")
    assert_close(model(tokens).logits, expected)


def test_a_module_from_torch_save_holds_its_weights():
    pytest.importorskip("transformers")
    block = torch.load(RELEASED / "saved_block.pt", weights_only=False)
    state, *_ = torch.load(RELEASED / "state_row.pt")
    for name, tensor in block.state_dict().items():
        assert torch.equal(tensor.float(), state[f"model.layers.0.mlp.{name}"].float())


@pytest.fixture
def empty_cache():
    lt.cache_clear()
    yield
    lt.cache_clear()


def test_a_plan_file_is_read_whole_and_written_as_it_was(empty_cache, monkeypatch, tmp_path):
    document = stored("plans")
    stamp = lt.plan_file._Stamp(*(document[name] for name in lt.plan_file._Stamp._fields))
    monkeypatch.setattr(lt.plan_file, "_stamps", lambda: {0: stamp})
    assert lt.load_plans(RELEASED / "plans.json") == len(document["problems"] + document["steps"])
    lt.save_plans(tmp_path / "plans.json")
    assert json.loads((tmp_path / "plans.json").read_text()) == document


@pytest.mark.gpu
def test_its_choices_are_the_ones_that_run(empty_cache):
    if lt.load_plans(RELEASED / "plans.json") == 0:
        pytest.skip("the file was tuned on another GPU or cuBLASLt")
    ran = [[*map(str, record)] for record in lt.explain(models.tuned_work)]
    assert sorted(ran) == sorted(stored("planned").values())
