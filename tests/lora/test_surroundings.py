"""Adapted layers under higher derivatives, transforms, compilers and counters, and their errors."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torch_ltmatmul as lt
from tests.blocks.test_autograd import TRANSFORMS
from tests.export.test_decompositions import compared
from tests.support.fp8 import assert_refused
from tests.support.graphs import Recorder, assert_near
from tests.support.lora import BF16, FP32, FP64, KINDS, Case, check_case, make_case, results
from tests.support.oracle import assert_equal
from torch_ltmatmul.functional import LoraLayer, lora_block

each_kind = pytest.mark.parametrize("kind", KINDS)
layer_and_block = pytest.mark.parametrize("kind", ["linear", "gated_mlp"])
TINY = {"tokens": (3,), "k": 4, "hidden": 5, "ranks": 2}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def as_function(case, names, run=Case.ours):
    return lambda *tensors: run(case.with_tensors(dict(zip(names, tensors, strict=True))))


@pytest.mark.parametrize("kind", ["gated_mlp", "packed_gated_mlp"])
@pytest.mark.parametrize("rank", [8, 72])
def test_backward_ignores_an_autocast_around_it(device, kind, rank):
    case, leaves = make_case(kind, device, torch.float16, ranks=rank).training()
    gradients = partial(torch.autograd.grad, case.ours().sum(), list(leaves.values()))
    expected = gradients(retain_graph=True)
    with torch.autocast(device, BF16):
        assert_equal(gradients(), expected)


@each_kind
def test_second_derivatives_keep_the_masks(device, kind):
    def seeded(case):
        torch.manual_seed(1)
        return case.ours()

    case, leaves = make_case(kind, device, FP64, residual=True, dropout=0.3, **TINY).training()
    fn, operands = as_function(case, leaves, seeded), list(leaves.values())
    assert torch.autograd.gradgradcheck(fn, operands, fast_mode=True)
    plain, tracked = (
        torch.autograd.grad(fn(*operands).sum(), operands, create_graph=create)
        for create in (False, True)
    )
    torch.testing.assert_close(plain, tracked)


def test_a_second_derivative_through_shared_factors(device):
    def penalty(run):
        out = run(case._replace(input=run(case)))
        grads = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return grads, torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    case, _ = make_case("gated_mlp", device, FP64, **TINY).training()
    case.layers[1] = case.layers[0]
    leaves = [case.input, *case.layers[0][2:4]]
    torch.testing.assert_close(penalty(Case.ours), penalty(Case.stock))


@layer_and_block
def test_a_second_derivative_under_autocast_on_frozen_weights(device, kind):
    def penalty(run):
        with torch.autocast(device, BF16):
            out = run(case)
        (grad,) = torch.autograd.grad(out.float().sum(), case.input, create_graph=True)
        return torch.autograd.grad(grad.float().square().sum(), case.layers[0][2:4])

    case, _ = make_case(kind, device, factors=FP32).frozen("row").training()
    assert_near(penalty(Case.ours), penalty(Case.stock), 0.03)


@layer_and_block
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_function_transforms(device, kind, transform):
    case = make_case(kind, device, FP64, residual=True, **TINY)
    for name in ("input", "lora_a0", "weight0"):
        ours, stock = (
            TRANSFORMS[transform](as_function(case, [name], run), case.tensors()[name])
            for run in (Case.ours, Case.stock)
        )
        torch.testing.assert_close(ours, stock)


def test_under_vmap_the_dropout_is_pytorchs(device):
    case = make_case("linear", device, dropout=0.5)
    fn, twice = as_function(case, ["input"]), case.input.expand(2, -1, -1, -1)
    assert torch.equal(*torch.func.vmap(fn, randomness="same")(twice))
    assert not torch.equal(*torch.func.vmap(fn, randomness="different")(twice))


class Foreign(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert "torch_ltmatmul" not in str(func)
        return super().__torch_function__(func, types, args, kwargs)


@each_kind
@pytest.mark.parametrize("name", ["input", "weight0", "lora_b0"])
def test_a_subclass_gets_stock_ops(device, kind, name):
    case = make_case(kind, device, FP64, residual=True, gate_first=False)
    out = case.with_tensors({name: case.tensors()[name].as_subclass(Foreign)}).ours()
    torch.testing.assert_close(out.as_subclass(torch.Tensor), case.stock())


@pytest.mark.parametrize("name", ["lora_b0", "weight1"])
def test_with_a_subclass_a_single_row_does_not_broadcast(name):
    case = make_case("gated_mlp", "cpu", ranks=(8, None, 8), bias=False)
    row = case.tensors()[name][:1].as_subclass(Foreign)
    assert_refused(case.with_tensors({name: row}).ours, str(list(row.shape)), "[40, 24]")


@layer_and_block
def test_the_guarded_weight_of_a_frozen_layer_serves_with_its_scale_only(device, kind):
    case = make_case(kind, device)
    linear = torch.nn.Linear(24, 40, device=device, dtype=BF16)
    frozen = lt.quantize_weights(linear, "row")

    def on(weight, scale=frozen.weight_scale):
        case.layers[0] = case.layers[0]._replace(weight=weight, weight_scale=scale)
        return case

    expected = results(Case.ours, on(frozen.state_dict()["weight"]))
    assert_equal(results(Case.ours, on(frozen.weight)), expected)
    compiled = torch.compile(Case.ours, backend="aot_eager", fullgraph=True)
    assert_equal(results(compiled, on(frozen.weight)), expected)
    assert_refused(on(frozen.weight, None).ours, "weight_scale")
    assert_refused(on(frozen.weight.bfloat16(), None).ours, "without its scale")


@each_kind
@pytest.mark.parametrize("rank", [8, 72])
def test_only_the_input_the_pre_activations_and_rank_sized_tensors_are_kept(device, kind, rank):
    case = make_case(kind, device, tokens=(101,), ranks=rank, factors=FP32, dropout=0.1)
    case, _ = case.training()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, id), torch.autocast(device, BF16):
        case.ours()
    hidden = {"linear": 0, "mlp": 40}.get(kind, 80)
    per_token = sum(tensor[0].nbytes for tensor in kept if len(tensor) == 101)
    assert per_token == 2 * (24 + hidden + rank * len(case.layers))


@layer_and_block
def test_the_output_may_change_in_place_and_the_input_may_not(device, kind):
    case = make_case(kind, device)
    assert_equal(results(lambda c: c.ours().mul_(2), case), results(lambda c: c.ours() * 2, case))
    case, _ = case.training(["lora_a0"])
    out = case.ours()
    case.input.add_(1)
    assert_refused(out.sum().backward, "inplace")


def test_opcheck(device):
    case, _ = make_case("linear", device, tokens=(5,), k=13, hidden=27, ranks=3).training()
    op = torch.ops.torch_ltmatmul.lt_lora_linear.default
    assert set(torch.library.opcheck(op, (case.input, *case.layers[0][:5])).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("kind", "rank", "dropout"),
    [
        ("gated_mlp", 4, (0.0, 0.0, 0.1)),
        pytest.param("gated_mlp", 72, 0.1, marks=pytest.mark.gpu),
        pytest.param("linear", 4, 0.1, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_one_compilation_serves_every_token_count(device, kind, rank, dropout):
    case = make_case(kind, device, ranks=rank, factors=FP32, dropout=dropout)
    compiled = torch.compile(Case.ours, backend="aot_eager", dynamic=True, fullgraph=True)
    for tokens in (17, 32, 100):
        case = case._replace(input=torch.randn(tokens, 24, dtype=BF16, device=device))
        with torch.compiler.set_stance("default" if tokens == 17 else "fail_on_recompile"):
            assert_equal(*(results(run, case, autocast=BF16) for run in (compiled, Case.ours)))


def test_a_compiler_does_not_merge_two_calls_with_dropout(device):
    case = make_case("linear", device, dropout=0.5)
    compiled = torch.compile(lambda c: c.ours() - c.ours(), backend=Recorder(), fullgraph=True)
    assert results(compiled, case)["out"].any()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gated_mlp", "packed_gated_mlp"])
def test_inductor(kind):
    """Inductor checks each op's real sizes and strides against those that it traced."""
    case = make_case(kind, "cuda", ranks=5, factors=FP32, residual=True)
    compiled = torch.compile(Case.ours, fullgraph=True)
    check_case(case, run=compiled, autocast=BF16)
    with torch._inductor.config.patch(fallback_random=True):
        check_case(case.frozen("row").with_layers(dropout=0.25), run=compiled, autocast=BF16)


