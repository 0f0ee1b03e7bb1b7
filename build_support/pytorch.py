"""Finds the PyTorch to build against."""

import importlib.util
import os
import runpy
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from . import BuildError, major_minor

OLDEST_TORCH = (2, 10)
OLDEST_CUDA = (12, 8)
TORCH_DIR = "TORCH_LTMATMUL_TORCH_DIR"

_PRINT_ORIGIN = "import importlib.util as u; s = u.find_spec('torch'); print(s and s.origin or '')"


@dataclass(frozen=True)
class PyTorch:
    home: Path
    version: str
    cuda: str | None

    def include_folders(self) -> list[Path]:
        # Conda keeps the headers in the environment's own folder, above lib/python/site-packages.
        for prefix in (self.home, *self.home.parents[3:4]):
            if (prefix / "include/torch/library.h").is_file():
                return [prefix / "include", prefix / "include/torch/csrc/api/include"]
        raise BuildError(f"The PyTorch in {self.home} has no C++ headers.")

    def objection(self) -> str | None:
        if major_minor(self.version) < OLDEST_TORCH:
            return f"torch_ltmatmul needs PyTorch 2.10 or newer, but {self.home} is {self.version}."
        if self.cuda and major_minor(self.cuda) < OLDEST_CUDA:
            return (
                "torch_ltmatmul needs a PyTorch built for CUDA 12.8 or newer, or for no CUDA, but "
                f"{self.home} is {self.version}, built for CUDA {self.cuda}."
            )
        return None


def _read(home: Path) -> PyTorch:
    if not (home / "version.py").is_file():
        raise BuildError(f"{home} is not PyTorch's folder: it has no version.py.")
    build = runpy.run_path(str(home / "version.py"))
    return PyTorch(home, build["__version__"], build["cuda"])


def importable_torch() -> PyTorch | None:
    spec = importlib.util.find_spec("torch")
    return _read(Path(spec.origin).parent) if spec and spec.origin else None


def _torch_outside_isolation() -> PyTorch | None:
    """pip runs the user's own interpreter, and hides its packages through environment variables.

    -E ignores those as -I would, and still sees what was installed with --user.
    """
    command = [sys.executable, "-E", "-c", _PRINT_ORIGIN]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    origin = printed.splitlines()[-1]  # a start-up hook may have printed too
    return _read(Path(origin).parent) if origin else None


def find_torch() -> PyTorch | None:
    """None where the user has none, or where the installer builds in an environment of its own."""
    if named := os.environ.get(TORCH_DIR):
        if not Path(named).is_absolute():  # installers build in another folder
            raise BuildError(f"{TORCH_DIR} must be an absolute path, but is {named}.")
        return _read(Path(named))
    return importable_torch() or _torch_outside_isolation()


def checked(torch: PyTorch | None) -> PyTorch:
    if torch is None:
        raise BuildError(
            f"torch_ltmatmul builds against PyTorch, which {sys.executable} does not have. "
            "Install it first, or leave build isolation on."
        )
    if objection := torch.objection():
        raise BuildError(objection)
    return torch
