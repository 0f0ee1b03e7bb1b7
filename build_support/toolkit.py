"""Finds nvcc and CUDA's headers and libraries: the system's toolkit, or else NVIDIA's wheels."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from . import BuildError, major_minor
from .pytorch import OLDEST_CUDA, PyTorch

USUAL_NVCC = "/usr/local/cuda/bin/nvcc"
MAJOR_ON_PYPI = 13  # of its newest PyTorch, and the first of which it has a whole nvcc

# Extras of NVIDIA's cuda-toolkit package, which pins versions that work together.
_COMPILER_EXTRAS = ("cccl", "crt", "cudart", "nvcc", "nvvm")
# PyTorch's own headers include those of all three.
_LIBRARY_EXTRAS = ("cublas", "cusolver", "cusparse")
_LIBRARY_HEADERS = ("cublasLt.h", "cusolverDn.h", "cusparse.h")


@dataclass(frozen=True)
class Toolkit:
    major: int
    homes: tuple[Path, ...]  # the first has bin/nvcc; all may have headers and libraries

    @property
    def nvcc(self) -> Path:
        return self.homes[0] / "bin" / "nvcc"


def _major(torch: PyTorch | None) -> int:
    """Without a PyTorch yet, that of the one which PyPI is expected to give."""
    return major_minor(torch.cuda)[0] if torch and torch.cuda else MAJOR_ON_PYPI


def _missing_headers(*homes: Path) -> list[str]:
    return [
        header
        for header in _LIBRARY_HEADERS
        if not any((home / "include" / header).is_file() for home in homes)
    ]


def _objection(toolkit: Toolkit) -> str | None:
    if not toolkit.nvcc.is_file():
        return "has no bin/nvcc"
    banner = subprocess.run([toolkit.nvcc, "--version"], capture_output=True, text=True)
    release = re.search(r"release (\d+\.\d+)", banner.stdout)
    if release is None:
        return f"has an nvcc that names no release ({(banner.stdout + banner.stderr).strip()!r})"
    # The sonames carry the major version, and a second cuBLASLt in the process breaks PyTorch's.
    if major_minor(release[1])[0] != toolkit.major:
        return f"is CUDA {release[1]}, and PyTorch needs CUDA {toolkit.major}"
    if major_minor(release[1]) < OLDEST_CUDA:
        return f"is CUDA {release[1]}, and the oldest that serves is 12.8"
    if missing := _missing_headers(*toolkit.homes):
        return f"lacks {', '.join(missing)}"
    return None


def _wheels_in(packages: Path, major: int) -> Path:
    return packages / "nvidia" / f"cu{major}"


def _homes(prefix: Path) -> tuple[Path, ...]:
    """Conda keeps headers and libraries under targets/ alone. NVIDIA's installers link to them."""
    targets = sorted(prefix.glob("targets/*")) if _missing_headers(prefix) else []
    return (prefix, *targets)


def system_toolkit(torch: PyTorch | None) -> Toolkit | None:
    """One that does not fit is passed over, unless the user has named it."""
    if named := os.environ.get("CUDA_HOME"):
        toolkit = Toolkit(_major(torch), _homes(Path(named)))
        if objection := _objection(toolkit):
            raise BuildError(
                f"CUDA_HOME is {named}, which {objection}. "
                "Name another toolkit, or unset CUDA_HOME to let the build find or fetch one."
            )
        return toolkit
    for nvcc in filter(None, map(shutil.which, ("nvcc", USUAL_NVCC))):
        toolkit = Toolkit(_major(torch), _homes(Path(nvcc).resolve().parents[1]))
        if _objection(toolkit) is None:
            return toolkit
    return None


def wheel_toolkit(torch: PyTorch) -> Toolkit | None:
    """Under build isolation the compiler is in one folder, and PyTorch's libraries in another."""
    major = _major(torch)
    folders = dict.fromkeys([*(Path(path).absolute() for path in sys.path), torch.home.parent])
    homes = [home for folder in folders if (home := _wheels_in(folder, major)).is_dir()]
    homes.sort(key=lambda home: not (home / "bin" / "nvcc").is_file())
    toolkit = Toolkit(major, tuple(homes))
    return toolkit if homes and _objection(toolkit) is None else None


def can_be_had(torch: PyTorch) -> bool:
    return _major(torch) >= MAJOR_ON_PYPI or system_toolkit(torch) is not None


def wheel_requirement(torch: PyTorch | None) -> str:
    if torch is None:
        # The PyTorch that is fetched alongside pins the version, and brings the libraries.
        return f"cuda-toolkit[{','.join(_COMPILER_EXTRAS)}]"
    if _major(torch) < MAJOR_ON_PYPI:
        raise BuildError(
            f"PyTorch {torch.version} needs a toolkit of CUDA {torch.cuda}, and PyPI has no "
            "compiler for that. Install NVIDIA's toolkit, or conda-forge's with "
            f"`conda install -c conda-forge cuda-toolkit={torch.cuda}`, and set CUDA_HOME."
        )
    lacks_libraries = _missing_headers(_wheels_in(torch.home.parent, _major(torch)))
    extras = _COMPILER_EXTRAS + (_LIBRARY_EXTRAS if lacks_libraries else ())
    return f"cuda-toolkit[{','.join(extras)}]=={torch.cuda}.*"


def installed_toolkit(torch: PyTorch) -> Toolkit | None:
    return system_toolkit(torch) or wheel_toolkit(torch)


def find_toolkit(torch: PyTorch) -> Toolkit:
    if toolkit := installed_toolkit(torch):
        return toolkit
    raise BuildError(
        f"No CUDA {_major(torch)} toolkit was found for PyTorch {torch.version}. Leave build "
        "isolation on, or set CUDA_HOME, or install NVIDIA's compiler with: "
        f"pip install '{wheel_requirement(torch)}'"
    )
