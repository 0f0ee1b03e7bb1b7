"""Reads FP8 checkpoints."""

from .loading import load_fp8_checkpoint

__all__ = ["load_fp8_checkpoint"]
