"""Models that Accelerate has dispatched, which leaves a `forward` and a hook on their modules."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.stock_models import (
    ALL_FP8,
    assert_same_function,
    bert,
    blocks_run,
    converted_copy,
    gpt2,
    input_for,
    llama,
    ops_run,
    output_of,
    records,
    sequential,
)

accelerate = pytest.importorskip("accelerate")
hooks = pytest.importorskip("accelerate.hooks")

# The model, the list of its layers, and the block in each.
MODELS = {
    "llama": (llama, "model.layers", ".mlp"),
    "gpt2": (gpt2, "transformer.h", ".mlp"),
    "bert": (bert, "bert.encoder.layer", ""),
}
SPLITS = [("cpu", "disk"), pytest.param(0, "cpu", marks=pytest.mark.gpu)]


def split_map(model, away, near, far):
    """A device map with the module at the path `away` on `far`, and all others on `near`."""
    found, path = {away: far}, away
    while path:
        parent, _, key = path.rpartition(".")
        for name, _ in model.get_submodule(parent).named_children():
            if name != key:
                found[f"{parent}.{name}".lstrip(".")] = near
        path = parent
    return found


def dispatched(stock, away, near, far, folder):
    stock.save_pretrained(folder / "model")
    return type(stock).from_pretrained(
        folder / "model",
        device_map=split_map(stock, away, near, far),
        offload_folder=folder / "offload",
    )


def assert_same_output(model, expected, input):
    with torch.no_grad():
        torch.testing.assert_close(output_of(model, input), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("near", "far"), SPLITS)
@pytest.mark.parametrize("family", MODELS)
def test_layers_convert_and_resident_blocks_fuse(family, near, far, tmp_path):
    make, layers, block = MODELS[family]
    stock = make(num_hidden_layers=2)
    model, input = dispatched(stock, f"{layers}.1", near, far, tmp_path), input_for(stock)
    expected, kinds = output_of(stock, input), [*map(type, model.modules())]
    offloaded = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    assert offloaded

    report = records(lt.convert(model))
    assert report[f"{layers}.0{block}"].status == "fused"
    assert report[f"{layers}.1{block}"].status == "unfused"
    assert "offloaded" in report[f"{layers}.1{block}"].reason
    counts = ops_run(model, input)
    assert (blocks_run(model, input), counts["linear"], counts["addmm"]) == (1, 0, 0)
    assert_same_output(model, expected, input)
    assert [name for name, each in model.named_parameters() if each.is_meta] == offloaded

    assert [*map(type, lt.revert(model).modules())] == kinds
    assert not any(name.startswith("lt_") for name in ops_run(model, input))
    assert_same_output(model, expected, input)


@pytest.mark.parametrize(("near", "far"), SPLITS)
def test_fp8_gives_what_it_does_without_dispatch(near, far, tmp_path):
    stock = llama(num_hidden_layers=2)
    model = lt.convert(dispatched(stock, "model.layers.1", near, far, tmp_path), **ALL_FP8)
    twin = converted_copy(stock.to(near), **ALL_FP8)
    twin.model.layers[1].mlp.act_fn.register_forward_hook(lambda *_: None)  # unfuses it
    input = input_for(twin)
    assert ops_run(model, input)["lt_linear_fp8"] == ops_run(twin, input)["lt_linear_fp8"] == 12
    assert_same_output(model, output_of(twin, input), input)


def test_one_offloaded_layer_unfuses_its_block(tmp_path):
    stock = llama()
    model = lt.convert(dispatched(stock, "model.layers.0.mlp.up_proj", "cpu", "disk", tmp_path))
    input = input_for(stock)
    assert records(model)["model.layers.0.mlp"].reason == "up_proj has its weights offloaded"
    assert_same_output(model, output_of(stock, input), input)


class Inheriting(nn.Sequential):
    pass


def test_a_block_that_loads_its_layers_weights_is_fused():
    stock = nn.Sequential(Inheriting(*sequential()))
    model, input = copy.deepcopy(stock), input_for(stock)
    accelerate.cpu_offload(model, "cpu", preload_module_classes=["Inheriting"])
    assert blocks_run(lt.convert(model), input) == 1
    assert_same_output(model, stock(input), input)
    assert all(parameter.is_meta for parameter in model.parameters())


def placed(model, device="cpu"):
    hooks.attach_execution_device_hook(model, device)
    return model


@pytest.mark.parametrize("order", ["convert_first", "dispatch_first"])
def test_a_placed_model_trains_compiles_and_loses_its_hooks(order):
    torch.compiler.reset()
    stock = sequential()
    model = copy.deepcopy(stock)
    model = placed(lt.convert(model)) if order == "convert_first" else lt.convert(placed(model))
    assert blocks_run(model) == blocks_run(copy.deepcopy(model)) == 1
    assert_same_function(model, stock)
    assert_same_function(torch.compile(model, backend="eager", fullgraph=True), stock)
    hooks.remove_hook_from_submodules(model)
    assert blocks_run(model) == 1
    assert not any(name.startswith("lt_") for name in ops_run(lt.revert(model)))
    assert blocks_run(lt.convert(model)) == 1


@pytest.mark.parametrize("layers", [(0, 2), (2,)])
def test_a_hook_that_moves_data_runs(layers):
    model, input = lt.convert(sequential()), input_for(sequential())
    for index in layers:
        placed(model[index], "meta")
    assert blocks_run(model, input) == 0
    assert model(input).is_meta


def test_a_hook_that_moves_data_back_runs():
    away = placed(nn.Sequential(nn.Identity()))
    hooks.add_hook_to_module(away[0], hooks.AlignDevicesHook("meta"))
    model = lt.convert(nn.Sequential(away, *placed(sequential())))
    with pytest.raises(NotImplementedError, match="meta"):  # as stock: it has no data to move
        model(input_for(model))


class Negating(hooks.AlignDevicesHook):
    def post_forward(self, module, output):
        return -output


def without_gradients():
    hook = hooks.AlignDevicesHook("cpu")
    hook.no_grad = True
    return hook


def on_top(layer):
    layer.forward = partial(lambda forward, x: -forward(x), layer.forward)


CHANGES = {
    "subclass": lambda layer: hooks.add_hook_to_module(layer, Negating("cpu")),
    "chained": lambda layer: hooks.add_hook_to_module(layer, Negating("cpu"), append=True),
    "no_grad": lambda layer: hooks.add_hook_to_module(layer, without_gradients()),
    "pytorchs": lambda layer: layer.register_forward_hook(lambda _, args, out: -out),
    "on_top": on_top,
    "below": lambda layer: setattr(layer, "_old_forward", lambda x: x.repeat(1, 1, 2)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_no_other_hook_is_bypassed(change):
    stock = placed(sequential())
    model = converted_copy(stock)
    change(stock[0]), change(model[0])
    assert blocks_run(model) == 0
    assert_same_function(model, stock)


def test_a_forward_that_was_replaced_before_dispatch_is_left_alone():
    stock = sequential()
    on_top(stock[0])
    model = converted_copy(placed(stock))
    assert "replaced on the instance" in records(model)["0"].reason
    assert [*map(type, model)] == [nn.Linear, nn.GELU, lt.Linear]
    assert_same_function(model, stock)
