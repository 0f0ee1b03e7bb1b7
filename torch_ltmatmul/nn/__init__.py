"""Modules over the functions of `functional`, with a file for each family."""

from ._blocks import MLP, GatedMLP
from ._linear import Float8Linear, Linear, LinearActivation

__all__ = ["MLP", "Float8Linear", "GatedMLP", "Linear", "LinearActivation"]

# Pickles hold this name, and `torch.serialization.safe_globals` compares it with the class's.
for _name in __all__:
    globals()[_name].__module__ = __name__
