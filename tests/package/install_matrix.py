"""Real installations into clean environments outside the checkout. Run it as `make test-install`.

It needs a package index and builds the library five times, so `make test` does not collect it.
With CXX="ccache g++" the other builds are repeats. CPU_ONLY_PYTHON may name an interpreter that has
a PyTorch without CUDA, as PyPI has none; otherwise micromamba makes one from conda-forge.
"""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
OLDEST = "2.11.0"  # of those that PyPI has for CUDA 13
DEMO = ("--steps", "2", "--width", "64", "--depth", "1", "--context", "8", "--batch", "2")
UV = ("uv", "--quiet")


def run(*command, cwd=None, check=True):
    """What the command printed. Nothing of the checkout is on its import path."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables.setdefault("TORCH_CUDA_ARCH_LIST", "9.0+PTX")
    command = [str(word) for word in command]
    done = subprocess.run(
        command, cwd=cwd, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print("$", *command, f"\n{done.stdout}")
    assert (done.returncode == 0) == check, done.stdout[-4000:]
    return done.stdout


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin" / "python"

    def uv_install(self, *arguments, under=()):
        install = (*UV, "pip", "install", "--python", self.python)
        return run(*under, *install, *arguments, cwd=self.folder)

    def pip(self, *arguments, cwd=None, under=()):
        return run(*under, self.python, "-m", "pip", "-v", *arguments, cwd=cwd or self.folder)

    def torch(self):
        code = "import importlib.metadata as m; print(m.version('torch'))"
        return run(self.python, "-I", "-c", code).strip()

    def run_demo(self, source):
        # Python puts the script's folder on the path, and not the source folder above it.
        printed = run(self.python, source / "examples/train_llama.py", *DEMO, cwd=self.folder)
        assert "\nlt.convert " in printed

    def import_error(self):
        return run(self.python, "-I", "-c", "import torch_ltmatmul", check=False)

    def follow_advice(self, error, under=()):
        (command,) = (line for line in error.splitlines() if "TORCH_LTMATMUL_TORCH_DIR=" in line)
        return run(*under, "sh", "-c", command, cwd=self.folder)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def environment(shared):
    """Makes each in the same place, so that ccache sees the same headers' paths."""

    def make(*requirements):
        made = Environment(shared / "environment")
        run(*UV, "venv", "--clear", "--seed", "--python", sys.executable, made.folder)
        if requirements:
            made.uv_install(*requirements)
        return made

    return make


