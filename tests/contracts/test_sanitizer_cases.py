"""The cases for compute-sanitizer keep up with the private ops and the kernels."""

import re
from pathlib import Path

import pytest
import torch

from tests.support import sanitizer_cases

KERNELS = Path(__file__).parents[2] / "csrc" / "kernels"


def test_the_cases_run_on_the_cpu():
    assert sanitizer_cases.run("cpu") > 1000


@pytest.mark.gpu
def test_every_kernel_is_launched_even_without_gemms():
    source = "".join(path.read_text() for path in KERNELS.glob("*.cu"))
    kernels = set(re.findall(r"__global__[^;{]*?\b(\w+_kernel)\(", source))
    assert len(kernels) >= 10
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        sanitizer_cases.run("cuda", gemms=False)
    launched = set(re.findall(r"\w+_kernel\b", " ".join({e.name for e in profile.events()})))
    assert kernels - launched == set()
