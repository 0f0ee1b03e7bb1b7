"""Finds the files of a safetensors checkpoint, and reads their tensors one at a time."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_JSON_BYTES = 64 << 20  # an index of 200,000 tensors takes a third of it

_LFS_POINTER = b"version https://git-lfs"


class StoredTensor(NamedTuple):
    """A tensor as its file's header describes it. `dtype` is safetensors' name, such as `BF16`.

    One that a model makes from other tensors has those as its `parts`, and `join` makes it.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    join: Callable[..., Tensor]
    parts: tuple["StoredTensor", ...] = ()

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("F8_")

    def mapped(self) -> Tensor:
        """It may be unaligned, and may change if the file does."""
        return self.join(*(part.mapped() for part in self.parts))

    def read(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.mapped().to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def _check_file(path: Path) -> None:
    if not path.is_file():
        link = f": it is a link to {os.readlink(path)}" if path.is_symlink() else ""
        raise FileNotFoundError(f"{path} does not exist{link}")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer, and not the file: run git lfs pull")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, or an empty one where there is no such file, nor a link to one."""
    if not os.path.lexists(path):
        return {}
    _check_file(path)
    if (size := path.stat().st_size) > MAX_JSON_BYTES:
        raise ValueError(f"{path} has {size} bytes, over the limit of {MAX_JSON_BYTES}")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, but holds a {type(value).__name__}")
    return value


def _indexed_files(index: Path) -> dict[Path, list[str]]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no weight_map")
    files: dict[Path, list[str]] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise ValueError(f"{index} must name a file in its folder for {name}, not {shard!r}")
        files.setdefault(index.parent / shard, []).append(name)
    return files


def find_files(path: Path) -> dict[Path, list[str]]:
    """Each file, with the tensors that an index promises to be in it.

    As in transformers, a single file wins over an index, which an earlier save may have left.
    """
    if not path.is_dir():
        return {path: []}
    if os.path.lexists(path / SINGLE):
        return {path / SINGLE: []}
    if os.path.lexists(path / INDEX):
        return _indexed_files(path / INDEX)
    # macOS keeps a file's attributes in a hidden twin, ._name.
    return {file: [] for file in sorted(path.glob("[!.]*.safetensors"))}


def check_folder(folder: Path) -> None:
    """Raises for the broken files that transformers would be slow or obscure about."""
    for name in ("config.json", "generation_config.json"):
        read_json(folder / name)
    for file in find_files(folder):
        _check_file(file)


def safetensors_library() -> Any:
    try:
        import safetensors
        import safetensors.torch
    except ImportError as error:
        raise ImportError("a checkpoint needs: pip install safetensors") from error
    return safetensors


def _open(path: Path) -> Any:
    safetensors = safetensors_library()
    _check_file(path)
    try:
        return safetensors.safe_open(path, framework="pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error


@contextmanager
def open_files(files: dict[Path, list[str]]) -> Iterator[dict[str, StoredTensor]]:
    """The tensors of what `find_files` gives, by name. Only the headers are read here."""
    tensors: dict[str, StoredTensor] = {}
    homes: dict[str, Path] = {}
    with ExitStack() as stack:
        for path, promised in files.items():
            file = stack.enter_context(_open(path))
            names = file.keys()
            if absent := set(promised).difference(names):
                raise ValueError(f"{path} lacks {min(absent)}, which {INDEX} puts there")
            for name in names:
                if homes.setdefault(name, path) != path:
                    raise ValueError(f"{name} is in both {homes[name]} and {path}")
                header, read = file.get_slice(name), partial(file.get_tensor, name)
                shape = tuple(header.get_shape())
                tensors[name] = StoredTensor(name, header.get_dtype(), shape, read)
        yield tensors
