"""cuBLASLt's GEMMs on a part of the GPU: under PyTorch's SM carve-out, and in green contexts."""

import contextlib
import json
import math
import re
from pathlib import Path

import pytest
import torch
from torch.cuda.green_contexts import GreenContext

import torch_ltmatmul as lt
from tests.support import fp8
from tests.support.hopper import carved_out, on_hopper
from tests.support.oracle import assert_equal, integers, linear_operands, run_python
from torch_ltmatmul.testing import poisoned_memory

pytestmark = on_hopper

BF16 = torch.bfloat16
LARGE = (4096, 1024, 4096)  # of many more tiles than multiprocessors
SHAPES = [(1, 2048, 4096), (16, 4096, 2048), (100, 512, 768), (512, 1024, 256), LARGE]
SMALL_CLUSTERS = {"2", "3", "5"}  # 1x1x1, 2x1x1 and 1x2x1


@pytest.fixture(autouse=True)
def untuned():
    lt.cache_clear()
    yield
    lt.cache_clear()


def all_multiprocessors():
    return torch.cuda.get_device_properties().multi_processor_count


def check_products():
    """Whole numbers in the layouts of a layer's three GEMMs, and then FP8."""
    for m, k, n in SHAPES:
        a, b = (integers(size, k, dtype=BF16, device="cuda", bound=1) for size in (m, n))
        exact = (a.float() @ b.float().T).to(BF16)
        a_t, b_t = a.T.contiguous().T, b.T.contiguous().T
        for input, weight in ((a, b), (a, b_t), (a_t, b_t)):
            assert_equal(lt.linear(input, weight), exact)
    for scaling in fp8.SCALINGS:
        operands = fp8.random_linear(512, 1024, 256, BF16, "cuda")
        fp8.assert_ran_in_fp8(lt.explain(fp8.check_linear, operands, scaling, backward=False))


def most_blocks(path, fn, *args):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        fn(*args)
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(path))
    events = json.loads(path.read_text())["traceEvents"]
    return max(math.prod(event["args"]["grid"]) for event in events if event.get("cat") == "kernel")


def tuned_for(path):
    """Tunes a layer, and gives the counts of multiprocessors in the plan file."""
    with lt.autotune(progress=False):
        lt.linear(*linear_operands(256, 128, 192, BF16, "cuda"))
    lt.save_plans(path)
    problems = json.loads(Path(path).read_text())["problems"]
    return sorted(entry["problem"]["multiprocessors"] for entry in problems)


@pytest.mark.parametrize("carved", [7, 32, 100, 1000])
def test_values_under_a_carve_out(carved):
    with carved_out(carved):
        check_products()


def test_a_carve_out_shrinks_the_grid_while_it_lasts(tmp_path):
    call = tmp_path / "trace.json", lt.linear, *linear_operands(*LARGE, BF16, "cuda")
    whole = most_blocks(*call)
    with carved_out(68):
        assert most_blocks(*call) <= all_multiprocessors() - 68 < whole
    with carved_out(0):
        assert most_blocks(*call) == whole
    assert lt.cache_info().misses == 2


def test_a_plan_keeps_the_carve_out_that_it_was_built_under(tmp_path):
    a, weight, _ = linear_operands(*LARGE, BF16, "cuda")
    path, whole = tmp_path / "trace.json", lt.Plan(a, weight.T)
    with carved_out(68):
        carved = lt.Plan(a, weight.T)
        blocks = most_blocks(path, whole, a, weight.T)
    assert most_blocks(path, carved, a, weight.T) <= all_multiprocessors() - 68 < blocks


def test_a_carve_out_keeps_the_bits_of_batch_invariance():
    for shape in SHAPES:
        operands = linear_operands(*shape, BF16, "cuda")
        with lt.batch_invariant():
            expected = lt.linear(*operands)
            for carved in (32, 1000):
                with carved_out(carved):
                    assert_equal(lt.linear(*operands), expected)


def test_choices_are_tuned_saved_and_loaded_for_each_carve_out(tmp_path):
    path, whole = tmp_path / "plans.json", all_multiprocessors()
    assert tuned_for(path) == [whole]
    with carved_out(32):
        assert tuned_for(path) == [whole - 32, whole]
        lt.cache_clear()
        assert lt.load_plans(path) == 2
        contests = torch.ops.torch_ltmatmul._tuning_progress()[0]
        assert tuned_for(path) == [whole - 32, whole]
        assert torch.ops.torch_ltmatmul._tuning_progress()[0] == contests


@contextlib.contextmanager
def as_current(green):
    green.set_context()
    yield
    green.pop_context()


def on_its_stream(green):
    return torch.cuda.stream(green.Stream())


def visit_green_contexts(enter, path):
    """Each is destroyed before the next, which may then take its address."""
    for count in (16, 32, 8):
        check_products()
        torch.cuda.synchronize()
        green = GreenContext.create(num_sms=count, device_id=0)
        with enter(green), poisoned_memory():
            gemms = lt.explain(check_products)
            assert set(re.findall(r"cluster=(\d+)", str(list(gemms)))) <= SMALL_CLUSTERS, gemms
            lt.cache_clear()
            counts = tuned_for(path)
            assert counts == [count], counts
            torch.cuda.synchronize()
        del green
    assert tuned_for(path) == [8, all_multiprocessors()]


@pytest.mark.parametrize("enter", [as_current, on_its_stream])
def test_each_green_context_gets_plans_for_its_share(tmp_path, enter):
    if enter is on_its_stream and not hasattr(GreenContext, "Stream"):
        pytest.skip("needs PyTorch 2.11")
    program = (
        f"import sys, {__name__} as m; m.visit_green_contexts(m.{enter.__name__}, sys.argv[1])"
    )
    process = run_python("-c", program, tmp_path / "plans.json", timeout=120)
    assert process.returncode == 0, process.stderr
