"""Every route of `mlp` on the GPU: `explain` shows that it ran, and its values are right."""

from collections import Counter

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.blocks import EPILOGUE_GELU_EPS, MLP, UNALIGNED, routes_of, trainable
from tests.support.oracle import DTYPES, HALF_DTYPES, SMOOTH, name_of

pytestmark = pytest.mark.gpu

SIZES = (192, 64, 256, 96)
ACTIVATION_OF = {
    "dgelu_bgrad": "gelu_tanh",
    "dgelu": "gelu_tanh",
    "drelu_bgrad": "relu",
    "drelu": "relu",
}
each_epilogue_route = pytest.mark.parametrize(("route", "activation"), ACTIVATION_OF.items())


def checked(routes, activation, dtype=torch.bfloat16, sizes=SIZES, *, bias=True, **options):
    """The records of a step on forced routes, whose values have been checked."""
    operands = MLP.operands(sizes, dtype, "cuda", activation, bias=bias, residual=True)
    eps = EPILOGUE_GELU_EPS.get(dtype) if activation == "gelu_tanh" else None
    with lt.force_route(*routes):
        return lt.explain(MLP.check, operands, activation, eps=eps, **options)


def hidden_gradient(records):
    (record,) = [record for record in records if record.op == "grad_hidden"]
    return record


def test_a_step_is_six_gemms():
    counts = Counter(record.op for record in checked([], "gelu_tanh"))
    assert counts == {"forward": 2, "grad_hidden": 1, "grad_weight": 2, "grad_input": 1}


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=name_of)
@pytest.mark.parametrize(("activation", "function"), [("gelu_tanh", "gelu"), ("relu", "relu")])
def test_fused_forward_writes_aux_only_in_training(activation, function, dtype):
    first, second = checked(["fused"], activation, dtype)[:2]
    assert (first.op, first.route, first.epilogue) == ("forward", "fused", f"{function}_aux_bias")
    assert (second.op, second.route, second.epilogue) == ("forward", "fused", "bias")
    first, _ = checked(["fused"], activation, dtype, backward=False)
    assert (first.route, first.epilogue) == ("fused", f"{function}_bias")


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_unfused_runs_no_activation_epilogue(activation):
    records = checked(["unfused"], activation)
    assert records[0].route == hidden_gradient(records).route == "unfused"
    assert not [record for record in records if "elu" in record.epilogue]


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@each_epilogue_route
def test_hidden_gradient_through_an_epilogue(route, activation, dtype):
    record = hidden_gradient(checked([route], activation, dtype))
    assert (record.route, record.epilogue) == (route, route)
    assert (record.m, record.k, record.n) == (192, 96, 256)


@pytest.mark.parametrize("bias_route", ["bgradb", "column_sum"])
@each_epilogue_route
def test_each_bias_gradient_is_made_once(route, activation, bias_route):
    records = checked(["fused", route, bias_route], activation)
    first_layer = "plain" if route.endswith("bgrad") else bias_route
    assert hidden_gradient(records).route == route
    assert sorted(routes_of(records, "grad_weight")) == sorted([first_layer, bias_route])
    assert all((r.route == "bgradb") == (r.epilogue == "bgradb") for r in records)


@each_epilogue_route
def test_epilogue_routes_with_recomputation(route, activation):
    assert hidden_gradient(checked([route], activation, recompute=True)).route == route


@each_epilogue_route
def test_epilogue_routes_without_biases(route, activation):
    records = checked(["fused", route], activation, bias=False)
    assert routes_of(records, "grad_weight") == ["plain", "plain"]
    assert "bgradb" not in [record.epilogue for record in records]


@pytest.mark.parametrize("activation", ["relu", "gelu_tanh"])
def test_fused_forward_with_unfused_backward(activation):
    records = checked(["unfused", "fused"], activation)
    assert (records[0].route, hidden_gradient(records).route) == ("fused", "unfused")


def test_unfused_forward_with_dgelu_backward():
    records = checked(["unfused", "dgelu"], "gelu_tanh")
    assert (records[0].route, hidden_gradient(records).route) == ("unfused", "dgelu")


@pytest.mark.parametrize("activation", [name for name in SMOOTH if name != "gelu_tanh"])
def test_no_epilogue_stands_in_for_another_activation(activation):
    records = checked(["fused", "drelu", "dgelu_bgrad"], activation)
    assert hidden_gradient(records).route == "unfused"
    assert not [record for record in records if "elu" in record.epilogue]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=name_of)
def test_coarse_gelu_epilogues_run_only_when_forced(dtype):
    assert not [record for record in checked([], "gelu_tanh", dtype) if "gelu" in record.epilogue]
    assert checked(["fused"], "gelu_tanh", dtype)[0].epilogue == "gelu_aux_bias"


@pytest.mark.parametrize("padding", ["padded", "unpadded"])
@pytest.mark.parametrize(("route", "activation"), [*ACTIVATION_OF.items(), ("unfused", "silu")])
def test_unaligned_sizes(route, activation, padding):
    records = checked(["fused", route, "bgradb", padding], activation, sizes=UNALIGNED)
    taken, _, padded = hidden_gradient(records).route.partition("+")
    assert taken == route
    assert bool(padded) == (padding == "padded" or "gelu" in taken)  # GELU's aux must be aligned


@each_epilogue_route
def test_one_output_feature(route, activation):
    """DGELU and DRELU refuse an inner size of 1, so padding or another route has to serve."""
    records = checked([route, "unpadded"], activation, sizes=(192, 64, 256, 1))
    assert hidden_gradient(records).k == 1


@pytest.mark.parametrize("bias_route", ["bgradb", "column_sum"])
@pytest.mark.parametrize("route", ["dgelu", "drelu"])
def test_backward_after_the_block_keeps_its_routes(route, bias_route):
    operands = trainable(MLP.operands(SIZES, torch.bfloat16, "cuda"))
    with lt.force_route(route, bias_route):
        out = lt.mlp(**operands, activation=ACTIVATION_OF[route])
    records = lt.explain(out.backward, torch.randn_like(out))
    assert hidden_gradient(records).route == route
    assert routes_of(records, "grad_weight") == [bias_route, bias_route]


@pytest.mark.parametrize("route", ["drelu_bgrad", "drelu", "unfused"])
def test_relu_has_no_slope_at_zero(route):
    """Rows of padding reach ReLU as exact zeros when there is no bias, or a zero one."""
    operands = MLP.operands(SIZES, torch.bfloat16, "cuda", "relu")
    operands["bias1"].zero_()
    operands["input"][100:] = 0
    with lt.force_route("fused", route):
        results = MLP.check(operands, "relu")
    assert not results["input"][100:].any()
