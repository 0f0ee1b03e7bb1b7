"""Reads and writes FP8 checkpoints."""

from .loading import load_fp8_checkpoint
from .pretrained import from_pretrained
from .saving import save_fp8_checkpoint

__all__ = ["from_pretrained", "load_fp8_checkpoint", "save_fp8_checkpoint"]
