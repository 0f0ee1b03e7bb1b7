"""`convert` takes over PEFT's LoRA layers, and each call follows their present state.

In the Llama, four layers of attention run `lora_linear`, and the MLP runs `lora_block`.
"""

import copy
import io
from functools import partial, wraps

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import torch_ltmatmul as lt
from tests.support.adapters import compared, config, layer_of, lora_calls, pair, peft, with_lora
from tests.support.frozen import each_scaling, relative_error, with_real_weights
from tests.support.kinds import assert_same_step, counted, step
from tests.support.oracle import assert_accurate
from tests.support.stock_models import (
    HIDDEN,
    WIDTH,
    bert,
    block_of,
    blocks_run,
    everything,
    fingerprint,
    gpt2,
    input_for,
    llama,
    module_of,
    output_of,
    records,
    results,
    sequential,
)
from torch_ltmatmul import _classes
from torch_ltmatmul.conversion.kinds import lora

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")

phi3 = partial(llama, "phi3", pad_token_id=0)
MLP = "base_model.model.model.layers.0.mlp"
IS_OLD = peft.__version__.startswith("0.18")
ALL, NONE = (4, 1), (0, 0)


def up_first():
    def forward(self, x):
        up, gate = self.a(x).chunk(2, dim=-1)
        return x + self.c(self.act(gate) * up)

    return block_of(forward, a=nn.Linear(WIDTH, 2 * HIDDEN))


@pytest.mark.parametrize(
    "make, targets, expected",
    [
        (llama, "all-linear", ALL),
        (llama, ["gate_proj"], (0, 1)),
        (llama, ["up_proj"], (0, 1)),
        (llama, ["down_proj", "lm_head"], (1, 1)),
        (llama, ["q_proj", "v_proj"], (2, 0)),
        (phi3, "all-linear", (2, 1)),
        (gpt2, "all-linear", (2, 1)),
        (bert, ["query", "intermediate.dense", "0.output.dense"], (1, 1)),
        (up_first, ["a"], (0, 1)),
        (partial(sequential, nn.ReLU(), nn.Dropout()), ["0", "3"], (0, 1)),
        (lambda: nn.Sequential(nn.Linear(WIDTH, 8), nn.ReLU(inplace=True)), ["0"], (1, 0)),
        (lambda: nn.Sequential(lt.MLP(WIDTH, HIDDEN)), ["fc2"], (0, 1)),
        (lambda: nn.Sequential(lt.GatedMLP(WIDTH, HIDDEN)), ["gate_proj", "up_proj"], (0, 1)),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_layers_and_blocks_run_our_ops(device, make, targets, expected):
    model, stock = pair(make, targets, device)
    assert compared(model, stock) == expected
    assert list(model.state_dict()) == list(stock.state_dict())
    assert repr(model) == repr(stock)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({"r": 3, "use_rslora": True}, ALL),
        ({"rank_pattern": {"up_proj": 7}, "alpha_pattern": {"gate_proj": 1}}, ALL),
        ({"lora_dropout": 0.5}, ALL),
        ({"bias": "all"}, ALL),
        ({"modules_to_save": ["lm_head"]}, ALL),
        ({"lora_bias": True}, NONE),
        ({"use_dora": True}, NONE),
    ],
    ids=str,
)
def test_options_of_the_adapter(options, expected):
    assert (
        compared(*pair(partial(llama, mlp_bias=True, attention_bias=True), **options)) == expected
    )


def add_second(model, targets="all-linear", active=None, **options):
    torch.manual_seed(3)
    model.add_adapter("second", config(targets, r=5, **options))
    model.base_model.set_adapter(active or "second")


def on_both(change):
    """Changes a layer that stands alone, and one of the block."""
    return lambda model: [change(layer_of(model, name)) for name in ("q_proj", "up_proj")]


def doubling(part):
    return on_both(lambda layer: part(layer).register_forward_hook(lambda _, __, out: 2 * out))


