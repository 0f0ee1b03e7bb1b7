"""Shapes, strides and alignments that the blocks accept, and arguments that they refuse."""

import os

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import (
    ALIGNED,
    ERRORS,
    assert_all_equal,
    each_block,
    present,
    trainable,
    usual_dtype,
)
from tests.support.layouts import LAYOUTS, column_major
from tests.support.oracle import name_of, randn

pytestmark = each_block

M, K, HIDDEN, N = ALIGNED

ARRANGEMENTS = LAYOUTS | {"expanded": lambda tensor: tensor[:1].expand_as(tensor)}


@pytest.mark.parametrize("layout", ARRANGEMENTS)
def test_each_operand_in_another_layout(device, block, layout):
    """The aligned call comes first, and leaves plans that the others must not reuse."""
    operands = block.operands(ALIGNED, usual_dtype(device), device, residual=True)
    grad = torch.randn_like(operands["residual"])

    def results(name, tensor):
        by_name = block.run(operands | {name: tensor}, "gelu_tanh", grad)
        return torch.cat(
            [(t / t.float().square().mean().sqrt()).flatten() for t in by_name.values()]
        )

    for name, tensor in operands.items():
        arranged = ARRANGEMENTS[layout](tensor)
        expected = results(name, arranged.clone(memory_format=torch.contiguous_format))
        torch.testing.assert_close(results(name, arranged), expected, rtol=0.05, atol=0.1)
    if layout != "expanded":  # all at once, it would leave one distinct sum to judge by chance
        block.check({name: ARRANGEMENTS[layout](t) for name, t in operands.items()}, "gelu_tanh")


@pytest.mark.parametrize(
    "arrange",
    [
        pytest.param(lambda x: x[0], id="vector"),
        pytest.param(lambda x: x.view(2, 3, 8, K), id="four_dimensions"),
        pytest.param(lambda x: x.view(8, 6, K).transpose(0, 1), id="swapped_batch"),
        pytest.param(lambda x: x.view(6, 8, K).repeat(1, 1, 2)[..., :K], id="sliced"),
        pytest.param(lambda x: x.expand(2, M, K), id="expanded_batch"),
    ],
)
def test_leading_dimensions(device, block, arrange):
    operands = block.operands(ALIGNED, usual_dtype(device), device)
    input = operands["input"] = arrange(operands["input"])
    operands["residual"] = randn(*input.shape[:-1], N, dtype=input.dtype, device=device)
    block.check(operands, "gelu_tanh")


@pytest.mark.parametrize("shape", [(N,), (8, N), (6, 1, N), (6, 8, 1)], ids=name_of)
def test_residual_broadcasts(device, block, shape):
    operands = block.operands(ALIGNED, torch.float32, device)
    operands["input"] = operands["input"].view(6, 8, K)
    block.check(operands | {"residual": torch.randn(shape, device=device)}, "silu")


@pytest.mark.parametrize(
    "arrange",
    [
        pytest.param(lambda grad: grad[0, 0].expand(M, N), id="no_strides"),
        pytest.param(column_major, id="transposed"),
        pytest.param(lambda grad: torch.cat([grad[:, :3], grad], 1)[:, 3:], id="part_of_a_cat"),
    ],
)
@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_incoming_gradient_in_another_layout(device, block, activation, arrange):
    operands = block.operands(ALIGNED, usual_dtype(device), device, activation, residual=True)
    block.check(operands, activation, grad=arrange(torch.randn_like(operands["residual"])))


@pytest.mark.parametrize("size", [0, 1])
@pytest.mark.parametrize("which", range(4), ids=["tokens", "inputs", "hidden", "outputs"])
def test_a_size_of_zero_or_one(device, block, which, size):
    sizes = [size if i == which else usual for i, usual in enumerate(ALIGNED)]
    for activation in ("relu", "gelu_tanh"):
        operands = block.operands(sizes, torch.float32, device, activation, residual=True)
        results = block.check(operands, activation)
    if sizes[0] == 0:
        assert not [name for name in block.weights + block.biases if results[name].any()]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [65535, 65536, 655360])
