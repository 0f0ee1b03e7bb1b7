"""`explain` shows that cuBLASLt ran and by which route, and every route gives right values."""

import contextlib
import itertools
from functools import partial

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import ON_HOPPER
from tests.support.oracle import (
    ACTIVATIONS,
    DTYPES,
    HALF_DTYPES,
    check_linear,
    library_gelu_eps,
    linear_operands,
    name_of,
    output_and_gradients,
    randn,
)
from torch_ltmatmul.testing import unmeasured_gpu

ALIGNED, UNALIGNED = (256, 128, 384), (250, 127, 381)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
each_half = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)


def inference(activation="none", bias=True, residual=False, dtype=torch.bfloat16, shape=ALIGNED):
    """The route and the epilogue of the one GEMM of a forward."""
    x, w, b = linear_operands(*shape, dtype, "cuda")
    r = randn(shape[0], shape[2], dtype=dtype, device="cuda") if residual else None
    (gemm,) = lt.explain(lt.linear, x, w, b if bias else None, activation, residual=r)
    assert gemm[:5] == ("forward", *shape, dtype)
    return gemm.route, gemm.epilogue


def training(activation="none", bias=True, dtype=torch.bfloat16, shape=ALIGNED):
    """The three GEMMs of a forward and its backward, by op."""
    x, w, b = linear_operands(*shape, dtype, "cuda")
    grad = randn(shape[0], shape[2], dtype=dtype, device="cuda")
    fn = partial(lt.linear, activation=activation)
    gemms = lt.explain(output_and_gradients, fn, (x, w, b if bias else None), grad)
    assert sorted(gemm.op for gemm in gemms) == ["forward", "grad_input", "grad_weight"]
    return {gemm.op: gemm for gemm in gemms}


def test_the_cpu_runs_no_cublaslt():
    gemms = lt.explain(lt.linear, torch.ones(4, 4), weight=torch.ones(4, 4))
    assert gemms == []
    assert "no cuBLASLt" in repr(gemms)


