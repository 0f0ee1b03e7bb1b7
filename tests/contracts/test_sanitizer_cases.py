"""The cases for compute-sanitizer keep up with the private ops and the kernels."""

import re
from pathlib import Path

import pytest
import torch

from tests.support import sanitizer_cases

KERNELS = Path(__file__).parents[2] / "csrc" / "kernels"


def test_the_cases_run_on_the_cpu():
    assert sanitizer_cases.run("cpu") > 1000


def kernels_in(folder):
    source = "".join(path.read_text() for path in folder.rglob("*.cu*"))
    kernels = set(re.findall(r"__global__[^;{]*?\b(\w+_kernel)\(", source))
    assert len(kernels) == source.count("__global__"), "a kernel's name must end in _kernel"
    return kernels


def test_kernels_are_found_in_every_folder():
    assert kernels_in(KERNELS) >= {"activate_kernel", "cast_kernel", "decode_kernel"}


@pytest.mark.gpu
def test_without_gemms_each_kernel_of_ours_runs_and_no_hopper_gemm_of_cublaslt():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        sanitizer_cases.run("cuda", gemms=False)
    launched = " ".join({event.name for event in profile.events()})
    assert kernels_in(KERNELS) - set(re.findall(r"\w+_kernel\b", launched)) == set()
    assert re.findall(r"nvjet\w+", launched) == []
