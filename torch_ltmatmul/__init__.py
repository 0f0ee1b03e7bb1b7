"""Linear layers for PyTorch on cached cuBLASLt plans, with fused epilogues and autograd."""

from ._library import cublaslt_version
from .activations import activation_name
from .cache import CacheInfo, cache_clear, cache_info, set_cache_capacity
from .explain import Explanation, GemmRecord, explain
from .functional import MatmulResult, gated_mlp, linear, matmul_epilogue, mlp
from .nn import MLP, GatedMLP, Linear, LinearActivation
from .plan import Candidate, Plan, UnsupportedError, supported
from .plan_file import load_plans, save_plans
from .routes import batch_invariant, force_route
from .tuning import autotune, warmup

__version__ = "0.1.0"

__all__ = [
    "MLP",
    "CacheInfo",
    "Candidate",
    "Explanation",
    "GatedMLP",
    "GemmRecord",
    "Linear",
    "LinearActivation",
    "MatmulResult",
    "Plan",
    "UnsupportedError",
    "activation_name",
    "autotune",
    "batch_invariant",
    "cache_clear",
    "cache_info",
    "cublaslt_version",
    "explain",
    "force_route",
    "gated_mlp",
    "linear",
    "load_plans",
    "matmul_epilogue",
    "mlp",
    "save_plans",
    "set_cache_capacity",
    "supported",
    "warmup",
]
