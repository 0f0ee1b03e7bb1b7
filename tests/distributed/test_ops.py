"""The sharding rules of the 16-, 32- and 64-bit ops, against one process in float64."""

import itertools
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.experimental import implicit_replication

import torch_ltmatmul as lt
from tests.support.blocks import GATED, MLP, present, trainable
from tests.support.oracle import assert_accurate, assert_equal, linear_operands, randn, stock_linear
from tests.support.ranks import Cases, Ranks, Recorder, id_of, spread, submesh, two_ranks, whole  # noqa: F401

ops = torch.ops.torch_ltmatmul
R, P, S0, S1, S2 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2)
cases = Cases()

# The placements of the input, the weight and the bias, and the output's that follows.
LAYERS = {
    "column": (R, S0, S0, S2),
    "row": (S2, S1, R, P),
    "sequence": (S1, R, R, S1),
    "replicated": (R, R, R, R),
}


def layer_operands(mesh, k=10, n=6, tokens=(3, 4), dtype=torch.float64):
    make = partial(randn, dtype=dtype, device=mesh.device_type)
    _, weight, bias = linear_operands(0, k, n, dtype, mesh.device_type)
    return {"input": make(*tokens, k), "weight": weight, "bias": bias, "residual": make(*tokens, n)}


def distributed(operands, mesh, placements):
    """`placements` has one, or one for each mesh dimension, by name; the default is `Replicate`."""
    result = {}
    for name, tensor in operands.items():
        given = placements.get(name, (R,) * mesh.ndim)
        result[name] = spread(tensor, mesh, *(given if isinstance(given, tuple) else [given]))
    return result


def block_placements(block, first=S0, last=S1):
    *hidden, output = block.weights
    return dict.fromkeys(hidden, first) | dict.fromkeys(block.biases[:-1], S0) | {output: last}


def compare(fn, reference, operands, shards, **options):
    """`fn` on `shards` has the output and gradients of `reference` on `operands`."""
    leaves = trainable(operands)
    expected = reference(**leaves, **options)
    grad = torch.randn_like(expected)
    expected.backward(grad)
    with Recorder() as recorder:
        out = fn(**shards, **options)
        out.full_tensor().backward(grad)
    recorder.assert_only_ours()
    torch.testing.assert_close(whole(out), expected)
    torch.testing.assert_close(
        {name: whole(tensor.grad) for name, tensor in present(shards).items()},
        {name: tensor.grad for name, tensor in present(leaves).items()},
    )
    return out, recorder


def counts(mode):
    return {op.__name__: count for op, count in mode.get_comm_counts().items()}


@cases(style=LAYERS, sizes=[(10, 6), (7, 5), (1, 1)])  # even, uneven and empty shards
def layer(mesh, style, sizes):
    operands = layer_operands(mesh, *sizes, tokens=(3, sizes[1]))
    *placements, expected = LAYERS[style]
    for activation, residual in itertools.product(["none", "relu", "gelu"], [False, True]):
        given = operands if residual else operands | {"residual": None}
        shards = distributed(given, mesh, dict(zip(given, placements, strict=False)))
        out, recorder = compare(ops.lt_linear, stock_linear, given, shards, activation=activation)
        reduced = style == "row" and (residual or activation != "none")
        assert out.placements == (R if reduced else expected,)
        local = [tuple(shards[name].to_local().shape) for name in ("input", "weight", "bias")]
        assert recorder.calls[0][1][:3] == local


@cases(weight=[R, S0, S1])
def any_placements(mesh, weight):
    operands = layer_operands(mesh, 7, 5)
    for input, bias, residual in itertools.product([R, S0, S2], [R, S0], [S1, S2]):
        placements = {"input": input, "weight": weight, "bias": bias, "residual": residual}
        shards = distributed(operands, mesh, placements)
        compare(lt.linear, stock_linear, operands, shards, activation="silu")


@cases(style=["column", "row", "sequence"])
def other_shapes_that_f_linear_takes(mesh, style):
    operands = layer_operands(mesh)
    placements = dict(zip(["input", "weight"], LAYERS[style], strict=False))
    bias, residual = operands["bias"], operands["residual"]
    for changed in (
        {"bias": bias[:1], "residual": residual[0, :, :1]},
        {"bias": residual[0], "residual": bias[0]},
    ):
        given = operands | changed
        compare(lt.linear, stock_linear, given, distributed(given, mesh, placements))
    vectors = {"input": operands["input"][0, 0], "weight": operands["weight"][0]}
    compare(lt.linear, stock_linear, vectors, distributed(vectors, mesh, {"weight": S0}))


