"""Finds the files of a safetensors checkpoint, and reads their tensors one at a time."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


class StoredTensor(NamedTuple):
    """A tensor as its file's header describes it. `dtype` is safetensors' name, such as `BF16`."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    file: Any

    def read(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        # Always a copy: safetensors' own tensor is unaligned, and changes if the file does.
        tensor: Tensor = self.file.get_tensor(self.name)
        return tensor.to(device, dtype, copy=True)


def read_json(path: Path) -> dict[str, Any]:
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


def _files(path: Path) -> dict[Path, list[str]]:
    """Each file, with the tensors that an index promises to be in it."""
    if not path.is_dir():
        return {path: []}
    if (path / _INDEX).exists():
        return _indexed_files(path / _INDEX)
    found = sorted(path.glob(_SINGLE)) or sorted(path.glob("*.safetensors"))
    if not found:
        raise FileNotFoundError(f"{path} holds no .safetensors file")
    return {file: [] for file in found}


def _open(path: Path) -> Any:
    try:
        import safetensors
    except ImportError as error:
        raise ImportError("reading a checkpoint needs: pip install safetensors") from error
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist")
    try:
        return safetensors.safe_open(path, framework="pt")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file: {error}") from error


@contextmanager
def open_checkpoint(path: Path) -> Iterator[dict[str, StoredTensor]]:
    """The tensors of a file or a folder by name. Only the headers are read here."""
    tensors: dict[str, StoredTensor] = {}
    with ExitStack() as stack:
        for file_path, promised in _files(path).items():
            file = stack.enter_context(_open(file_path))
            names = file.keys()
            if absent := set(promised).difference(names):
                raise ValueError(f"{file_path} lacks {min(absent)}, which {_INDEX} puts there")
            for name in names:
                if name in tensors:
                    raise ValueError(f"{name} is in both {tensors[name].path} and {file_path}")
                header = file.get_slice(name)
                shape = tuple(header.get_shape())
                tensors[name] = StoredTensor(name, header.get_dtype(), shape, file_path, file)
        yield tensors
