"""What the build and the built package require, which depends on the user's PyTorch."""

import os
import re
import sys
from pathlib import Path

from . import major_minor
from .pytorch import OLDEST_TORCH, PyTorch, checked
from .toolkit import system_toolkit, wheel_requirement

TORCH_TO_FETCH = "torch>=2.11"  # PyPI's older ones are for a CUDA whose compiler it lacks
# NVIDIA's containers have versions such as 2.10.0a0, which come before 2.10.
ANY_TORCH = "torch>={}.{}.0.dev0".format(*OLDEST_TORCH)
RUNTIME = ["tqdm"]


def to_build(torch: PyTorch | None) -> list[str]:
    """Beyond the fixed list in pyproject.toml."""
    if torch is not None and checked(torch).cuda is None:
        return []
    compiler = [] if system_toolkit(torch) else [wheel_requirement(torch)]
    return compiler if torch else [TORCH_TO_FETCH, *compiler]


def _pin_could_replace_the_users_torch() -> bool:
    """So it is where the build saw another PyTorch, and where the wheel is cached for reuse."""
    hidden = "build-env-" in Path(sys.prefix).name  # `python -m build` and PDM
    by_uv = "UV" in os.environ  # it hides the user's PyTorch, and caches every wheel
    # pip caches the wheels of archives and commits, which it unpacks into such a folder.
    unpacked = any(re.fullmatch(r"pip-[a-z-]+-\w{8}", part) for part in Path.cwd().parts)
    return hidden or by_uv or unpacked


def to_run(torch: PyTorch | None) -> list[str]:
    """Pins PyTorch's minor version where that is safe. Elsewhere the import's check must do."""
    if torch is None or _pin_could_replace_the_users_torch():
        return [ANY_TORCH, *RUNTIME]
    return ["torch=={}.{}.*".format(*major_minor(torch.version)), *RUNTIME]
