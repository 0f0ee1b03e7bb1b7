"""`matmul_epilogue` on FP8 operands: every epilogue, scale layout, batch and output scale."""

import itertools
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import (
    BF16,
    E4M3,
    E5M2,
    FLOATS,
    FORMATS,
    assert_ran_in_fp8,
    assert_refused,
    bits,
    needs_hopper,
)
from tests.support.fp8_matmul import (
    GRAINS,
    USUAL,
    assert_right,
    each_epilogue,
    each_usual_pair,
    fp8_operands,
)
from tests.support.layouts import LAYOUTS, TRANSPOSES
from tests.support.oracle import assert_equal, name_of

ALIGNED, UNALIGNED = (144, 272, 160), (133, 259, 141)

each_shape = pytest.mark.parametrize("shape", [ALIGNED, UNALIGNED], ids=name_of)


def check_epilogue(epilogue, operands, **options):
    result = lt.matmul_epilogue(**operands, epilogue=epilogue, **options)
    assert_right(result, epilogue, operands, **options)
    return result


@each_epilogue
@each_usual_pair
@each_shape
def test_values(device, epilogue, grains, shape):
    check_epilogue(epilogue, fp8_operands(epilogue, shape, grains, device))
    operands = fp8_operands(epilogue, shape, grains, device, with_c=True)
    check_epilogue(epilogue, operands, alpha=-0.75, beta=0.5)


@each_epilogue
@pytest.mark.parametrize("route", ["fused", "unfused", "dequantized"])
def test_routes(device, epilogue, route):
    with lt.force_route(route):
        for grains in USUAL:
            check_epilogue(epilogue, fp8_operands(epilogue, (48, 144, 128), grains, device))


@each_epilogue
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=name_of)
def test_other_output_dtypes(device, epilogue, dtype):
    for grains in USUAL:
        operands = fp8_operands(epilogue, (48, 144, 128), grains, device, dtype=dtype, with_c=True)
        check_epilogue(epilogue, operands, out_dtype=dtype)


@pytest.mark.parametrize("grains", list(itertools.product(GRAINS, repeat=2)), ids="-".join)
@pytest.mark.parametrize("shape", [(256, 384, 384), (384, 640, 256), UNALIGNED], ids=name_of)
def test_every_pair_of_scale_layouts(device, grains, shape):
    check_epilogue("bias", fp8_operands("bias", shape, grains, device))


@each_usual_pair
@pytest.mark.parametrize("formats", list(itertools.product(FORMATS, repeat=2)), ids=name_of)
def test_every_pair_of_formats(device, grains, formats):
    """cuBLASLt has no product of e5m2 with e5m2."""
    check_epilogue("none", fp8_operands("none", ALIGNED, grains, device, formats=formats))


@each_usual_pair
def test_fast_accumulation(device, grains):
    check_epilogue("none", fp8_operands("none", (48, 1024, 64), grains, device), fast_accum=True)


@each_usual_pair
@pytest.mark.parametrize("epilogue", ["relu_aux_bias", "dgelu_bgrad", "bgrada", "bgradb"])
def test_sizes_of_zero_and_one(device, grains, epilogue):
    for shape in itertools.product((0, 1, 16), repeat=3):
        check_epilogue(epilogue, fp8_operands(epilogue, shape, grains, device, with_c=True))


@each_usual_pair
@each_shape
def test_transposes(device, grains, shape):
    operands = fp8_operands("bias", shape, grains, device)
    for of_a, of_b in itertools.product(TRANSPOSES.values(), repeat=2):
        check_epilogue("bias", operands | {"a": of_a(operands["a"]), "b": of_b(operands["b"])})


@each_usual_pair
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_of_each_operand(device, grains, layout):
    operands = fp8_operands("bias", (48, 272, 144), grains, device, with_c=True)
    check_epilogue("bias", operands)
    for name, tensor in operands.items():
        check_epilogue("bias", operands | {name: LAYOUTS[layout](tensor)})


@each_usual_pair
@pytest.mark.parametrize("epilogue", ["gelu_aux_bias", "drelu_bgrad"])
@pytest.mark.parametrize("batches", [((3,), (3,)), ((3,), ()), ((), (3,)), ((2, 1), (3,))], ids=str)
def test_batches_with_their_own_or_shared_scales(device, grains, epilogue, batches):
    for shape in ((48, 144, 144), (5, 131, 9)):
        operands = fp8_operands(epilogue, shape, grains, device, batches=batches, with_c=True)
        check_epilogue(epilogue, operands)
        shared = fp8_operands(epilogue, shape, grains, device)
        check_epilogue(epilogue, operands | {k: shared[k] for k in ("a_scale", "b_scale")})


@each_usual_pair
@pytest.mark.parametrize("c_scale", [0.0, 0.375])
def test_c_is_multiplied_by_its_scale(device, grains, c_scale):
    """With a zero there, cuBLASLt before 13.2 hangs."""
    operands = fp8_operands("bias", ALIGNED, grains, device, with_c=True)
    check_epilogue("bias", operands | {"c_scale": torch.tensor([c_scale], device=device)}, beta=2)


@each_usual_pair
@each_shape
def test_amax_of_a_16_bit_output(device, grains, shape):
    operands = fp8_operands("bias", shape, grains, device)
    operands["bias"][-1] = -20
    check_epilogue("bias", operands, amax=True)


