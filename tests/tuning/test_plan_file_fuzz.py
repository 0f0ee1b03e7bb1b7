"""Any plan file is loaded whole, skipped or refused, and what it names runs only if it is right."""

import copy
import json
import subprocess
import time
import warnings
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import torch_ltmatmul as lt
from tests.support import mutated_algorithms
from tests.support.oracle import run_python
from torch_ltmatmul import plan_file
from torch_ltmatmul._library import ops

# As release 0.1.0 writes it. Later releases must read it.
VERSION_1 = Path(__file__).with_name("plans_version_1.json")
DOCUMENT = json.loads(VERSION_1.read_text())

fuzz = settings(
    max_examples=400,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

INTEGERS = st.integers(-2, 70) | st.integers() | st.sampled_from([2**31, 2**63, -(2**63), 10**999])
TEXTS = st.text(st.characters(exclude_categories=())) | st.sampled_from(
    [*plan_file.ROUTES, "x" * 999]
)
JSON = st.recursive(
    INTEGERS | TEXTS | st.floats() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=4,
)
TOKENS = st.sampled_from(
    [b"{", b"}", b"[", b"]", b",", b":", b'"', b"-", b"e9", b"\\u", b"\0", b"7"]
)


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A file's place on a machine with the GPU that the literal file names."""
    stamp = plan_file._Stamp(*(DOCUMENT[name] for name in plan_file._Stamp._fields))
    monkeypatch.setattr(plan_file, "_stamps", lambda: {0: stamp})
    lt.cache_clear()
    yield tmp_path / "plans.json"
    lt.cache_clear()


def test_a_file_of_version_1_is_read_and_written_as_it_was(path):
    assert lt.load_plans(VERSION_1) == lt.save_plans(path) == 3
    assert path.read_text() == VERSION_1.read_text()


def entries_of(document):
    entries = document["problems"] + document["steps"]
    return {json.dumps(entry, sort_keys=True) for entry in entries}


def check_loading(path, data):
    lt.cache_clear()
    ops._load_tuned([], [], [[0, 977, 1, 1, 1, 1, 1, 1]], ["unfused"])
    before = ops._tuned_choices()
    path.write_bytes(data)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            count, reasons = lt.load_plans(path), [warning.message for warning in caught]
        except ValueError as error:
            count, reasons = 0, [error]
    if reasons:
        assert (count, ops._tuned_choices()) == (0, before)
        (message,) = map(str, reasons)
        assert str(path) in message
        assert len(message.encode()) < 1500
        return
    expected = entries_of(json.loads(data))
    assert count == len(expected) == lt.save_plans(path) - 1
    assert expected < entries_of(json.loads(path.read_text()))


@st.composite
def edited_documents(draw):
    document = copy.deepcopy(DOCUMENT)
    for _ in range(draw(st.integers(1, 3))):
        parent, key = document, draw(st.sampled_from([*document, *["problems", "steps"] * 4]))
        while isinstance(
            child := parent.get(key) if parent is document else parent[key], dict | list
        ):
            if not child or draw(st.integers(0, 5)) == 5:
                break
            parent = child
            key = draw(
                st.sampled_from(list(child) if isinstance(child, dict) else range(len(child)))
            )
        edit = draw(st.sampled_from(["number", "replace", "delete", "repeat"]))
        if edit == "delete" and child is not None:
            del parent[key]
        elif edit == "repeat" and isinstance(parent, list):
            parent.append(copy.deepcopy(child))
        else:
            parent[draw(TEXTS) if edit == "repeat" else key] = draw(
                INTEGERS if edit == "number" else JSON
            )
    return document


@fuzz
@given(edited_documents(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"]))
def test_edited_fields(path, document, encoding):
    check_loading(path, json.dumps(document).encode(encoding))


@fuzz
@given(st.data())
def test_edited_bytes(path, data):
    content = bytearray(VERSION_1.read_bytes())
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.sampled_from(range(len(content))))
        length = data.draw(st.sampled_from([0, 1, 1, 2, 40]))
        content[start : start + length] = data.draw(TOKENS | st.binary(max_size=4))
    check_loading(path, bytes(content))


@pytest.mark.parametrize("field", ["version", "gpu", "compute_capability", "cublaslt_version"])
def test_a_warning_stays_short_and_printable(path, field):
    value = "\ud800" + "x" * 9999 if isinstance(DOCUMENT[field], str) else 10**4000
    check_loading(path, json.dumps(DOCUMENT | {field: value}).encode())


@pytest.mark.parametrize("entry", [b"{},", b"[],"], ids=["objects", "lists"])
def test_millions_of_empty_entries_are_refused_before_they_are_parsed(path, entry):
    path.write_bytes(b'{"problems": [' + entry * (plan_file.MAX_BYTES // 3 - 9) + b"0]}")
    start = time.process_time()
    with pytest.raises(ValueError, match=f"limit of {plan_file.MAX_ENTRIES} entries"):
        lt.load_plans(path)
    assert time.process_time() - start < 1
    path.unlink()


def test_the_most_entries_that_are_allowed_load(path):
    entry = DOCUMENT["problems"][0]
    problems = [
        entry | {"problem": entry["problem"] | {"n": n}} for n in range(plan_file.MAX_ENTRIES)
    ]
    path.write_text(json.dumps(DOCUMENT | {"problems": problems, "steps": []}))
    assert lt.load_plans(path) == plan_file.MAX_ENTRIES
    path.unlink()


def test_an_edited_algorithm_is_refused_or_exact(device, tmp_path, request):
    """In a process of its own, because a wrong kernel can spoil the CUDA context."""
    try:
        process = run_python(
            "-m", mutated_algorithms.__name__, device, tmp_path / "p.json", timeout=90
        )
    except subprocess.TimeoutExpired as error:
        pytest.fail(f"it hung after {(error.stdout or b'')[-300:]}")
    assert process.returncode == 0, process.stdout[-300:] + process.stderr
    outcomes = Counter(json.loads(process.stdout.splitlines()[-1]))
    ran, refused = outcomes.pop("ran", 0), outcomes.pop("refused", 0)
    assert not outcomes, "\n".join(outcomes)
    assert refused > 0
    if device == "cuda":
        assert ran > 0
        summary = f"of edited algorithms, {ran} gave exact values and {refused} were refused"
        request.node.user_properties.append(("summary", summary))