def test_the_library_is_that_of_pytorchs_cuda():
    assert lt.cublaslt_version() // 10000 == int(torch.version.cuda.split(".")[0])


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [ALIGNED, UNALIGNED], ids=name_of)
@pytest.mark.parametrize("rules", [contextlib.nullcontext, unmeasured_gpu], ids=["own", "cautious"])
def test_training_is_three_cublaslt_gemms(dtype, activation, shape, rules):
    m, k, n = shape
    with rules():
        gemms = training(activation, dtype=dtype, shape=shape)
    sizes = {op: (gemm.m, gemm.k, gemm.n) for op, gemm in gemms.items()}
    assert sizes == {"forward": (m, k, n), "grad_input": (m, n, k), "grad_weight": (n, m, k)}
    assert all(gemm.dtype == dtype and gemm.algorithm for gemm in gemms.values())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "last"),
    [
        ((512, 2048, 2048), "grad_weight"),
        ((511, 2049, 2049), "grad_weight"),
        ((513, 2048, 2048), "grad_input"),
        (ALIGNED, "grad_input"),
    ],
)
def test_the_inputs_gradient_is_last_but_for_few_tokens_on_a_large_weight(shape, last):
    assert list(training(shape=shape))[-1] == last
    check_linear(*linear_operands(*shape, torch.bfloat16, "cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(("trained", "ops"), [(0, ["grad_input"]), (1, ["grad_weight"]), (2, [])])
def test_only_the_needed_gradients_are_computed(trained, ops):
    operands = linear_operands(*ALIGNED, torch.bfloat16, "cuda")
    operands[trained].requires_grad_()
    loss = lt.linear(*operands, "gelu").sum()
    assert [gemm.op for gemm in lt.explain(loss.backward)] == ops


@pytest.mark.gpu
def test_a_gradient_that_autograd_does_not_ask_for_is_not_computed():
    x, w, b = (t.requires_grad_() for t in linear_operands(*ALIGNED, torch.bfloat16, "cuda"))
    gemms = lt.explain(torch.autograd.grad, lt.linear(x, w, b).sum(), x)
    assert [gemm.op for gemm in gemms] == ["grad_input"]


@pytest.mark.gpu
def test_double_backward_runs_our_gemms():
    x, w, b = (t.requires_grad_() for t in linear_operands(*ALIGNED, torch.float32, "cuda"))
    (dx,) = torch.autograd.grad(lt.linear(x, w, b, "gelu").sum(), x, create_graph=True)
    assert len(lt.explain(dx.square().sum().backward)) >= 4


@pytest.mark.gpu
def test_modules_and_leading_dimensions_make_one_gemm_a_layer():
    model = torch.nn.Sequential(lt.LinearActivation(64, 96, "silu"), lt.Linear(96, 32)).cuda()
    gemms = lt.explain(model, torch.randn(3, 5, 64, device="cuda"))
    assert [gemm[:4] for gemm in gemms] == [("forward", 15, 64, 96), ("forward", 15, 96, 32)]
    header, *rows = repr(gemms).splitlines()
    assert header.split() == list(lt.GemmRecord._fields)
    assert [row.split()[4] for row in rows] == ["float32"] * 2


@pytest.mark.gpu
def test_explain_nests_and_survives_an_exception():
    call = partial(lt.linear, *linear_operands(*ALIGNED, torch.bfloat16, "cuda"))
    inner = []
    outer = lt.explain(lambda: (call(), inner.extend(lt.explain(call)), call()))
    assert (len(outer), len(inner)) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        lt.explain(lambda: (call(), 1 / 0))
    call()
    assert len(lt.explain(call)) == 1


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("rules", [contextlib.nullcontext, unmeasured_gpu], ids=["own", "cautious"])
def test_bias_and_residual_ride_in_the_gemm(dtype, rules):
    with rules():
        assert inference(bias=False, dtype=dtype) == ("plain", "none")
        assert inference(dtype=dtype) == ("fused", "bias")
        assert inference(bias=False, residual=True, dtype=dtype) == ("fused", "none")
        assert inference(residual=True, dtype=dtype) == ("fused", "bias")


@pytest.mark.gpu
@each_half
def test_hopper_fuses_relu_and_tanh_gelu_in_inference(dtype):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these rules were measured on Hopper")
    assert inference("relu", dtype=dtype) == ("fused", "relu_bias")
    assert inference("gelu_tanh", dtype=dtype) == ("fused", "gelu_bias")
    assert inference("gelu_tanh", bias=False, dtype=dtype) == ("fused", "gelu")


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_an_unmeasured_gpu_fuses_no_activation(activation):
    with unmeasured_gpu():
        assert inference(activation) == ("unfused", "bias")
        assert training(activation)["forward"].route == "unfused"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_the_coarse_gelu_runs_in_full_precision_only_when_forced(dtype):
    assert inference("gelu_tanh", dtype=dtype) == ("unfused", "bias")
    with lt.force_route("fused"):
        assert inference("gelu_tanh", dtype=dtype) == ("fused", "gelu_bias")


@pytest.mark.gpu
@pytest.mark.parametrize("route", [(), ("fused",)], ids=["default", "forced"])
def test_what_cublaslt_cannot_fuse_follows_in_a_kernel(route):
    with lt.force_route(*route):
        assert inference("gelu") == ("unfused", "bias")
        assert inference("silu") == ("unfused", "bias")
        assert inference("relu", residual=True)[0] == "unfused"


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_forcing_unfused_leaves_a_bare_gemm(activation):
    with lt.force_route("unfused"):
        assert inference(activation, residual=True) == ("unfused", "none")


@pytest.mark.gpu
@each_dtype
def test_routes_of_the_bias_gradient(dtype):
    assert training(bias=False, dtype=dtype)["grad_weight"].route == "plain"
    with lt.force_route("column_sum"):
        assert training(dtype=dtype)["grad_weight"].route == "column_sum"
    with lt.force_route("bgradb"):
        gemm = training(dtype=dtype)["grad_weight"]
    assert gemm.route == "bgradb"
    assert gemm.epilogue.startswith("bgrad")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.is_available() and not ON_HOPPER, reason="the rule is Hopper's")
def test_float16_leaves_bgradb_at_a_smaller_weight():
    def routes(shape):
        both = torch.bfloat16, torch.float16
        return [training(dtype=dtype, shape=shape)["grad_weight"].route for dtype in both]

    assert routes((16, 768, 3072)) == ["bgradb", "bgradb"]
    assert routes((16, 896, 4864)) == ["bgradb", "column_sum"]


@pytest.mark.gpu
@each_half
def test_padding_can_be_forced_on_and_off(dtype):
    def padded(route, shape):
        with lt.force_route(route):
            gemms = training(dtype=dtype, shape=shape).values()
        return [gemm.route.endswith("+padded") for gemm in gemms]

    assert padded("padded", UNALIGNED) == [True] * 3
    assert padded("unpadded", UNALIGNED) == [False] * 3
    assert padded("padded", ALIGNED) == [False] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2048, 768, 50257), (4096, 1023, 4095)], ids=name_of)
