"""Linear layers whose frozen weight is stored in FP8, and how a model's layers become such."""

from .layer import QuantizedLinear

__all__ = ["QuantizedLinear"]
