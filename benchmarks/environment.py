"""The hardware and the versions that a run's figures belong to."""

import platform
import subprocess

import torch

import torch_ltmatmul as lt

from . import torchao_peer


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
        "torchao": torchao_peer.installed_version() or "not installed",
    }
