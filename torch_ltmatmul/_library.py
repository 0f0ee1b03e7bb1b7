"""Loads the compiled library, after checking that it was built for the running PyTorch."""

import sys
from pathlib import Path

import torch  # first, so that the library binds to the cuBLASLt that PyTorch has loaded

_LIBRARY = Path(__file__).with_name("_C.so")
_BUILT_FOR = Path(__file__).with_name("_built_for.txt")


def _abi(torch_version: str, cuda_version: str) -> str:
    """What a build is tied to: PyTorch's minor version and CUDA's major one."""
    return f"PyTorch {'.'.join(torch_version.split('.')[:2])} (CUDA {cuda_version.split('.')[0]})"


def _load() -> None:
    remedy = (
        f"In the source folder, run: {sys.executable} -m pip install "
        "--no-build-isolation --force-reinstall --no-deps ."
    )
    if not (_LIBRARY.exists() and _BUILT_FOR.exists()):
        raise ImportError(f"torch_ltmatmul is not built: {_LIBRARY} is missing. {remedy}")
    built = _abi(*_BUILT_FOR.read_text().split())
    running = _abi(torch.__version__, str(torch.version.cuda))
    if built != running:
        raise ImportError(f"torch_ltmatmul was built for {built}, but this is {running}. {remedy}")
    torch.ops.load_library(str(_LIBRARY))  # type: ignore[no-untyped-call]


_load()
ops = torch.ops.torch_ltmatmul


def cublaslt_version() -> int:
    """The version of the loaded cuBLASLt, as the library reports it: 130100 is 13.1.0."""
    return int(ops._cublaslt_version())