def test_many_short_rows(block, tokens):
    block.check(block.operands((tokens, 10, 10, 10), torch.bfloat16, "cuda"), "gelu_tanh")


def test_operands_are_not_written(device, block):
    operands = block.operands(ALIGNED, usual_dtype(device), device, residual=True)
    tensors = operands | {"grad": torch.randn_like(operands["residual"])}
    before = {name: tensor.clone() for name, tensor in tensors.items()}
    block.run(operands, "gelu_tanh")
    block.run(operands, "gelu_tanh", tensors["grad"], recompute=True)
    assert_all_equal(tensors, before)


def test_meta_tensors(block):
    operands = trainable(block.operands(ALIGNED, torch.bfloat16, "meta", residual=True))
    out = block.ours(**operands)
    assert (out.shape, out.dtype, out.is_meta) == ((M, N), torch.bfloat16, True)
    out.sum().backward()
    assert all(tensor.grad.shape == tensor.shape for tensor in operands.values())


def test_a_tensor_subclass_gets_stock_pytorch(block):
    class Tagged(torch.Tensor):
        pass

    operands = block.operands(ALIGNED, torch.float32, "cpu", residual=True)
    expected = block.stock(**operands)
    out = block.ours(**operands | {"input": operands["input"].as_subclass(Tagged)})
    assert type(out) is Tagged
    assert torch.equal(out, expected)


def test_a_wrong_size_is_shown(device, block):
    operands = block.operands(ALIGNED, torch.float32, device, residual=True)
    for name, tensor in operands.items():
        with pytest.raises(ERRORS, match="977"):
            block.ours(**operands | {name: tensor.new_zeros(*tensor.shape[:-1], 977)})
    for name in block.weights[:-1]:
        with pytest.raises(ERRORS, match="977"):
            block.ours(**operands | {name: operands[name].new_zeros(977, K)})
    block.check(operands, "silu", backward=False)


def test_a_wrong_dtype_is_shown(device, block):
    operands = block.operands(ALIGNED, torch.float32, device)
    for name, tensor in present(operands).items():
        with pytest.raises(ERRORS, match=r"(?i)double|float64"):
            block.ours(**operands | {name: tensor.double()})


def test_an_unknown_activation_is_shown(device, block):
    with pytest.raises(ERRORS, match="swoosh"):
        block.ours(**block.operands(ALIGNED, torch.float32, device), activation="swoosh")


@pytest.mark.gpu
def test_a_wrong_device_is_shown(block):
    operands = block.operands(ALIGNED, torch.float32, "cuda", residual=True)
    for name, tensor in operands.items():
        with pytest.raises(ERRORS, match=r"(?i)cpu"):
            block.ours(**operands | {name: tensor.cpu()})
    block.check(operands, "silu", backward=False)


@pytest.mark.gpu
@pytest.mark.skipif(not os.getenv("LTMATMUL_LARGE_TESTS"), reason="set LTMATMUL_LARGE_TESTS=1")
def test_a_hidden_tensor_of_more_elements_than_32_bits_count(block):
    """It needs up to 35 GiB. Only the last row is not zero, and its sums are exact."""
    row = block.operands((1, 64, 4096, 64), torch.bfloat16, "cuda")
    row["input"].fill_(1)
    for weight, bias in zip(block.weights, block.biases, strict=True):
        row[weight].fill_(1 / 64)
        row[bias].zero_()
    many = row["input"].new_zeros(524304, 64)
    many[-1] = 1
    with lt.force_route("unfused"):
        expected = block.run(row, "relu", row["input"])
        results = block.run(row | {"input": many}, "relu", many, recompute=True)
    torch.cuda.empty_cache()
    for name in ("out", "input"):
        assert not results[name][:-1].any()
        results[name] = results[name][-1:]
    assert_all_equal(results, expected)
