"""Compiles csrc/ into one shared library.

The ninja file is written here because torch.utils.cpp_extension probes for a GPU, has one
list of architectures for all files, and links to Python unless told otherwise.
"""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections import defaultdict
from pathlib import Path

from . import BuildError
from .pytorch import PyTorch
from .toolkit import Toolkit, find_toolkit

DEFAULT_ARCHITECTURES = "8.0 8.9 9.0 10.0 12.0+PTX"
# The kernels need bfloat16 tensor cores. Older entries, which containers preset, are passed over.
OLDEST_MAJOR = 8

# The layers under the ops that exist only with CUDA. Elsewhere a file's name says when it is built:
# one that ends in `cuda` only with CUDA, and one that ends in `cpu_only` only without.
CUDA_LAYERS = ("csrc/kernels", "csrc/lt", "csrc/ops/gemm", "csrc/ops/plan", "csrc/ops/routes")

# These kernels use instructions that only sm_90a has, and its code runs on no other GPU.
HOPPER_FOLDER = "csrc/kernels/gemm/hopper"

# The files of an op's folder, by the ends of their names.
ROLES = ("autograd", "cuda", "reference")

COMMON_FLAGS = ("-std=c++20", "-Icsrc")
HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-g0")

RULES = """
rule cxx
  command = $cxx $cxx_flags -MD -MF $out.d -c $in -o $out
  description = CXX $in
  depfile = $out.d
  deps = gcc
rule nvcc
  command = $nvcc $nvcc_flags $architectures -MD -MF $out.d -c $in -o $out
  description = NVCC $in
  depfile = $out.d
  deps = gcc
rule link
  command = $cxx -shared -s $in $link_flags -o $out
  description = LINK $out
"""


def sources(*, cuda: bool) -> list[Path]:
    def is_built(path: Path) -> bool:
        if cuda:
            return not path.stem.endswith("cpu_only")
        return not path.stem.endswith("cuda") and not any(map(path.is_relative_to, CUDA_LAYERS))

    return sorted(filter(is_built, [*Path("csrc").rglob("*.cpp"), *Path("csrc").rglob("*.cu")]))


def unit_of(source: Path) -> str | None:
    """The group that `source` is compiled with, as one translation unit, if any.

    PyTorch's headers take longer than the rest of a file in csrc/ops, even when precompiled.
    Within an op's folder, files of different roles use the same names, so groups go by role.
    """
    if not source.is_relative_to("csrc/ops"):
        return None
    if any(map(source.is_relative_to, CUDA_LAYERS)):
        return "gemm"
    return next((role for role in ROLES if source.stem.endswith(role)), "shared")


def translation_units(folder: Path, *, cuda: bool) -> list[Path]:
    """The files to compile. Those of groups are written into `folder`, and come first."""
    groups: dict[str | None, list[Path]] = defaultdict(list)
    for source in sources(cuda=cuda):
        groups[unit_of(source)].append(source)
    single = groups.pop(None, [])
    units = {folder / f"{name}.cpp": members for name, members in groups.items()}
    for unit, members in units.items():
        lines = (f'#include "{member.relative_to("csrc")}"\n' for member in members)
        write_if_changed(unit, "".join(lines).encode())
    return [*units, *single]


def _words(variable: str) -> list[str]:
    return shlex.split(os.environ.get(variable, ""))


def find_ninja() -> str:
    # The environment's own comes first, activated or not: a change of version rebuilds everything.
    ninja = shutil.which("ninja", path=sysconfig.get_path("scripts")) or shutil.which("ninja")
    if ninja is None:
        raise BuildError("ninja was not found. Install it with: pip install ninja")
    return ninja


def find_compiler() -> list[str]:
    cxx = _words("CXX") or ["c++"]
    if shutil.which(cxx[0]) is None:
        raise BuildError(f"The C++ compiler {cxx[0]} was not found. Install g++, or set CXX.")
    return cxx


def architecture_flags() -> list[str]:
    entries = os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split()
    flags = []
    for entry in entries or DEFAULT_ARCHITECTURES.split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise BuildError(
                f"TORCH_CUDA_ARCH_LIST holds {entry!r}. It takes compute capabilities, "
                'as in "9.0 12.0+PTX".'
            )
        if int(match[1]) < OLDEST_MAJOR:
            continue
        number = match[1] + match[2]
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if match[3]:
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    if not flags:
        raise BuildError(
            f"TORCH_CUDA_ARCH_LIST is {' '.join(entries)!r}, but torch_ltmatmul needs a compute "
            f"capability of {OLDEST_MAJOR}.0 or newer."
        )
    return flags


