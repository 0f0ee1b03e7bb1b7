"""The JSON file that carries tuned choices to another process. docs/tuning.md has the format."""

import json
import os
import reprlib
import uuid
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from ._library import cublaslt_version, ops
from .routes import ROUTES

FORMAT = "torch_ltmatmul.plans"
VERSION = 1
MAX_BYTES = 32 << 20
MAX_ENTRIES = 16_000  # as many as fit in MAX_BYTES after an editor has indented every field
# Each entry is three objects. Parsing millions of empty ones would take seconds and a gigabyte.
_MAX_BRACKETS = 16 * MAX_ENTRIES

_Row = tuple[int, ...]
_Choice = TypeVar("_Choice")

# Field 0 of problems and steps is the CUDA index, which means nothing in another process.
_fields = ops._tuned_fields()
_PROBLEM_FIELDS, _ALGORITHM_FIELDS, _STEP_FIELDS = (_fields[0][1:], _fields[1], _fields[2][1:])


class _Stamp(NamedTuple):
    """What choices are valid for."""

    gpu: str
    compute_capability: str
    cublaslt_version: int

    def __str__(self) -> str:
        version = reprlib.repr(self.cublaslt_version)  # a file may hold any length of these
        return f"{self.gpu[:100]!r} ({self.compute_capability[:20]!r}) with cuBLASLt {version}"


class _Contents(NamedTuple):
    stamp: _Stamp
    algorithms: dict[_Row, _Row]
    routes: dict[_Row, str]


class _OtherFormatVersion(Exception):
    """The file is ours, but another release wrote it."""


def _stamps() -> dict[int, _Stamp]:
    """The stamp of each device, the current one first. Without a GPU, one that says so."""
    if not torch.cuda.is_available():
        return {0: _Stamp("no GPU", "0.0", cublaslt_version())}
    stamps = {}
    for device in (torch.cuda.current_device(), *range(torch.cuda.device_count())):
        major, minor = torch.cuda.get_device_capability(device)
        name = torch.cuda.get_device_name(device)
        stamps[device] = _Stamp(name, f"{major}.{minor}", cublaslt_version())
    return stamps


def _devices_with(stamp: _Stamp) -> list[int]:
    return [device for device, own in _stamps().items() if own == stamp]


