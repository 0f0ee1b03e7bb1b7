"""Tiny mixtures of experts from transformers."""

import pytest
import torch

from tests.support import zoo
from torch_ltmatmul._stacked import is_experts

FAMILIES = ("mixtral", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss")
each_family = pytest.mark.parametrize("family", FAMILIES)
TOKENS = torch.arange(8, 40).view(2, 16)

_OPTIONS = {
    "mixtral": {"num_hidden_layers": 1},
    "gpt_oss": {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
}


def mixture(family="mixtral", **options):
    """Its last layer has experts."""
    pytest.importorskip("transformers")
    model = zoo.language_model(family, **_OPTIONS.get(family, {"num_hidden_layers": 2}) | options)
    if family == "gpt_oss":
        experts_of(model).limit = 1.0  # so that it bites
    return model


def experts_of(model):
    return [module for module in model.modules() if is_experts(module)][-1]


def routed(module, tokens=9):
    """The arguments of a call of two of four experts."""
    device = next(module.parameters()).device
    weights, index = torch.rand(tokens, 4, device=device).topk(2)
    return torch.randn(tokens, 128, device=device), index, weights


def only_experts(layer, name):
    return ".experts." in name


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits
