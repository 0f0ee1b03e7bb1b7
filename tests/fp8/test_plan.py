"""`Plan` on FP8 operands, with scales in cuBLASLt's own layouts."""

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
    FP32,
    assert_ran_in_fp8,
    assert_refused,
    needs_hopper,
)
from tests.support.fp8_matmul import (
    USUAL,
    assert_right,
    each_epilogue,
    each_usual_pair,
    fp8_operands,
)
from tests.support.layouts import column_major
from tests.support.oracle import assert_equal, name_of, offset_copy

gpu = pytest.mark.gpu
pytestmark = needs_hopper

M, K, N = SHAPE = (256, 640, 384)
TENSOR, ROW, BLOCKS = USUAL
FP4 = torch.float4_e2m1fn_x2


def packed(operands, grains):
    """The operands as a plan takes them."""
    return operands | {
        "b": column_major(operands["b"]),
        "a_scale": lt.pack_scales(operands["a_scale"], grains[0]),
        "b_scale": lt.pack_scales(operands["b_scale"].mT, grains[1]),
    }


def check_plan(epilogue, operands, grains, *, certain=True, **options):
    """Builds, runs and judges a plan. Unless it is `certain` to exist, a refusal passes too."""
    inputs = packed(operands, grains)
    if not certain and not lt.supported(**inputs, epilogue=epilogue, **options):
        assert_unsupported(inputs, epilogue=epilogue, **options)
        return
    plan = lt.Plan(**inputs, epilogue=epilogue, **options)
    scale = {name: options[name] for name in options.keys() & {"out_scale"}}
    assert_right(plan(**inputs, **scale), epilogue, operands, **options)


def assert_unsupported(inputs, **options):
    assert not lt.supported(**inputs, **options)
    with pytest.raises(lt.UnsupportedError):
        lt.Plan(**inputs, **options)


def single(value):
    return torch.tensor([value], device="cuda")


@gpu
@each_epilogue
@each_usual_pair
def test_every_epilogue(epilogue, grains):
    """The library lacks sums of a and b, and the filter may refuse ReLU for hiding a NaN."""
    missing = epilogue in ("bgrada", "bgradb") or ("aux" in epilogue and grains != TENSOR)
    operands = fp8_operands(epilogue, SHAPE, grains, "cuda")
    check_plan(epilogue, operands, grains, certain=not missing and "relu" not in epilogue)


@gpu
@pytest.mark.parametrize("grains", [*USUAL, ("1x128", "1x128"), ("128x128", "1x128")], ids="-".join)
@pytest.mark.parametrize("shape", [SHAPE, (136, 384, 264), (16, 144, 24)], ids=name_of)
def test_every_scale_mode(grains, shape):
    operands = fp8_operands("none", shape, grains, "cuda")
    assert_ran_in_fp8(lt.explain(check_plan, "none", operands, grains))


@gpu
def test_four_rows_in_one_block():
    """Packed, their one scale has the shape that four scales for 1x128 blocks have."""
    grains = ("128x128", "1x128")
    check_plan("none", fp8_operands("none", (4, 128, 64), grains, "cuda"), grains, certain=False)


@gpu
@each_usual_pair
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_output_dtypes_with_alpha_and_beta(grains, dtype):
    operands = fp8_operands("none", SHAPE, grains, "cuda", dtype=dtype, with_c=True)
    options = {"out_dtype": dtype, "alpha": -0.75, "beta": 0.5}
    check_plan("none", operands, grains, certain=dtype == BF16 or grains == TENSOR, **options)


@gpu
@each_usual_pair
@pytest.mark.parametrize("formats", [(E5M2, E4M3), (E4M3, E5M2)], ids=name_of)
def test_mixed_formats(grains, formats):
    operands = fp8_operands("none", SHAPE, grains, "cuda", formats=formats)
    check_plan("none", operands, grains, certain=grains == TENSOR)


@gpu
@each_usual_pair
def test_fast_accumulation(grains):
    operands = fp8_operands("bias", SHAPE, grains, "cuda")
    check_plan("bias", operands, grains, certain=grains != BLOCKS, fast_accum=True)


@gpu
@each_usual_pair
@pytest.mark.parametrize("shared", [False, True], ids=["own_scales", "shared_scales"])
def test_batches(grains, shared):
    operands = fp8_operands("bias", (40, 384, 136), grains, "cuda", batches=((3,), (3,)))
    if shared:
        operands |= {name: operands[name][0] for name in ("a_scale", "b_scale")}
    check_plan("bias", operands, grains)


@gpu
@each_usual_pair
@pytest.mark.parametrize("c_scale", [0.0, 0.375])
def test_c_is_multiplied_by_its_scale_and_left_as_it_was(grains, c_scale):
    """With a zero there, cuBLASLt before 13.2 hangs."""
    operands = fp8_operands("none", SHAPE, grains, "cuda", with_c=True)
    c = operands["c"].clone()
    check_plan("none", operands | {"c_scale": single(c_scale)}, grains, beta=2)
    assert_equal(operands["c"], c)