def replace_dropout(module):
    return on_both(lambda layer: layer.lora_dropout.update({"default": copy.deepcopy(module)}))


def unmerge_on_the_next_call(model):
    model.merge_adapter()
    on_both(lambda layer: layer.enable_adapters(False))(model)


# With what runs our ops afterwards. A block that steps aside leaves its three layers to themselves.
STATES = {
    "disabled": (lambda m: m.base_model.disable_adapter_layers(), NONE),
    "disabled in two layers": (on_both(lambda layer: layer.enable_adapters(False)), (3, 1)),
    "merged": (lambda m: m.merge_adapter(), NONE),
    "merged in two layers": (on_both(lambda layer: layer.merge()), (3, 1)),
    "merged and disabled": (unmerge_on_the_next_call, NONE),
    "unmerged": (lambda m: (m.merge_adapter(), m.unmerge_adapter()), ALL),
    "rescaled": (on_both(lambda layer: layer.set_scale("default", 3)), ALL),
    "switched": (add_second, ALL),
    "switched to fewer layers": (partial(add_second, targets=["q_proj", "up_proj"]), (1, 1)),
    "switched to DoRA": (partial(add_second, use_dora=True), NONE),
    "two active": (partial(add_second, active=["default", "second"]), NONE),
    "two active in one layer": (
        partial(add_second, targets=["up_proj"], active=["default", "second"]),
        (6, 0),
    ),
    "deleted": (lambda m: (add_second(m), m.delete_adapter("default")), ALL),
    "base trains": (lambda m: m.requires_grad_(), ALL),
    "hook on the layer": (doubling(lambda layer: layer), (7, 0)),
    "hook on the base": (doubling(lambda layer: layer.base_layer), (5, 0)),
    "hook on A": (doubling(lambda layer: layer.lora_A["default"]), (5, 0)),
    "hook on B": (doubling(lambda layer: layer.lora_B["default"]), (5, 0)),
    "hook on the dropout": (doubling(lambda layer: layer.lora_dropout["default"]), (5, 0)),
    "backward hook on A": (
        on_both(
            lambda layer: layer.lora_A["default"].register_full_backward_pre_hook(
                lambda _, grads: (2 * grads[0],)
            )
        ),
        (5, 0),
    ),
    "own forward": (
        on_both(lambda layer: setattr(layer, "forward", layer.base_layer.forward)),
        (5, 0),
    ),
    "parametrized B": (
        on_both(
            lambda layer: parametrize.register_parametrization(
                layer.lora_B["default"], "weight", nn.Tanh()
            )
        ),
        (5, 0),
    ),
    "own cast": (
        on_both(lambda layer: setattr(layer, "_cast_input_dtype", lambda x, dtype: 2 * x)),
        (5, 0),
    ),
    "another dropout": (replace_dropout(nn.Tanh()), (5, 0)),
    "dropout of everything": (replace_dropout(nn.Dropout(1.0)), ALL),
    "scale that is a tensor": (
        on_both(lambda layer: layer.scaling.update(default=torch.tensor(2.0))),
        (5, 0),
    ),
}


@pytest.fixture(scope="module")
def llamas():
    torch.manual_seed(0)
    return pair()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("state", STATES)
def test_a_call_follows_the_present_state(llamas, state):
    (change, expected), (model, stock) = STATES[state], copy.deepcopy(llamas)
    assert compared(model, stock) == ALL
    for each in (model, stock):
        change(each)
        each.get_input_embeddings().requires_grad_()
    assert compared(model, stock) == expected
    fused = [r for r in lt.report(model) if r.status == "fused" and r.type == "Linear"]
    if expected[1] == 0:
        assert len(fused) == expected[0]
    assert (" + LoRA" in records(model)[MLP].reason) == expected[1]


