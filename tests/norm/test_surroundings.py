"""Both ops under autograd's other modes, tracing, subclasses and CUDA graphs."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torch_ltmatmul as lt
from tests.support.graphs import Recorder, op_counts, our_ops
from tests.support.norms import heads, stock_rms_norm, stock_rotary, tables
from tests.support.oracle import assert_equal, check, output_and_gradients, randn

BF16, FP32, FP64 = torch.bfloat16, torch.float32, torch.float64

ops = torch.ops.torch_ltmatmul


def chain(rms_norm, rotary, input, weight, cos, sin):
    """Both pairings, on the whole head and on a part."""
    out = rotary(rms_norm(input, weight, eps=0.01, offset=1.0), cos, sin)
    return rms_norm(rotary(out, cos[..., :4], sin[..., :4], interleaved=True))


ours = partial(chain, lt.rms_norm, lt.rotary)
stock = partial(chain, stock_rms_norm, stock_rotary)


def operands(dtype, device, tokens=3, width=16):
    weight = randn(width, dtype=dtype, device=device)
    cos, sin = tables(1, 1, tokens, width, dtype=dtype, device=device)
    return heads(2, tokens, 2, width, dtype, device), weight, cos, sin


def with_tables(fn, cos, sin):
    return lambda input, weight: fn(input, weight, cos, sin)


def test_first_and_second_derivatives(device):
    input, weight, *constants = operands(FP64, device, width=6)
    leaves = input.requires_grad_(), weight.requires_grad_()
    fn = with_tables(ours, *constants)
    assert torch.autograd.gradcheck(fn, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(fn, leaves, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: torch.func.vmap(fn, (0, None, None, None)),
        lambda fn: torch.func.grad(lambda *given: fn(*given).sin().sum(), (0, 1, 2, 3)),
        lambda fn: lambda *given: torch.func.jvp(fn, given, given),
        lambda fn: torch.func.jacrev(fn, 1),
    ],
    ids=["vmap", "grad", "jvp", "jacrev"],
)
def test_function_transforms(device, transform):
    input, weight, cos, sin = operands(FP64, device)
    given = input, weight, cos[0], sin[0]
    torch.testing.assert_close(transform(ours)(*given), transform(stock)(*given))


def test_backward_keeps_nothing_but_operands(device):
    input, weight, cos, sin = operands(BF16, device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        lt.rotary(lt.rms_norm(input.requires_grad_(), weight.requires_grad_()), cos, sin)
    assert [t.data_ptr() for t in saved] == [t.data_ptr() for t in (input, weight, cos, sin)]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    input, weight, *constants = operands(BF16, device)
    fn, grad = with_tables(ours, *constants), torch.randn_like(input)
    expected = output_and_gradients(fn, (input, weight), grad)[1:]
    leaves = input.requires_grad_(), weight.requires_grad_()
    checkpoint(fn, *leaves, use_reentrant=reentrant).backward(grad)
    assert_equal([leaf.grad for leaf in leaves], expected)


def test_an_output_may_be_changed_in_place(device):
    input, weight, cos, sin = operands(FP32, device)

    def scaled(rms_norm, rotary, input, weight):
        return rotary(rms_norm(input, weight).mul_(2), cos, sin).mul_(3)

    pairs = (lt.rms_norm, lt.rotary), (stock_rms_norm, stock_rotary)
    check(*(partial(scaled, *pair) for pair in pairs), input, weight)


def added_in_place(rms_norm, input, weight):
    stream = input * 2
    stream += rms_norm(stream, weight)
    return stream.sin()


@pytest.mark.parametrize("checkpointed", [False, True])
def test_an_input_that_was_changed_in_place_is_refused(device, checkpointed):
    leaves = [leaf.requires_grad_() for leaf in operands(FP32, device)[:2]]
    fn = partial(added_in_place, lt.rms_norm)
    out = checkpoint(fn, *leaves, use_reentrant=False) if checkpointed else fn(*leaves)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_hooks_that_copy_the_input_allow_a_change_in_place(device):
    def copied(input, weight):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return lt.rms_norm(input, weight)

    norms = copied, lambda input, weight: stock_rms_norm(input.clone(), weight)
    check(*(partial(added_in_place, norm) for norm in norms), *operands(FP32, device)[:2])


def test_a_foreign_subclass_meets_only_stock_ops(device):
    class Foreign(torch.Tensor):
        @classmethod
        def __torch_function__(cls, fn, types, args=(), kwargs=None):
            assert "ltmatmul" not in str(fn)
            return super().__torch_function__(fn, types, args, kwargs)

    input, *others = operands(FP32, device)
    out = ours(input.as_subclass(Foreign), *others)
    assert type(out) is Foreign
    torch.testing.assert_close(out.as_subclass(torch.Tensor), stock(input, *others))
    with pytest.raises(RuntimeError, match=r"do not match: got \[2, 2, 3, 16\] and \[1\]"):
        lt.rms_norm(out, input.new_ones(1))
    with pytest.raises(RuntimeError, match=r"one even last size, .* but got \[3\], \[3\]"):
        lt.rotary(out, input.new_ones(3), input.new_ones(3))


@pytest.mark.parametrize("tokens", [1, 3])
def test_opcheck(device, tokens):
    input, weight, cos, sin = operands(BF16, device, tokens)
    grad = torch.randn_like(input).contiguous()
    torch.library.opcheck(ops._rms_norm_backward, (grad, input, weight, 0.1, 0.0, True, True))
    torch.library.opcheck(ops._rotary_backward, (grad, cos, sin, True, [0, 2, 1, 3]))
    input.requires_grad_()
    torch.library.opcheck(ops.lt_rms_norm, (input, weight.float().requires_grad_(), 0.1, 1.0))
    torch.library.opcheck(ops.lt_rotary, (input, cos[..., :8], sin[..., :8]))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1, 3),
        lambda x: x.mT,
        lambda x: x[:, ::2].transpose(0, 2),
        lambda x: x[:, :1].expand(2, 5, 4, 8).transpose(0, 2),
    ],
)
def test_meta_strides_are_the_real_ones(device, view):
    def strides(on):
        input = view(torch.ones(2, 3, 4, 8, device=on))
        table = input.new_ones(2)
        return lt.rms_norm(input).stride(), lt.rotary(input, table, table).stride()

    assert strides(device) == strides("meta")


def test_one_compilation_serves_every_token_count(device):
    torch.compiler.reset()
    recorder = Recorder()
    compiled = torch.compile(ours, backend=recorder, fullgraph=True, dynamic=True)
    for tokens in (17, 32, 100):
        input, weight, *constants = operands(BF16, device, tokens)
        grad = torch.randn_like(input)
        actual, expected = (
            output_and_gradients(with_tables(fn, *constants), (input, weight), grad)
            for fn in (compiled, ours)
        )
        assert_equal(actual, expected)
        assert actual[1].stride() == input.stride()
    assert [*map(our_ops, recorder.forward)] == [{"lt_rms_norm": 2, "lt_rotary": 2}]
    assert [*map(our_ops, recorder.backward)] == [{"_rms_norm_backward": 2, "_rotary_backward": 2}]


@pytest.mark.parametrize("hooked", [False, True])
def test_compiled_autograd(device, hooked):
    torch.compiler.reset()
    input, weight, *constants = operands(BF16, device)
    fn, grad = with_tables(ours, *constants), torch.randn_like(input)
    expected = output_and_gradients(fn, (input, weight), grad)[1:]
    leaves = input.requires_grad_(), weight.requires_grad_()
    out = checkpoint(fn, *leaves, use_reentrant=False) if hooked else fn(*leaves)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        out.backward(grad)
    assert_equal([leaf.grad for leaf in leaves], expected)


@pytest.mark.gpu
def test_inductor_finds_the_strides_that_it_was_promised():
    torch.compiler.reset()
    input, weight, *constants = operands(BF16, "cuda", 33)
    grad = torch.randn_like(input).contiguous()
    actual, expected = (
        output_and_gradients(with_tables(fn, *constants), (input, weight), grad)
        for fn in (torch.compile(ours, fullgraph=True, dynamic=True), ours)
    )
    assert_equal(actual, expected)


def test_export_decomposes_with_any_token_count(device):
    class Chain(torch.nn.Module):
        def forward(self, input, weight, cos, sin):
            return ours(input, weight, cos, sin)

    tokens = {2: torch.export.Dim("tokens")}
    program = torch.export.export(
        Chain(), operands(FP32, device, 5), dynamic_shapes=(tokens, None, tokens, tokens)
    )
    assert our_ops(op_counts(program.graph_module)) == {"lt_rms_norm": 2, "lt_rotary": 2}
    program = program.run_decompositions(lt.decompositions())
    assert our_ops(op_counts(program.graph_module)) == {}
    given = operands(FP32, device, 11)
    torch.testing.assert_close(program.module()(*given), stock(*given))


@pytest.mark.gpu
def test_a_cuda_graph_replays_forward_and_backward():
    input, weight, *constants = operands(BF16, "cuda", 300, 128)
    grad = torch.randn_like(input)
    step = partial(output_and_gradients, with_tables(ours, *constants), (input, weight), grad)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for _ in range(2):
        input.normal_()
        graph.replay()
        assert_equal(results, step())


@pytest.mark.gpu
def test_the_usual_calls_launch_no_copy():
    packed = randn(2, 9, 6 * 64, dtype=BF16, device="cuda")
    keys = packed[..., :128].unflatten(-1, (2, 64)).detach().requires_grad_()
    _, weight, cos, sin = operands(FP32, "cuda", 9, 64)
    grad = randn(2, 2, 9, 64, dtype=BF16, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        out = lt.rotary(lt.rms_norm(keys, weight).transpose(1, 2), cos, sin)
        torch.autograd.grad(out, keys, grad)
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if "_kernel" in event.name]
    assert len(kernels) == 4
    assert all("ltmatmul" in name for name in kernels)


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    """With zeros in all other rows, every result is that of the last row alone."""
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    for width in (128, 4096, 4098):
        row, row_grad, cos, sin = (randn(1, width, dtype=BF16, device="cuda") for _ in range(4))
        input, grad = (row.new_zeros(2**31 // width + 17, width) for _ in range(2))
        input[-1:], grad[-1:] = row, row_grad
        for fn, *others in ((lt.rms_norm, cos[0]), (partial(lt.rotary, cos=cos, sin=sin),)):
            results = output_and_gradients(fn, (input, *others), grad)
            expected = output_and_gradients(fn, (row, *others), row_grad)
            assert_equal([results[0][-1:], results[1][-1:], *results[2:]], expected)
            assert [result[:-1].norm().item() for result in results[:2]] == [0, 0]
            del results
        del input, grad
        torch.cuda.empty_cache()
