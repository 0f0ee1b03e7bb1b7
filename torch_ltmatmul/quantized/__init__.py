"""Linear layers whose frozen weight is stored in FP8, and how a model's layers become such."""

from .layer import QuantizedLinear

__all__ = ["QuantizedLinear"]

# Pickles hold this name, and `torch.serialization.safe_globals` compares it with the class's.
QuantizedLinear.__module__ = __name__
