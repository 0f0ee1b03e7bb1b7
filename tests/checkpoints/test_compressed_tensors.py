"""Checkpoints that the compressed-tensors library writes, against that library's own results."""

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.frozen import quantized_names, real_weight, relative_error, tiny_llama

library = pytest.importorskip("compressed_tensors")
quantization = pytest.importorskip("compressed_tensors.quantization")
transformers = pytest.importorskip("transformers")


def extremes(tensor, arguments):
    """The smallest and largest value under each scale."""
    if arguments.strategy == "tensor":
        return tensor.amin().reshape(1), tensor.amax().reshape(1)
    if arguments.strategy == "channel":
        return tensor.aminmax(dim=1, keepdim=True)
    blocks = tensor.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def calibrate(model, tokens):
    """Sets the scales from one batch, as llm-compressor does for this library."""

    def observe(layer, args):
        scheme = layer.quantization_scheme
        for name, tensor, arguments in [
            ("weight_scale", layer.weight, scheme.weights),
            ("input_scale", args[0], scheme.input_activations),
        ]:
            if hasattr(layer, name):
                scale, _ = quantization.utils.calculate_qparams(
                    *extremes(tensor, arguments), arguments
                )
                getattr(layer, name).copy_(scale)

    layers = [module for module in model.modules() if hasattr(module, "quantization_scheme")]
    hooks = [layer.register_forward_pre_hook(observe) for layer in layers]
    model(tokens)
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize("shard_size", ["1GB", "60KB"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("preset", "inputs", "scaling"),
    [
        ("FP8", True, "tensor"),
        ("FP8_DYNAMIC", True, "row"),
        ("FP8_BLOCK", True, "block"),
        ("FP8_DYNAMIC", False, "weight_only"),
    ],
)
@torch.no_grad()
def test_a_llama(tmp_path, preset, inputs, scaling, dtype, shard_size):
    source, tokens = tiny_llama(tied=True).to(dtype), torch.randint(96, (2, 24))
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    if not inputs:
        scheme.input_activations = None
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(source, config)
    calibrate(source, tokens)

    theirs, seen = source.model.layers[0].mlp.down_proj, []
    hook = theirs.register_forward_hook(lambda _, args, out: seen.extend([args[0], out]))
    logits = source(tokens).logits
    hook.remove()
    weight = theirs.weight.clone()
    compressor = library.ModelCompressor.from_pretrained_model(source)
    compressor.compress_model(source)
    source.save_pretrained(tmp_path, max_shard_size=shard_size)
    compressor.update_config(tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "60KB")

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    lt.load_fp8_checkpoint(model, tmp_path)
    ours = model.model.layers[0].mlp.down_proj
    assert len(quantized_names(model)) == 7
    assert (ours.scaling, ours.input_scale is not None) == (scaling, preset == "FP8")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert relative_error(real_weight(ours.weight, ours.weight_scale), weight) < 0.03
    # In bfloat16 the library rounds its scales and quotients, and so picks other FP8 numbers.
    assert relative_error(ours(seen[0]), seen[1]) < (1e-3 if dtype == torch.float32 else 0.04)
    assert relative_error(model(tokens).logits, logits) < 0.06