def test_a_block_without_an_adapter_to_add_runs_its_usual_op(llamas):
    model, stock = copy.deepcopy(llamas)
    with model.disable_adapter():
        assert blocks_run(model) == 1
    model, stock = (each.merge_and_unload().requires_grad_() for each in (model, stock))
    assert (compared(model, stock), blocks_run(model)) == (NONE, 1)
    assert compared(with_lora(model), with_lora(stock)) == NONE


def test_pefts_wrapper_around_the_model_does_not_make_its_norms_copy():
    norm = layer_of(pair(task_type="CAUSAL_LM")[0], "input_layernorm")
    input, kept = torch.randn(3, WIDTH).bfloat16().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        norm.bfloat16()(input)
    assert input.data_ptr() in [each.data_ptr() for each in kept]


def overwriting(self, x):
    x = 2 * x
    for part in self.children():
        x += part(x)
    return x


def one_of_each(forward):
    parts = {"layer": nn.Linear(WIDTH, WIDTH), "block": sequential(), "own": lt.MLP(WIDTH, HIDDEN)}
    return module_of(forward, **parts).bfloat16()


def test_a_model_may_overwrite_the_input_of_an_adapter(device):
    model, stock = pair(partial(one_of_each, overwriting), device=device)
    input = input_for(stock)
    with counted() as calls:
        assert max(map(relative_error, results(model, input), results(stock, input))) < 0.03
    assert lora_calls(calls) == (1, 2)
    assert [*map(set, map(vars, lt.revert(model).modules()))] == [
        *map(set, map(vars, stock.modules()))
    ]


def test_an_input_may_come_from_inference_mode(device):
    make = partial(one_of_each, lambda self, x: sum(part(x) for part in self.children()))
    model, stock = pair(make, device=device)
    with torch.inference_mode():
        input = input_for(stock)
    assert max(map(relative_error, results(model, input), results(stock, input))) < 0.03


def test_an_adapter_in_transformers_keeps_no_copy_of_its_input():
    layer = layer_of(pair(gpt2)[0], "c_attn")  # whose attention has an assignment in place
    input, kept = torch.randn(3, WIDTH), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        layer(input)
    assert input.data_ptr() in [each.data_ptr() for each in kept]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"targets": ["lm_head", "embed_tokens", "up_proj"]},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [*range(100)]},
    ],
    ids=["adapter", "saved", "tokens"],
)
def test_without_logits_a_head_that_peft_has_wrapped_still_trains(options):
    stock = with_lora(llama(vocab_size=256, tie_word_embeddings=True), **options).train()
    actual = step(lt.convert(copy.deepcopy(stock), logits=False))
    assert_same_step(actual, step(stock))
    assert actual[0].logits is None


@pytest.mark.parametrize("prepared", [False, True])
def test_a_hot_swapped_adapter(llamas, tmp_path, prepared):
    from peft.utils import hotswap

    model, stock = copy.deepcopy(llamas)
    tokens, other = input_for(stock), copy.deepcopy(stock)
    before = output_of(model, tokens).detach()
    nn.init.normal_(layer_of(other, "up_proj.lora_B.default").weight)
    other.save_pretrained(tmp_path)
    for each in (model, stock):
        if prepared:
            hotswap.prepare_model_for_compiled_hotswap(each, target_rank=8)
        hotswap.hotswap_adapter(each, tmp_path, "default", torch_device="cpu")
        layer_of(each, "up_proj.lora_A").requires_grad_()  # PEFT 0.18 has frozen them all
    assert compared(model, stock) == (NONE if prepared else ALL)
    assert relative_error(output_of(model, tokens), before) > 0.05


def test_a_subclass_of_pefts_layer_is_left_alone():
    stock = with_lora(llama())
    layer_of(stock, "up_proj").__class__ = type("Own", (peft.tuners.lora.Linear,), {})
    model = lt.convert(copy.deepcopy(stock))
    assert compared(model, stock) == (6, 0)
    assert "is a subclass" in records(model)[f"{MLP}.up_proj"].reason


def test_a_global_hook_sees_every_module(llamas):
    def double(module, _, out):
        return 2 * out if isinstance(module, nn.Identity) else None

    with nn.modules.module.register_module_forward_hook(double):
        assert compared(*llamas) == NONE


