"""The plan file: its format, its stamp, and files that are edited, broken or oversized."""

import json
import os
import re

import pytest
import torch

import torch_ltmatmul as lt
from torch_ltmatmul import plan_file
from torch_ltmatmul._library import ops

# Spelled out, because changing them needs a new version of the format.
OPERAND_FIELDS = ("type", "ld", "batch_stride", "alignment")
OPERANDS = {
    "a": (14, 64, 0, 256),
    "b": (14, 64, 0, 256),
    "c": (-1, 0, 0, 0),
    "d": (14, 256, 0, 256),
    "bias": (-1, 0, 0, 0),
    "aux": (-1, 0, 0, 0),
}
PROBLEM = (
    {"m": 256, "n": 128, "k": 64, "batch": 1, "op_a": 1, "op_b": 0}
    | {
        f"{operand}_{field}": value
        for operand, values in OPERANDS.items()
        for field, value in zip(OPERAND_FIELDS, values, strict=True)
    }
    | {"epilogue": 1, "compute": 68, "scalar_type": 0, "device_scalars": 0, "reduction_mask": 7}
    | {"workspace_limit": 1 << 25, "tokens": 1, "batch_invariant": 0, "measured_gpu": 1}
    | {"multiprocessors": 132, "a_scale": 0, "b_scale": 0, "d_scale": 0, "d_out_scale": 0}
    | {"fast_accum": 0, "amax": 0}
)
ALGORITHM = {"id": 66, "tile": 20, "splits": 1, "reduction": 0, "swizzle": 0, "custom": 1}
ALGORITHM |= {"stages": 35, "inner_shape": 0, "cluster": 3}
STEP = {"step": 2, "m": 128, "k": 64, "n": 256, "dtype": 15, "activation": 3, "variant": 0}


@pytest.fixture(autouse=True)
def untuned():
    lt.cache_clear()
    yield
    lt.cache_clear()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plans.json"


def saved(path):
    lt.save_plans(path)
    return json.loads(path.read_text())


def load(path, document):
    path.write_text(json.dumps(document))
    return lt.load_plans(path)


@pytest.fixture
def document(path):
    """A file for this machine, with two problems and a step."""
    problems = [{"problem": PROBLEM | {"n": n}, "algorithm": dict(ALGORITHM)} for n in (128, 512)]
    return saved(path) | {"problems": problems, "steps": [{"step": dict(STEP), "route": "dgelu"}]}


def test_an_empty_file_has_the_stamp(path):
    gpu, capability = "no GPU", (0, 0)
    if torch.cuda.is_available():
        gpu, capability = (torch.cuda.get_device_name(), torch.cuda.get_device_capability())
    assert saved(path) == {
        "format": "torch_ltmatmul.plans",
        "version": 1,
        "gpu": gpu,
        "compute_capability": ".".join(map(str, capability)),
        "cublaslt_version": lt.cublaslt_version(),
        "problems": [],
        "steps": [],
    }
    assert lt.load_plans(str(path)) == 0


def test_round_trip(path, document):
    assert load(path, document) == lt.load_plans(path) == lt.save_plans(path) == 3
    assert saved(path) == document


def test_cache_clear_forgets_what_was_loaded(path, document):
    load(path, document)
    lt.cache_clear()
    assert lt.save_plans(path) == 0


def test_a_second_file_adds_and_overrides(path, document):
    load(path, document)
    steps = [{"step": STEP, "route": "unfused"}, {"step": STEP | {"m": 512}, "route": "dgelu"}]
    load(path, document | {"problems": [], "steps": steps})
    assert saved(path) == document | {"steps": steps}


def test_choices_follow_the_gpu_model_and_not_the_index(monkeypatch, path, document):
    ours = next(iter(plan_file._stamps().values()))
    other = ours._replace(gpu="Another GPU")
    monkeypatch.setattr(plan_file, "_stamps", lambda: {2: ours, 0: ours, 1: other})
    assert load(path, document) == 3
    assert load(path, document | {"gpu": other.gpu, "problems": []}) == 1
    problems, _, steps, _ = ops._tuned_choices()
    assert sorted(row[0] for row in problems) == [0, 0, 2, 2]
    assert sorted(row[0] for row in steps) == [0, 1, 2]
    assert saved(path) == document
    monkeypatch.setattr(plan_file, "_stamps", lambda: {1: other, 0: ours, 2: ours})
    assert saved(path) == document | {"gpu": other.gpu, "problems": []}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_saved_again_by_an_editor(path, document, encoding, newline):
    text = json.dumps(document, indent="\t", sort_keys=True) + "\n\n"
    path.write_text(text, encoding=encoding, newline=newline)
    assert lt.load_plans(path) == 3
    assert saved(path) == document


