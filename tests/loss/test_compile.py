"""Both losses under opcheck, torch.compile and export."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_ltmatmul as lt
from tests.support.graphs import Recorder, op_counts, our_ops
from tests.support.loss import EVERYTHING, REDUCTIONS, check_head_loss, head_operands
from tests.support.oracle import name_of

ops = torch.ops.torch_ltmatmul
each_reduction = pytest.mark.parametrize("reduction", REDUCTIONS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def both(input, weight, target, bias=None, **options):
    on_logits = lt.cross_entropy(F.linear(input, weight, bias), target, **options)
    return (on_logits + lt.linear_cross_entropy(input, weight, target, bias, **options)) / 2


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=name_of)
def test_opcheck(device, reduction, dtype):
    input, weight, target, bias = head_operands(6, 8, 13, dtype, device, ignored=0)
    leaves = [tensor.requires_grad_() for tensor in (input, weight, bias)]
    options = {"reduction": reduction, **EVERYTHING}
    torch.library.opcheck(ops.lt_linear_cross_entropy, (*leaves[:2], target, bias), options)
    torch.library.opcheck(ops.lt_cross_entropy, (input, target % 8), options)


def test_opcheck_of_the_steps(device):
    input, weight, target, bias = head_operands(6, 8, 13, torch.float16, device)
    logits, grad = F.linear(input, weight), torch.rand(6, device=device)
    criterion = -100, 0.1, 0.01, 0.7, 4.0
    _, statistics = ops._cross_entropy_forward(logits, target, *criterion)
    for op, arguments in [
        (ops._cross_entropy_forward, (logits, target, *criterion)),
        (ops._cross_entropy_backward, (grad, logits, target, statistics, *criterion)),
        (ops._head_loss, (input, weight, target, bias, grad, [True] * 3, False, True, *criterion)),
        (ops._head_loss, (input, weight, target, bias, grad, [True] * 3, True, False, *criterion)),
        (ops._scale_cast, (statistics, grad[0], torch.float16)),
    ]:
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


@each_reduction
def test_one_compilation_serves_any_token_count(device, reduction):
    recorder = Recorder()
    compiled = torch.compile(both, backend=recorder, dynamic=True, fullgraph=True)
    for tokens in (17, 32, 4099):
        operands = head_operands(tokens, 8, 13, torch.float32, device)
        check_head_loss(*operands, fn=compiled, reduction=reduction, **EVERYTHING)
    (forward,), (backward,) = recorder.forward, recorder.backward
    assert our_ops(forward) == {"_cross_entropy_forward": 1, "_head_loss": 1}
    steps = {"_head_loss": 1} if reduction == "none" else {"_scale_cast": 3}
    assert our_ops(backward) == {"_cross_entropy_backward": 1, **steps}


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_inductor(reduction):
    compiled = torch.compile(lt.linear_cross_entropy, fullgraph=True)
    operands = head_operands(70, 16, 203, torch.bfloat16, "cuda")
    check_head_loss(*operands, fn=compiled, reduction=reduction)


@pytest.mark.gpu
def test_a_compiled_graph_never_waits_for_the_gpu():
    compiled = torch.compile(lt.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    input, weight, target, _ = head_operands(70, 16, 203, torch.bfloat16, "cuda")
    compiled(input.requires_grad_(), weight, target).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        compiled(input, weight, target).backward()
        with pytest.raises(RuntimeError, match="synchronizing"):
            lt.linear_cross_entropy(input, weight, target)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@each_reduction
def test_compiled_autograd(device, reduction):
    input, weight, target, bias = head_operands(9, 8, 13, torch.float32, device)
    weight.requires_grad_()
    loss = both(input, weight, target, bias, reduction=reduction, **EVERYTHING).sum()
    (expected,) = torch.autograd.grad(loss, weight, retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close(weight.grad, expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_export_and_decomposition(device, reduction):
    class Model(torch.nn.Module):
        def forward(self, *operands):
            return both(*operands, reduction=reduction, **EVERYTHING)

    tokens = {0: torch.export.Dim("tokens")}
    program = torch.export.export(
        Model(),
        head_operands(9, 8, 13, torch.float32, device),
        dynamic_shapes=((tokens, None, tokens, None),),
    )
    assert our_ops(op_counts(program.graph_module)).keys() == {
        "lt_cross_entropy",
        "lt_linear_cross_entropy",
    }
    stock = program.run_decompositions(lt.decompositions())
    assert not our_ops(op_counts(stock.graph_module))
    operands = head_operands(21, 8, 13, torch.float32, device)
    assert_close(stock.module()(*operands), Model()(*operands))