def _check_count(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise ValueError(f"{entries} entries are over a plan file's limit of {MAX_ENTRIES}")


def _merged(
    devices: list[int], keys: list[list[int]], choices: Sequence[_Choice]
) -> list[tuple[_Row, _Choice]]:
    """The choices made on `devices`, sorted. Where they differ, the first device's stands."""
    merged: dict[_Row, _Choice] = {}
    for device in devices:
        for key, choice in zip(keys, choices, strict=True):
            if key[0] == device:
                merged.setdefault(tuple(key[1:]), choice)
    return sorted(merged.items())


def _named(fields: Iterable[str], row: Iterable[int]) -> dict[str, int]:
    return dict(zip(fields, row, strict=True))


def _render(document: dict[str, Any]) -> str:
    """JSON with one entry a line, so that two files compare well."""
    members = []
    for key, value in document.items():
        text = json.dumps(value)
        if isinstance(value, list) and value:
            text = "[\n" + ",\n".join(f"    {json.dumps(entry)}" for entry in value) + "\n  ]"
        members.append(f'  "{key}": {text}')
    return "{\n" + ",\n".join(members) + "\n}\n"


def _replace(path: Path, text: str) -> None:
    """A reader sees the old file or the new one, whatever happens to this process."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with temporary.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def save_plans(path: str | os.PathLike[str]) -> int:
    """Writes the choices tuned or loaded so far, and returns their count.

    The file holds the choices of all GPUs of the current device's model.

    Args:
        path: the JSON file, which is replaced atomically.

    Example:
        >>> with lt.autotune(progress=False):
        ...     edges = lt.warmup(lt.Linear(16, 32), max_tokens=8)
        >>> count = lt.save_plans("plans.json")
    """
    stamp = next(iter(_stamps().values()))
    devices = _devices_with(stamp)
    problem_rows, algorithms, step_rows, routes = ops._tuned_choices()
    problems = [
        {"problem": _named(_PROBLEM_FIELDS, key), "algorithm": _named(_ALGORITHM_FIELDS, choice)}
        for key, choice in _merged(devices, problem_rows, algorithms)
    ]
    steps = [
        {"step": _named(_STEP_FIELDS, key), "route": choice}
        for key, choice in _merged(devices, step_rows, routes)
    ]
    _check_count(len(problems) + len(steps))
    header = {"format": FORMAT, "version": VERSION, **stamp._asdict()}
    _replace(Path(path).resolve(), _render(header | {"problems": problems, "steps": steps}))
    return len(problems) + len(steps)


def _require(value: Any, kind: type, where: str) -> None:
    if type(value) is not kind:  # not isinstance: true must not pass for 1
        name = {dict: "an object", list: "a list", int: "an integer", str: "a string"}[kind]
        raise ValueError(f"{where} must be {name}, but is {reprlib.repr(value)}")


def _members(value: Any, names: Sequence[str], where: str) -> list[Any]:
    """The members of an object that must have exactly these names, in their order."""
    _require(value, dict, where)
    if missing := [name for name in names if name not in value]:
        raise ValueError(f"{where} lacks {', '.join(missing)}")
    if unknown := [name for name in value if name not in names]:
        raise ValueError(f"{where} has the unknown field {reprlib.repr(unknown[0])}")
    return [value[name] for name in names]


def _row(value: Any, names: Sequence[str], where: str) -> _Row:
    row = _members(value, names, where)
    for name, number in zip(names, row, strict=True):
        _require(number, int, f"{where}.{name}")
        if not -(2**63) <= number < 2**63:
            raise ValueError(f"{where}.{name} must fit 64 bits, but is {reprlib.repr(number)}")
    return tuple(row)


def _add(table: dict[_Row, _Choice], key: _Row, choice: _Choice, where: str) -> None:
    if table.setdefault(key, choice) != choice:
        raise ValueError(f"{where} contradicts an earlier entry")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"an object has the field {reprlib.repr(name)} twice")
    return members


def _read(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is over a plan file's limit of {MAX_BYTES} bytes")
    if (brackets := data.count(b"{") + data.count(b"[")) > _MAX_BRACKETS:
        raise ValueError(
            f"its {brackets} objects and lists are far over the limit of {MAX_ENTRIES} entries"
        )
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with or without a byte order mark.
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None


def _parse(document: Any) -> _Contents:
    _require(document, dict, "the file")
    if (found := document.get("format")) != FORMAT:
        raise ValueError(f"format must be {FORMAT!r}, but is {reprlib.repr(found)}")
    _require(version := document.get("version"), int, "version")
    if version != VERSION:
        found = reprlib.repr(version)
        raise _OtherFormatVersion(f"it has format version {found}, and we read {VERSION}")

    names = ("format", "version", *_Stamp._fields, "problems", "steps")
    _, _, *stamp, problems, steps = _members(document, names, "the file")
    for value, (name, kind) in zip(stamp, _Stamp.__annotations__.items(), strict=True):
        _require(value, kind, name)
    _require(problems, list, "problems")
    _require(steps, list, "steps")
    _check_count(len(problems) + len(steps))

    contents = _Contents(_Stamp(*stamp), {}, {})
    for i, entry in enumerate(problems):
        where = f"problems[{i}]"
        problem, algorithm = _members(entry, ("problem", "algorithm"), where)
        key = _row(problem, _PROBLEM_FIELDS, f"{where}.problem")
        choice = _row(algorithm, _ALGORITHM_FIELDS, f"{where}.algorithm")
        _add(contents.algorithms, key, choice, where)
    for i, entry in enumerate(steps):
        where = f"steps[{i}]"
        step, route = _members(entry, ("step", "route"), where)
        if route not in ROUTES:
            raise ValueError(
                f"{where}.route must be one of {', '.join(ROUTES)}, but is {reprlib.repr(route)}"
            )
        _add(contents.routes, _row(step, _STEP_FIELDS, f"{where}.step"), route, where)
    return contents


def _install(contents: _Contents, devices: list[int]) -> None:
    ops._load_tuned(
        [[device, *key] for device in devices for key in contents.algorithms],
        [list(choice) for choice in contents.algorithms.values()] * len(devices),
        [[device, *key] for device in devices for key in contents.routes],
        list(contents.routes.values()) * len(devices),
    )


def load_plans(path: str | os.PathLike[str]) -> int:
    """Adds a file's choices for every GPU of the model it names, and returns their count.

    A file for another GPU, cuBLASLt version or format version is skipped with a warning. Each
    algorithm is checked and filtered when its problem first runs, and is ignored if it fails.

    Args:
        path: a file that `save_plans` wrote.

    Raises:
        ValueError: if the file is broken or oversized. Nothing has changed then.
        OSError: if it cannot be read.

    Example:
        >>> lt.save_plans("plans.json") == lt.load_plans("plans.json")
        True
    """
    try:
        contents = _parse(_read(Path(path)))
    except ValueError as error:
        raise ValueError(f"cannot load plans from {path}: {error}") from None
    except _OtherFormatVersion as reason:
        warnings.warn(f"skipped the plans in {path}: {reason}", stacklevel=2)
        return 0
    if not (devices := _devices_with(contents.stamp)):
        here = " and ".join(sorted(set(map(str, _stamps().values()))))
        reason_text = f"they were tuned on {contents.stamp}, and this is {here}"
        warnings.warn(f"skipped the plans in {path}: {reason_text}", stacklevel=2)
        return 0
    try:
        _install(contents, devices)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"cannot load plans from {path}: {error}") from None
    return len(contents.algorithms) + len(contents.routes)
