"""The distributed cases on one GPU: two gloo ranks that share it, and NCCL with one rank.

A rank takes seconds to start, so each test runs many cases and reports all that fail.
"""

import time

import pytest
import torch.distributed as dist

from tests.distributed import test_autograd as autograd
from tests.distributed import test_converted as converted
from tests.distributed import test_data as data
from tests.distributed import test_fp8 as fp8
from tests.distributed import test_ops as ops
from tests.distributed import test_styles as styles
from tests.support.ranks import SECONDS, Ranks

pytestmark = pytest.mark.gpu

# Left to the CPU: searches through placements, and variants that add nothing on a device.
SLOW = (ops.any_placements, ops.a_block_with_any_placements, styles.compiled)
VARIANTS = [("sizes", (10, 6)), ("hidden", 12), ("bucket_view", False), ("style", "replicated")]


def chosen(*modules):
    return [
        case
        for module in modules
        for case in module.cases
        if case.func not in SLOW and not any(item in VARIANTS for item in case.keywords.items())
    ]


def run_all(size, backend, cases):
    if not dist.is_backend_available(backend):
        pytest.skip(f"this PyTorch has no {backend}")
    deadline, failures = time.monotonic() + SECONDS, []
    with Ranks(size, "cuda", backend) as ranks:
        for done, case in enumerate(cases):
            if time.monotonic() >= deadline:
                failures.append(f"time ran out after {done} of {len(cases)} cases")
                break
            if failure := ranks.failure(case, deadline - time.monotonic()):
                failures.append(failure)
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)


# Gloo waits for the GPU in every collective, which is slow where other tests share that too.
GROUPS = {"ops": [ops], "fp8": [fp8, autograd], "styles": [styles, converted], "data": [data]}


@pytest.mark.parametrize("modules", GROUPS.values(), ids=GROUPS)
def test_two_gloo_ranks(modules):
    run_all(2, "gloo", chosen(*modules))


def test_one_nccl_rank():
    run_all(1, "nccl", chosen(styles, data, converted))


@pytest.mark.parametrize("size, backend", [(2, "gloo"), (1, "nccl")])
def test_lora(size, backend):
    pytest.importorskip("peft")
    run_all(size, backend, converted.lora_cases)


def test_one_nccl_rank_compiled():
    run_all(1, "nccl", [case for case in styles.cases if case.func is styles.compiled][:2])
