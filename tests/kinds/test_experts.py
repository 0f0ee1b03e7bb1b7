"""`convert` on transformers' stacked experts."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ltmatmul as lt
from tests.support import zoo
from tests.support.frozen import relative_error
from tests.support.graphs import Recorder
from tests.support.kinds import assert_same_step, counted, step
from tests.support.mixtures import TOKENS, each_family, experts_of, logits, mixture, routed
from tests.support.oracle import assert_equal
from torch_ltmatmul import _stacked

moe = pytest.importorskip("transformers.integrations.moe")

OWN_GATE = "experts around the model's own gate"


def pair(family="mixtral", device="cpu", **options):
    stock = mixture(family, **options).to(device)
    return lt.convert(copy.deepcopy(stock)), stock


def verdict(model):
    record = [each for each in lt.report(model) if each.type.endswith("Experts")][-1]
    return record.status, record.reason


def assert_same_call(module, stock):
    input, index, weights = routed(stock)
    leaves = input.requires_grad_(), weights.requires_grad_()
    results = []
    for each in (module, stock):
        output = each(input, index, weights)
        results.append(
            [output, *torch.autograd.grad(output.square().sum(), [*leaves, *each.parameters()])]
        )
    assert max(map(relative_error, *results)) < 1e-4


@each_family
def test_a_training_step_with_the_routers_loss(family, device):
    model, stock = pair(family, device)
    options = {"output_router_logits": family in ("mixtral", "qwen3_moe", "gpt_oss")}
    expected = step(stock.train(), **options)
    with counted() as calls:
        actual = step(model.train(), **options)
    assert calls["experts"] == 1
    assert_same_step(actual, expected)
    if options["output_router_logits"]:
        torch.testing.assert_close(actual[0].aux_loss, expected[0].aux_loss)
    gate = "quick_gelu, clamped at 1" if family == "gpt_oss" else "silu"
    assert verdict(model) == ("fused", f"experts with {gate}")
    model.gradient_checkpointing_enable()
    assert_same_step(step(model, **options), expected)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_16_bits_are_as_accurate_as_stock(family, autocast, device):
    exact = experts_of(mixture(family)).to(device).bfloat16().float()
    stock = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    stock.config._experts_implementation = "eager"
    module = lt.convert(copy.deepcopy(stock))
    input, index, weights = routed(stock, 200)
    input = input.bfloat16().to(stock.down_proj.dtype)

    def results(module, input):
        input = input.detach().requires_grad_()
        with torch.autocast(device, torch.bfloat16, enabled=autocast and module is not exact):
            output = module(input, index, weights)
        assert output.dtype == input.dtype
        return output, *torch.autograd.grad(output.square().sum(), [input, *module.parameters()])

    triples = results(module, input), results(stock, input), results(exact, input.float())
    for ours, theirs, expected in zip(*triples, strict=True):
        assert relative_error(ours, expected) < 2 * relative_error(theirs, expected) + 2e-3


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_generate_runs_our_op_in_every_step(family, device):
    model, stock = pair(family, device)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    with counted() as calls:
        tokens = model.generate(TOKENS.to(device), **options)
    assert calls["experts"] == 4
    assert_equal(tokens, stock.generate(TOKENS.to(device), **options))


def halves(x):
    return x.chunk(2, dim=-1)


def clamped(self, x):
    gate, up = halves(x)
    return F.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)


def clamped_unevenly(self, x):
    gate, up = halves(x)
    return F.silu(gate.clamp(max=0.5)) * up.clamp(-0.25, 0.5)


def clamped_afterwards(self, x):
    gate, up = halves(x)
    return F.silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5)


def up_first(self, x):
    up, gate = halves(x)
    return F.silu(gate) * up


def overwritten(self, x):
    gate, up = x[..., ::2], x[..., 1::2]
    hidden = F.silu(gate) * up
    hidden.clamp_(max=0.1)
    return hidden


GATES = {
    "clamped": (clamped, "experts with silu, clamped at 0.5"),
    "interleaved": (lambda _, x: (2 + x[..., 1::2]) * F.gelu(x[..., 0::2]), "experts with gelu"),
    "uneven": (clamped_unevenly, OWN_GATE),
    "afterwards": (clamped_afterwards, OWN_GATE),
    "up_first": (up_first, OWN_GATE),
    "overwritten": (overwritten, OWN_GATE),
    "odd_first": (lambda _, x: F.silu(x[..., 1::2]) * x[..., ::2], OWN_GATE),
    "tanh": (lambda _, x: x[..., ::2].tanh() * x[..., 1::2], OWN_GATE),
}


def with_gate(gate):
    module = experts_of(mixture())
    module.__class__ = type("OtherExperts", (type(module),), {"_apply_gate": gate})
    return module


@pytest.mark.parametrize("name", GATES)
def test_a_gate_goes_by_what_it_computes(name, device):
    stock = with_gate(GATES[name][0]).to(device)
    module = lt.convert(copy.deepcopy(stock))
    assert verdict(module) == ("fused", GATES[name][1])
    assert_same_call(module, stock)


def test_experts_without_a_gate(device):
    stock = experts_of(zoo.language_model("nemotron_h")).to(device)
    module = lt.convert(copy.deepcopy(stock))
    assert verdict(module) == ("fused", "experts with relu2")
    assert_same_call(module, stock)
    module.act_fn = stock.act_fn = nn.Tanh()
    assert_same_call(module, stock)


CHANGES = {
    "activation": ("mixtral", lambda m: setattr(m, "act_fn", nn.Tanh())),
    "hook": ("mixtral", lambda m: m.act_fn.register_forward_hook(lambda *args: 2 * args[2])),
    "method": ("mixtral", lambda m: setattr(m, "_apply_gate", lambda x: up_first(m, x))),
    "limit": ("gpt_oss", lambda m: setattr(m, "limit", 0.25)),
    "alpha": ("gpt_oss", lambda m: setattr(m, "alpha", 1.0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_later_change_of_the_gate_is_followed(name):
    family, change = CHANGES[name]
    module, stock = map(experts_of, pair(family))
    change(module), change(stock)
    assert verdict(module) == ("fused", OWN_GATE)
    assert_same_call(module, stock)


def test_a_patch_of_the_class_is_followed():
    module, stock = map(experts_of, pair())
    with mock.patch.object(type(stock), "_apply_gate", up_first):
        assert_same_call(module, stock)
    with mock.patch.object(type(stock), "forward", lambda *_: "patched"):
        assert module(*routed(module)) == "patched"
        assert verdict(module) == ("unfused", "its class's forward has been replaced")


def test_an_implementation_from_elsewhere_still_runs():
    module = experts_of(pair()[0])
    with mock.patch.dict(moe.ExpertsInterface._global_mapping, {"mine": lambda *_: "mine"}):
        module.config._experts_implementation = "mine"
        assert module(*routed(module)) == "mine"
        assert verdict(module) == ("unfused", "its experts_implementation is 'mine'")


def test_a_flag_that_our_op_lacks_leaves_them_alone():
    model, defaults = mixture(), moe.use_experts_implementation.__kwdefaults__
    experts_of(model).has_sinks = True
    with mock.patch.dict(defaults, {"has_sinks": False}):
        status, reason = verdict(lt.convert(model))
    assert status == "skipped" and "has_sinks" in reason


def test_keywords_and_the_indices_of_other_ranks(device):
    module, stock = map(experts_of, pair(device=device))
    input, index, weights = routed(module)
    away = index == 1
    with counted() as calls:
        output = module(input, top_k_weights=weights, top_k_index=index.masked_fill(away, 4))
    assert calls["experts"] == 1
    assert relative_error(output, stock(input, index, weights.masked_fill(away, 0))) < 1e-5


def test_nothing_else_changes_and_revert_undoes_it():
    functions = dict(moe.ALL_EXPERTS_FUNCTIONS)
    model, stock = pair()
    assert dict(moe.ALL_EXPERTS_FUNCTIONS) == functions
    assert model.config._experts_implementation == stock.config._experts_implementation
    assert model.state_dict().keys() == stock.state_dict().keys()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert verdict(twin) == ("fused", "experts with silu")
        assert_equal(logits(twin), logits(model))
    skipped = lt.convert(copy.deepcopy(stock), skip=("experts",))
    for other in (lt.revert(model), skipped):
        assert type(experts_of(other)) is type(experts_of(stock))
        assert vars(experts_of(other)).keys() == vars(experts_of(stock)).keys()


@pytest.mark.parametrize("frozen", [False, True], ids=["converted", "frozen"])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_it_compiles_to_one_graph_for_any_token_count(family, frozen, device):
    torch._dynamo.reset()
    block = mixture(family).model.layers[0].mlp.to(device)
    block = lt.quantize_weights(block) if frozen else lt.convert(block)
    recorder = Recorder()
    compiled = torch.compile(block, backend=recorder, fullgraph=True, dynamic=True)
    for tokens in (5, 11):
        input = torch.randn(3, tokens, 128, device=device, requires_grad=True)
        outputs = [each(input) for each in (compiled, block)]
        outputs = [each if torch.is_tensor(each) else each[0] for each in outputs]
        assert relative_error(*outputs) < 1e-5
        grads = [torch.autograd.grad(each.square().sum(), input)[0] for each in outputs]
        assert relative_error(*grads) < 1e-5
    (graph,) = recorder.forward
    assert any(hasattr(torch.ops.torch_ltmatmul, name) and "expert" in name for name in graph)


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True], ids=["converted", "frozen"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_a_captured_call_follows_new_routing(family, frozen):
    module = experts_of(mixture(family)).to("cuda", torch.bfloat16)
    module = lt.quantize_weights(module, "block") if frozen else lt.convert(module)
    input, index, weights = routed(module)
    call, graph = (input.bfloat16(), index, weights), torch.cuda.CUDAGraph()
    module(*call)
    with torch.cuda.graph(graph):
        output = module(*call)
    index.copy_((index + 1) % 4)
    graph.replay()
    assert_equal(output, module(*call))


def test_an_adapter_on_the_stacks_is_added():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(mixture(), config).train()
    model = lt.convert(copy.deepcopy(stock))
    with mock.patch.object(_stacked, "experts", wraps=_stacked.experts) as op:
        actual = step(model)
    assert op.call_args.args[5] == "silu" and any("experts" in name for name in actual[1])
    assert_same_step(actual, step(stock))
