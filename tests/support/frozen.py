"""What the tests of FP8 modules and checkpoints share."""

import contextlib

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from torch_ltmatmul.quantized.experts import frozen_stacks

E4M3 = torch.float8_e4m3fn
SCALINGS = ("tensor", "row", "block", "weight_only")

each_scaling = pytest.mark.parametrize("scaling", SCALINGS)


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    assert actual.shape == expected.shape
    return ((actual - expected).norm() / expected.norm()).item()


def real_weight(data, scale):
    """`data` times its scale in float64, worked out without the package."""
    data, scale = data.detach().cpu().double(), scale.cpu().double()
    if scale.dim() == 2 and scale.shape != (len(data), 1):
        scale = scale.kron(scale.new_ones(128, 128))[: data.shape[0], : data.shape[1]]
    return data * scale


def quantized_names(model):
    return [name for name, m in model.named_modules() if isinstance(m, lt.QuantizedLinear)]


def contents(model):
    """Each tensor's dtype, shape and bytes, in a form that `==` compares."""
    tensors = model.state_dict() | dict(model.named_buffers())
    return {
        name: (t.dtype, t.shape, t.is_meta or bytes(t.flatten().cpu().view(torch.uint8).numpy()))
        for name, t in tensors.items()
    }


@contextlib.contextmanager
def unchanged(model):
    def state():
        kinds = [type(module) for module in model.modules()]
        kinds += [({*vars(m)} - {"_lt_spared"}, {*m._buffers}) for m in model.modules()]
        return kinds, [id(parameter) for parameter in model.parameters()], contents(model)

    before = state()
    yield
    same = state() == before  # apart from the assertion, whose report would list every byte
    assert same, "the model has changed"


def settings(model):
    """What a frozen layer has beside its tensors."""
    layers = {name: model.get_submodule(name) for name in quantized_names(model)}
    stacks = {name: stack.module.compute_dtype for name, stack in frozen_stacks(model).items()}
    return stacks | {n: (m.scaling, m.input_limit, m.compute_dtype) for n, m in layers.items()}


def assert_same_model(actual, expected):
    assert settings(actual) == settings(expected)
    first, second = contents(actual), contents(expected)
    assert [name for name in first | second if first.get(name) != second.get(name)] == []


def with_real_weights(stock, frozen):
    """Gives `stock` the real values of the weights that `frozen` has in FP8, and returns it."""
    for name in quantized_names(frozen):
        layer, target = frozen.get_submodule(name), stock.get_submodule(name)
        real = real_weight(layer.weight, layer.weight_scale)
        target.weight.data.copy_(real if isinstance(target, nn.Linear) else real.T)
    state, targets = frozen.state_dict(), stock.state_dict()
    for name, stack in frozen_stacks(frozen).items():
        parts = map(stack.as_rows, (state[name], state[f"{name}_scale"], targets[name]))
        for data, scale, target in zip(*parts, strict=True):
            target.copy_(real_weight(data, scale.flatten() if scale.numel() == 1 else scale))
    return stock


def two_layers(**options):
    """Its sizes cut 128 x 128 blocks short in both directions."""
    return nn.Sequential(
        nn.Linear(200, 136, **options), nn.ReLU(), nn.Linear(136, 24, bias=False, **options)
    )


def tiny_llama(tied=False, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=96,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=tied,
        **options,
    )
    return transformers.LlamaForCausalLM(config).eval()


def tiny_gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=96, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()
