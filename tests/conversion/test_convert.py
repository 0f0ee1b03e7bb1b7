"""`convert` and `revert` on whole models: what runs afterwards, and what stays as it was."""

import copy
import inspect
import io
import itertools
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.oracle import assert_equal, name_of
from tests.support.stock_models import (
    ALL_FP8,
    WIDTH,
    assert_as_accurate,
    assert_same_function,
    bert,
    blocks_run,
    converted_copy,
    each_family,
    each_transformer,
    fingerprint,
    gpt2,
    input_for,
    llama,
    ops_run,
    output_of,
    records,
    sequential,
    vit,
    with_and_without_fp8,
)
from torch_ltmatmul import _classes
from torch_ltmatmul.conversion import changes


@each_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=name_of)
def test_a_converted_model_is_as_accurate_as_stock(device, make, dtype):
    stock = make().to(device, dtype)
    model = copy.deepcopy(stock)
    assert lt.convert(model) is model
    counts = ops_run(model)
    assert counts["lt_mlp"] + counts["lt_gated_mlp"] == 1
    assert counts["linear"] == counts["addmm"] == 0
    assert_as_accurate(model, stock)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mistral", "gemma", "gemma2", "gemma3_text"])
def test_the_llama_family_is_fused(family):
    stock = llama(family)
    model = converted_copy(stock)
    activation = "gelu_tanh" if family.startswith("gemma") else "silu"
    assert records(model)["model.layers.0.mlp"].reason.endswith(f"with {activation}")
    assert ops_run(model)["lt_gated_mlp"] == 1
    assert_same_function(model, stock)


def test_gated_blocks_keep_their_biases():
    timm = pytest.importorskip("timm")
    for stock in llama(mlp_bias=True), vit(mlp_layer=timm.layers.SwiGLU, act_layer=nn.SiLU):
        model = converted_copy(stock)
        assert ops_run(model)["lt_gated_mlp"] == 1
        assert_same_function(model, stock)


@each_family
def test_training_draws_the_same_dropout_masks(make):
    stock = make().train()
    model = converted_copy(stock)
    assert blocks_run(model) == 1
    assert_same_function(model, stock)


@each_family
def test_autocast_gives_the_stock_dtype_and_values(device, make):
    stock = make().to(device)
    input = input_for(stock)
    exact = output_of(stock, input)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = output_of(converted_copy(stock), input), output_of(stock, input)
    assert actual.dtype == expected.dtype
    assert (actual - exact).norm() <= 2 * (expected - exact).norm()


def test_bert_adds_its_residual_in_the_op_unless_dropout_is_live():
    stock = bert(chunk_size_feed_forward=4)
    model = converted_copy(stock)
    assert blocks_run(model) == 3
    assert ops_run(model)["add"] == ops_run(stock)["add"] - 3
    assert_same_function(model, stock)
    assert ops_run(model.train())["add"] == ops_run(stock.train())["add"]


@each_family
@with_and_without_fp8
def test_objects_names_and_keys_stay(make, options):
    model = make()

    def identities():
        tensors = model.state_dict(keep_vars=True)
        return [(key, id(t), t.stride()) for key, t in tensors.items()], [*model.named_modules()]

    before, kinds = identities(), {module: type(module) for module in model.modules()}
    lt.convert(model, **options)
    assert identities() == before
    for module, kind in kinds.items():
        assert isinstance(module, kind)
        assert type(module).__name__ in (kind.__name__, "Float8Linear")
        parameters = inspect.signature(kind.forward).parameters
        assert [*inspect.signature(type(module).forward).parameters] == [*parameters]


def test_an_earlier_optimizer_trains_the_tied_weights(device):
    stock = gpt2().to(device)
    model, tokens = copy.deepcopy(stock), input_for(stock)
    optimizers = {each: torch.optim.SGD(each.parameters(), 0.1, 0.9) for each in (stock, model)}
    for step in range(3):
        if step == 1:
            lt.convert(model)
        for each, optimizer in optimizers.items():
            optimizer.zero_grad()
            each(tokens, labels=tokens).loss.backward()
            optimizer.step()
    assert model.lm_head.weight is model.transformer.wte.weight
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=1e-4, atol=1e-4)


def test_hooks_from_before_keep_firing():
    model, fired = sequential(), []
    model.register_forward_hook(lambda *_: fired.append("block"))
    handle = model[0].register_forward_hook(lambda *_: fired.append("layer"))
    model[2].weight.register_hook(lambda _: fired.append("weight"))
    lt.convert(model)
    assert fired == []
    model(input_for(model)).sum().backward()
    assert fired == ["layer", "block", "weight"]
    handle.remove()
    assert blocks_run(model) == 1


