"""FP8 on `DTensor`s, against the float64 emulation of each shard."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_ltmatmul as lt
from tests.distributed.test_ops import S0, S1, P, R, block_placements, distributed
from tests.support.fp8 import (
    BF16,
    BLOCKS,
    E4M3,
    LINEAR,
    SCALINGS,
    WEIGHT_GROUPS,
    Recipe,
    assert_all_near,
    assert_near,
    emulated_linear,
    eps_of,
    quantized,
    random_linear,
    real,
    run,
    widened,
)
from tests.support.ranks import Cases, Recorder, id_of, spread, two_ranks, whole  # noqa: F401

cases = Cases()

LAYERS = {
    "column": {"weight": S0, "bias": S0, "residual": S1},
    "row": {"input": S1, "weight": S1},
    "sequence": {"input": S0, "residual": S0},
}


def shard_by_shard(emulated, ways, placements, operands):
    """`emulated` on each rank's operands in turn."""
    parts = {
        name: tensor.chunk(ways, placements[name].dim) if name in placements else [tensor] * ways
        for name, tensor in operands.items()
    }
    return [emulated(**{name: part[i] for name, part in parts.items()}) for i in range(ways)]


def run_on_shards(fn, operands, mesh, placements, grad):
    shards = distributed(operands, mesh, placements)
    with Recorder() as recorder:
        out = fn(**shards).full_tensor()
        out.backward(grad)
    recorder.assert_only_ours()
    return {"out": out} | {name: whole(t.grad) for name, t in shards.items()}, recorder


@cases(style=LAYERS, scaling=WEIGHT_GROUPS)
def layer(mesh, style, scaling):
    operands = LINEAR.operands((45, 141, 0, 73), BF16, mesh.device_type)
    grad, recipe = torch.randn_like(operands["residual"]), Recipe(scaling, BF16, E4M3)

    def reference(bias, residual, **factors):
        parts = shard_by_shard(
            partial(emulated_linear, recipe), mesh.size(), LAYERS[style], factors
        )
        pre = sum(parts) if style == "row" else torch.cat(parts, int(style == "column"))
        return torch.nn.functional.silu(pre + bias) + residual

    fn = partial(torch.ops.torch_ltmatmul.lt_linear_fp8, activation="silu", scaling=scaling)
    actual, recorder = run_on_shards(fn, operands, mesh, LAYERS[style], grad)
    assert recorder.names.count("_gemm_fp8") == (0 if scaling == "weight_only" else 3)
    exact = run(reference, widened(operands), grad)
    assert_all_near(actual, exact, 2 * eps_of(BF16, mesh.device_type), ("input", "weight"))


@cases(op=BLOCKS, scaling=SCALINGS)
def block(mesh, op, scaling):
    operands = op.operands((45, 48, 141, 40), BF16, mesh.device_type)
    grad, placements = torch.randn_like(operands["residual"]), block_placements(op)
    emulated = partial(op.emulated, Recipe(scaling, BF16, E4M3), activation="silu")

    def reference(residual, **others):
        bias = others[op.biases[-1]]
        others[op.biases[-1]] = torch.zeros_like(bias)
        return sum(shard_by_shard(emulated, mesh.size(), placements, others)) + bias + residual

    actual, recorder = run_on_shards(partial(op, scaling), operands, mesh, placements, grad)
    assert recorder.names.count("_gemm_fp8") == 3 * len(op.weights)
    exact = run(reference, widened(operands), grad)
    assert_all_near(actual, exact, eps_of(BF16, mesh.device_type), exact.keys())

    # Weights split the other way make it run layer by layer, still in FP8.
    across = block_placements(op, S1, S0)
    actual, recorder = run_on_shards(partial(op, scaling), operands, mesh, across, grad)
    assert recorder.names.count("_gemm_fp8") == 3 * len(op.weights)
    assert_near(actual["out"], exact["out"], 0.1, outliers=10)
    for given in (placements, across):  # a layer would take this scaling
        with pytest.raises(ValueError, match="fp8 must be None or one of tensor, row, block, but"):
            run_on_shards(partial(op, "weight_only"), operands, mesh, given, grad)


