"""The ops of `torch.ops.torch_ltmatmul` as typed functions, with a file for each family.

Sizes are row-major: `input [..., K]`, `weight [N, K]`, `bias [N]`.
"""

from ._blocks import gated_mlp, mlp, packed_gated_mlp
from ._experts import Gate, experts, grouped_linear
from ._fp8 import (
    BLOCK,
    BLOCK_SCALINGS,
    SCALINGS,
    BlockScaling,
    Scaling,
    dequantize,
    linear_fp8,
    quantize,
)
from ._linear import linear
from ._lora import LoraLayer, lora_block, lora_linear
from ._loss import Reduction, cross_entropy, linear_cross_entropy
from ._matmul import Epilogue, MatmulResult, matmul_epilogue
from ._norm import rms_norm, rotary

__all__ = [
    "BLOCK",
    "BLOCK_SCALINGS",
    "SCALINGS",
    "BlockScaling",
    "Epilogue",
    "Gate",
    "LoraLayer",
    "MatmulResult",
    "Reduction",
    "Scaling",
    "cross_entropy",
    "dequantize",
    "experts",
    "gated_mlp",
    "grouped_linear",
    "linear",
    "linear_cross_entropy",
    "linear_fp8",
    "lora_block",
    "lora_linear",
    "matmul_epilogue",
    "mlp",
    "packed_gated_mlp",
    "quantize",
    "rms_norm",
    "rotary",
]

MatmulResult.__module__ = __name__  # pickles hold this name
