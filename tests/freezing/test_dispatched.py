"""Frozen layers in models that Accelerate has spread over devices and the disk."""

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.frozen import (
    assert_same_model,
    quantized_names,
    relative_error,
    tiny_gpt2,
    tiny_llama,
)
from tests.support.mixtures import mixture

accelerate = pytest.importorskip("accelerate")

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")

TOKENS = torch.arange(24).view(2, 12)
each_model = pytest.mark.parametrize("make", [tiny_llama, tiny_gpt2, mixture])
each_split = pytest.mark.parametrize(
    ("main", "away"),
    [("cpu", "disk"), *(pytest.param(0, away, marks=pytest.mark.gpu) for away in ("cpu", "disk"))],
)


def split(model, main, away):
    """The MLP is away, and the rest on the main device."""
    names = [name.rpartition(".")[0] for name in model.state_dict()]
    names += [name.rpartition(".")[0] for name, _ in model.named_buffers()]
    blocks = {name.partition(".mlp")[0] + ".mlp": away for name in names if ".mlp" in name}
    return {name: main for name in names if ".mlp" not in name} | blocks


def assert_same_logits(model, expected, main):
    with torch.no_grad():
        for _ in range(2):  # weights come and go with each call
            actual = model(TOKENS.to(main)).logits
            assert relative_error(actual, expected.to(main)(TOKENS.to(main)).logits) < 1e-5


@each_model
@each_split
@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("how", ["quantize_weights", "wide_folder", "fp8_folder"])
def test_it_is_frozen_saved_and_thawed(tmp_path, make, main, away, offload_buffers, how):
    expected = make()
    kind, folder = type(expected), tmp_path / "model"
    options = {"device_map": split(expected, main, away), "offload_folder": tmp_path / "offload"}
    options["offload_buffers"] = offload_buffers
    (lt.quantize_weights(expected) if how == "fp8_folder" else expected).save_pretrained(folder)
    if how == "quantize_weights":
        model = lt.quantize_weights(kind.from_pretrained(folder, **options))
    else:
        model = lt.from_pretrained(kind, folder, **options)
    if how != "fp8_folder":
        lt.quantize_weights(expected)
    assert quantized_names(model) == quantized_names(expected) != []
    assert any(parameter.is_meta for parameter in model.parameters())
    model.save_pretrained(tmp_path / "again")
    assert_same_model(lt.from_pretrained(kind, tmp_path / "again"), expected)
    assert_same_logits(model, expected, main)
    assert_same_logits(lt.dequantize_weights(model), lt.dequantize_weights(expected), main)


def test_a_hook_that_loads_a_whole_block_is_followed():
    model, x = lt.MLP(16, 32), torch.randn(3, 16)
    expected = lt.MLP(16, 32)
    expected.load_state_dict(model.state_dict())
    accelerate.cpu_offload(model, "cpu", preload_module_classes=["MLP"])
    assert relative_error(lt.quantize_weights(model)(x), lt.quantize_weights(expected)(x)) == 0


def test_a_checkpoint_is_not_loaded_under_hooks_that_would_undo_it(tmp_path):
    lt.save_fp8_checkpoint(lt.quantize_weights(lt.MLP(16, 32)), tmp_path)
    with pytest.raises(ValueError, match="Accelerate has offloaded this model"):
        lt.load_fp8_checkpoint(accelerate.cpu_offload(lt.MLP(16, 32), "cpu"), tmp_path)
