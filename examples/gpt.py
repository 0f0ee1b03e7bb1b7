"""A small byte-level GPT whose linear layers and MLP blocks the caller chooses."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from training import HEAD_WIDTH, VOCABULARY

import torch_ltmatmul as lt
from torch_ltmatmul.functional import BlockScaling


class Layers(NamedTuple):
    """Each is called with two widths. Without `mlp` or `head`, `linear` builds those too."""

    linear: Callable[[int, int], nn.Module]
    mlp: Callable[[int, int], nn.Module] | None = None
    head: Callable[[int, int], nn.Module] | None = None

    def make_mlp(self, width: int, hidden: int) -> nn.Module:
        if self.mlp is not None:
            return self.mlp(width, hidden)
        return nn.Sequential(
            self.linear(width, hidden), nn.GELU("tanh"), self.linear(hidden, width)
        )


STOCK = Layers(nn.Linear)
OURS = Layers(lt.Linear, partial(lt.MLP, activation="gelu_tanh"))


def float8_layers(scaling: BlockScaling) -> Layers:
    """FP8 in every block. The head is left alone, because its errors go straight to the loss."""
    mlp = partial(lt.MLP, activation="gelu_tanh", fp8=scaling)
    return Layers(partial(lt.Float8Linear, scaling=scaling), mlp, head=nn.Linear)


class Block(nn.Module):
    def __init__(self, width: int, layers: Layers) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = layers.linear(width, 3 * width)
        self.projection = layers.linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = layers.make_mlp(width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(heads.transpose(1, 2).flatten(2))
        out: Tensor = x + self.mlp(self.mlp_norm(x))
        return out


class GPT(nn.Module):
    def __init__(self, width: int, depth: int, context: int, layers: Layers) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, layers) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = (layers.head or layers.linear)(width, VOCABULARY)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each byte of `[batch, context + 1]` from those before it."""
        x = self.tokens(windows[:, :-1]) + self.positions.weight
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