def hopper_flags() -> list[str]:
    """Without Hopper in the list, one other target gives empty kernels that are never launched."""
    flags = architecture_flags()
    if any(flag.endswith(("code=sm_90", "code=sm_90a")) for flag in flags):
        return ["-gencode=arch=compute_90a,code=sm_90a"]
    return flags[:1]


def ninja_variables(torch: PyTorch, toolkit: Toolkit | None) -> dict[str, list[str]]:
    cxx = find_compiler()
    includes = torch.include_folders()
    library_folders = [torch.home / "lib"]
    libraries = ["c10", "torch_cpu"]
    variables = {"cxx": cxx}
    if toolkit:
        includes += [home / "include" for home in toolkit.homes]
        library_folders += [home / name for home in toolkit.homes for name in ("lib64", "lib")]
        # By soname, because NVIDIA's wheels have no unversioned links.
        libraries += ["c10_cuda", "torch_cuda"]
        libraries += [f":lib{name}.so.{toolkit.major}" for name in ("cudart", "cublasLt")]
        *launcher, host_compiler = cxx  # as in CXX="ccache g++"
        variables["nvcc"] = [*launcher, str(toolkit.nvcc), "-ccbin", host_compiler]
        variables["nvcc_flags"] = [
            *COMMON_FLAGS,
            "-O3",
            "--expt-relaxed-constexpr",
            # With GNU's extensions, glibc 2.41 and later declare `rsqrt` and `sinpi` in a way that
            # clashes with the headers of CUDA before 13.2.
            "-U_GNU_SOURCE",
            "-D_DEFAULT_SOURCE",
            f"-Xcompiler={','.join(HOST_FLAGS)}",
            # nvcc finds the headers beside it by itself.
            *(f"-I{home}/include" for home in toolkit.homes[1:]),
        ]
        variables["architectures"] = architecture_flags()
    variables["cxx_flags"] = [
        *COMMON_FLAGS,
        *HOST_FLAGS,
        "-O2",
        "-Wall",
        # GCC 12 and 14 take a pointer to c10::SmallVector's empty buffer for a read of it. The
        # second flag is for Clang, which lacks the first.
        "-Wno-maybe-uninitialized",
        "-Wno-unknown-warning-option",
        # Naming /usr/include would put it before the C++ library's wrappers of its headers.
        *(f"-isystem{path}" for path in includes if path != Path("/usr/include")),
        *_words("CXXFLAGS"),
    ]
    # No RPATH: the sonames must resolve to the copies that PyTorch has already loaded.
    variables["link_flags"] = [
        "-Wl,--no-undefined",
        *(f"-L{path}" for path in library_folders),
        *(f"-l{name}" for name in libraries),
    ]
    return variables


def ninja_file(torch: PyTorch, toolkit: Toolkit | None, folder: Path) -> str:
    lines = [f"builddir = {folder}"]
    for name, words in ninja_variables(torch, toolkit).items():
        lines.append(f"{name} = {shlex.join(words).replace('$', '$$')}")
    lines.append(RULES)
    units = translation_units(folder, cuda=toolkit is not None)
    objects = {unit: f"{folder / unit}.o" for unit in units}
    for source, output in objects.items():
        if source.suffix == ".cu":
            lines.append(f"build {output}: nvcc {source}")
            if source.is_relative_to(HOPPER_FOLDER):
                lines.append(f"  architectures = {shlex.join(hopper_flags())}")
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


def compile_library(torch: PyTorch) -> Path:
    toolkit = find_toolkit(torch) if torch.cuda else None
    using = toolkit.nvcc if toolkit else "the CPU kernels alone"
    print(f"Building for PyTorch {torch.version} in {torch.home}, with {using}", flush=True)
    # A folder for each PyTorch, because an installer may give newer headers older times.
    folder = Path("build", f"torch-{torch.version}")
    write_if_changed(folder / "build.ninja", ninja_file(torch, toolkit, folder).encode())
    jobs = os.environ.get("MAX_JOBS") or str(len(os.sched_getaffinity(0)))
    command = [find_ninja(), "-f", str(folder / "build.ninja"), "-j", jobs]
    if subprocess.run(command, check=False).returncode != 0:
        raise BuildError("torch_ltmatmul did not compile; the compiler's messages are above.")
    return folder / "_C.so"
