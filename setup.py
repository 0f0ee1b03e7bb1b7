"""Builds torch_ltmatmul/_C.so, a plain shared library that PyTorch loads and Python never imports.

The ninja file is written here because torch.utils.cpp_extension probes for a GPU, has no
precompiled headers, and links to Python unless told otherwise.

The environment may set CUDA_HOME, CXX, MAX_JOBS and TORCH_CUDA_ARCH_LIST.
"""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, PlatformError

OLDEST_TORCH = (2, 11)
OLDEST_CUDA = (13, 0)
DEFAULT_ARCHITECTURES = "8.0 8.9 9.0 10.0 12.0+PTX"
LIBRARIES = ("c10", "c10_cuda", "torch_cpu", "torch_cuda", "cudart", "cublasLt")

# Parsing these takes longer than compiling the rest of a file in csrc/ops.
PRECOMPILED_HEADERS = ("torch/csrc/autograd/custom_function.h", "torch/library.h")

RULES = """
rule cxx
  command = $cxx $cxx_flags $extra -MD -MF $out.d -c $in -o $out
  description = CXX $in
  depfile = $out.d
  deps = gcc
rule nvcc
  command = $nvcc $nvcc_flags -MD -MF $out.d -c $in -o $out
  description = NVCC $in
  depfile = $out.d
  deps = gcc
rule link
  command = $cxx -shared -s $in $link_flags -o $out
  description = LINK $out
"""


@dataclass(frozen=True)
class Toolchain:
    torch_home: Path
    torch_version: str
    torch_cuda_version: str
    cuda_home: Path