@cases()
def bias_and_residual_are_added_once_and_partial_sums_are_not_activated(mesh):
    make = partial(torch.tensor, dtype=torch.bfloat16, device=mesh.device_type)
    input, weight = spread(make([[3, -2]]), mesh, S1), spread(make([[1, 1]]), mesh, S1)
    bias, residual = spread(make([0.5]), mesh, R), spread(make([[16]]), mesh, R)
    assert whole(lt.linear(input, weight, bias)).item() == 1.5
    out = lt.linear(input, weight, bias, "relu", residual=residual)
    assert whole(out).item() == 17.5
    out.sum().backward()
    for addend in (bias, residual):
        assert (addend.grad.placements, addend.grad.to_local().item()) == ((R,), 1)


@cases(reduction=["sum", "avg", "max"])
def partial_operands(mesh, reduction):
    operands = {
        name: DTensor.from_local(tensor * (mesh.get_rank() + 1), mesh, [Partial(reduction)])
        for name, tensor in layer_operands(mesh).items()
    }
    operands["weight"] = operands["weight"].redistribute(placements=[S1])
    expected = stock_linear(**{name: whole(t) for name, t in operands.items()}, activation="gelu")
    torch.testing.assert_close(whole(lt.linear(**operands, activation="gelu")), expected)


@cases(placement=[S0, S1])
def transposed_weight(mesh, placement):
    operands = layer_operands(mesh)
    operands["weight"] = operands["weight"].t().contiguous()
    shards = distributed(operands, mesh, {"weight": placement})

    def conv1d(linear):
        return lambda weight, **others: linear(weight=weight.t(), **others)

    compare(conv1d(lt.linear), conv1d(stock_linear), operands, shards)
    grad = shards["weight"].grad
    assert grad.placements == (placement,)
    assert grad.is_contiguous() and grad.to_local().is_contiguous()


@cases(block=[MLP, GATED], hidden=[12, 7, 1])
def column_then_row_block(mesh, block, hidden):
    op = getattr(ops, f"lt_{block.name}")
    for activation, residual in [("gelu", False), ("relu", True), ("none", False)]:
        operands = block.operands(
            (5, 8, hidden, 6), torch.float64, mesh.device_type, residual=residual
        )
        shards = distributed(operands, mesh, block_placements(block))
        fn = partial(op, recompute=residual)
        out, _ = compare(fn, block.stock, operands, shards, activation=activation)
        assert out.placements == (R if residual else P,)
        for name in (*block.weights, *block.biases):
            assert shards[name].grad.placements == shards[name].placements