@torch.no_grad()
def test_adapter_names_choose_an_adapter_for_each_row(llamas):
    model, stock = copy.deepcopy(llamas)
    tokens, names = input_for(model), ["second", "__base__", "default"]
    for each in (model, stock):
        add_second(each)
    actual, expected = (each(tokens, adapter_names=names).logits for each in (model, stock))
    assert relative_error(actual, expected) < 1e-5
    assert relative_error(output_of(model, tokens), expected) > 0.05


def test_dropout_is_live_in_training_alone(device):
    model, stock = pair(device=device, lora_dropout=0.5)
    tokens = input_for(model)
    at_rest = output_of(stock, tokens)
    with counted() as calls:
        first, second = (output_of(model.train(), tokens) for _ in range(2))
    assert lora_calls(calls) == (8, 2)
    spread = relative_error(output_of(stock.train(), tokens), at_rest)
    assert 0.5 * spread < relative_error(first, at_rest) < 2 * spread
    assert relative_error(first, second) > 0.5 * spread
    assert all(map(torch.equal, results(model, tokens), results(model, tokens)))  # with one seed
    assert compared(model.eval(), stock.eval()) == ALL


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(device, reentrant):
    model, _ = pair(device=device, lora_dropout=0.5)
    tokens = input_for(model.train())

    def gradients():
        model.zero_grad()
        torch.manual_seed(1)
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        return [each.grad for each in model.parameters() if each.requires_grad]

    expected = gradients()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    with counted() as calls:
        torch.testing.assert_close(gradients(), expected, rtol=1e-4, atol=1e-6)
    assert lora_calls(calls) == (8, 2)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("factors", [torch.float32, torch.bfloat16])
def test_a_16_bit_model_is_as_accurate_as_stock(device, autocast, factors):
    stock = with_lora(llama().to(device, torch.bfloat16))
    stock = stock.bfloat16() if factors is torch.bfloat16 else stock
    model, tokens = lt.convert(copy.deepcopy(stock)), input_for(stock)
    exact = results(copy.deepcopy(stock).double(), tokens)
    with torch.autocast(device, torch.bfloat16, enabled=autocast), counted() as calls:
        actual, expected = results(model, tokens), results(stock, tokens)
    assert lora_calls(calls) == ALL
    assert [each.dtype for each in actual] == [torch.bfloat16, factors]
    for own, peer, truth in zip(actual, expected, exact, strict=True):
        assert_accurate(own, peer, truth, terms=4 * HIDDEN)


@each_scaling
@pytest.mark.parametrize("make, order", [(llama, "frozen first"), (gpt2, "frozen last")])
def test_a_frozen_base(device, scaling, make, order):
    base = make().to(device, torch.bfloat16)
    if order == "frozen first" and IS_OLD:
        with pytest.raises(TypeError, match=r"q_proj.*float8.*before quantize_weights"):
            lt.convert(with_lora(lt.quantize_weights(base, scaling)))
        return
    if order == "frozen first":
        model = lt.convert(with_lora(lt.quantize_weights(copy.deepcopy(base), scaling)))
    else:
        model = lt.quantize_weights(lt.convert(with_lora(copy.deepcopy(base))), scaling)
    tokens, real = input_for(model), with_real_weights(with_lora(base), model)
    with counted() as calls:
        actual = results(model, tokens)
    assert lora_calls(calls) == (ALL if make is llama else (2, 1))
    assert {r.fp8 for r in lt.report(model) if r.status == "fused"} == {scaling}
    on_pefts_code = results(lt.revert(model), tokens)
    for own, peer, truth in zip(actual, on_pefts_code, results(real.double(), tokens), strict=True):
        assert relative_error(own, truth) < 2 * relative_error(peer, truth)