def major_minor(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def find_cuda_home() -> Path:
    if named := os.environ.get("CUDA_HOME"):
        if not Path(named, "bin", "nvcc").is_file():
            raise PlatformError(f"CUDA_HOME is {named}, which has no bin/nvcc.")
        return Path(named)
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if nvcc is None:
        raise PlatformError(
            "nvcc was not found. Install the CUDA toolkit, 13.0 or newer, and put nvcc on PATH "
            "or set CUDA_HOME."
        )
    return Path(nvcc).resolve().parents[1]


def check_nvcc(nvcc: Path, torch_cuda_version: str) -> None:
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    release = re.search(r"release (\d+\.\d+)", banner.stdout)
    if release is None:
        raise PlatformError(f"{nvcc} --version named no release: {banner.stdout}{banner.stderr}")
    if major_minor(release[1]) < OLDEST_CUDA:
        raise PlatformError(
            f"torch_ltmatmul needs CUDA 13.0 or newer, but {nvcc} is {release[1]}. "
            "Set CUDA_HOME to a newer toolkit."
        )
    # The sonames carry the major version, and a second cuBLASLt in the process breaks PyTorch's.
    if major_minor(release[1])[0] != major_minor(torch_cuda_version)[0]:
        raise PlatformError(
            f"PyTorch uses CUDA {torch_cuda_version}, but {nvcc} is {release[1]}. "
            "Set CUDA_HOME to a toolkit of the same major version."
        )


def find_toolchain() -> Toolchain:
    try:
        import torch  # here, so that an sdist can be made without it
    except ImportError as error:
        raise PlatformError(f"torch_ltmatmul builds against PyTorch: {error}") from error
    version, cuda_version = str(torch.__version__), torch.version.cuda
    if major_minor(version) < OLDEST_TORCH:
        raise PlatformError(f"torch_ltmatmul needs PyTorch 2.11 or newer, but found {version}.")
    if cuda_version is None or major_minor(cuda_version) < OLDEST_CUDA:
        raise PlatformError(
            f"torch_ltmatmul needs a PyTorch built for CUDA 13.0 or newer, but {version} is built "
            f"for {f'CUDA {cuda_version}' if cuda_version else 'no CUDA'}."
        )
    cuda_home = find_cuda_home()
    check_nvcc(cuda_home / "bin" / "nvcc", cuda_version)
    return Toolchain(Path(torch.__file__).parent, version, cuda_version, cuda_home)


def find_ninja() -> str:
    # The environment's own comes first, activated or not: a change of version rebuilds everything.
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    if ninja is None:
        raise PlatformError("ninja was not found. Install it with: pip install ninja")
    return ninja


def architecture_flags() -> list[str]:
    entries = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    flags = []
    for entry in entries or DEFAULT_ARCHITECTURES.split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise PlatformError(
                f"TORCH_CUDA_ARCH_LIST holds {entry!r}. It takes compute capabilities, "
                'as in "8.0 9.0+PTX".'
            )
        number = match[1] + match[2]
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if match[3]:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def ninja_variables(tools: Toolchain) -> dict[str, list[str]]:
    cxx = shlex.split(os.environ.get("CXX") or "c++")
    common = ["-std=c++20", "-Icsrc"]
    host = ["-fPIC", "-fvisibility=hidden", "-g0"]
    includes = (
        tools.torch_home / "include",
        tools.torch_home / "include/torch/csrc/api/include",
        tools.cuda_home / "include",
    )
    library_folders = (tools.torch_home / "lib", tools.cuda_home / "lib64", tools.cuda_home / "lib")
    return {
        "cxx": cxx,
        "cxx_flags": [*common, *host, "-O2", "-Wall", *(f"-isystem{path}" for path in includes)],
        "nvcc": [str(tools.cuda_home / "bin" / "nvcc"), "-ccbin", cxx[-1]],
        "nvcc_flags": [
            *common,
            "-O3",
            "--expt-relaxed-constexpr",
            f"-Xcompiler={','.join(host)}",
            *architecture_flags(),
        ],
        # No RPATH: the sonames must resolve to the copies that PyTorch has already loaded.
        "link_flags": [
            "-Wl,--no-undefined",
            *(f"-L{path}" for path in library_folders),
            *(f"-l{name}" for name in LIBRARIES),
        ],
    }


def ninja_file(tools: Toolchain, sources: list[Path], folder: Path) -> str:
    lines = [f"builddir = {folder}"]
    for name, words in ninja_variables(tools).items():
        lines.append(f"{name} = {shlex.join(words).replace('$', '$$')}")
    header = folder / "precompiled.h"
    lines += [RULES, f"build {header}.gch: cxx {header}", "  extra = -x c++-header"]
    objects = {source: f"{folder / source}.o" for source in sources}
    for source, output in objects.items():
        if source.suffix == ".cu":
            lines.append(f"build {output}: nvcc {source}")
        elif source.is_relative_to("csrc/ops"):
            lines += [
                f"build {output}: cxx {source} | {header}.gch",
                f"  extra = -include {header}",
            ]
        else:
            lines.append(f"build {output}: cxx {source}")
    lines.append(f"build {folder}/_C.so: link {' '.join(objects.values())}")
    return "\n".join(lines) + "\n"


def write_if_changed(path: Path, content: bytes) -> None:
    """Keeps the file's time for ninja's sake, and never writes into a library that is loaded."""
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content)


def compile_library(tools: Toolchain, sources: list[Path]) -> Path:
    # A folder for each PyTorch, because an installer may give newer headers older times.
    folder = Path("build", f"torch-{tools.torch_version}")
    includes = "".join(f"#include <{header}>\n" for header in PRECOMPILED_HEADERS)
    write_if_changed(folder / "precompiled.h", includes.encode())
    write_if_changed(folder / "build.ninja", ninja_file(tools, sources, folder).encode())
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    command = [find_ninja(), "-f", str(folder / "build.ninja"), "-j", jobs]
    if subprocess.run(command, check=False).returncode != 0:
        raise CompileError("torch_ltmatmul did not compile; the compiler's messages are above.")
    return folder / "_C.so"


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        (extension,) = self.extensions
        tools = find_toolchain()
        library = compile_library(tools, [Path(source) for source in extension.sources])
        target = Path(self.get_ext_fullpath(extension.name))
        write_if_changed(target, library.read_bytes())
        stamp = f"{tools.torch_version} {tools.torch_cuda_version}\n"
        write_if_changed(target.with_name("_built_for.txt"), stamp.encode())


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


SOURCES = sorted(str(path) for path in Path("csrc").rglob("*") if path.suffix in (".cpp", ".cu"))

setup(
    ext_modules=[Extension("torch_ltmatmul._C", SOURCES)],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
)