@each_transformer
def test_recorded_outputs_and_gradient_checkpointing_work(make):
    stock = make()
    stock.set_attn_implementation("eager")
    model, tokens = converted_copy(stock), input_for(stock)
    actual, expected = (
        each(tokens, output_hidden_states=True, output_attentions=True) for each in (model, stock)
    )
    assert (len(actual.hidden_states), len(actual.attentions)) == (2, 1)
    for key in ("hidden_states", "attentions"):
        torch.testing.assert_close(actual[key], expected[key], rtol=1e-4, atol=1e-4)
    assert blocks_run(model) == 1

    model.gradient_checkpointing_enable()
    norms, calls = [m for m in model.modules() if "Norm" in type(m).__name__], []
    norms[1].register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same_function(model.train(), stock.train())
    assert len(calls) == 2


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@each_family
@with_and_without_fp8
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copy_is_converted_and_independent(make, options, duplicate):
    model = lt.convert(make(), **options)
    input = input_for(model)
    expected, twin = output_of(model, input), duplicate(model)
    assert lt.report(twin) == lt.report(model)
    for parameter in model.parameters():
        parameter.detach().zero_()
    assert_equal(output_of(twin, input), expected)
    assert blocks_run(twin) == 1
    assert [*map(type, lt.revert(twin).modules())] == [*map(type, make().modules())]


def run_python(code, *arguments):
    path = os.pathsep.join([str(Path(lt.__file__).parents[1]), *sys.path])
    command = [sys.executable, "-c", code, *map(str, arguments)]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path})


def test_a_fresh_process_unpickles_and_needs_no_other_library(tmp_path):
    model = lt.convert(sequential())
    x = input_for(model)
    (tmp_path / "case").write_bytes(pickle.dumps((model, x, model(x))))
    code = """
import pickle, sys, torch
model, x, expected = pickle.load(open(sys.argv[1], "rb"))
import torch_ltmatmul as lt
assert lt.report(model)[0].status == "fused"
torch.testing.assert_close(model(x), expected)
lt.convert(lt.revert(model), fp8="row")
assert not {"transformers", "timm", "peft"} & sys.modules.keys()
"""
    run_python(code, tmp_path / "case")


@pytest.mark.parametrize("make", [gpt2, bert])
def test_unpickling_makes_the_classes_anew(monkeypatch, make):
    model = lt.convert(make())
    monkeypatch.setattr(_classes, "_made", {})
    twin = through_torch_save(model)
    assert [*map(type, twin.modules())] != [*map(type, model.modules())]
    assert blocks_run(twin) == 1
    assert_same_function(twin, model)


@each_family
@pytest.mark.parametrize("assign", [False, True])
def test_a_model_converts_on_the_meta_device(make, assign):
    stock = make()
    with torch.device("meta"):
        model = lt.convert(make())
    assert all(parameter.is_meta for parameter in model.parameters())
    if not assign:
        model.to_empty(device="cpu")
    model.load_state_dict(stock.state_dict(), assign=assign)
    for name, buffer in stock.named_buffers():
        owner, _, key = name.rpartition(".")
        setattr(model.get_submodule(owner), key, buffer)
    input = input_for(stock)
    assert blocks_run(model) == 1
    torch.testing.assert_close(
        output_of(model, input), output_of(stock, input), rtol=1e-4, atol=1e-4
    )


def test_transformers_initialises_a_converted_model_as_a_stock_one():
    states = []
    for change in (lt.convert, lt.revert):
        with torch.device("meta"):
            model = change(gpt2())
        model.to_empty(device="cpu")
        torch.manual_seed(0)
        model.apply(model._init_weights)
        states.append(model.state_dict())
    assert_equal(*states)


@each_transformer
@with_and_without_fp8
def test_save_pretrained_writes_a_stock_model(make, options, tmp_path):
    stock = make()
    model = converted_copy(stock, **options)
    for name, each in (("stock", stock), ("converted", model)):
        each.save_pretrained(tmp_path / name)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "converted" / file.name).read_bytes() == file.read_bytes()
    assert_same_function(type(stock).from_pretrained(tmp_path / "converted"), stock)