def test_large_unaligned_sizes_are_padded(shape):
    assert inference(bias=False, shape=shape)[0] == "plain+padded"


@pytest.mark.gpu
def test_many_tokens_on_few_outputs_are_padded_only_over_a_long_k():
    assert inference(bias=False, shape=(32000, 768, 100))[0] == "plain"
    assert inference(bias=False, shape=(32000, 4096, 100))[0] == "plain+padded"


@pytest.mark.gpu
def test_an_even_vocabulary_needs_more_tokens_than_an_odd_one_to_be_padded():
    assert inference(bias=False, shape=(226, 1280, 51866))[0] == "plain"
    assert inference(bias=False, shape=(226, 1280, 51865))[0] == "plain+padded"
    assert inference(bias=False, shape=(512, 1280, 51866))[0] == "plain+padded"


@pytest.mark.gpu
def test_blocks_nest_and_the_later_route_wins():
    with lt.force_route("unfused", "bgradb"):
        with lt.force_route("fused"):
            assert inference() == ("fused", "bias")
            assert training()["grad_weight"].route == "bgradb"
        assert inference() == ("unfused", "none")
    with pytest.raises(ZeroDivisionError), lt.force_route("unfused"):
        raise ZeroDivisionError
    assert inference() == ("fused", "bias")


@pytest.mark.gpu
def test_a_late_backward_keeps_the_routes_of_its_forward():
    operands = [t.requires_grad_() for t in linear_operands(*UNALIGNED, torch.bfloat16, "cuda")]
    with lt.force_route("bgradb", "padded"):
        loss = lt.linear(*operands).sum()
    routes = {gemm.op: gemm.route for gemm in lt.explain(loss.backward)}
    assert routes == {"grad_input": "plain+padded", "grad_weight": "bgradb+padded"}


def check_all_uses(activation, shape, dtype, eps=None):
    x, w, b = linear_operands(*shape, dtype, "cuda")
    for residual in (None, randn(shape[0], shape[2], dtype=dtype, device="cuda")):
        check_linear(x, w, b, activation, residual, eps=eps)
        check_linear(x, w, b, activation, residual, eps=eps, backward=False)


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("fusion", ["fused", "unfused"])
def test_values_on_every_route(dtype, activation, fusion):
    coarse = (activation, fusion) == ("gelu_tanh", "fused")
    eps = library_gelu_eps(dtype, "cuda") if coarse else None
    paddings = (ALIGNED, "unpadded"), (UNALIGNED, "unpadded"), (UNALIGNED, "padded")
    for (shape, padding), bias_route in itertools.product(paddings, ("bgradb", "column_sum")):
        with lt.force_route(fusion, padding, bias_route):
            check_all_uses(activation, shape, dtype, eps)


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_values_on_an_unmeasured_gpu(dtype, activation):
    with unmeasured_gpu():
        for shape in (ALIGNED, UNALIGNED, (1, 512, 256), (2048, 1023, 1025)):
            check_all_uses(activation, shape, dtype)