@pytest.fixture
def source(tmp_path):
    """A new repository with the checkout's files, and none of its build products."""
    folder = tmp_path / "the source"
    listed = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in subprocess.check_output(listed, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, folder / name)
    run("git", "init", "--quiet", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "Copy", cwd=folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def sdist(source):
    run(sys.executable, "-m", "build", "--sdist", cwd=source)
    (archive,) = source.glob("dist/*.tar.gz")
    return archive


@pytest.fixture
def without_toolkit():
    """A command's prefix, which covers the system's toolkits in a mount namespace of its own."""
    compilers = filter(None, map(shutil.which, ("nvcc", "/usr/local/cuda/bin/nvcc")))
    prefix = ["env", "-u", "CUDA_HOME"]
    for folder in {Path(nvcc).resolve().parents[1] for nvcc in compilers}:
        script = 'mount -t tmpfs none "$0" && exec "$@"'
        prefix += ["unshare", "--mount", "--map-root-user", "sh", "-c", script, folder]
    if subprocess.run([*prefix, "true"]).returncode != 0:
        pytest.skip("the system's toolkit cannot be hidden: unshare is missing or not permitted")
    return prefix


def test_pip_builds_for_the_users_torch_and_its_wheel_brings_that_torch(environment, source):
    user = environment(f"torch=={OLDEST}")
    printed = user.pip("install", ".", cwd=source)
    assert f"in {user.folder}/" in printed.split("Building for PyTorch")[1].splitlines()[0]
    assert "Collecting torch" not in printed
    assert user.torch() == OLDEST
    user.run_demo(source)

    user.pip("wheel", "--no-deps", "--wheel-dir", "dist", ".", cwd=source)
    (wheel,) = source.glob("dist/*-py3-none-linux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "torch_ltmatmul/py.typed" in archive.namelist()
        assert all(name.startswith("torch_ltmatmul") for name in archive.namelist())
    other = environment(wheel)
    assert other.torch() == OLDEST
    other.run_demo(source)


def test_editable(environment, source):
    user = environment(f"torch=={OLDEST}")
    user.pip("install", "--editable", ".", cwd=source)
    assert (source / "torch_ltmatmul/_C.so").is_file()
    assert user.torch() == OLDEST
    user.run_demo(source)


def test_git_url(environment, source):
    user = environment(f"torch=={OLDEST}")
    user.pip("install", f"git+{source.as_uri()}")
    assert user.torch() == OLDEST
    user.run_demo(source)


def test_sdist_then_an_upgrade_of_torch(environment, source, sdist, without_toolkit):
    user = environment(f"torch=={OLDEST}")
    user.pip("install", sdist)
    assert user.torch() == OLDEST
    user.run_demo(source)

    user.uv_install("--upgrade", "torch")
    newest = user.torch()
    # To a request by name, pip's cache offers the old wheel. It must not drag its PyTorch back.
    user.pip("uninstall", "--yes", "torch_ltmatmul")
    assert "Building for PyTorch" not in user.pip("install", f"torch_ltmatmul @ {sdist.as_uri()}")
    assert user.torch() == newest != OLDEST

    error = user.import_error()
    assert "was built for PyTorch 2.11 (CUDA 13)" in error
    user.follow_advice(error, under=without_toolkit)
    assert user.torch() == newest
    user.run_demo(source)


def test_neither_torch_nor_a_toolkit_yet(environment, source, without_toolkit):
    user = environment()
    printed = user.pip("install", "--no-compile", ".", cwd=source, under=without_toolkit)
    announced = printed.split("Building for PyTorch ")[1].splitlines()[0]
    assert announced.startswith(user.torch())
    assert "/nvidia/cu" in announced
    user.run_demo(source)


def test_uv_hides_the_users_torch_and_the_advice_works(environment, source, without_toolkit):
    user = environment(f"torch=={OLDEST}")
    user.uv_install(source, under=without_toolkit)
    assert user.torch() == OLDEST
    error = user.import_error()
    assert "but this is PyTorch 2.11 (CUDA 13)" in error
    assert " uv pip install " in error
    user.follow_advice(error)
    assert user.torch() == OLDEST
    user.run_demo(source)


def test_cpu_only_torch_needs_nothing_of_cuda(source, shared, without_toolkit):
    python = os.environ.get("CPU_ONLY_PYTHON")
    if python is None:
        if shutil.which("micromamba") is None:
            pytest.skip("needs CPU_ONLY_PYTHON or micromamba")
        packages = ("pytorch-cpu>=2.11", "pip")
        run("micromamba", "create", "-y", "-p", shared / "conda", "-c", "conda-forge", *packages)
        python = shared / "conda/bin/python"
    folder = shared / "cpu"
    run(python, "-m", "venv", "--system-site-packages", folder)
    user = Environment(folder)
    printed = user.pip("install", ".[test]", cwd=source, under=without_toolkit)
    assert "with the CPU kernels alone" in printed
    assert "nvidia" not in printed.lower()
    user.run_demo(source)
    tests = source / "tests/package/test_install_cpu_only.py"
    options = ("--noconftest", "--config-file", os.devnull, "-p", "no:cacheprovider")
    options += ("--import-mode=importlib",)  # or the source folder would hide the installed package
    printed = run(user.python, "-m", "pytest", *options, tests, cwd=folder)
    assert "skipped" not in printed
