"""The models behind the stored files. Pickles name the classes here, so these must stay."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_ltmatmul as lt

WIDTH, HIDDEN, VOCABULARY = 16, 32, 24
SCALINGS = ("tensor", "row", "block", "weight_only")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class WithResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.activation, self.dropout = nn.GELU("tanh"), nn.Dropout(0.1)

    def forward(self, x):
        return x + self.dropout(self.second(self.activation(self.first(x))))


class NormFirst(WithResidual):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        return x + self.second(self.activation(self.first(self.norm(x))))


def _chain():
    layers = nn.Linear(WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(HIDDEN, WIDTH))


def _in_fp8(model):
    return lt.convert(model, fp8="row", filter=lambda layer, name: True)


def _static():
    layer = lt.quantize_weights(nn.Linear(WIDTH, HIDDEN), "tensor")
    layer.input_scale, layer.input_limit = torch.tensor([2.0**-7]), 1.5
    return layer


def _tied():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    model[1].weight = model[0].weight
    return lt.quantize_weights(model)


def _gpt2_mlp():
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Config

    return GPT2MLP(HIDDEN, GPT2Config(n_embd=WIDTH, n_head=2))


def llama():
    """Its head is not tied, so the release quantised that too."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    return transformers.LlamaForCausalLM(config).eval()


MODULES = {
    "linear": lambda: lt.Linear(WIDTH, HIDDEN),
    "float8_linear": lambda: lt.Float8Linear(WIDTH, HIDDEN, scaling="block", fast_accum=True),
    "linear_activation": lambda: lt.LinearActivation(WIDTH, HIDDEN, "gelu"),
    "mlp": lambda: lt.MLP(WIDTH, HIDDEN, recompute=True),
    "mlp_fp8": lambda: lt.MLP(WIDTH, HIDDEN, fp8="tensor"),
    "gated_mlp": lambda: lt.GatedMLP(WIDTH, HIDDEN, bias=True),
    "gated_mlp_fp8": lambda: lt.GatedMLP(WIDTH, HIDDEN, fp8="row"),
    **{
        f"quantized_{each}": lambda each=each: lt.quantize_weights(nn.Linear(WIDTH, HIDDEN), each)
        for each in SCALINGS
    },
    "quantized_static": _static,
    "quantized_tied": _tied,
    "quantized_after_convert": lambda: lt.quantize_weights(lt.convert(Gated())),
    "converted_chain": lambda: lt.convert(_chain()),
    "converted_chain_fp8": lambda: _in_fp8(_chain()),
    "converted_gated": lambda: lt.convert(Gated()),
    "converted_gated_fp8": lambda: _in_fp8(Gated()),
    "converted_residual": lambda: lt.convert(WithResidual()),
    "converted_norm_first": lambda: lt.convert(NormFirst()),
    "converted_encoder": lambda: lt.convert(nn.TransformerEncoderLayer(WIDTH, 2, HIDDEN)),
    "converted_gpt2": lambda: lt.convert(_gpt2_mlp()),
    "converted_gpt2_fp8": lambda: _in_fp8(_gpt2_mlp()),
    "converted_llama": lambda: lt.convert(llama().model.layers[0].mlp),
}


def tuned_work():
    """A forward and a backward for each kind of choice that a plan file stores."""
    options = {"device": "cuda", "dtype": torch.bfloat16}
    layers = [
        lt.MLP(256, 1024, activation="gelu_tanh", **options),
        lt.MLP(256, 512, activation="relu", **options),
        lt.GatedMLP(256, 768, **options),
        lt.Float8Linear(256, 256, **options),
        lt.Linear(256, 1001, **options),
    ]
    input = torch.randn(512, 256, requires_grad=True, **options)
    nn.Sequential(*layers)(input).square().sum().backward()