@cases(style=LAYERS, scaling=SCALINGS)
def operands_with_scales(mesh, style, scaling):
    """Blocks differ by powers of two, so that a scale from the wrong place shows."""
    operands = random_linear(256, 512, 256, BF16, mesh.device_type)
    operands["weight"][128:] *= 4
    operands["weight"][:, 256:] *= 2
    operands["input"][128:, 256:] *= 2
    input, input_scale = lt.quantize(operands["input"], scaling, block_shape=(1, 128))
    weight, weight_scale = quantized(operands["weight"], WEIGHT_GROUPS[scaling])
    exact = real(input, input_scale) @ real(weight, weight_scale).T
    given = {"input": input, "weight": weight}
    shards = distributed(given, mesh, LAYERS[style])
    for place in (lambda scale: scale, lambda scale: spread(scale, mesh, R).detach()):
        scales = {"input_scale": place(input_scale), "weight_scale": place(weight_scale)}
        out = lt.linear_fp8(**shards, **scales, scaling=scaling)
        assert out.placements == ({"column": S1, "row": P, "sequence": S0}[style],)
        assert_near(whole(out), exact, 2 * eps_of(BF16, mesh.device_type))


@cases(scaling=WEIGHT_GROUPS, static=[False])
@cases(scaling=["tensor"], static=[True])
def quantized_layers_under_the_stock_styles(mesh, scaling, static):
    device = mesh.device_type
    layers = nn.Linear(128, 256), nn.SiLU(), nn.Linear(256, 128)
    model = lt.quantize_weights(nn.Sequential(*layers).to(device, BF16), scaling)
    if static:
        model[0].input_scale = model[2].input_scale = torch.full([1], 0.02, device=device)
    input = torch.randn(40, 128, device=device, dtype=BF16)
    grad = torch.randn_like(input)
    exact = run(model, {"input": input}, grad)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    parallelize_module(model, mesh, plan, src_data_rank=None)  # gloo sends no FP8
    assert model[2].weight.to_local().shape == (128, 256 // mesh.size())
    actual = run(model, {"input": input}, grad)
    model.requires_grad_()
    with torch.inference_mode():
        inferred = model(input).clone()
    assert_near(inferred, actual["out"], 2 * eps_of(BF16, device))
    assert_all_near(
        actual, exact, 2 * eps_of(BF16, device), () if scaling == "weight_only" else ["out"]
    )


@cases()
def block_scales_with_an_empty_shard(mesh):
    operands = random_linear(8, 1, 256, BF16, mesh.device_type)
    data, scale = lt.quantize(operands["weight"], "block")
    linear = partial(lt.linear_fp8, weight_scale=scale, scaling="weight_only")
    out = linear(spread(operands["input"], mesh, R), spread(data, mesh, S1))
    exact = operands["input"].cpu().double() @ real(data, scale).T
    assert_near(whole(out).cpu(), exact, 2 * eps_of(BF16, mesh.device_type))


@cases()
def refusals(mesh):
    operands = random_linear(8, 384, 384, BF16, mesh.device_type)
    data, scale = lt.quantize(operands["weight"], "block")
    input = spread(operands["input"], mesh, R)
    for placement in (S0, S1) if mesh.size() > 1 else ():
        with pytest.raises(RuntimeError, match=r"whole blocks, but . = 384 .* split 2 ways"):
            lt.linear_fp8(input, spread(data, mesh, placement), weight_scale=scale)
    with pytest.raises(RuntimeError, match=r"weight_scale must have one element.*\[2, 3\]"):
        lt.linear_fp8(input, spread(data, mesh, S0), weight_scale=scale[:2])
    narrow = spread(data[:, :257], mesh, S1)  # the scale would fit a shard of 128, but not of 129
    with pytest.raises(RuntimeError, match=r"weight_scale must have.*\[384, 257\].*\[3, 1\]"):
        lt.linear_fp8(input[:, :257], narrow, weight_scale=scale[:, :1])
    with pytest.raises(TypeError, match=r"quantize has no sharding rule.*\[8, 384\]"):
        lt.quantize(input, "row")
    with pytest.raises(TypeError, match="dequantize has no sharding rule"):
        lt.dequantize(spread(data, mesh, S0), scale)


@pytest.mark.parametrize("case", cases, ids=id_of)
def test_two_ranks(two_ranks, case):  # noqa: F811
    two_ranks.run(case)


@pytest.mark.parametrize("op", [LINEAR, *BLOCKS], ids=lambda op: op.name)
def test_another_subclass_is_refused(op):
    class Tagged(torch.Tensor):
        pass

    operands = op.operands((4, 16, 16, 16), BF16, "cpu")
    for name, tensor in operands.items():
        with pytest.raises(TypeError, match=rf"subclass Tagged of shape \[{len(tensor)}"):
            op("row", **operands | {name: tensor.as_subclass(Tagged)})