@each_family
@with_and_without_fp8
def test_converting_twice_is_harmless_and_revert_is_exact(make, options):
    model = make()
    input, before, random_state = input_for(model), fingerprint(model), torch.get_rng_state()
    report = lt.report(lt.convert(model, **options))
    assert_equal(torch.get_rng_state(), random_state)
    kinds = [*map(type, model.modules())]
    twin = copy.deepcopy(model)
    with pytest.warns(UserWarning, match="convert changed nothing: .*runs our op already"):
        assert lt.report(lt.convert(model, **options)) == report
    assert [*map(type, model.modules())] == kinds
    assert_equal(output_of(copy.deepcopy(model), input), output_of(twin, input))
    assert lt.revert(model) is model
    assert fingerprint(model) == before
    with pytest.warns(UserWarning, match="revert changed nothing"):
        assert fingerprint(lt.revert(model)) == before


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (nn.ReLU, {}, "the model has no linear layer"),
        (sequential, {"filter": lambda *_: False}, r"the filter refused it \(2 of them"),
        (lambda: nn.LazyLinear(4), {}, "it is lazy"),
        (lambda: lt.convert(sequential()), {"fp8": "row"}, "32 x 64 is too small"),
    ],
)
def test_a_call_that_changes_nothing_says_why(make, options, reason):
    with pytest.warns(UserWarning, match=reason) as caught:
        lt.convert(make(), **options)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_a_call_that_changes_only_a_scaling_or_a_recipe_does_not_warn():
    model = lt.convert(sequential(), **ALL_FP8)
    lt.convert(model, **ALL_FP8 | {"fp8": "tensor"})
    model[1] = nn.ReLU()
    assert blocks_run(lt.convert(model, **ALL_FP8 | {"fp8": "tensor"})) == 1
    assert type(lt.revert(model)) is nn.Sequential


def test_revert_keeps_the_layers_that_a_model_was_built_with():
    model = nn.Sequential(
        lt.Linear(8, 8), nn.ReLU(), lt.Float8Linear(8, 8, scaling="tensor"), lt.MLP(8, 16)
    )
    before = fingerprint(model)
    lt.convert(model, **ALL_FP8)
    assert [model[0].scaling, model[2].scaling, type(model[3].fc1)] == ["row", "tensor", lt.Linear]
    assert fingerprint(lt.revert(model)) == before


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("converted", [False, True])
def test_a_failure_leaves_the_model_untouched(monkeypatch, error, converted):
    model = lt.convert(gpt2()) if converted else gpt2()
    before, recognise = fingerprint(model), changes.recognise

    def failing_filter(module, name):
        if name == "lm_head":
            raise error
        return True

    def failing_at_the_end(block, usable):
        if block is model:
            raise error
        return recognise(block, usable)

    with pytest.raises(error):
        lt.convert(model, fp8="row", filter=failing_filter)
    assert fingerprint(model) == before
    monkeypatch.setattr(changes, "recognise", failing_at_the_end)
    with pytest.raises(error):
        lt.convert(model, **ALL_FP8)
    assert fingerprint(model) == before


@pytest.mark.parametrize("change", [partial(lt.convert, **ALL_FP8), lt.revert])
def test_an_interrupt_at_any_point_leaves_the_model_untouched(change):
    model = lt.convert(nn.Sequential(sequential(), gpt2().transformer.h[0].mlp))
    before, package = fingerprint(model), str(Path(lt.__file__).parent)
    calls = 0

    def interrupt(frame, event, _):
        nonlocal calls
        if frame.f_code.co_filename.startswith(package):
            # Python swallows what a generator raises as it is closed.
            calls += not frame.f_code.co_flags & inspect.CO_GENERATOR
            if calls == limit:
                raise KeyboardInterrupt

    tracer = sys.gettrace()
    for limit in itertools.count(1, 7):  # noqa: B007 - `interrupt` reads it
        calls = 0
        sys.settrace(interrupt)
        try:
            change(model)
            break
        except KeyboardInterrupt:
            assert fingerprint(model) == before
        finally:
            sys.settrace(tracer)
    assert calls > 50
    assert fingerprint(model) != before


def test_bad_arguments_are_shown():
    for function in (lt.convert, lt.revert, lt.report):
        with pytest.raises(TypeError, match="list"):
            function([nn.Linear(2, 2)])
    for fp8 in ("weight_only", True):
        with pytest.raises(ValueError, match=f"tensor, row, block, but got {fp8!r}"):
            lt.convert(sequential(), fp8=fp8)
    with pytest.raises(TypeError, match="'mlp'"):
        lt.convert(sequential(), filter="mlp")


def test_a_bare_layer_and_a_shared_block_convert():
    assert type(lt.convert(nn.Linear(4, 4))) is lt.Linear
    block, layer = sequential(), nn.Linear(WIDTH, WIDTH)
    stock = nn.Sequential(block, layer, nn.SiLU(), layer, nn.Tanh(), block)
    model = converted_copy(stock)
    assert blocks_run(model) == 3
    assert_same_function(model, stock)


def test_a_block_takes_its_argument_by_name():
    block, x = lt.convert(gpt2()).transformer.h[0].mlp, torch.randn(2, WIDTH)
    assert blocks_run(lambda x: block(hidden_states=x), x) == 1
    with pytest.raises(TypeError, match="unexpected keyword argument 'x'"):
        block(x=x)