@cases(block=[MLP, GATED], sequence=[False, True], residual=[False, True])
def a_block_stays_fused_with_one_reduction_each_way(mesh, block, sequence, residual):
    operands = block.operands((6, 8, 12, 10), torch.float64, mesh.device_type, residual=residual)
    outside = S0 if sequence else R
    placements = block_placements(block) | {"input": outside, "residual": outside}
    shards = distributed(operands, mesh, placements)
    local = shards["input"].to_local().detach().requires_grad_()
    shards["input"] = DTensor.from_local(local, mesh, [outside])
    with CommDebugMode() as forward:
        out = block.ours(**shards).redistribute(placements=[outside]).to_local()
    with CommDebugMode() as backward:
        out.sum().backward()
    if mesh.size() > 1:
        expected = {"all_gather_into_tensor": 1, "reduce_scatter_tensor": 1}
        assert counts(forward) == counts(backward) == (expected if sequence else {"all_reduce": 1})
    with torch.inference_mode(), Recorder() as recorder:
        block.ours(**shards)
    assert recorder.names == [f"lt_{block.name}"]
    assert (12 // mesh.size(), 8) in recorder.calls[0][1]


@cases(block=[MLP, GATED])
def a_block_with_any_placements(mesh, block):
    operands = block.operands((5, 8, 7, 6), torch.float64, mesh.device_type, residual=True)
    for input, first, last in itertools.product([S0, S1], [R, S0, S1], [R, S0, S1]):
        placements = block_placements(block, first, last) | {"input": input}
        compare(block.ours, block.stock, operands, distributed(operands, mesh, placements))


@cases(block=[MLP, GATED])
def autocast(mesh, block):
    operands = block.operands((16, 32, 48, 24), torch.float32, mesh.device_type, residual=True)
    shards, leaves = distributed(operands, mesh, block_placements(block)), trainable(operands)
    with torch.autocast(mesh.device_type, torch.bfloat16):
        assert block.ours(**shards | {"residual": None}).dtype == torch.bfloat16
        out, expected = block.ours(**shards).full_tensor(), block.stock(**leaves)
    (out + expected).sum().backward()
    actual = {"out": out} | {name: whole(tensor.grad) for name, tensor in shards.items()}
    for name, value in ({"out": expected} | {n: t.grad for n, t in leaves.items()}).items():
        assert actual[name].dtype == torch.float32
        assert (actual[name] - value).norm() < 0.02 * value.norm(), name


@cases()
def refusals(mesh):
    operands = layer_operands(mesh)
    shards = distributed(operands, mesh, {"weight": S1})
    short = spread(operands["input"][..., :9], mesh, S2)  # on one of two ranks the shards match
    for changed, message in [
        ({"input": short}, r"input and weight do not match in K.*\[3, 4, 9\].*\[6, 10\]"),
        ({"input": operands["input"]}, r"input must be a DTensor.*a Tensor \[3, 4, 10\]"),
        ({"bias": shards["bias"][:4]}, r"bias must broadcast to \[3, 4, 6\].*\[4\]"),
        ({"weight": shards["input"]}, r"weight must be \[N, K\].*\[3, 4, 10\]"),
        ({"residual": shards["residual"].float()}, "residual must have the output's dtype"),
        ({"activation": "tanh"}, "activation must be one of"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            lt.linear(**shards | changed)
    with pytest.raises(NotImplementedError, match=r"matmul_epilogue has no sharding rule.*6, 10"):
        lt.matmul_epilogue(shards["weight"], shards["weight"].t())
    with implicit_replication():
        out = lt.linear(**shards | {"input": operands["input"]})
    torch.testing.assert_close(whole(out), stock_linear(**operands))


def on_a_mesh_of_two_dimensions(mesh):
    mesh = submesh(mesh, (2, 2), ("outer", "inner"))
    operands = layer_operands(mesh, 7, 5)
    for input, weight in itertools.product(
        [(S0, R), (S1, S1), (R, S2)], [(R, S0), (R, S1), (S0, S0), (S1, S1), (S0, S1), (S1, S0)]
    ):
        shards = distributed(operands, mesh, {"input": input, "weight": weight, "residual": input})
        compare(lt.linear, stock_linear, operands, shards, activation="gelu")
    operands = GATED.operands((5, 8, 7, 6), torch.float64, "cpu")
    placements = {name: (R, p) for name, p in block_placements(GATED).items()} | {"input": (S0, R)}
    out, _ = compare(lt.gated_mlp, GATED.stock, operands, distributed(operands, mesh, placements))
    assert out.placements == (S0, P)


def on_three_of_four_ranks(mesh):
    mesh = type(mesh)("cpu", [0, 1, 2])
    operands = MLP.operands((5, 8, 7, 6), torch.float64, "cpu")
    shards = distributed(operands, mesh, block_placements(MLP))
    if mesh.get_coordinate() is not None:
        compare(lt.mlp, MLP.stock, operands, shards)
        for dtype in (torch.bfloat16, torch.float16):  # a third of the bias is rounded
            input, weight, bias = linear_operands(64, 96, 32, dtype, "cpu")
            bias *= 100
            out = lt.linear(
                spread(input, mesh, S1), spread(weight, mesh, S1), spread(bias, mesh, R)
            )
            exact = stock_linear(input.double(), weight.double(), bias.double())
            assert_accurate(whole(out).detach(), stock_linear(input, weight, bias), exact)
    else:
        out = lt.mlp(**shards)
        assert_equal((tuple(out.shape), out.to_local().numel()), ((5, 6), 0))


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    two_ranks.run(case)


@pytest.mark.parametrize("case", [on_a_mesh_of_two_dimensions, on_three_of_four_ranks])
def test_four_ranks(case):
    with Ranks(4) as ranks:
        ranks.run(partial(case))


def test_the_import_loads_no_dtensor_and_starts_no_cuda():
    script = (
        "import sys, torch, torch_ltmatmul as lt;"
        "assert lt.linear(torch.ones(2, 2), torch.ones(2, 2)).sum() == 8;"
        "assert 'torch.distributed.tensor' not in sys.modules and not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(lt.__file__).parents[1], check=True)
