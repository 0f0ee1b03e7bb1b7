"""Linear layers for PyTorch on cached cuBLASLt plans, with fused epilogues and autograd."""

from . import distributed
from ._library import cublaslt_version
from .activations import activation_name
from .cache import CacheInfo, cache_clear, cache_info, set_cache_capacity
from .checkpoints import from_pretrained, load_fp8_checkpoint, save_fp8_checkpoint
from .compilation import compile_options
from .conversion import Report, ReportRecord, convert, report, revert
from .explain import Explanation, GemmRecord, explain
from .export import decompositions
from .flops import GEMM_OPS
from .freezing import dequantize_weights, quantize_weights
from .functional import (
    MatmulResult,
    cross_entropy,
    dequantize,
    experts,
    gated_mlp,
    grouped_linear,
    linear,
    linear_cross_entropy,
    linear_fp8,
    lora_linear,
    matmul_epilogue,
    mlp,
    packed_gated_mlp,
    quantize,
    rms_norm,
    rotary,
)
from .nn import MLP, Float8Linear, GatedMLP, Linear, LinearActivation
from .plan import Candidate, Plan, UnsupportedError, supported
from .plan_file import load_plans, save_plans
from .quantized import QuantizedLinear
from .routes import batch_invariant, force_route
from .scales import pack_scales
from .tuning import autotune
from .tuning._warmup import warmup

__version__ = "0.1.0"

__all__ = [
    "GEMM_OPS",
    "MLP",
    "CacheInfo",
    "Candidate",
    "Explanation",
    "Float8Linear",
    "GatedMLP",
    "GemmRecord",
    "Linear",
    "LinearActivation",
    "MatmulResult",
    "Plan",
    "QuantizedLinear",
    "Report",
    "ReportRecord",
    "UnsupportedError",
    "activation_name",
    "autotune",
    "batch_invariant",
    "cache_clear",
    "cache_info",
    "compile_options",
    "convert",
    "cross_entropy",
    "cublaslt_version",
    "decompositions",
    "dequantize",
    "dequantize_weights",
    "distributed",
    "experts",
    "explain",
    "force_route",
    "from_pretrained",
    "gated_mlp",
    "grouped_linear",
    "linear",
    "linear_cross_entropy",
    "linear_fp8",
    "load_fp8_checkpoint",
    "load_plans",
    "lora_linear",
    "matmul_epilogue",
    "mlp",
    "pack_scales",
    "packed_gated_mlp",
    "quantize",
    "quantize_weights",
    "report",
    "revert",
    "rms_norm",
    "rotary",
    "save_fp8_checkpoint",
    "save_plans",
    "set_cache_capacity",
    "supported",
    "warmup",
]