@gpu
@pytest.mark.parametrize("epilogue", ["none", "gelu_bias"])
@pytest.mark.parametrize("fp8", FORMATS, ids=name_of)
def test_an_fp8_output_with_amax(epilogue, fp8):
    """The library writes e5m2 only if an operand is e5m2."""
    operands = fp8_operands(epilogue, SHAPE, TENSOR, "cuda", formats=(fp8, E4M3))
    out_scale = single(3 / torch.finfo(fp8).max)
    check_plan(epilogue, operands, TENSOR, out_dtype=fp8, out_scale=out_scale, amax=True)


@gpu
def test_an_fp8_output_with_alpha_on_the_device():
    """The library then wants an address for c, and refuses the output's."""
    operands = fp8_operands("none", SHAPE, TENSOR, "cuda")
    inputs = packed(operands, TENSOR) | {"out_scale": single(0.05)}
    result = lt.Plan(**inputs, out_dtype=E4M3, alpha=single(0.5))(**inputs)
    assert_right(result, "none", operands, alpha=0.5, out_dtype=E4M3, out_scale=inputs["out_scale"])


@gpu
def test_row_scales_with_one_row():
    check_plan("none", fp8_operands("none", (1, K, N), ROW, "cuda"), ROW)


def test_a_broken_rule_of_a_scale_mode_is_named(device):
    blocks = packed(fp8_operands("none", (6, K, N), BLOCKS, device), BLOCKS)
    with pytest.raises(lt.UnsupportedError, match="multiples of 4, but got M = 6"):
        lt.Plan(**blocks)

    ones = partial(torch.ones, device=device)
    sizes = {"a_scale": (M, K // 32), "b_scale": (N, K // 32), "out_block_scale": (M, N // 32)}
    inputs = packed(fp8_operands("none", SHAPE, TENSOR, device), TENSOR)
    inputs |= {name: lt.pack_scales(ones(size), "mxfp8") for name, size in sizes.items()}
    with pytest.raises(lt.UnsupportedError, match="takes no out_scale"):
        lt.Plan(**inputs, out_dtype=E4M3, out_scale=ones(1))


@gpu
def test_a_graph_with_given_buffers_allocates_nothing_and_reads_the_scales_anew():
    operands = fp8_operands("none", SHAPE, TENSOR, "cuda")
    inputs = packed(operands, TENSOR) | {"out_scale": single(0.05)}
    plan = lt.Plan(**inputs, out_dtype=E4M3, amax=True)
    buffers = {
        "out": torch.empty(M, N, dtype=E4M3, device="cuda"),
        "amax": single(1e9),
        "workspace": torch.empty(plan.workspace_size, dtype=torch.uint8, device="cuda"),
    }
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    plan(**inputs, **buffers)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = plan(**inputs, **buffers)
    assert result.amax.data_ptr() == buffers["amax"].data_ptr()
    for factor in (0.5, 0.25):  # the maximum of the call before must not linger
        for scale in (operands["a_scale"], inputs["a_scale"], inputs["out_scale"]):
            scale *= factor
        graph.replay()
        options = {"out_dtype": E4M3, "out_scale": inputs["out_scale"], "amax": True}
        assert_right(result, "none", operands, **options)


@gpu
@each_usual_pair
def test_every_candidate_of_a_plan_from_meta_tensors_is_right(grains):
    operands = fp8_operands("bias", SHAPE, grains, "cuda")
    inputs = packed(operands, grains)
    examples = {name: tensor.to("meta") for name, tensor in inputs.items()}
    plan = lt.Plan(**examples, epilogue="bias")
    timed = plan.autotune(**inputs, n=4)
    assert all(candidate.microseconds < float("inf") for candidate in timed)
    for i in range(len(timed)):
        plan.select(i)
        assert_right(plan(**inputs), "bias", operands)


@gpu
def test_a_call_must_keep_the_layout_of_its_scales():
    operands = fp8_operands("none", SHAPE, BLOCKS, "cuda")
    inputs = packed(operands, BLOCKS)
    plan = lt.Plan(**inputs)
    scale = inputs["a_scale"]
    for broken in (operands["a_scale"], offset_copy(scale, 1), scale.cpu(), scale.half(), None):
        assert_refused(partial(plan, **inputs | {"a_scale": broken}), "a_scale")
    assert_right(plan(**inputs), "none", operands)


def test_what_hopper_cannot_do_in_one_call_is_refused(device):
    def inputs(grains=TENSOR, shape=SHAPE, **options):
        return packed(fp8_operands("none", shape, grains, device, **options), grains)

    usual = inputs()
    assert_unsupported(usual | {"b": usual["b"].contiguous()})
    assert_unsupported(usual | {"a": column_major(usual["a"])})
    assert_unsupported(usual | {"a_scale": offset_copy(usual["a_scale"], 1)})
    assert_unsupported(usual, amax=True)
    assert_unsupported(inputs(shape=(M, K + 8, N)))
    assert_unsupported(inputs(formats=(E5M2, E5M2)))
    assert_unsupported(inputs(("row", "tensor")))
    assert_unsupported(inputs(("128x128", "128x128")))
    assert_unsupported(inputs(ROW), out_dtype=E4M3)


@pytest.mark.parametrize(
    ("layout", "block", "dtype"),
    [("mxfp8", 32, E4M3), ("nvfp4", 16, FP4)],
    ids=["mxfp8", "nvfp4"],
)
def test_the_modes_of_blackwell_are_well_formed_and_refused(device, layout, block, dtype):
    def factor(rows):
        columns = K if dtype == E4M3 else K // 2
        return torch.zeros(rows, columns, dtype=torch.uint8, device=device).view(dtype)

    def scales(rows, columns):
        return lt.pack_scales(torch.ones(rows, columns // block, device=device), layout)

    inputs = {"a": factor(M), "b": factor(N).T, "a_scale": scales(M, K), "b_scale": scales(N, K)}
    assert_unsupported(inputs)
    if layout == "mxfp8":
        assert_unsupported(inputs, out_dtype=E4M3, out_block_scale=scales(M, N))
    assert_refused(partial(lt.supported, **inputs | {"a_scale": scales(M + 128, K)}), "384")


def nvfp4_request(device, n=N, batch=()):
    """The arguments of a plan with FP4 operands and an FP4 output."""

    def scales(rows, columns):
        blocks = -(-columns // 16)
        return lt.pack_scales(torch.ones(*batch, rows, blocks, device=device), "nvfp4")

    return {
        "a": fp4_zeros(*batch, M, K // 2, device=device),
        "b": fp4_zeros(*batch, n, K // 2, device=device).mT,
        "a_scale": scales(M, K),
        "b_scale": scales(n, K),
        "out_dtype": FP4,
        "out_block_scale": scales(M, n),
    }


def fp4_zeros(*sizes, device):
    return torch.zeros(sizes, dtype=torch.uint8, device=device).view(FP4)


@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batched"])
def test_an_fp4_output_is_well_formed_and_refused_only_for_its_gpu(device, batch):
    request = nvfp4_request(device, batch=batch)
    assert request["out_block_scale"].shape == (*batch, M, N // 16)
    ones = partial(torch.ones, device=device)
    for changes in (
        {},
        {"out_scale": ones(1)},
        {"out_dtype": None, "out": fp4_zeros(*batch, M, N // 2, device=device)},
        {"epilogue": "bias", "bias": ones(N, dtype=BF16), "c": ones(M, N, dtype=BF16)},
    ):
        with pytest.raises(lt.UnsupportedError, match=r"a plan needs|no safe algorithm"):
            lt.Plan(**request | changes)


def test_what_no_gpu_can_do_with_an_fp4_output_is_refused(device):
    for request, reason in (
        (nvfp4_request(device, n=48), "K = 640 and N = 48"),
        (nvfp4_request(device) | {"c": torch.ones(M, N, device=device)}, "16-bit c"),
        (nvfp4_request(device) | {"amax": True}, "amax"),
    ):
        with pytest.raises(lt.UnsupportedError, match=reason):
            lt.Plan(**request)


def test_a_malformed_fp4_output_raises_and_shows_the_values():
    request = nvfp4_request("cpu")
    fp8 = packed(fp8_operands("none", SHAPE, TENSOR, "cpu"), TENSOR)
    mxfp8 = lt.pack_scales(torch.ones(M, N // 32), "mxfp8")
    for changes, *shown in (
        ({"out": fp4_zeros(M, N, device="cpu")}, "256, 192", "256, 384"),
        ({"out_block_scale": None}, "out_block_scale", "None"),
        ({"out_block_scale": mxfp8}, "out_block_scale", "e8m0"),
        ({"out_block_scale": request["a_scale"]}, "256, 24", "256, 40"),
        ({"out_dtype": E4M3}, "out_block_scale", "mxfp8"),
        (nvfp4_request("cpu", n=33), "N = 33"),
        (fp8, "out_dtype", "float4"),
    ):
        assert_refused(partial(lt.supported, **request | changes), *shown)


def test_a_malformed_question_raises_and_shows_the_values():
    operands = fp8_operands("none", SHAPE, BLOCKS, "meta")
    inputs = packed(operands, BLOCKS)
    ones = partial(torch.ones, device="meta")
    for changes, *shown in (
        ({"a_scale": operands["a_scale"]}, "a_scale", "256, 5", "5, 256"),
        ({"b_scale": operands["b_scale"].mT.contiguous()}, "b_scale", "3, 5", "3, 8"),
        ({"a_scale": inputs["a_scale"].half()}, "a_scale", "float16"),
        ({"b_scale": None}, "b_scale"),
        ({"b": inputs["b"].to(BF16)}, "bfloat16", "e4m3"),
        ({"a": inputs["a"].to(BF16), "b": inputs["b"].to(BF16)}, "a_scale", "bfloat16"),
        ({"c_scale": ones(1)}, "c_scale"),
        ({"out_scale": ones(1)}, "out_scale"),
        ({"out_dtype": E4M3, "out_scale": ones(17)}, "out_scale", "17"),
        ({"out_dtype": FP32, "out_block_scale": ones(1)}, "out_block_scale"),
    ):
        assert_refused(partial(lt.supported, **inputs | changes), *shown)
