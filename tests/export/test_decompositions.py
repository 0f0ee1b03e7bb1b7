"""Each entry of `decompositions` traces to functional stock ops that give its op's values."""

from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

import torch_ltmatmul as lt
from tests.support.graphs import op_counts, our_ops
from tests.support.oracle import ACTIVATIONS, name_of, output_and_gradients

ops = torch.ops.torch_ltmatmul
E4M3 = torch.float8_e4m3fn
M, K, N = 130, 140, 150  # two ragged blocks each


def decomposed(op, args, kwargs):
    """The op's result from a graph that was traced without any values."""
    leaves, structure = tree_flatten((args, kwargs))

    def call(*tensors):
        given = iter(tensors)
        filled = [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(filled, structure)
        return lt.decompositions()[op](*args, **kwargs)

    tensors = [leaf.detach() for leaf in leaves if torch.is_tensor(leaf)]
    graph = make_fx(call, lt.decompositions(), tracing_mode="fake")(*tensors)
    counts = op_counts(graph)
    assert not our_ops(counts)
    assert not [name for name in counts if name.endswith("_")]
    return graph(*tensors)


class Compared(TorchDispatchMode):
    """Runs each of our ops and its traced decomposition, and compares the two."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        expected = op(*args, **kwargs or {})
        if op.namespace == "torch_ltmatmul":
            self.seen.add(op.overloadpacket.__name__)
            actual = decomposed(op, args, kwargs or {})
            pairs = [[actual], [expected]] if torch.is_tensor(expected) else [actual, expected]
            for ours, kernels in zip(*pairs, strict=True):
                assert (ours is None) == (kernels is None)
                if ours is not None:
                    assert_same(ours, kernels)
        return expected


def assert_same(actual, expected):
    """But for the order of a float32 sum, which may move a 16-bit result by one place."""
    if actual.itemsize == 1:
        assert actual.dtype == expected.dtype
        torch.testing.assert_close(actual.float(), expected.float(), rtol=0, atol=0, equal_nan=True)
    else:
        rtol = max(torch.finfo(actual.dtype).eps, 1e-5)
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=1e-5, equal_nan=True)


def make(*shape, dtype=torch.bfloat16):
    """Blocks and rows differ in size, so that a scale in the wrong place shows."""
    ramp = torch.linspace(0.1, 1, shape[-1]) * torch.rand(*shape[:-1], 1)
    return (torch.randn(shape) * ramp / 2).to(dtype)


def compared(fn, *inputs, train=False):
    """The ops that `fn` ran."""
    grad = torch.randn_like(fn(*inputs)) if train else None
    with Compared() as mode:
        output_and_gradients(fn, inputs, grad)
    return mode.seen


def test_every_op_on_tensors_has_an_entry():
    def computes(op):
        takes_tensors = "Tensor" in str(op._schema.arguments[0].type) if op._schema.arguments else 0
        return takes_tensors and torch.Tag.pt2_compliant_tag in op.tags

    names = torch._C._dispatch_get_all_op_names()
    ours = [getattr(ops, n.split("::")[1]).default for n in names if n.startswith("torch_ltmatmul")]
    assert set(filter(computes, ours)) == lt.decompositions().keys()


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("train", [False, True])
def test_linear(activation, train):
    def fn(x, w, b, r):
        return lt.linear(x, w, b, activation, residual=r)

    operands = (make(*shape, dtype=torch.float32) for shape in [(2, 5, K), (N, K), (N,), (5, N)])
    seen = compared(fn, *operands, train=train)
    assert ("_linear_backward" if train else "lt_linear") in seen


@pytest.mark.parametrize("interleaved", [False, True])
def test_norm_and_rotary(interleaved):
    cos, sin = make(5, 8), make(5, 8)

    def fn(x, w):
        normed = lt.rms_norm(x, w, offset=1.0).transpose(1, 2)
        return lt.rotary(normed, cos, sin, interleaved=interleaved)

    seen = compared(fn, make(2, 5, 3, 12), make(12), train=True)
    assert seen == {"lt_rms_norm", "_rms_norm_backward", "lt_rotary", "_rotary_backward"}


@pytest.mark.parametrize("fp8", [None, "tensor", "row", "block"])
@pytest.mark.parametrize("train", [False, True])
def test_blocks(fp8, train):
    def fn(x, up, gate, down, b):
        x = lt.mlp(x, up, b, down, None, "gelu", residual=x, fp8=fp8)
        x = lt.packed_gated_mlp(x, up, down[:, : N // 2], gate_up_bias=b, gate_first=False, fp8=fp8)
        return lt.gated_mlp(x, gate, up, down, up_bias=b, fp8=fp8, recompute=True)

    seen = compared(fn, make(M, K), make(N, K), make(N, K), make(K, N), make(N), train=train)
    steps = {"_cast_fp8", "_gemm_fp8"} if fp8 else {"_activate", "_gated_backward"}
    assert seen >= (steps if train else {"lt_mlp", "lt_gated_mlp", "lt_packed_gated_mlp"})


@pytest.mark.parametrize("packed", [False, True])
def test_the_gated_step(packed):
    """A block takes this op apart under a user's mode, so it is called by name."""
    up = None if packed else make(N, K)
    with Compared() as mode:
        ops._gated_forward(make(M, K), make(N, K), make(N), up, None, "silu", True, True)
    assert mode.seen == {"_gated_forward"}


@pytest.mark.parametrize("scaling", ["tensor", "row", "block", "weight_only"])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("train", [False, True])
def test_linear_fp8(scaling, frozen, train):
    weight, scale = lt.quantize(make(N, K), scaling) if frozen else (make(N, K), None)
    weight.requires_grad_(train and not frozen)

    def fn(x, b, r):
        return lt.linear_fp8(x, weight, b, "silu", residual=r, weight_scale=scale, scaling=scaling)

    seen = compared(fn, make(2, M // 2, K), make(N), make(N), train=train)
    assert "lt_linear_fp8" in seen or {"_cast_fp8", "_gemm_fp8"} <= seen


@pytest.mark.parametrize(
    "shape", [(), (1,), (M,), (M, 1), (2, M // 2, 1), (M, 2), (2, 2)], ids=name_of
)
@pytest.mark.parametrize("input_dtype", [torch.float16, E4M3], ids=name_of)
def test_linear_fp8_with_an_input_scale(shape, input_dtype):
    x, scale = make(2, M // 2, K, dtype=input_dtype), torch.rand(shape) / 100 + 1e-3
    fn = partial(lt.linear_fp8, input_scale=scale, out_dtype=torch.float16)
    assert compared(fn, x, make(N, K, dtype=torch.float32)) == {"lt_linear_fp8"}


def test_fp8_keeps_infinities_and_zeros():
    x = make(4, K)
    x[0, 0], x[1] = torch.inf, 0
    for scale in (None, torch.tensor([0.01])):
        assert compared(partial(lt.linear_fp8, input_scale=scale), x, make(N, K))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_pointwise_ops(activation):
    grad, gate, up = (make(2, 5, N) for _ in range(3))
    with Compared() as mode:
        ops._activate(gate, activation, up)
        ops._gate_backward(grad, gate, up, activation)
    assert mode.seen == {"_activate", "_gate_backward"}


def test_weight_only_step():
    assert compared(ops._weight_only_linear, make(3, K), *lt.quantize(make(N, K), "row"), make(N))
    weight = lt.quantize(make(N, K), "row")
    assert compared(ops._weight_only_backward, make(3, N), *weight, make(3, K), 0)


EPILOGUES = [
    *("none", "bias", "drelu", "drelu_bgrad", "dgelu", "dgelu_bgrad", "bgrada", "bgradb"),
    *(f + aux + bias for f in ("relu", "gelu") for aux in ("", "_aux") for bias in ("", "_bias")),
]


@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_matmul_epilogue(epilogue):
    a, b = make(2, 1, 5, K), make(3, K, N)
    written = {"dr": "relu_aux", "dg": "gelu_aux"}.get(epilogue[:2])
    options = {
        "aux": written and lt.matmul_epilogue(-a, b, written).aux,
        "bias": make(3, N) if epilogue.endswith("bias") else None,
        "c": make(5, N),
    }
    fn = partial(lt.matmul_epilogue, epilogue=epilogue, alpha=0.5, beta=2, amax=True, **options)
    assert compared(fn, a, b) == {"lt_matmul_epilogue"}


@pytest.mark.parametrize("out_dtype", [None, torch.float32, E4M3], ids=name_of)
@pytest.mark.parametrize(
    "scales",
    [((), (1,)), ((M,), (N,)), ((M, 1), (1, N)), ((3, M, 2), (2, N)), ((2, 2), (3, 2, 2))],
    ids=name_of,
)
def test_matmul_epilogue_in_fp8(scales, out_dtype):
    a_scale, b_scale = (torch.rand(shape) + 0.5 for shape in scales)
    options = {"a_scale": a_scale, "b_scale": b_scale, "c": make(M, N), "c_scale": torch.rand(1)}
    if out_dtype == E4M3:
        options["out_scale"] = torch.tensor(0.002)
    fn = partial(lt.matmul_epilogue, epilogue="gelu_aux", out_dtype=out_dtype, **options)
    assert compared(fn, make(3, M, K, dtype=E4M3), make(K, N, dtype=E4M3)) == {"lt_matmul_epilogue"}


def test_a_quotient_that_overflows_float32_is_nan_as_in_the_op(device):
    op = torch.ops.torch_ltmatmul.lt_linear_fp8.default
    input = torch.tensor([[1e30], [1.0]], device=device).expand(2, 16).contiguous()
    weight, scale = torch.ones(16, 16, device=device), torch.full((1,), 1e-10, device=device)
    for function in (op, lt.decompositions()[op]):
        out = function(input, weight, input_scale=scale, scaling="tensor")
        assert out[0].isnan().all()
        torch.testing.assert_close(out[1], (16 * 448 * scale).expand(16), rtol=1e-3, atol=0)
