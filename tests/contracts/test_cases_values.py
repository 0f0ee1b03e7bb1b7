"""Inputs on which similar libraries have given wrong values, put to every op that they reach."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import torch_ltmatmul as lt
from tests.support.forms import (
    EPILOGUE_OF,
    FORMS,
    FP8_MATMULS,
    MATMUL,
    PLANS,
    QUANTIZED,
    assert_only_rounded,
    check_form,
    each,
    lossless_operands,
    results_of,
)
from tests.support.fp8 import BF16, E4M3, FP16, FP32, assert_refused
from tests.support.layouts import LAYOUTS, TRANSPOSES
from tests.support.oracle import ACTIVATIONS, HALF_DTYPES, assert_equal

TRAINABLE = [form for form in FORMS if form.trains]
IN_FP8 = [form for form in FORMS + PLANS if form.scaling]


@each(FORMS + PLANS)
def test_the_end_of_a_long_sum_is_kept(form, device):
    k = 11536 if form in PLANS else 11528
    size = 64 if device == "cuda" else 16
    weight = torch.ones(size, k, dtype=BF16, device=device)
    input = torch.zeros_like(weight)
    input[:, -8:] = 1
    for arrange in [TRANSPOSES["row_major"]] if form in PLANS else TRANSPOSES.values():
        assert_only_rounded(form.build(arrange(weight), input.new_zeros(size))(arrange(input)), 8)


@each(TRAINABLE)
def test_the_last_of_many_tokens_reach_the_gradients(form, device):
    size = 64 if device == "cuda" else 8
    operands = lossless_operands((11528,), size, size, device)
    operands["input"].fill_(1)
    operands["grad"].zero_()[-8:] = 1
    results = results_of(form, **operands)
    for name in {"weight", "bias"} & results.keys():
        assert_only_rounded(results[name], 8)


@each(FORMS + PLANS, ["cuda"])
def test_halves_that_overflow_float16_cancel_without_reduced_precision(form, device):
    """Their scale in FP8, 14 / 448, is a power of two."""
    weight = torch.full((64, 16384), 14, dtype=FP16, device=device)
    input = torch.cat([weight[:16, :8192], -weight[:16, 8192:]], 1)
    for allowed in (True, False):
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = allowed
        out = form.build(weight, weight.new_zeros(64))(input)
    assert not out.any()


@each(IN_FP8)
def test_a_value_that_is_not_finite_stays_visible_in_its_row(form, device):
    input, weight, bias, _ = lossless_operands((48,), 144, 32, device).values()
    layer = form.build(torch.ones_like(weight), bias)
    for value, tokens in itertools.product([math.nan, math.inf], [8, 48]):
        input[7, 130] = value
        finite = layer(input[:tokens]).isfinite()
        assert not finite[7].any()
        assert form.scaling == "tensor" or finite.all(1).sum() == tokens - 1


@each([form for form in FORMS if form not in QUANTIZED and form.scaling != "tensor"])
def test_each_gelu_keeps_its_own_form(form, device):
    """They differ by up to 4.7e-4. A row of one element is its own scale, which FP8 keeps."""
    input, one = torch.linspace(-6, 6, 256, device=device)[:, None], torch.ones(1, device=device)
    for activation in EPILOGUE_OF if form in (MATMUL, *FP8_MATMULS) else ("gelu", "gelu_tanh"):
        for routes in ([], ["fused"], ["unfused"], ["dequantized"]):
            with lt.force_route(*routes):
                out = form.build(one[None], 0 * one, activation)(input)
            torch.testing.assert_close(out, ACTIVATIONS[activation](input), rtol=0, atol=1e-4)


@each(FORMS)
def test_the_bias_runs_along_the_rows_of_a_square_output(form, device):
    bias = torch.arange(8, dtype=BF16, device=device)
    zeros, ones = bias.new_zeros(8, 8), bias.new_ones(8, 8)
    for input, weight in itertools.product([zeros, zeros.T], [ones, ones.T]):
        assert_equal(form.build(weight, bias)(input), bias.expand(8, 8))


def test_alpha_scales_an_fp8_product_and_not_the_bias(device):
    ones = torch.ones(16, 16, dtype=BF16, device=device)
    scale = torch.full((1,), 0.25, device=device)
    a, b = (4 * ones).to(E4M3), (4 * ones).to(E4M3).T
    inputs = {"a_scale": scale, "b_scale": scale, "bias": ones[0], "c": 3 * ones}
    inputs |= {"alpha": 0.5, "beta": 2}
    assert_equal(lt.matmul_epilogue(a, b, "bias", **inputs).out, 15 * ones)
    if device == "cuda":
        assert_equal(lt.Plan(a, b, "bias", **inputs)(a, b, **inputs).out, 15 * ones)


@each([form for form in FORMS if "bias" in form.trains])
def test_the_bias_gradient_of_one_output_counts_the_tokens(form, device):
    for m, k in ((13824, 400 if device == "cuda" else 24), (1, 400), (13824, 1)):
        operands = lossless_operands((m,), k, 1, device, FP32)
        operands["grad"] = operands["grad"].new_ones(()).expand(m, 1)
        assert_only_rounded(results_of(form, **operands)["bias"], m, rtol=1e-5)


def test_the_summing_epilogues_count_the_tokens_of_one_output(device):
    for m, k in ((13824, 400), (1, 400), (13824, 1)):
        grad, input = torch.ones(m, 1, device=device), torch.ones(m, k, device=device)
        for a, b, epilogue in ((grad.T, input, "bgrada"), (input.T, grad, "bgradb")):
            assert lt.matmul_epilogue(a, b, epilogue).bias_grad.tolist() == [m]
            if lt.supported(a, b, epilogue):
                assert lt.Plan(a, b, epilogue)(a, b).bias_grad.tolist() == [m]


@each([MATMUL, *FP8_MATMULS, *QUANTIZED])
def test_each_operand_and_the_gradient_in_another_layout(form, device):
    for tokens in ((16,), (4, 12)):
        operands = lossless_operands(tokens, 128, 32, device)
        check_form(form, operands)
        for layout in LAYOUTS.values():
            check_form(form, {name: layout(tensor) for name, tensor in operands.items()})
        input, _, _, grad = operands.values()
        check_form(form, operands | {"input": input[:1].expand_as(input)})
        for strided in (grad.new_ones(()).expand_as(grad), torch.cat([grad, grad], -1)[..., 3:35]):
            check_form(form, operands | {"grad": strided})


@each([form for form in FORMS if form not in FP8_MATMULS])
def test_sizes_of_zero_and_one_and_leading_dimensions(form, device):
    for shape in (((0,), 64, 24), ((21,), 0, 24), ((21,), 64, 0), ((1,), 64, 24), ((3, 7), 64, 24)):
        check_form(form, lossless_operands(*shape, device))


@each(FORMS + PLANS, ["cuda"])
def test_more_rows_than_a_grid_dimension_holds(form, device):
    size = 16 if form in PLANS else 10
    for m in (65535, 65536, 655360):
        operands = lossless_operands((m,), size, size, device)
        operands["grad"][64:-64] = 0  # keeps every sum exact
        check_form(form, operands)


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    """One test for all these forms, so that parallel workers never run two of them at once."""
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    row, weight, bias, _ = lossless_operands((1,), 4096, 64, "cuda").values()
    input = row.new_zeros(524304, 4096)
    input[-1:] = row
    for form in (MATMUL, *FP8_MATMULS, *PLANS, *QUANTIZED):
        with torch.no_grad():
            out = form.build(weight, bias)(input)
        assert_only_rounded(out[-1:], row.double() @ weight.double().T + bias)
        assert out[:-1].eq(bias).all(), form.name
    del input, out
    torch.cuda.empty_cache()


@each(IN_FP8)
def test_zeros_and_tiny_values_give_the_bias_and_finite_gradients(form, device):
    operands = lossless_operands((48,), 144, 32, device)
    for name, factor in itertools.product(["input", "weight", "grad"], [0, 1e-38]):
        check_form(form, operands | {name: operands[name] * factor})
    operands["input"][3] = 0
    check_form(form, operands)


@each([form for form in FORMS if form.scaling == "block"])
def test_every_block_has_its_own_scale(form, device):
    """Three or five blocks do not fill the group of four in which cuBLASLt reads their scales."""
    for k in (384, 640):
        operands = lossless_operands((256,), k, 256, device)
        operands["bias"].zero_()
        for matrix in (operands["input"], operands["weight"], operands["grad"]):
            powers = 2.0 ** torch.randint(-1, 2, [size // 128 for size in matrix.shape])
            matrix *= powers.kron(torch.ones(128, 128)).to(matrix)
        operands["grad"][8:-8] = 0  # keeps every sum exact
        check_form(form, operands)


@each(TRAINABLE)
def test_a_float32_layer_under_autocast_has_the_dtypes_of_nn_linear(form, device):
    operands = lossless_operands((48,), 64, 32, device, FP32)
    for dtype in HALF_DTYPES:
        results = check_form(form, operands, context=partial(torch.autocast, device, dtype))
        assert results.pop("out").dtype == dtype
        assert {gradient.dtype for gradient in results.values()} == {FP32}


@each(QUANTIZED)
def test_a_quantized_layer_sees_new_weights(form, device):
    input, weight, bias, _ = lossless_operands((48,), 144, 32, device).values()
    layer = form.build(weight, bias.clone())
    layer(input)
    layer.load_state_dict(form.build(-weight, bias).state_dict())
    assert_equal(layer(input), form.build(-weight, bias)(input))
    layer.weight_scale.data.mul_(2)
    assert_equal(layer(input), form.build(-2 * weight, bias)(input))


@each(QUANTIZED)
def test_a_quantized_layer_refuses_what_it_cannot_do_and_shows_why(form, device):
    input, weight, bias, _ = lossless_operands((8,), 144, 32, device).values()
    layer = form.build(weight, bias)
    assert_refused(lambda: layer(input[:, :77]), "77", "144")
    assert_refused(lambda: layer(input.double()), "float64")
    assert_refused(lambda: torch.func.vmap(layer)(input), "fp8")
    assert_refused(lambda: torch.func.jacrev(layer)(input), "fp8")
    if device == "cuda":
        layer.weight_scale = layer.weight_scale.cpu()
        assert_refused(lambda: layer(input), "weight_scale", "cpu", "cuda")


@each([form for form in QUANTIZED if form.scaling in ("row", "weight_only")])
def test_one_compilation_of_a_quantized_layer_serves_every_token_count(form, device):
    torch.compiler.reset()
    _, weight, bias, _ = lossless_operands((0,), 48, 100, device).values()
    layer, counter = form.build(weight, bias), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, dynamic=True, fullgraph=True)
    for tokens in (17, 32, 100, 4099):
        input, *_, grad = lossless_operands((tokens,), 48, 100, device).values()
        out = compiled(input.requires_grad_())
        assert_only_rounded(out, input.double() @ weight.double().T + bias)
        assert_only_rounded(
            torch.autograd.grad(out, input, grad)[0], grad.double() @ weight.double()
        )
    assert counter.frame_count == 1