def test_layers_of_a_block_may_differ_in_fp8():
    model = with_lora(llama(), ["gate_proj"])
    lt.quantize_weights(model, filter=lambda layer, name: "down_proj" in name)
    layer_by_layer = copy.deepcopy(model)
    for each, skip in (model, ()), (layer_by_layer, ("lora",)):
        lt.convert(each, skip=skip)
        lt.convert(each, fp8="tensor", filter=lambda layer, name: "up_proj" in name, skip=skip)
    tokens = input_for(model)
    with counted() as calls:
        actual, expected = results(model, tokens), results(layer_by_layer, tokens)
    assert lora_calls(calls) == (0, 1)
    assert max(map(relative_error, actual, expected)) < 0.02


def test_a_base_that_is_cast_to_fp8_on_each_call(device):
    stock = with_lora(llama().to(device, torch.bfloat16))
    model, peer = (
        lt.convert(copy.deepcopy(stock), fp8="row", filter=everything, skip=skip)
        for skip in ((), ("lora",))
    )
    tokens = input_for(model)
    with counted() as calls:
        found = [results(each, tokens) for each in (model, peer, stock.double())]
    assert lora_calls(calls) == ALL
    for own, other, truth in zip(*found, strict=True):
        assert 0.3 < relative_error(own, truth) / relative_error(other, truth) < 2


def test_what_a_frozen_layer_does_beside_its_product_is_not_skipped():
    model = lt.convert(lt.quantize_weights(with_lora(llama()), "weight_only"))
    on_both(lambda layer: setattr(layer.base_layer, "input_limit", 0.5))(model)
    assert compared(model, lt.revert(copy.deepcopy(model))) == (5, 0)
    with pytest.raises(TypeError, match="which has no scale"):
        layer_of(model, "k_proj")(torch.ones(2, WIDTH).to(torch.float8_e4m3fn))


@pytest.mark.parametrize("offloaded", [False, True])
def test_accelerates_hooks(llamas, offloaded):
    accelerate = pytest.importorskip("accelerate")
    model, stock = copy.deepcopy(llamas)
    if offloaded:
        accelerate.cpu_offload(model, "cpu")
    else:
        accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    tokens = input_for(stock)
    with torch.no_grad(), counted() as calls:
        assert relative_error(output_of(model, tokens), output_of(stock, tokens)) < 1e-5
    assert lora_calls(calls) == (NONE if offloaded else ALL)


def test_the_report_says_when_a_second_convert_would_gain():
    base = llama()
    model, stock = with_lora(lt.convert(copy.deepcopy(base))), with_lora(base)
    assert compared(model, stock) == NONE
    assert "LoRA: 7 of its layers run PEFT's code. Call convert now" in repr(lt.report(model))
    assert records(model)[MLP].status == "unfused"
    assert compared(lt.convert(model), stock) == ALL
    assert lt.report(model).totals.splitlines() == [
        "GEMM work: 100% runs our ops, 0% in FP8",
        "Fused: 1 x gated_mlp, 7 x lora, 1 x loss, 1 x rotary, 3 x norm",
    ]
    assert records(model)[f"{MLP}.up_proj"][2:] == ("fused", None, "lora_linear of rank 4")
    assert len(repr(lt.report(model)).splitlines()) == 13  # no row for a base layer or a matrix
    with pytest.warns(UserWarning, match="convert changed nothing"):
        lt.convert(model)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}], ids=str)
@pytest.mark.filterwarnings("ignore")
def test_the_report_promises_no_gain_where_there_is_none(options):
    model = with_lora(lt.convert(llama()), **options)
    assert "Call convert" not in repr(lt.report(model))


def test_skip_the_filter_and_revert(llamas):
    model, stock = copy.deepcopy(llamas)
    assert compared(lt.convert(copy.deepcopy(stock), skip=("lora",)), stock) == NONE
    filtered = lt.convert(copy.deepcopy(stock), filter=lambda layer, name: "q_proj" not in name)
    assert compared(filtered, stock) == (3, 1)
    assert "Call convert" in repr(lt.report(filtered))

    def classes_and_keys(model):
        return [(kind, {*state}) for _, _, kind, state in fingerprint(model)]

    assert classes_and_keys(lt.revert(model)) == classes_and_keys(stock)


