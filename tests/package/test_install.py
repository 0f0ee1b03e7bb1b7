"""The build's decisions, on imitations of PyTorch and nvcc. install_matrix.py really installs."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from build_support import BuildError, compilation, pytorch, requirements, toolkit

ROOT = Path(__file__).parents[2]
COMPILER = "cuda-toolkit[cccl,crt,cudart,nvcc,nvvm"


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def fake_torch(packages, version="2.12.1+cu132", cuda="13.2"):
    home = packages / "torch"
    write(home / "__init__.py", "raise ImportError('the build must not import PyTorch')")
    write(home / "version.py", f"__version__ = {version!r}\ncuda = {cuda!r}\n")
    write(home / "include/torch/library.h")
    return pytorch.PyTorch(home, version, cuda)


def fake_nvcc(home, release):
    write(home / "bin/nvcc", f"#!/bin/sh\necho 'release {release}, V{release}.1'\n").chmod(0o755)
    return home


def fake_headers(home):
    for header in ("cublasLt.h", "cusolverDn.h", "cusparse.h"):
        write(home / "include" / header)
    return home


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine with no toolkit, whose PATH is one empty folder in the returned one."""
    for name in ("CUDA_HOME", "CXXFLAGS", "TORCH_CUDA_ARCH_LIST", "UV", pytorch.TORCH_DIR):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CXX", "/bin/sh")
    monkeypatch.setattr(toolkit, "USUAL_NVCC", str(tmp_path / "absent"))
    monkeypatch.syspath_prepend(ROOT)  # its first call fixes the path that is restored
    others = [path for path in sys.path if not Path(path, "nvidia").exists()]
    monkeypatch.setattr(sys, "path", others)
    monkeypatch.chdir(ROOT)
    return tmp_path


@pytest.mark.parametrize("place", ["environment", "user", None])
def test_torch_is_seen_through_pips_isolation(tmp_path, place):
    venv.create(tmp_path / "env", symlinks=True, system_site_packages=place == "user")
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    if place == "user":
        packages = tmp_path / "home/.local" / packages.relative_to(tmp_path / "env")
    expected = fake_torch(packages) if place else None
    hide = "import sys; sys.path[:] = [p for p in sys.path if not p.endswith('-packages')]"
    write(tmp_path / "site/sitecustomize.py", hide)
    isolation = {"PYTHONPATH": str(tmp_path / "site"), "PYTHONNOUSERSITE": "1"}
    code = "from build_support.pytorch import *; print(importable_torch(), find_torch())"
    printed = subprocess.check_output(
        [tmp_path / "env/bin/python", "-c", code],
        env=isolation | {"HOME": str(tmp_path / "home")},
        cwd=ROOT,
        text=True,
    )
    assert printed == f"None {expected}\n"


def test_named_torch_comes_first_and_is_checked(bare, monkeypatch):
    named = fake_torch(bare)
    monkeypatch.setenv(pytorch.TORCH_DIR, str(named.home))
    assert pytorch.find_torch() == named
    for value, message in ((bare, "is not PyTorch's folder"), ("torch", "absolute path, but is")):
        monkeypatch.setenv(pytorch.TORCH_DIR, str(value))
        with pytest.raises(BuildError, match=message):
            pytorch.find_torch()


@pytest.mark.parametrize(
    ("version", "cuda", "message"),
    [("2.9.1", "13.0", r"2\.10 or newer, but .* is 2\.9\.1"), ("2.11.0", "12.6", r"CUDA 12\.6")],
)
def test_unsuitable_torch_is_refused_and_not_replaced(bare, version, cuda, message):
    with pytest.raises(BuildError, match=message):
        requirements.to_build(fake_torch(bare, version, cuda))


def test_condas_headers_are_found(bare):
    torch = fake_torch(bare / "lib/python3.12/site-packages")
    shutil.move(torch.home / "include", bare)
    assert torch.include_folders()[0] == bare / "include"
    shutil.rmtree(bare / "include")
    with pytest.raises(BuildError, match=r"no C\+\+ headers"):
        torch.include_folders()


def test_condas_toolkit_is_found(bare):
    target = fake_headers(fake_nvcc(bare, "13.0") / "targets/x86_64-linux")
    torch = fake_torch(bare / "packages")
    variables = compilation.ninja_variables(torch, toolkit.find_toolkit(torch))
    assert f"-isystem{target}/include" in variables["cxx_flags"]
    assert f"-L{target}/lib" in variables["link_flags"]


def test_kernels_are_built_without_the_math_functions_that_new_glibc_adds(bare):
    fake_headers(fake_nvcc(bare, "13.0"))
    torch = fake_torch(bare / "packages")
    variables = compilation.ninja_variables(torch, toolkit.find_toolkit(torch))
    assert "-U_GNU_SOURCE" in variables["nvcc_flags"]
    assert "-U_GNU_SOURCE" not in variables["cxx_flags"]