@pytest.mark.parametrize(
    "change",
    [
        {"gpu": "Another GPU"},
        {"compute_capability": "97.7"},
        {"cublaslt_version": 977},
        {"version": 977, "problems": "in some new form"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_file_for_something_else_is_skipped(path, document, change):
    with pytest.warns(UserWarning, match=str(next(iter(change.values())))) as caught:
        assert load(path, document | change) == 0
    assert [warning.filename for warning in caught] == [__file__]
    assert lt.save_plans(path) == 0


def assert_refused(path, data, cause):
    """Loading `data` raises an error with the file and the cause, and changes nothing."""
    before = ops._tuned_choices()
    path.write_bytes(data)
    with pytest.raises(ValueError, match=re.escape(cause)) as caught:
        lt.load_plans(path)
    assert str(path) in str(caught.value)
    assert len(str(caught.value)) < 500
    assert ops._tuned_choices() == before


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("torch_ltmatmul.plans", "other.plans", "other.plans"),
        ('"version": 1', '"version": "1"', "version must be an integer"),
        ('"gpu"', '"card"', "lacks gpu"),
        ('"steps": [', '"comment": 1, "steps": [', "comment"),
        ('"n": 512', '"n": "512"', "problems[1].problem.n"),
        ('"n": 512', '"n": 512.5', "512.5"),
        ('"n": 512', '"n": true', "True"),
        ('"n": 512', '"n": NaN', "nan"),
        ('"n": 512', f'"n": {2**63}', str(2**63)),
        ('"n": 512', '"n": 512, "n": 512', "'n' twice"),
        ('"n": 512', '"n": 512, "device": 0', "device"),
        ('"n": 512, ', "", "problems[1].problem lacks n"),
        ('"route": "dgelu"', '"route": "scenic"', "scenic"),
        ('"route": "dgelu"', '"route": ["dgelu"]', "steps[0].route"),
        ('"route": "dgelu"}', '"route": "dgelu"}, null', "steps[1]"),
        pytest.param('"n": 512', '"n": ' + "9" * 5000, "5000", id="endless_number"),
        pytest.param('"n": 512', f'"n": "{"x" * 5000}"', "xxx", id="endless_string"),
    ],
)
def test_a_broken_field(path, document, old, new, cause):
    load(path, document | {"problems": [], "steps": [{"step": STEP, "route": "unfused"}]})
    text = json.dumps(document)
    assert text.count(old) == 1
    assert_refused(path, text.replace(old, new).encode(), cause)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(b"", "JSON", id="empty"),
        pytest.param(b"\x89PNG\r\n\x1a\n", "JSON", id="binary"),
        pytest.param(b"[1, 2]", "[1, 2]", id="list"),
        pytest.param(b"{}", "format", id="another_file"),
        pytest.param(b"[" * 200_000, "nested", id="deep"),
    ],
)
def test_not_a_plan_file(path, data, cause):
    assert_refused(path, data, cause)


def test_a_file_cut_off_anywhere(path, document):
    data = json.dumps(document).encode()
    for length in range(1, len(data), 23):
        assert_refused(path, data[:length], "JSON")


def test_entries_that_contradict_each_other(path, document):
    document["steps"].append({"step": STEP, "route": "unfused"})
    assert_refused(path, json.dumps(document).encode(), "steps[1]")


def test_size_limit(path, document):
    data = json.dumps(document).encode().ljust(plan_file.MAX_BYTES)
    assert_refused(path, data + b" ", str(plan_file.MAX_BYTES))
    path.write_bytes(data)
    assert lt.load_plans(path) == 3
    path.unlink()


def test_entry_limit(monkeypatch, path, document):
    crowded = document | {"steps": [0] * plan_file.MAX_ENTRIES}
    assert_refused(path, json.dumps(crowded).encode(), str(plan_file.MAX_ENTRIES))
    load(path, document)
    monkeypatch.setattr(plan_file, "MAX_ENTRIES", 2)
    with pytest.raises(ValueError, match="3 entries"):
        lt.save_plans(path)
    assert json.loads(path.read_text()) == document


def test_missing_file_or_folder(tmp_path):
    for action in (lt.load_plans, lt.save_plans):
        with pytest.raises(FileNotFoundError, match="nowhere"):
            action(tmp_path / "nowhere" / "plans.json")


def test_a_failed_save_leaves_the_old_file(monkeypatch, path, document):
    def full_disk(_):
        raise OSError("no space left")

    load(path, document)
    lt.cache_clear()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space left"):
        lt.save_plans(path)
    assert list(path.parent.iterdir()) == [path]
    assert json.loads(path.read_text()) == document


def test_a_reader_keeps_the_file_that_it_opened(path, document):
    load(path, document)
    lt.cache_clear()
    with path.open() as reader:
        lt.save_plans(path)
        assert json.load(reader) == document


def test_saving_through_a_link_keeps_the_link(path, document):
    link = path.with_name("link.json")
    link.symlink_to(path)
    load(link, document)
    lt.cache_clear()
    assert saved(link) == json.loads(path.read_text()) != document
    assert link.is_symlink()
