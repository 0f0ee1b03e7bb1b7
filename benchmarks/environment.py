"""The hardware and the versions that a run's figures belong to."""

import platform
import subprocess
from importlib.metadata import PackageNotFoundError, version

import torch

import torch_ltmatmul as lt

PEERS = ("torchao", "transformers", "timm", "quack-kernels")


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=10).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "unknown"


def describe_environment() -> dict[str, str]:
    return {
        "GPU": torch.cuda.get_device_name(),
        "driver": _driver_version(),
        "CUDA": str(torch.version.cuda),
        "cuBLASLt": str(lt.cublaslt_version()),
        "PyTorch": str(torch.__version__),
        "Python": platform.python_version(),
        "torch_ltmatmul": lt.__version__,
        **{package: installed_version(package) or "not installed" for package in PEERS},
    }
