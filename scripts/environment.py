"""Runs a command in an environment that has what the project needs, and sets one up if need be.

The interpreter that runs this script is never changed. If it has everything it is used as it is,
without the network. If it has a suitable PyTorch but lacks a tool, such as nvcc, a small
environment is laid over it. Otherwise .venv gets PyTorch from PyPI; TORCH names another
requirement for it.
"""

import argparse
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    from pip._vendor import tomli as tomllib

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from build_support import requirements, toolkit  # noqa: E402
from build_support.pytorch import importable_torch  # noqa: E402

DEFAULT_TORCH = "torch==2.11.0"


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def has_suitable_torch() -> bool:
    torch = importable_torch()
    return torch is not None and torch.objection() is None and toolkit.can_be_had(torch)


def is_met(requirement: str) -> bool:
    """Understands `name`, `name>=version` and `name==version`: pip may not be there to ask."""
    if requirement == "ninja" and shutil.which("ninja"):
        return True
    name, *bound = re.split(r"([>=]=)", requirement)
    try:
        installed = numbers(importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return False
    if not bound:
        return True
    wanted = numbers(bound[1])
    return installed >= wanted if bound[0] == ">=" else installed == wanted


def missing_requirements(extra: str | None) -> list[str]:
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = settings["build-system"]["requires"] + requirements.RUNTIME
    if extra:
        needed += settings["project"]["optional-dependencies"][extra]
    missing = {requirement for requirement in needed if not is_met(requirement)}
    torch = importable_torch()
    if torch and torch.cuda and not toolkit.installed_toolkit(torch):
        missing.add(toolkit.wheel_requirement(torch))
    return sorted(missing)


def run(*command: str | Path) -> None:
    line = " ".join(map(str, command))
    print(line, flush=True)
    if subprocess.run(command, check=False).returncode != 0:
        sys.exit(f"Set-up failed at: {line}")


def package_folders() -> list[Path]:
    return [Path(path) for path in sys.path if re.search(r"/python[^/]*/\w+-packages$", path)]


def create(folder: Path, *, inherit: bool) -> None:
    run(sys.executable, "-m", "venv", folder)
    if inherit:
        # --system-site-packages would skip this interpreter's packages if it is itself a venv.
        (packages,) = folder.glob("lib/python*/site-packages")
        lines = [f"import site; site.addsitedir({str(path)!r})\n" for path in package_folders()]
        (packages / "inherited.pth").write_text("".join(lines))


def own_environment(extra: str | None) -> Path | None:
    """The environment to move to, or None where the running interpreter is the one to use."""
    digest = hashlib.sha256(f"{sys.prefix} {sys.version}".encode()).hexdigest()[:8]
    overlay = ROOT / "build" / f"overlay-{digest}"
    if not has_suitable_torch():
        return ROOT / ".venv"
    return overlay if overlay.exists() or missing_requirements(extra) else None


def install_missing(extra: str | None) -> None:
    pip = (sys.executable, "-m", "pip", "install")
    if not has_suitable_torch():
        # Without NumPy, PyTorch warns at every import.
        run(*pip, os.environ.get("TORCH") or DEFAULT_TORCH, "numpy")
        importlib.invalidate_caches()
    if missing := missing_requirements(extra):
        # Left free, pip would replace PyTorch to suit the newest torchvision, which timm needs.
        run(*pip, *missing, f"torch=={importlib.metadata.version('torch')}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--extra", help="a group of optional dependencies in pyproject.toml")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="`python` is the environment's")
    arguments = parser.parse_args()

    if arguments.inside:
        install_missing(arguments.extra)
    elif folder := own_environment(arguments.extra):
        if not (folder / "bin" / "pip").exists():
            create(folder, inherit=has_suitable_torch())
        python = str(folder / "bin" / "python")
        os.execv(python, [python, __file__, "--inside", *sys.argv[1:]])

    if arguments.command:
        # An overlay's tools may belong to the environment under it.
        inherited = [path.parents[2] / "bin" for path in package_folders()]
        scripts = [Path(sys.executable).parent, *inherited]
        os.environ["PATH"] = os.pathsep.join([*map(str, scripts), os.environ.get("PATH", "")])
        program, *rest = arguments.command
        program = sys.executable if program == "python" else program
        os.execvp(program, [program, *rest])


if __name__ == "__main__":
    main()
