"""Which GEMMs the FP8 ops run, as `explain` shows them."""

from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import trainable
from tests.support.fp8 import (
    ALIGNED,
    BF16,
    E4M3,
    FLOATS,
    FORMATS,
    FP16,
    FP32,
    LINEAR,
    UNALIGNED,
    assert_near,
    assert_ran_in_fp8,
    check_linear,
    each_block,
    each_op,
    each_scaling,
    eps_of,
    needs_hopper,
    random_linear,
    step_operands,
    with_fp8,
)
from tests.support.fp8_matmul import assert_right, fp8_operands
from tests.support.oracle import name_of
from torch_ltmatmul.testing import unmeasured_gpu

pytestmark = [pytest.mark.gpu, needs_hopper]

ODD_SHAPES = [(133, 259, 141), (1, 64, 24), (21, 64, 24), (130, 1, 130), (130, 130, 1), (1, 1, 1)]


@each_scaling
@pytest.mark.parametrize("grad_dtype", FORMATS, ids=name_of)
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_all_three_gemms_are_fp8_at_any_size(scaling, grad_dtype, dtype):
    for m, k, n in [(256, 384, 128), (144, 272, 160), *ODD_SHAPES]:
        operands, grad = step_operands(LINEAR, (m, k, 0, n), "cuda", dtype)
        gemms = lt.explain(LINEAR.run, operands, scaling, grad, grad_dtype=grad_dtype)
        assert_ran_in_fp8(gemms)
        expected = {
            "forward": (m, k, n, E4M3),
            "grad_input": (m, n, k, grad_dtype),
            "grad_weight": (n, m, k, grad_dtype),
        }
        assert sorted(gemm.op for gemm in gemms) == sorted(expected)
        for gemm in gemms:
            rows, length, columns, left = expected[gemm.op]
            assert (gemm.m, gemm.n, gemm.dtype) == (rows, columns, left), gemms
            assert gemm.k in (length, length + -length % 16), gemms


@each_block
@each_scaling
@pytest.mark.parametrize("sizes", [ALIGNED, UNALIGNED, (1, 64, 80, 24)], ids=name_of)
def test_every_gemm_of_a_block_is_fp8(op, scaling, sizes):
    operands, grad = step_operands(op, sizes, "cuda")
    for recompute in (False, True):
        gemms = lt.explain(op.run, operands, scaling, grad, recompute=recompute)
        assert_ran_in_fp8(gemms)
        assert len(gemms) == 3 * len(op.weights), gemms


@each_op
@each_scaling
def test_inference_and_autocast_stay_in_fp8(op, scaling):
    operands, grad = step_operands(op, UNALIGNED, "cuda", torch.float32)
    with torch.autocast("cuda", BF16):
        inference = lt.explain(op.run, operands, scaling, activation="gelu_tanh")
        training = lt.explain(op.run, operands, scaling, grad, activation="relu")
    assert_ran_in_fp8(inference + training)
    assert (len(inference), len(training)) == (len(op.weights), 3 * len(op.weights))


@each_scaling
def test_fast_accumulation_and_given_scales_stay_in_fp8(scaling):
    operands, grad = step_operands(LINEAR, UNALIGNED, "cuda")
    assert_ran_in_fp8(lt.explain(LINEAR.run, operands, scaling, grad, fast_accum=True))
    both = with_fp8(with_fp8(operands, "input", scaling), "weight", scaling)
    assert_ran_in_fp8(lt.explain(LINEAR.run, both, scaling))
    static = operands | {"input_scale": both["input_scale"]}
    assert_ran_in_fp8(lt.explain(LINEAR.run, static, scaling, grad))


@each_scaling
@pytest.mark.parametrize(
    ("name", "ops"),
    [("input", ["grad_input"]), ("weight", ["grad_weight"]), ("bias", []), ("residual", [])],
)
def test_backward_runs_only_the_gemms_that_are_needed(scaling, name, ops):
    operands, grad = step_operands(LINEAR, ALIGNED, "cuda")
    out = LINEAR(scaling, **trainable(operands, [name]))
    assert [gemm.op for gemm in lt.explain(out.backward, grad)] == ops


@each_op
@each_scaling
def test_backward_keeps_the_dequantized_route_of_its_forward(op, scaling):
    operands, grad = step_operands(op, ALIGNED, "cuda")

    def step():
        with lt.force_route("dequantized"):
            out = op(scaling, **trainable(operands))
        out.backward(grad)

    gemms = lt.explain(step)
    assert len(gemms) == 3 * len(op.weights)
    assert {(gemm.route, gemm.dtype) for gemm in gemms} == {("dequantized", BF16)}, gemms


@each_op
@each_scaling
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_every_dequantized_gemm_has_the_dtype_of_autocast(op, scaling, dtype):
    operands, grad = step_operands(op, UNALIGNED, "cuda", FP32)
    autocast = torch.autocast("cuda", None if dtype == FP32 else dtype, enabled=dtype != FP32)
    with autocast, lt.force_route("dequantized"):
        gemms = lt.explain(op.run, operands, scaling, grad)
    assert [gemm.dtype for gemm in gemms] == [dtype] * 3 * len(op.weights), gemms


@each_scaling
@pytest.mark.parametrize("sizes", [ALIGNED, UNALIGNED], ids=name_of)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name_of)
def test_a_dequantized_weight_gradient_is_written_in_float32(scaling, sizes, dtype):
    operands, grad = step_operands(LINEAR, sizes, "cuda", FP32)
    with torch.autocast("cuda", dtype):
        native = LINEAR.run(operands, scaling, grad, activation="none")["weight"]
        with lt.force_route("dequantized"):
            actual = LINEAR.run(operands, scaling, grad, activation="none")["weight"]
    assert_near(actual, native, eps_of(dtype, "cuda"))
    assert not torch.equal(actual, actual.to(dtype).float())


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_an_unfused_matmul_dequantizes_to_a_type_of_float32s_range(dtype):
    operands = fp8_operands("bias", (48, 144, 128), ("row", "row"), "cuda", dtype=dtype)
    options = {"out_dtype": dtype, "amax": True}
    call = partial(lt.matmul_epilogue, **operands, epilogue="bias", **options)
    with lt.force_route("dequantized"):
        assert [gemm.dtype for gemm in lt.explain(call)] == [BF16 if dtype == BF16 else FP32]
        assert_right(call(), "bias", operands, **options)


@each_scaling
def test_the_rules_for_other_gpus_give_right_values(scaling):
    with unmeasured_gpu():
        for shape in ((144, 272, 160), (133, 259, 141)):
            check_linear(random_linear(*shape, BF16, "cuda"), scaling, "relu")


@each_scaling
def test_a_repeated_step_finds_its_plans(scaling):
    operands, grad = step_operands(LINEAR, UNALIGNED, "cuda")
    LINEAR.run(operands, scaling, grad)
    before = lt.cache_info()
    LINEAR.run(operands, scaling, grad)
    after = lt.cache_info()
    assert after.misses == before.misses
    assert after.hits >= before.hits + 3


@each_scaling
def test_tuning_keeps_the_values_right(request, scaling):
    request.addfinalizer(lt.cache_clear)
    operands = random_linear(144, 272, 160, BF16, "cuda")
    with lt.autotune(progress=False):
        check_linear(operands, scaling, "relu")
    assert_ran_in_fp8(lt.explain(check_linear, operands, scaling, "relu"))
