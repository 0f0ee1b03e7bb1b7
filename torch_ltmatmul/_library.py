"""Loads the compiled library, after checking that it was built for the running PyTorch."""

from pathlib import Path

import torch  # first, so that the library binds to the cuBLASLt that PyTorch has loaded

_LIBRARY = Path(__file__).with_name("_C.so")
_BUILT_FOR = Path(__file__).with_name("_built_for.txt")


def _abi(torch_version: str, cuda_version: str) -> str:
    """What a build is tied to: PyTorch's minor version and CUDA's major one."""
    cuda = "no CUDA" if cuda_version == "None" else f"CUDA {cuda_version.split('.')[0]}"
    return f"PyTorch {'.'.join(torch_version.split('.')[:2])} ({cuda})"


def _unusable(reason: str) -> ImportError:
    from ._remedy import remedy  # here, because reading the installer's records takes time

    advice = remedy(_LIBRARY.parent, Path(torch.__file__).parent)
    return ImportError(f"torch_ltmatmul {reason}\n{advice}", name="torch_ltmatmul")


def _load() -> None:
    for path in (_LIBRARY, _BUILT_FOR):
        if not path.exists():
            raise _unusable(f"is not built: {path} is missing.")
    stamp = _BUILT_FOR.read_text(errors="replace").split()
    if len(stamp) != 2:
        raise _unusable(f"is damaged: {_BUILT_FOR} does not name PyTorch's and CUDA's versions.")
    built, running = _abi(*stamp), _abi(torch.__version__, str(torch.version.cuda))
    if built != running:
        raise _unusable(f"was built for {built}, but this is {running}.")
    try:
        torch.ops.load_library(str(_LIBRARY))  # type: ignore[no-untyped-call]
    except OSError as error:  # nightlies of one minor version differ in their symbols
        raise _unusable(
            f"was built for PyTorch {stamp[0]}, and does not load into {torch.__version__}: "
            f"{error.__cause__ or error}"
        ) from error


_load()
ops = torch.ops.torch_ltmatmul


def cublaslt_version() -> int:
    """The version of the loaded cuBLASLt: 130100 is 13.1.0. It is 0 in a build without CUDA.

    Example:
        >>> major = lt.cublaslt_version() // 10000
    """
    return int(ops._cublaslt_version())
