"""Builds examples/cpp, which loads the library in a LibTorch program without Python."""

import shutil
import subprocess
from pathlib import Path

import pytest

import torch_ltmatmul as lt
from build_support.pytorch import importable_torch

SOURCE = Path(__file__).parents[2] / "examples" / "cpp"
LIBRARY = Path(lt.__file__).with_name("_C.so")


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if shutil.which("cmake") is None:
        pytest.skip("needs CMake")
    build = tmp_path_factory.mktemp("cpp")
    generator = [] if shutil.which("make") else ["-GNinja"]
    libtorch = importable_torch().include_folders()[0].parent
    run("cmake", *generator, "-S", SOURCE, "-B", build, f"-DTORCH_DIR={libtorch}")
    run("cmake", "--build", build)
    return build / "mlp"


def test_the_program_checks_both_ops_without_python(program, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    lines = [line for line in run(program, LIBRARY).splitlines() if line.startswith("lt_")]
    for line, op in zip(lines, ("lt_linear", "lt_mlp"), strict=True):
        heading, errors = line.split(": ")
        assert heading.startswith(f"{op} on {device}")
        assert [0 < float(error) < 0.01 for error in errors.split()] == [True] * 6
    assert "libpython" not in run("ldd", program)


def test_the_program_names_a_library_that_is_missing(program, tmp_path):
    assert "absent.so" in run(program, tmp_path / "absent.so", status=2)
