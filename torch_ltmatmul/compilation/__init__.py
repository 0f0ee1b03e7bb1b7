"""Options that make `torch.compile` rewrite unconverted code."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

from torch import fx

from .._torch_private import checkpoint_contexts, inductor_modes, register_graph_pass
from ..flops import GEMM_OPS
from ._rewrite import rewrite

Mode = Literal["default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]

_SOURCES = ("compilation/*.py", "_matching/*.py", "_activation_table.py", "functional/_traced.py")


def _would_escape_its_policy(graph: fx.Graph) -> bool:
    """Whether the graph is a selective checkpoint's, and its policy may not know our ops.

    A policy that saves `aten.mm` would silently save no GEMM at all after the rewrite.
    """
    contexts = checkpoint_contexts(graph)
    if contexts is None:
        return False
    policy = next(iter(contexts.args), None) if isinstance(contexts, partial) else None
    return not (isinstance(policy, list) and set(GEMM_OPS) <= set(policy))


@dataclass(frozen=True)
class _RewritePass:
    """Dynamo compares it to reuse a compilation. The caches pickle it, or ask for its uuid."""

    version: str
    sources: bytes

    def __call__(self, graph: fx.Graph) -> None:
        if not _would_escape_its_policy(graph):
            rewrite(graph)

    def uuid(self) -> str:
        return f"torch_ltmatmul-{self.version}-{self.sources.hex()}"


def compile_options(mode: Mode | None = None) -> dict[str, Any]:
    """Options for `torch.compile(model, options=...)` that rewrite linears and MLPs to our ops.

    The result is a new dict, to which you may add options.

    Args:
        mode: `torch.compile`'s own, which it does not take together with `options`.

    Example:
        >>> model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        >>> compiled = torch.compile(model, options=lt.compile_options("reduce-overhead"))
    """
    from .. import __version__

    modes = inductor_modes()
    if mode not in (None, *modes):
        raise ValueError(f"mode must be None or one of {', '.join(modes)}, but got {mode!r}")
    package = Path(__file__).parents[1]
    files = tuple(str(file) for pattern in _SOURCES for file in sorted(package.glob(pattern)))
    rewrite_pass = _RewritePass(__version__, register_graph_pass(_RewritePass, files))
    ours = {"pre_grad_custom_pass": rewrite_pass, "use_pre_grad_passes": True}  # "lite" has it off
    return {**modes[mode or "default"], **ours}
