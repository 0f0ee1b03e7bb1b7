"""`matmul_epilogue`: all sixteen epilogues, alpha and beta, batches, layouts and gradients."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

import torch_ltmatmul as lt
from tests.support.layouts import LAYOUTS, TRANSPOSES
from tests.support.oracle import (
    ACTIVATIONS,
    DTYPES,
    HALF_DTYPES,
    assert_accurate,
    assert_equal,
    away_from_kink,
    check,
    integers,
    library_gelu_eps,
    name_of,
    randn,
)

FORWARD = (
    *("none", "bias"),
    *("relu", "relu_bias", "relu_aux", "relu_aux_bias"),
    *("gelu", "gelu_bias", "gelu_aux", "gelu_aux_bias"),
)
EPILOGUES = (*FORWARD, "drelu", "drelu_bgrad", "dgelu", "dgelu_bgrad", "bgrada", "bgradb")

each_epilogue = pytest.mark.parametrize("epilogue", EPILOGUES)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)


def pack_mask(bits):
    padded = torch.nn.functional.pad(bits.int(), (0, -bits.shape[-1] % 128))
    octets = padded.unflatten(-1, (padded.shape[-1] // 8, 8))
    return (octets << torch.arange(8, device=bits.device)).sum(-1).to(torch.uint8)


def unpack_mask(mask, columns):
    bits = mask.int().unsqueeze(-1) >> torch.arange(8, device=mask.device)
    return (bits & 1).bool().flatten(-2)[..., :columns]


def linear_part(a, b, bias=None, c=None, alpha=1, beta=1):
    out = alpha * (a @ b)
    out = out if c is None else out + beta * c
    return out if bias is None else out + bias.unsqueeze(-2)


def stock_matmul_epilogue(a, b, epilogue, aux=None, **terms):
    """`(out, pre-activation, bias_grad)` from stock ops."""
    out = pre_activation = linear_part(a, b, **terms)
    if epilogue.startswith("relu"):
        out = out.relu()
    elif epilogue.startswith("gelu"):
        out = ACTIVATIONS["gelu_tanh"](out)
    elif epilogue.startswith("drelu"):
        out = out * unpack_mask(aux, out.shape[-1])
    elif epilogue.startswith("dgelu"):
        out = torch.ops.aten.gelu_backward(out, aux, approximate="tanh")
    *batch, m, n = out.shape
    sums = {"bgrada": a.sum(-1).expand(*batch, m), "bgradb": b.sum(-2).expand(*batch, n)}
    return out, pre_activation, sums.get(epilogue, out.sum(-2))


def operands_for(epilogue, shape, dtype, device, a_batch=(), b_batch=(), with_c=False):
    m, k, n = shape
    make = partial(randn, dtype=dtype, device=device)
    out_shape = (*torch.broadcast_shapes(a_batch, b_batch), m, n)
    operands = {"a": make(*a_batch, m, k), "b": make(*b_batch, k, n, scale=max(k, 1) ** -0.5)}
    if epilogue.endswith("bias"):
        operands["bias"] = make(n)
    if epilogue.startswith("drelu"):
        operands["aux"] = pack_mask(make(*out_shape) > 0)
    if epilogue.startswith("dgelu"):
        operands["aux"] = make(*out_shape)
    if with_c:
        operands["c"] = make(*out_shape)
    return operands


def eps_of(epilogue, tensor):
    eps = library_gelu_eps(tensor.dtype, tensor.device.type) if "gelu" in epilogue else None
    return 5 * eps if eps and epilogue.startswith("dgelu") else eps


def check_epilogue(epilogue, operands, layouts=None, **scalars):
    """Judges every output. `layouts` apply to our operands only, by name."""
    ours = {**operands, **{name: fn(operands[name]) for name, fn in (layouts or {}).items()}}
    result = lt.matmul_epilogue(**ours, epilogue=epilogue, **scalars)
    doubles = {name: t.double() if t.is_floating_point() else t for name, t in operands.items()}
    stock = stock_matmul_epilogue(**operands, epilogue=epilogue, **scalars)
    exact = stock_matmul_epilogue(**doubles, epilogue=epilogue, **scalars)
    (*rows, n), k = exact[0].shape, operands["a"].shape[-1]
    judge = partial(assert_accurate, terms=max(k, rows[-1]), scale=0.5)
    eps = eps_of(epilogue, result.out)

    judge(result.out, stock[0], exact[0], eps=eps, what="out")
    assert result.out.is_contiguous()
    assert result.amax is None
    if epilogue.startswith("relu_aux"):
        assert (result.aux.dtype, result.aux.shape) == (torch.uint8, (*rows, 16 * -(-n // 128)))
        clear = exact[1].abs() > 0.05
        assert_equal(unpack_mask(result.aux, n)[clear], exact[1][clear] > 0)
    elif epilogue.startswith("gelu_aux"):
        judge(result.aux, stock[1], exact[1], what="aux")
    else:
        assert result.aux is None
    if "bgrad" in epilogue:
        scale = 0.5 * math.sqrt({"bgrada": k, "bgradb": 1}.get(epilogue, rows[-1]))
        judge(result.bias_grad, stock[2], exact[2], eps=eps, scale=scale, what="bias_grad")
    else:
        assert result.bias_grad is None


@each_dtype
@each_epilogue
@pytest.mark.parametrize("route", [(), ("unfused",)], ids=["default", "unfused"])
@pytest.mark.parametrize("shape", [(48, 64, 136), (37, 63, 45)], ids=name_of)
def test_values(device, dtype, epilogue, route, shape):
    with lt.force_route(*route):
        check_epilogue(epilogue, operands_for(epilogue, shape, dtype, device))
        operands = operands_for(epilogue, shape, dtype, device, with_c=True)
        check_epilogue(epilogue, operands, alpha=-0.75, beta=0.5)


@pytest.mark.gpu
@each_epilogue
@pytest.mark.parametrize(
    "shape", [(1024, 512, 1536), (1001, 255, 777), (16, 8192, 64)], ids=name_of
)
def test_values_at_larger_sizes(epilogue, shape):
    operands = operands_for(epilogue, shape, torch.bfloat16, "cuda")
    for route in ("padded", "unpadded"):
        with lt.force_route(route):
            check_epilogue(epilogue, operands)
    torch.backends.cuda.matmul.allow_tf32 = "gelu" not in epilogue
    check_epilogue(epilogue, operands_for(epilogue, shape, torch.float32, "cuda"))


@each_epilogue
def test_sizes_of_zero_and_one(device, epilogue):
    for shape in itertools.product((0, 1, 16), repeat=3):
        operands = operands_for(epilogue, shape, torch.float16, device, with_c=True)
        check_epilogue(epilogue, operands, alpha=0.5, beta=2)
    check_epilogue(epilogue, operands_for(epilogue, (8, 8, 8), torch.float16, device, (0,)))


@each_dtype
def test_bias_is_added_after_alpha(device, dtype):
    ones = torch.ones(16, 16, dtype=dtype, device=device)
    result = lt.matmul_epilogue(ones, ones, "bias", bias=ones[0], c=3 * ones, alpha=0.5, beta=2)
    assert_equal(result.out, 15 * ones)


def test_a_beta_of_zero_ignores_c_as_addmm_does(device):
    ones = torch.ones(16, 16, device=device)
    assert_equal(lt.matmul_epilogue(ones, ones, c=ones * math.nan, beta=0).out, 16 * ones)


def test_alpha_and_beta_are_not_part_of_the_plan(device):
    operands = operands_for("bias", (16, 32, 24), torch.float64, device, with_c=True)
    for alpha, beta in ((1, 1), (0, 1), (1, 0), (0.1, 1 / 3), (-2, -1)):
        check_epilogue("bias", operands, alpha=alpha, beta=beta)


@each_epilogue
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_transposes(device, epilogue, dtype):
    operands = operands_for(epilogue, (40, 64, 48), dtype, device)
    for of_a, of_b in itertools.product(TRANSPOSES.values(), repeat=2):
        check_epilogue(epilogue, operands, {"a": of_a, "b": of_b})


@pytest.mark.parametrize("epilogue", ["relu_aux_bias", "gelu_aux_bias", "dgelu_bgrad", "bgrada"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [(), (3,)], ids=["single", "batch"])
def test_layouts(device, epilogue, layout, batch):
    operands = operands_for(epilogue, (24, 32, 40), torch.float16, device, batch, batch, True)
    check_epilogue(epilogue, operands)
    for name in operands:
        check_epilogue(epilogue, operands, {name: LAYOUTS[layout]})


@pytest.mark.parametrize("offset", [1, 2, 16])
def test_a_mask_inside_a_larger_buffer(device, offset):
    def embed(mask):
        return torch.nn.functional.pad(mask, (offset, offset), value=255)[..., offset:-offset]

    operands = operands_for("drelu_bgrad", (24, 32, 136), torch.bfloat16, device)
    check_epilogue("drelu_bgrad", operands, {"aux": embed})


@each_epilogue
@pytest.mark.parametrize(
    ("a_batch", "b_batch"),
    [((3,), (3,)), ((3,), ()), ((), (3,)), ((1,), (3,)), ((2, 1), (1, 3)), ((2, 3), (3,))],
    ids=str,
)
def test_batches_broadcast(device, epilogue, a_batch, b_batch):
    for dtype, shape in ((torch.bfloat16, (24, 32, 40)), (torch.float32, (5, 7, 9))):
        operands = operands_for(epilogue, shape, dtype, device, a_batch, b_batch, with_c=True)
        check_epilogue(epilogue, operands, beta=0.5)


@pytest.mark.parametrize("bias_batch", [(3,), (2, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("n", [40, 9])
def test_bias_and_c_broadcast(device, bias_batch, n):
    make = partial(randn, dtype=torch.bfloat16, device=device)
    operands = operands_for("relu_bias", (24, 32, n), torch.bfloat16, device, (2, 3), (2, 3))
    for c_shape in ((n,), (24, 1), (24, n), (2, 1, 24, n)):
        check_epilogue("relu_bias", {**operands, "bias": make(*bias_batch, n), "c": make(*c_shape)})


@pytest.mark.gpu
@pytest.mark.parametrize("epilogue", ["bias", "relu_aux_bias", "dgelu_bgrad", "bgradb"])
@pytest.mark.parametrize("route", ["fused", "unfused"])
def test_more_batches_than_a_grid_dimension_holds(epilogue, route):
    operands = operands_for(epilogue, (4, 8, 8), torch.float16, "cuda", (65537,), (65537,))
    with lt.force_route(route):
        check_epilogue(epilogue, operands)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
@pytest.mark.parametrize("epilogue", ["none", "relu_bias", "relu_aux", "bgrada", "bgradb"])
@pytest.mark.parametrize("shape", [(24, 512, 40), (23, 511, 39)], ids=name_of)
def test_float32_output_is_never_rounded_to_16_bits(device, dtype, epilogue, shape):
    m, k, n = shape
    make = partial(integers, device=device, bound=60)
    a, b = make(m, k, dtype=dtype), make(k, n, dtype=dtype)
    terms = {"c": make(m, n, dtype=torch.float32) + 2.0**-4}
    if epilogue.endswith("bias"):
        terms["bias"] = make(n, dtype=torch.float32)
    result = lt.matmul_epilogue(a, b, epilogue, **terms, out_dtype=torch.float32)
    doubles = {name: tensor.double() for name, tensor in terms.items()}
    out, _, bias_grad = stock_matmul_epilogue(a.double(), b.double(), epilogue, **doubles)
    assert_equal(result.out, out.float())
    if "bgrad" in epilogue:
        assert_equal(result.bias_grad, bias_grad.float())


@pytest.mark.parametrize("writer", ["fused", "unfused"])
@pytest.mark.parametrize("reader", ["fused", "unfused"])
def test_a_mask_written_by_one_route_is_read_by_the_other(device, writer, reader):
    make = partial(integers, dtype=torch.float16, device=device)
    a, b, bias = make(40, 16), make(16, 200), make(200) + 0.5
    with lt.force_route(writer):
        forward = lt.matmul_epilogue(a, b, "relu_aux_bias", bias=bias)
    with lt.force_route(reader):
        backward = lt.matmul_epilogue(a, b, "drelu", aux=forward.aux)
    assert_equal(backward.out, (a @ b) * (forward.out > 0))


def test_outputs_that_were_not_asked_for_are_empty_in_the_op(device):
    ones = torch.ones(8, 8, device=device)
    out, *others = torch.ops.torch_ltmatmul.lt_matmul_epilogue(ones, ones)
    assert_equal(out, 8 * ones)
    assert [tensor.numel() for tensor in others] == [0, 0, 0]


def positional(matmul, epilogue, names, output=0, **scalars):
    def fn(*tensors):
        operands = dict(zip(names, tensors, strict=True))
        return matmul(**operands, epilogue=epilogue, **scalars)[output]

    return fn


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize("epilogue", FORWARD)
@pytest.mark.parametrize("batches", [((), ()), ((3,), ()), ((2, 1), (3,))], ids=str)
def test_gradients(device, dtype, epilogue, batches):
    operands = operands_for(epilogue, (24, 32, 45), dtype, device, *batches, with_c=True)
    scalars = {"alpha": -0.75, "beta": 0.5}
    pre_activation = linear_part(**{name: t.double() for name, t in operands.items()}, **scalars)
    grad = away_from_kink(torch.randn_like(pre_activation).to(dtype), pre_activation)
    ours, stock = (
        positional(fn, epilogue, operands, **scalars)
        for fn in (lt.matmul_epilogue, stock_matmul_epilogue)
    )
    check(ours, stock, *operands.values(), grad=grad, eps=eps_of(epilogue, grad))


@pytest.mark.parametrize("epilogue", ["bias", "relu_bias", "relu_aux_bias", "gelu_aux_bias"])
def test_first_and_second_derivatives_against_finite_differences(device, epilogue):
    make = partial(torch.randn, dtype=torch.float64, device=device, requires_grad=True)
    operands = {"a": make(2, 2, 3), "b": make(3, 2), "bias": make(2, 2), "c": make(2, 1)}
    fn = positional(lt.matmul_epilogue, epilogue, operands, alpha=0.5, beta=-2)
    with lt.force_route("unfused"):  # the library's GELU is too coarse for finite differences
        assert gradcheck(fn, tuple(operands.values()))
        assert gradgradcheck(fn, tuple(operands.values()))


def test_a_gradient_through_the_pre_activation_is_not_lost(device):
    operands = operands_for("gelu_aux_bias", (8, 16, 24), torch.float32, device)
    ours, stock = (
        positional(fn, "gelu_aux_bias", operands, output=1)
        for fn in (lt.matmul_epilogue, stock_matmul_epilogue)
    )
    check(ours, stock, *operands.values())


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
def test_gradients_of_a_float32_output(device, dtype):
    a, b = operands_for("none", (24, 32, 40), dtype, device).values()

    def ours(a, b):
        return lt.matmul_epilogue(a, b, out_dtype=torch.float32).out

    def stock(a, b):
        return (a @ b).to(torch.promote_types(a.dtype, torch.float32))

    check(ours, stock, a, b)


@pytest.mark.parametrize("epilogue", EPILOGUES[len(FORWARD) :])
def test_differentiating_a_backward_epilogue_raises(device, epilogue):
    operands = operands_for(epilogue, (8, 16, 24), torch.float32, device)
    operands["a"].requires_grad_()
    with pytest.raises(RuntimeError, match=epilogue):
        lt.matmul_epilogue(**operands, epilogue=epilogue).out.sum().backward()


def test_function_transforms_and_forward_mode(device):
    operands = operands_for("gelu_bias", (3, 4, 5), torch.float64, device)
    a, b, bias = operands.values()

    def derivatives(matmul):
        fn = positional(matmul, "gelu_bias", operands)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(fn(forward_ad.make_dual(a, a.cos()), b, bias)).tangent
        mapped = torch.func.vmap(fn, (0, None, None))(torch.stack([a, -a]), b, bias)
        return tangent, mapped, torch.func.jacrev(fn, (0, 1, 2))(a, b, bias)

    torch.testing.assert_close(derivatives(lt.matmul_epilogue), derivatives(stock_matmul_epilogue))


@pytest.mark.gpu
@each_dtype
@each_epilogue
def test_cublaslt_runs_the_epilogue_unless_told_not_to(dtype, epilogue):
    operands = operands_for(epilogue, (256, 128, 384), dtype, "cuda")
    if epilogue in ("bgrada", "bgradb"):  # they exist for the layout of a weight gradient
        operands["a"] = TRANSPOSES["column_major"](operands["a"])
    (gemm,) = lt.explain(lt.matmul_epilogue, **operands, epilogue=epilogue)
    assert gemm[:5] == ("matmul_epilogue", 256, 128, 384, dtype)
    assert (gemm.route, gemm.epilogue) == ("plain" if epilogue == "none" else "fused", epilogue)
    if epilogue != "none":
        with lt.force_route("unfused"):
            (gemm,) = lt.explain(lt.matmul_epilogue, **operands, epilogue=epilogue)
        assert (gemm.route, gemm.epilogue) == ("unfused", "none")