def test_compiled_autograd(device):
    def step(context):
        case, leaves = given.training()
        torch.manual_seed(1)
        out = case.ours()
        with context:
            out.sum().backward()
        return [leaf.grad for leaf in leaves.values()]

    given = make_case("gated_mlp", device, residual=True, dropout=0.1)
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    assert_equal(step(torch._dynamo.compiled_autograd._enable(compiler)), step(torch.enable_grad()))


@layer_and_block
def test_export_to_stock_ops(kind):
    class Model(torch.nn.Module):
        def forward(self, input):
            return case._replace(input=input).ours()

    case = make_case(kind, "cpu")
    program = torch.export.export(
        Model(), (case.input,), dynamic_shapes=[{1: torch.export.Dim("m")}]
    )
    program = program.run_decompositions(lt.decompositions())
    assert "torch_ltmatmul" not in str(program.graph)
    fewer = case.input[:, :7].contiguous()
    assert_equal(program.module()(fewer), Model()(fewer))


def test_each_private_op_decomposes():
    case = make_case("gated_mlp", "cpu", factors=FP32, dropout=(0.0, 0.0, 0.2))
    names = case.names()
    with torch.autocast("cpu", BF16):
        seen = compared(as_function(case, names), *map(case.tensors().get, names), train=True)
    steps = ("factors", "product", "hidden", "hidden_backward")
    assert seen >= {f"_lora_{step}" for step in steps}
    case = make_case("linear", "cpu", k=13, dropout=0.2)
    assert "_lora_dropout" in compared(as_function(case, ["input"]), case.input)