@each_usual_pair
@each_shape
@pytest.mark.parametrize("epilogue", ["none", "relu_bias", "gelu_aux_bias"])
@pytest.mark.parametrize("fp8", FORMATS, ids=name_of)
def test_an_fp8_output_saturates_and_amax_does_not(device, grains, shape, epilogue, fp8):
    operands = fp8_operands(epilogue, shape, grains, device, with_c=True)
    out_scale = torch.tensor([3 / torch.finfo(fp8).max], device=device)
    result = check_epilogue(epilogue, operands, out_dtype=fp8, out_scale=out_scale, amax=True)
    assert result.amax.item() > 3


def test_amax_starts_from_zero_in_every_call(device):
    ones, scale = torch.ones(32, 32, device=device).to(E4M3), torch.ones(1, device=device)
    for size in (4.0, 0.25):
        result = lt.matmul_epilogue(
            ones,
            ones,
            a_scale=scale * size,
            b_scale=scale,
            out_scale=scale,
            out_dtype=E4M3,
            amax=True,
        )
        assert result.amax.item() == 32 * size
        assert_equal(bits(result.out), bits(torch.full((32, 32), 32 * size).to(E4M3)))


@each_usual_pair
@pytest.mark.parametrize("epilogue", ["none", "relu_bias", "relu_aux", "gelu"])
def test_a_nan_fills_its_row(device, grains, epilogue):
    operands = fp8_operands(epilogue, (48, 144, 128), grains, device)
    operands["a"].view(torch.uint8)[7, 130] = 127
    out = lt.matmul_epilogue(**operands, epilogue=epilogue).out
    assert_equal(out.isnan().cpu(), (torch.arange(48) == 7)[:, None].expand(48, 128))


def test_bad_arguments(device):
    operands = fp8_operands("none", (19, 272, 141), ("row", "row"), device)
    ones = partial(torch.ones, device=device)
    other = "cpu" if device == "cuda" else "meta"
    for changes, *shown in (
        ({"a_scale": ones(17, 1)}, "a_scale", "17"),
        ({"b_scale": ones(1, 17)}, "b_scale", "17", "141"),
        ({"b_scale": ones(2, 3)}, "b_scale", "2, 3"),
        ({"b_scale": None}, "b_scale"),
        ({"a_scale": ones(19, 1, dtype=torch.int32)}, "int"),
        ({"b_scale": ones(1, device=other)}, other, device),
        ({"b": ones(272, 141, dtype=BF16), "b_scale": None}, "bfloat16", "e4m3"),
        ({"out_dtype": E4M3, "out_scale": ones(17)}, "out_scale", "17"),
        ({"c": ones(19, 141, dtype=BF16), "c_scale": ones(17)}, "c_scale", "17"),
        ({"out_dtype": torch.float64}, "float64"),
    ):
        assert_refused(partial(lt.matmul_epilogue, **operands | changes), *shown)
    check_epilogue("none", operands)


def test_a_gradient_is_refused_and_never_a_silent_zero(device):
    operands = fp8_operands("bias", (16, 32, 48), USUAL[0], device)
    operands["a_scale"].requires_grad_()
    assert_refused(lambda: lt.matmul_epilogue(**operands, epilogue="bias").out.sum().backward())


def test_autocast_leaves_fp8_operands_and_scales_alone(device):
    operands = fp8_operands("none", (16, 32, 48), USUAL[1], device)
    with torch.autocast(device, BF16):
        out = lt.matmul_epilogue(**operands).out
    assert_equal(out, lt.matmul_epilogue(**operands).out)


def test_compiled(device):
    operands = fp8_operands("gelu_aux_bias", (21, 144, 100), USUAL[2], device)
    options = {"out_dtype": E5M2, "out_scale": torch.ones(1, device=device), "amax": True}

    def fn(operands):
        result = lt.matmul_epilogue(**operands, epilogue="gelu_aux_bias", **options)
        return result.out.float(), result.aux, result.amax

    torch.compiler.reset()
    assert_equal(torch.compile(fn, backend="aot_eager", fullgraph=True)(operands), fn(operands))


@each_usual_pair
def test_opcheck(device, grains):
    """The schema test of PyTorch 2.11 cannot compare FP8 tensors."""
    operands = fp8_operands("relu_aux_bias", (21, 144, 100), grains, device)
    arguments = operands.pop("a"), operands.pop("b"), "relu_aux_bias"
    tests = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    op = torch.ops.torch_ltmatmul.lt_matmul_epilogue.default
    results = torch.library.opcheck(op, arguments, operands | {"amax": True}, test_utils=tests)
    assert results == dict.fromkeys(tests, "SUCCESS")


@pytest.mark.gpu
@needs_hopper
@each_usual_pair
@each_epilogue
def test_the_product_runs_in_fp8(grains, epilogue):
    for shape in ((256, 384, 128), UNALIGNED):
        operands = fp8_operands(epilogue, shape, grains, "cuda")
        gemms = lt.explain(lt.matmul_epilogue, **operands, epilogue=epilogue)
        assert_ran_in_fp8(gemms)
        assert [(gemm.op, gemm.m, gemm.n) for gemm in gemms] == [("matmul_epilogue", *shape[::2])]


@pytest.mark.gpu
@each_usual_pair
@each_shape
def test_a_graph_reads_the_scales_anew(grains, shape):
    operands = fp8_operands("bias", shape, grains, "cuda")
    out_scale = torch.ones(1, device="cuda")
    options = {"epilogue": "bias", "out_dtype": E4M3, "out_scale": out_scale, "amax": True}
    lt.matmul_epilogue(**operands, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = lt.matmul_epilogue(**operands, **options)
    for factor in (3, 0.1):
        for scale in (operands["a_scale"], operands["b_scale"], out_scale):
            scale *= factor
        graph.replay()
        expected = lt.matmul_epilogue(**operands, **options)
        assert_equal([bits(captured.out), captured.amax], [bits(expected.out), expected.amax])
