"""What autograd promises, on `DTensor`s."""

import pytest
import torch

import torch_ltmatmul as lt
from tests.distributed.test_ops import S0, S1, S2, R, block_placements, distributed, layer_operands
from tests.support.blocks import MLP, trainable
from tests.support.oracle import stock_linear
from tests.support.ranks import Cases, id_of, spread, two_ranks, whole  # noqa: F401

cases = Cases()


@cases(weight=[S0, S1], addend=["bias", "residual"])
def addends_get_gradients_of_their_own(mesh, weight, addend):
    operands = layer_operands(mesh)
    input, weight = spread(operands["input"], mesh, R), spread(operands["weight"], mesh, weight)
    placement = S2 if weight.placements == (S0,) else R
    pair = [spread(operands["residual"], mesh, placement) for _ in range(2)]
    grad = torch.ones_like(pair[0])
    for _ in range(2):
        first, second = (lt.linear(input, weight, **{addend: tensor}) for tensor in pair)
        (first + second).backward(grad)
    for tensor, value in [(pair[0].grad, 2), (pair[1].grad, 2), (grad, 1)]:
        assert whole(tensor).unique().tolist() == [value]


class Second(torch.autograd.Function):
    @staticmethod
    def forward(ctx, first, second):
        return second.clone()

    @staticmethod
    def backward(ctx, grad):
        return None, grad


@cases(weight=[S0, S1])
def an_output_without_a_gradient_gives_none(mesh, weight):
    operands = layer_operands(mesh)
    shards = distributed(operands, mesh, {"weight": weight})
    Second.apply(lt.linear(**shards), spread(operands["bias"], mesh, R)).sum().backward()
    assert [tensor.grad for tensor in shards.values()] == [None] * 4


@cases(weight=[S0, S1])
def inference_mode_with_operands_that_require_grad(mesh, weight):
    operands = layer_operands(mesh)
    operands["residual"] = operands["bias"][0].clone().requires_grad_()
    shards = distributed(operands, mesh, {"input": S1, "weight": weight})
    with torch.inference_mode():
        out = lt.linear(**shards | {"residual": operands["residual"]}, activation="gelu")
        torch.testing.assert_close(whole(out), stock_linear(**operands, activation="gelu"))


@cases(sequence=[False, True])
def double_backward(mesh, sequence):
    def penalised(fn, operands):
        tensors = list(operands.values())
        first = torch.autograd.grad(fn(**operands).sin().sum(), tensors, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), tensors)
        return [whole(grad) for grad in second]

    operands = MLP.operands((5, 8, 7, 6), torch.float64, mesh.device_type, residual=True)
    shards = distributed(operands, mesh, block_placements(MLP) | {"input": S0 if sequence else R})
    torch.testing.assert_close(penalised(lt.mlp, shards), penalised(MLP.stock, trainable(operands)))


@cases(changed=["input", "weight", "output"])
def a_change_in_place_is_noticed(mesh, changed):
    operands = layer_operands(mesh) | {"residual": None}
    shards = distributed(operands, mesh, {"weight": S0, "bias": S0})
    out = lt.linear(**shards, activation="relu")
    with torch.no_grad():
        shards.get(changed, out).mul_(-1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    two_ranks.run(case)