@each_kind
@pytest.mark.parametrize("rank", [8, 72])
def test_flops_are_stocks(device, kind, rank):
    def flops(step):
        with FlopCounterMode(display=False) as counter:
            step()
        return counter.get_total_flops()

    case = make_case(kind, device, ranks=rank)
    ours, stock = (flops(partial(results, run, case)) for run in (Case.ours, Case.stock))
    assert ours == stock
    forward = flops(case.stock)
    with torch.inference_mode():
        assert flops(case.ours) == forward


@layer_and_block
def test_selective_checkpointing_repeats_no_product(device, kind):
    def saving(case):
        contexts = partial(create_selective_checkpoint_contexts, lt.GEMM_OPS)
        return checkpoint(Case.ours, case, use_reentrant=False, context_fn=contexts)

    case, outcomes = make_case(kind, device, dropout=0.2), []
    for run in (saving, Case.ours):
        with FlopCounterMode(display=False) as counter:
            outcomes.append((results(run, case), counter.get_total_flops()))
    assert_equal(*outcomes)


def test_meta_tensors():
    case = make_case("gated_mlp", "meta", factors=FP32, dropout=0.1)
    case, leaves = case.training(["input", "lora_b2"])
    case.ours().sum().backward()
    assert [leaf.grad.shape for leaf in leaves.values()] == [(2, 21, 24), (24, 8)]


@layer_and_block
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda it: {"lora_a": it.lora_a[:, :7]}, ["lora_a", "[8, 7]", "[40, 24]"]),
        (lambda it: {"lora_b": it.lora_b[:, :3]}, ["lora_b", "[40, 3]", "[8, 24]"]),
        (lambda it: {"lora_b": it.lora_b.T}, ["lora_b", "[8, 40]"]),
        (lambda it: {"lora_a": it.lora_a[0]}, ["lora_a", "[24]"]),
        (lambda it: {"lora_b": None}, ["lora_b", "None"]),
        (lambda it: {"lora_b": it.lora_b.float()}, ["lora_b", "float32", "bfloat16"]),
        (lambda it: {"lora_a": it.lora_a.long(), "lora_b": it.lora_b.long()}, ["int64"]),
        (lambda it: {"lora_a": it.lora_a.to("meta"), "lora_b": it.lora_b.to("meta")}, ["meta"]),
        (lambda it: {"weight": it.weight.half()}, ["weight", "float16"]),
        (lambda it: {"weight": it.weight[0]}, ["weight", "[24]"]),
        (lambda it: {"bias": it.bias[:3]}, ["bias", "[3]"]),
        (lambda it: {"dropout": 1.5}, ["dropout", "1.5"]),
        (lambda it: {"dropout": float("nan")}, ["dropout", "nan"]),
        (lambda it: {"scaling": "rows"}, ["scaling", "rows"]),
        (lambda it: {"weight_scale": it.bias[:3]}, ["weight_scale", "[3]"]),
    ],
)
def test_a_bad_layer_is_refused_with_its_values(device, kind, change, words):
    case = make_case(kind, device)
    case.layers[0] = case.layers[0]._replace(**change(case.layers[0]))
    assert_refused(case.ours, *words)


def test_a_bad_block_is_refused_with_its_values(device):
    case = make_case("gated_mlp", device)
    gate, up, down = case.layers
    for change, *words in [
        ({"kind": "swiglu"}, "swiglu", "gated_mlp"),
        ({"activation": "swish"}, "swish"),
        ({"layers": [gate, down]}, "3 layers", "2"),
        ({"layers": [gate, LoraLayer(up.weight[:8]), down]}, "[8, 24]", "[40, 24]"),
        ({"layers": [gate, up, up]}, "[40, 24]"),
        ({"kind": "packed_gated_mlp", "layers": [gate, down]}, "2H", "[24, 40]"),
        ({"input": case.input[..., :5]}, "[2, 21, 5]", "[40, 24]"),
        ({"input": case.input.to(torch.float8_e4m3fn)}, "float8_e4m3fn"),
        ({"residual": case.input[..., :5]}, "residual", "[2, 21, 5]"),
        ({"residual": case.input.float()}, "residual", "float32"),
    ]:
        assert_refused(case._replace(**change).ours, *words)


def test_a_new_adapter_changes_nothing():
    first = LoraLayer(torch.randn(64, 16), None, torch.randn(2, 16), torch.zeros(64, 2))
    last, input = LoraLayer(torch.randn(8, 64)), torch.randn(4, 16)
    expected = lt.mlp(input, first.weight, None, last.weight, None)
    torch.testing.assert_close(lora_block("mlp", input, [first, last], "gelu"), expected)