@pytest.mark.parametrize("version", ["2.10.0a0+b558c98.nv25.11", "2.11.0.dev20260101+cu130"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_pre_release_of_torch_is_kept(bare, monkeypatch, version, installer):
    if installer == "uv":
        monkeypatch.setenv("UV", "/bin/uv")
    torch = pytorch.checked(fake_torch(bare, version))
    assert Requirement(requirements.to_run(torch)[0]).specifier.contains(version, prereleases=True)


def test_cuda_12_needs_a_toolkit_of_the_users(bare):
    torch = fake_torch(bare / "packages", "2.10.0+cu128", "12.8")
    for too_old in (None, "12.4"):
        if too_old:
            fake_headers(fake_nvcc(bare, too_old))
        assert not toolkit.can_be_had(torch)
        with pytest.raises(BuildError, match=r"conda-forge cuda-toolkit=12\.8"):
            requirements.to_build(torch)
    fake_nvcc(bare, "12.9")
    assert requirements.to_build(torch) == []
    flags = compilation.ninja_variables(torch, toolkit.find_toolkit(torch))["link_flags"]
    assert "-l:libcublasLt.so.12" in flags


def test_only_what_is_missing_is_fetched(bare):
    torch = fake_torch(bare / "packages")
    assert requirements.to_build(None) == ["torch>=2.11", f"{COMPILER}]"]
    assert requirements.to_build(torch) == [f"{COMPILER},cublas,cusolver,cusparse]==13.2.*"]
    fake_headers(bare / "packages/nvidia/cu13")
    assert requirements.to_build(torch) == [f"{COMPILER}]==13.2.*"]
    fake_headers(fake_nvcc(bare, "13.0"))
    assert requirements.to_build(torch) == []
    assert requirements.to_build(None) == ["torch>=2.11"]


@pytest.mark.parametrize(
    ("release", "has_headers", "message"),
    [
        ("12.8", True, "is CUDA 12.8, and PyTorch needs CUDA 13"),
        ("14.0", True, "is CUDA 14.0"),
        ("none", True, "names no release"),
        ("13.0", False, "lacks cublasLt.h"),
    ],
)
def test_unfit_toolkit_is_passed_over_unless_named(
    bare, monkeypatch, release, has_headers, message
):
    torch = fake_torch(bare / "packages")
    fake_nvcc(fake_headers(bare) if has_headers else bare, release)
    assert requirements.to_build(torch)[0].startswith(COMPILER)
    with pytest.raises(BuildError, match=r"pip install 'cuda-toolkit\[.*\]==13\.2\.\*'"):
        toolkit.find_toolkit(torch)
    monkeypatch.setenv("CUDA_HOME", str(bare))
    with pytest.raises(BuildError, match=f"CUDA_HOME is {bare}, which .*{message}"):
        requirements.to_build(torch)


def test_fetched_compiler_is_joined_with_torchs_libraries(bare, monkeypatch):
    torch = fake_torch(bare / "packages")
    libraries = fake_headers(bare / "packages/nvidia/cu13")
    compiler = fake_nvcc(bare / "isolated/nvidia/cu13", "13.2")
    monkeypatch.setattr(sys, "path", [str(bare / "packages"), str(bare / "isolated"), *sys.path])
    found = toolkit.find_toolkit(torch)
    assert found.homes == (compiler, libraries)
    variables = compilation.ninja_variables(torch, found)
    assert f"-isystem{libraries}/include" in variables["cxx_flags"]
    assert {f"-L{libraries}/lib", "-l:libcublasLt.so.13"} <= set(variables["link_flags"])
    assert not any("rpath" in flag for flag in variables["link_flags"])


def test_cpu_only_build_mentions_nothing_of_cuda(bare, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/absent")
    torch = fake_torch(bare, "2.12.1+cpu", None)
    assert requirements.to_build(torch) == []
    folder = bare / "build"
    text = compilation.ninja_file(torch, None, folder).replace(compilation.RULES, "")
    text += "".join(unit.read_text() for unit in folder.iterdir())
    assert "cpu_only.cpp" in text
    assert not re.search("cuda|cublas|nvcc", text.replace(str(bare), ""))
    assert not any("cpu_only" in path.name for path in compilation.sources(cuda=True))


@pytest.mark.parametrize("cuda", [False, True])
def test_every_source_is_compiled_once(bare, cuda):
    compiled = []
    for unit in compilation.translation_units(bare, cuda=cuda):
        members = re.findall(r'#include "(.*\.cpp)"', unit.read_text())
        compiled += [Path("csrc", member) for member in members] or [unit]
    assert sorted(compiled) == compilation.sources(cuda=cuda)


def test_cpu_only_sources_reach_no_cuda_header(bare):
    reached = compilation.sources(cuda=False)
    for path in reached:  # grows meanwhile
        text = path.read_text()
        assert not re.findall(r"#include <(?:cu|.*/cuda/).*", text), path
        included = {Path("csrc", name) for name in re.findall(r'#include "(.*)"', text)}
        reached += included - set(reached)
    assert Path("csrc/lt/epilogue.h") in reached


def test_cpu_only_build_defines_every_op_that_the_package_calls(bare):
    def found(pattern, paths):
        return {name for path in paths for name in re.findall(pattern, path.read_text())}

    definition = r'(?:def|class_<\w+>)\(\s*"(\w+)'
    cuda_only = found(definition, compilation.sources(cuda=True))
    cuda_only -= found(definition, compilation.sources(cuda=False))
    called = found(r"\b(?:ops|torch_ltmatmul)\.(\w+)", Path("torch_ltmatmul").rglob("*.py"))
    assert "_take_records" in called
    assert not called & cuda_only


def test_architectures(bare, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5 9.0a;12.0+PTX")
    codes = [flag.split("code=")[-1] for flag in compilation.architecture_flags()]
    assert codes == ["sm_90a", "sm_120", "compute_120"]
    for listed, message in ("Hopper", "holds 'Hopper'"), ("7.5", r"is '7\.5', but .* 8\.0 or"):
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        with pytest.raises(BuildError, match=message):
            compilation.architecture_flags()


@pytest.mark.parametrize(
    ("listed", "code"),
    [("8.0 9.0 12.0+PTX", "sm_90a"), ("9.0a", "sm_90a"), ("8.9+PTX 10.0", "sm_89")],
)
def test_the_hopper_kernels_are_built_for_one_target(bare, monkeypatch, listed, code):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    assert [flag.split("code=")[-1] for flag in compilation.hopper_flags()] == [code]


@pytest.mark.parametrize("case", ["plain", "uv", "python -m build", "pip of an archive"])
def test_torch_is_pinned_unless_that_could_replace_the_users(bare, monkeypatch, case):
    folder = bare / ("pip-req-build-a1b2c3d4" if case == "pip of an archive" else "source")
    folder.mkdir()
    monkeypatch.chdir(folder)
    if case == "uv":
        monkeypatch.setenv("UV", "/bin/uv")
    if case == "python -m build":
        monkeypatch.setattr(sys, "prefix", "/tmp/build-env-a1b2c3d4")
    expected = "torch==2.12.*" if case == "plain" else "torch>=2.10.0.dev0"
    assert requirements.to_run(fake_torch(bare)) == [expected, "tqdm"]


def test_sdist_holds_the_sources_and_fits_any_torch(tmp_path):
    source = tmp_path / "source"
    left_out = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info", "*.so")
    shutil.copytree(ROOT, source, ignore=left_out)
    code = "from build_support.backend import build_sdist; print(build_sdist('..'))"
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=source, env=variables)
    with tarfile.open(tmp_path / printed.split()[-1].decode()) as archive:
        members = {name.partition("/")[2]: name for name in archive.getnames()}
        metadata = archive.extractfile(members["PKG-INFO"]).read().decode()
    folders = ("build_support", "csrc", "examples", "scripts", "torch_ltmatmul")
    files = {path for folder in folders for path in (source / folder).rglob("*") if path.is_file()}
    absent = {str(path.relative_to(source)) for path in files} - set(members)
    assert absent <= {"torch_ltmatmul/_built_for.txt"}
    assert "torch_ltmatmul/_built_for.txt" not in members
    assert "Requires-Dist: torch>=2.10.0.dev0\n" in metadata
    assert "Dynamic: requires-dist\n" in metadata


@pytest.mark.skipif(shutil.which("make") is None, reason="needs make")
@pytest.mark.parametrize(
    ("gpus", "listed", "built"),
    [
        ("9.0 8.6 9.0", "", "8.6 9.0"),
        ("9.0", "7.5 8.0 9.0 12.0+PTX", "9.0"),
        ("No devices were found", "9.0", "9.0"),
        ("", "", "8.0"),
    ],
)
def test_the_demo_builds_for_the_gpus_that_are_present(tmp_path, gpus, listed, built):
    write(tmp_path / "nvidia-smi", f"#!/bin/sh\nprintf '%s\\n' {gpus}\n").chmod(0o755)
    python = write(tmp_path / "python", '#!/bin/sh\necho "$TORCH_CUDA_ARCH_LIST"\n')
    python.chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "TORCH_CUDA_ARCH_LIST": listed}
    command = ["make", "--silent", "demo", f"PYTHON={python}"]
    printed = subprocess.check_output(command, cwd=ROOT, env=variables, text=True)
    assert printed.splitlines() == [built, built]
