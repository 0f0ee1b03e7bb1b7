"""Bad arguments raise at once, and show their values."""

import re

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.fp8 import E4M3
from tests.support.oracle import run_python

ones = torch.ones
EXPERTS = {
    "input": ones(5, 16),
    "index": ones(5, 2).long(),
    "routing_weights": ones(5, 2),
    "gate_up_weight": ones(3, 8, 16),
    "down_weight": ones(3, 16, 4),
}
GROUPED = {"input": ones(5, 16), "weight": ones(3, 8, 16), "offsets": ones(3).int()}
FP8 = ones(3, 8, 16).to(E4M3)


def assert_raises(fn, arguments, device, message):
    moved = {k: v.to(device) if torch.is_tensor(v) else v for k, v in arguments.items()}
    with pytest.raises((RuntimeError, ValueError), match=re.escape(message)):
        fn(**moved)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": ones(5, 15)}, "do not match: got float32 [5, 15]"),
        ({"input": ones(5, 16).long()}, "but got int64 [5, 16]"),
        ({"index": ones(5, 2)}, "index must be int64 or int32"),
        ({"index": ones(4, 2).long()}, "but got int64 [4, 2]"),
        ({"routing_weights": ones(5, 3)}, "must have one shape, but got float32 [5, 3]"),
        ({"routing_weights": ones(5, 2).long()}, "routing_weights must be floating point"),
        ({"gate_up_weight": ones(8, 16)}, "must be [E, N, K]"),
        ({"gate_up_weight": ones(3, 7, 16)}, "do not match: got float32 [3, 7, 16]"),
        ({"down_weight": ones(2, 16, 4)}, "and float32 [2, 16, 4]"),
        ({"down_weight": ones(3, 16, 4).half()}, "one dtype, but got float16 [3, 16, 4]"),
        ({"down_bias": ones(16)}, "down_bias [E, N] and down_weight [E, N, K] do not match"),
        ({"gate": "none"}, "gate_up_weight [E, H, K] and down_weight"),
        ({"gate": "first"}, "but got 'first'"),
        ({"gate": "none", "limit": 7.0}, "with limit=7"),
        ({"limit": -1.0}, "limit must be positive, but got -1"),
        ({"up_offset": torch.nan}, "up_offset must be finite"),
        ({"activation": "swish"}, "but got 'swish'"),
        ({"gate_up_weight": FP8}, "but got None for float8_e4m3fn [3, 8, 16]"),
        ({"down_scale": ones(3, 1, 1)}, "if and only if down_weight is float8_e4m3fn"),
        ({"activation": torch.sin, "limit": 7.0}, "limit=7.0"),
        ({"activation": torch.sin}, "do not match: got float32 [10, 8]"),
        ({"activation": lambda pre: pre[:2, :4]}, "its 10 rows, but gave [2, 4]"),
        ({"activation": torch.sin, "index": ones(4, 2).long()}, "torch.int64 [4, 2]"),
        ({"activation": torch.sin, "down_weight": ones(2, 16, 8)}, "[3, 8, 16] and [2, 16, 8]"),
    ],
)
def test_experts(device, changes, message):
    assert_raises(lt.experts, EXPERTS | changes, device, message)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": ones(1, 5, 16)}, "got float32 [1, 5, 16]"),
        ({"offsets": ones(3).long()}, "must be int32 [E]"),
        ({"offsets": ones(4).int()}, "but got int32 [4]"),
        ({"bias": ones(3, 7)}, "got float32 [3, 7]"),
        ({"weight": FP8, "weight_scale": ones(3, 2, 1)}, "but got float32 [3, 2, 1]"),
        ({"weight": FP8, "weight_scale": ones(3)}, "but got float32 [3]"),
        ({"weight": FP8, "weight_scale": ones(3, 1, 1).requires_grad_()}, "get no gradient"),
        ({"weight": FP8.clone().requires_grad_(), "weight_scale": ones(3, 1, 1)}, "are frozen"),
    ],
)
def test_grouped_linear(device, changes, message):
    assert_raises(lt.grouped_linear, GROUPED | changes, device, message)


def test_a_subclass_is_refused():
    class Marked(torch.Tensor):
        pass

    for fn, given in ((lt.experts, EXPERTS), (lt.grouped_linear, GROUPED)):
        with pytest.raises(TypeError, match="take plain tensors, but got the subclass Marked"):
            fn(**given | {"input": given["input"].as_subclass(Marked)})


@pytest.mark.parametrize("name", EXPERTS)
def test_an_operand_on_another_device(name):
    with pytest.raises(RuntimeError, match="must be on one device"):
        lt.experts(**EXPERTS | {name: EXPERTS[name].to("meta")})


@pytest.mark.parametrize(
    ("offsets", "message"),
    [([2, 1, 3], "is 1 after 2"), ([-1, 1, 3], "is -1 after 0"), ([1, 2, 6], "the 5 rows")],
)
def test_bad_offsets_on_the_cpu(offsets, message):
    with pytest.raises(IndexError, match=message):
        lt.grouped_linear(**GROUPED | {"offsets": torch.tensor(offsets).int()})


@pytest.mark.gpu
def test_bad_offsets_fail_a_device_assertion():
    script = (
        "import torch, torch_ltmatmul as lt; torch.set_default_device('cuda');"
        "lt.grouped_linear(torch.ones(5, 8), torch.ones(2, 8, 8), torch.tensor([2, 6]).int()).cpu()"
    )
    result = run_python("-c", script, timeout=120)
    assert result.returncode != 0
    assert "offsets must not fall" in result.stdout + result.stderr
