"""Both functions on `DTensor`s, however those are split."""

import pytest
import torch

import torch_ltmatmul as lt
from tests.distributed.test_ops import S0, S1, S2, R
from tests.support.norms import stock_rms_norm, stock_rotary
from tests.support.oracle import output_and_gradients
from tests.support.ranks import Cases, id_of, spread, two_ranks, whole  # noqa: F401

cases = Cases()


@cases(placement=[R, S0, S1, S2])
def values_and_gradients_are_those_of_whole_tensors(mesh, placement):
    input, grad = torch.randn(2, 4, 6, 16, dtype=torch.float64)
    weight, cos, sin = torch.randn(3, 16, dtype=torch.float64)
    expected = output_and_gradients(
        lambda x, w: stock_rotary(stock_rms_norm(x, w, offset=1.0), cos, sin), (input, weight), grad
    )
    weight, cos, sin = (spread(tensor, mesh, R).detach() for tensor in (weight, cos, sin))
    actual = output_and_gradients(
        lambda x, w: lt.rotary(lt.rms_norm(x, w, offset=1.0), cos, sin),
        (spread(input, mesh, placement), weight),
        spread(grad, mesh, placement).detach(),
    )
    torch.testing.assert_close([*map(whole, actual)], expected)


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    two_ranks.run(case)