@pytest.mark.parametrize(
    "make",
    [llama, gpt2, lambda: nn.Sequential(lt.MLP(WIDTH, HIDDEN))],
    ids=["llama", "gpt2", "own"],
)
def test_a_pickle_is_converted(monkeypatch, make):
    model, stock = pair(make)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    monkeypatch.setattr(_classes, "_made", {})
    assert compared(torch.load(file, weights_only=False), stock)[1] == 1


def double_results(monkeypatch, kind, name, like=wraps):
    original = getattr(kind, name)
    monkeypatch.setattr(kind, name, like(original)(lambda *args: 2 * original(*args)))


@pytest.mark.parametrize("like", [wraps, lambda _: lambda patch: patch], ids=["wraps", "bare"])
def test_a_patch_of_the_class_that_convert_made_is_not_bypassed(llamas, monkeypatch, like):
    model, stock = copy.deepcopy(llamas)
    double_results(monkeypatch, type(layer_of(model, "q_proj")), "forward", like)
    for layer in stock.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.register_forward_hook(lambda _, __, out: 2 * out)
    assert compared(model, stock) == (7, 0)
    assert records(model)[MLP].status == "unfused"


def test_matrices_of_two_dtypes_and_complex_ones_stay_with_peft(llamas):
    model, stock = copy.deepcopy(llamas)
    for each in (model, stock):
        on_both(lambda layer: layer.lora_A.bfloat16())(each)
    tokens = input_for(model)
    with torch.autocast("cpu"), counted() as calls:
        assert relative_error(output_of(model, tokens), output_of(stock, tokens)) < 0.05
    assert lora_calls(calls) == (5, 0)

    model, stock = pair(lambda: nn.Sequential(nn.Linear(4, 4, dtype=torch.complex64)))
    input = torch.randn(3, 4, dtype=torch.complex64)
    torch.testing.assert_close(model(input), stock(input))


@pytest.mark.parametrize("name", ["forward", "_cast_input_dtype"])
def test_pefts_code_runs_while_it_is_patched(llamas, monkeypatch, name):
    double_results(monkeypatch, peft.tuners.lora.Linear, name)
    assert compared(*llamas) == NONE
    model, stock = pair()
    assert compared(model, stock) == NONE
    assert "patched or unknown" in records(model)[f"{MLP}.up_proj"].reason


def known(self, x):
    result = self.base_layer(x)
    for name in () if self.merged or self.disable_adapters else self.active_adapters:
        if name in self.lora_A:
            inner = self.lora_A[name](self.lora_dropout[name](x))
            result = result + self.lora_B[name](inner) * self.scaling[name]
    return result


def with_a_new_option(self, x):
    return known(self, x) * getattr(self, "gate", 1)


def without_the_scale(self, x):
    return self.base_layer(x) + self.lora_B["own"](self.lora_A["own"](x))


def test_only_a_forward_that_is_understood_is_taken_over():
    forwards = peft.tuners.lora.Linear.forward, known, with_a_new_option, without_the_scale
    assert [*map(lora.is_known, forwards)] == [True, True, False, False]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "make, expected", [(llama, (1, 1)), (lambda: nn.Sequential(lt.MLP(WIDTH, HIDDEN)), (0, 1))]
)
def test_warmup_rehearses_the_adapters(device, frozen, make, expected):
    model = with_lora(make().to(device), lora_dropout=0.1)
    lt.convert(lt.quantize_weights(model) if frozen else model)
    get_state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    state = get_state()
    with counted() as calls:
        assert lt.warmup(model.train(), 1) == [1]
    assert lora_calls(calls) == tuple(2 * count for count in expected)  # without and with backward
    assert torch.equal(get_state(), state)
    assert all(parameter.grad is None for parameter in model.parameters())
