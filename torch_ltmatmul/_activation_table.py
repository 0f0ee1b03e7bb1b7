"""One row for each activation."""

import math
from collections.abc import Callable
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

Activation = Literal["none", "relu", "gelu", "gelu_tanh", "silu", "relu2", "quick_gelu"]

# The first formula defines an activation. `convert`, `compile_options` and `activation_name` know
# it by any of them, however the sums and factors are arranged.
FORMULAS: dict[Activation, tuple[Callable[[Tensor], Tensor], ...]] = {
    "none": (lambda x: x,),
    "relu": (F.relu,),
    "gelu": (F.gelu, lambda x: x / 2 * (1 + (x / math.sqrt(2)).erf())),
    "gelu_tanh": (
        lambda x: F.gelu(x, approximate="tanh"),
        lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    ),
    "silu": (F.silu, lambda x: x * x.sigmoid()),
    "relu2": (lambda x: F.relu(x) ** 2, lambda x: x * F.relu(x)),
    "quick_gelu": (lambda x: x * (1.702 * x).sigmoid(),),
}
