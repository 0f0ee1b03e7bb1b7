"""The whole models that are measured, in bf16 with random weights, built from configs alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ltmatmul as lt

from .environment import installed_version
from .report import Report

Batch = tuple[Tensor, Tensor]  # inputs and labels


@dataclass(frozen=True)
class LanguageModel:
    """A Hugging Face model. `config` holds what differs from its architecture's defaults."""

    title: str
    architecture: str
    config: Mapping[str, Any]
    size: tuple[int, int]  # sequences, and tokens in each
    causal: bool = True
    package = "transformers"

    def build(self, **changes: Any) -> nn.Module:
        hf = import_module(self.package)
        settings = {**self.config, **changes, "use_cache": False}
        kind = hf.AutoModelForCausalLM if self.causal else hf.AutoModelForMaskedLM
        module: Any = kind.from_config(
            hf.AutoConfig.for_model(self.architecture, **settings),
            dtype=torch.bfloat16,
            attn_implementation="sdpa",
        )
        if self.causal:  # GPT-2 would get this loss with a warning, which breaks a compiled graph
            module.loss_type = "ForCausalLM"
        training: nn.Module = module.train()
        return training

    def batch(self) -> Batch:
        tokens = torch.randint(self.config["vocab_size"], self.size)
        if self.causal:
            return tokens, tokens
        labels = torch.full_like(tokens, -100)
        labels[:, ::7] = tokens[:, ::7]  # close to BERT's 15%
        return tokens, labels

    def loss(self, forward: Callable[..., Any], input: Tensor, labels: Tensor) -> Tensor:
        loss: Tensor = forward(input_ids=input, labels=labels).loss
        return loss


@dataclass(frozen=True)
class AdaptedModel(LanguageModel):
    """With PEFT's float32 LoRA matrices on every linear layer but the head, under autocast."""

    rank: int = 16

    def build(self, **changes: Any) -> nn.Module:
        return self.adapt(super().build(**changes))

    def adapt(self, module: nn.Module) -> nn.Module:
        peft = import_module("peft")
        # PEFT would start one matrix at zero, and a GPU multiplies zeros faster than real data.
        config = peft.LoraConfig(r=self.rank, target_modules="all-linear", init_lora_weights=False)
        adapted: nn.Module = peft.get_peft_model(module, config).get_base_model()
        return adapted

    def loss(self, forward: Callable[..., Any], input: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(input.device.type, torch.bfloat16):
            return super().loss(forward, input, labels)


@dataclass(frozen=True)
class FromCheckpoint(AdaptedModel):
    """Its base is written as an FP8 checkpoint with row scales, and loaded by transformers."""

    def adapt(self, module: Any) -> nn.Module:
        hf = import_module(self.package)
        with TemporaryDirectory() as folder:
            lt.save_fp8_checkpoint(lt.quantize_weights(module, "row"), folder)
            with torch.device("cpu"):
                loaded = hf.AutoModelForCausalLM.from_pretrained(folder, device_map=module.device)
        return super().adapt(loaded.train())


@dataclass(frozen=True)
class ImageModel:
    """A timm classifier."""

    title: str
    architecture: str
    config: Mapping[str, Any]
    size: tuple[int, int]  # images, and pixels along a side
    package = "timm"

    def build(self, **changes: Any) -> nn.Module:
        settings = {**self.config, **changes, "img_size": self.size[1]}
        module: nn.Module = import_module(self.package).create_model(self.architecture, **settings)
        return module.to(torch.bfloat16)

    def batch(self) -> Batch:
        count, side = self.size
        images = torch.randn(count, 3, side, side, dtype=torch.bfloat16)
        return images, torch.randint(self.config["num_classes"], (count,))

    def loss(self, forward: Callable[..., Any], input: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(forward(input).float(), labels)


Model = LanguageModel | ImageModel

_GPT2 = {"vocab_size": 50257, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 4,
}
MODELS: dict[str, Model] = {
    "gpt2": LanguageModel("GPT-2 small", "gpt2", _GPT2, (8, 1024)),
    "bert": LanguageModel("BERT-base", "bert", {"vocab_size": 30522}, (32, 512), causal=False),
    "vit": ImageModel("ViT-B/16", "vit_base_patch16_224", {"num_classes": 1000}, (128, 224)),
    "llama": LanguageModel("4-layer Llama 8B", "llama", _LLAMA, (4, 2048)),
}

_HEADS = {"num_key_value_heads": 8, "tie_word_embeddings": True}
_LLAMA_1B = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192}
_LLAMA_1B |= {"num_hidden_layers": 16, "num_attention_heads": 32}
_QWEN3 = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072}
_QWEN3 |= {"num_hidden_layers": 28, "num_attention_heads": 16, "head_dim": 128}
LANGUAGE_MODELS = {
    "qwen3": LanguageModel("Qwen3-0.6B", "qwen3", _QWEN3 | _HEADS, (4, 2048)),
    "llama3": LanguageModel("Llama-3.2-1B", "llama", _LLAMA_1B | _HEADS, (4, 2048)),
}

_QWEN3_MOE = {"vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768}
_QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
_QWEN3_MOE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_QWEN3_MOE |= {"num_hidden_layers": 4}
MIXTURES = {"qwen3": LanguageModel("4-layer Qwen3-30B-A3B", "qwen3_moe", _QWEN3_MOE, (4, 2048))}

_LLAMA_8B = _LLAMA | {"vocab_size": 128256, "num_hidden_layers": 8}
ADAPTED_MODELS = {
    rank: AdaptedModel(f"8-layer Llama 8B, rank {rank}", "llama", _LLAMA_8B, (2, 2048), rank=rank)
    for rank in (16, 64)
}


class Scope(NamedTuple):
    """Which models a suite measures, and whether it lists their kernels."""

    models: tuple[str, ...] = tuple(MODELS)
    kernels: bool = False

    def installed(self, report: Report) -> dict[str, Model]:
        """The chosen models that can be built here. The others are reported as skipped."""
        models = {name: model for name, model in MODELS.items() if name in self.models}
        for name, model in list(models.items()):
            if installed_version(model.package) is None:
                report.skip(models.pop(name).title, f"{model.package} is not installed")
        return models


EVERYTHING = Scope()
