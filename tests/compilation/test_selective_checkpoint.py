"""Selective activation checkpointing with a policy that names our ops."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_ltmatmul as lt
from tests.support.graphs import Recorder
from tests.support.oracle import assert_equal

ops = torch.ops.torch_ltmatmul
WIDTH, HIDDEN, TOKENS = 32, 48, 16
FORWARD_GEMMS = {"lt_linear", "lt_linear_fp8", "_linear_forward", "_gemm_fp8"}


def frozen():
    return lt.quantize_weights(nn.Sequential(nn.Linear(WIDTH, WIDTH)))


LAYERS = {
    "linear": partial(lt.Linear, WIDTH, WIDTH),
    "relu": partial(lt.LinearActivation, WIDTH, WIDTH, "relu"),
    "silu": partial(lt.LinearActivation, WIDTH, WIDTH, "silu"),
    "mlp": partial(lt.MLP, WIDTH, HIDDEN),
    "relu_mlp": partial(lt.MLP, WIDTH, HIDDEN, activation="relu"),
    "gated": partial(lt.GatedMLP, WIDTH, HIDDEN, recompute=True),
    "fp8": partial(lt.Float8Linear, WIDTH, WIDTH),
    "weight_only": partial(lt.Float8Linear, WIDTH, WIDTH, scaling="weight_only"),
    "fp8_mlp": partial(lt.MLP, WIDTH, HIDDEN, fp8="tensor"),
    "fp8_gated": partial(lt.GatedMLP, WIDTH, HIDDEN, fp8="block"),
    "frozen": frozen,
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def region(names, device, dtype=torch.bfloat16):
    """The last norm makes backward need the output of every GEMM."""
    layers = [part for name in names for part in (LAYERS[name](), nn.LayerNorm(WIDTH))]
    x = torch.randn(TOKENS, WIDTH, device=device, dtype=dtype, requires_grad=True)
    return nn.Sequential(*layers).to(device, dtype), x


def saving(saved_ops, fn):
    contexts = partial(create_selective_checkpoint_contexts, saved_ops)
    return lambda x: checkpoint(fn, x, use_reentrant=False, context_fn=contexts)


def gradients(out, model, x):
    trained = [p for p in model.parameters() if p.requires_grad]
    weights = torch.linspace(-1, 1, WIDTH, device=out.device, dtype=out.dtype)
    return torch.autograd.grad(out, [x, *trained], weights.expand_as(out))


def backward_and_its_flops(fn, model, x):
    out = fn(x)
    counter = FlopCounterMode(display=False)
    counter.mod_tracker = NoTracker()
    with counter:
        return gradients(out, model, x), counter.get_total_flops()


class NoTracker:
    """PyTorch's tracker of modules hooks them, which would make the blocks call their layers."""

    parents = ("Global",)

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_saved_gemms_do_not_run_again(device, name, autocast):
    model, x = region([name], device, torch.float32 if autocast else torch.bfloat16)
    fn = torch.autocast(device, torch.bfloat16, enabled=autocast)(lambda x: model(x))
    expected, needed = backward_and_its_flops(fn, model, x)
    actual, spent = backward_and_its_flops(saving(lt.GEMM_OPS, fn), model, x)
    assert_equal(actual, expected)
    assert spent == needed
    assert backward_and_its_flops(saving([], fn), model, x)[1] > needed


def test_a_gated_block_saves_its_two_gemms_and_not_their_product(device):
    model, x = region(["gated"], device)
    saved = []

    def policy(context, op, *args, **kwargs):
        if op in lt.GEMM_OPS:
            saved.append(op)
        return op in lt.GEMM_OPS

    saving(policy, model)(x)
    assert saved == [torch.ops.torch_ltmatmul.lt_linear.default] * 3


def test_matmul_epilogue_is_saved(device):
    model, x = region(["linear"], device)

    def fn(x):
        return lt.matmul_epilogue(x, model[0].weight, "gelu_bias", bias=model[0].bias).out.sin()

    expected, needed = backward_and_its_flops(fn, model[0], x)
    actual, spent = backward_and_its_flops(saving(lt.GEMM_OPS, fn), model[0], x)
    assert_equal(actual, expected)
    assert spent == needed


def test_the_public_ops_alone_give_right_gradients_but_miss_a_blocks_first_gemm(device):
    model, x = region(["mlp"], device)
    expected, needed = backward_and_its_flops(model, model, x)
    public = saving([ops.lt_linear.default, ops.lt_mlp.default], model)
    actual, spent = backward_and_its_flops(public, model, x)
    assert_equal(actual, expected)
    assert spent == needed + 2 * TOKENS * WIDTH * HIDDEN


@pytest.mark.parametrize("saved", [True, False])
def test_compiled_backward_holds_forward_gemms_only_if_they_are_not_saved(device, saved):
    model, x = region(LAYERS, device)
    recorder = Recorder()
    fn = saving(lt.GEMM_OPS if saved else [], model)
    out = torch.compile(fn, backend=recorder, fullgraph=True)(x)
    assert_equal(gradients(out, model, x), gradients(model(x), model, x))

    (forward,), (backward,) = recorder.forward, recorder.backward
    again = {name: backward[name] for name in FORWARD_GEMMS}
    again["_gemm_fp8"] -= 2 * forward["_gemm_fp8"]  # the gradients of inputs and weights
    assert again == {name: 0 if saved else forward[name] for name in FORWARD_GEMMS}
    assert all(forward[name] for name in FORWARD_GEMMS)
