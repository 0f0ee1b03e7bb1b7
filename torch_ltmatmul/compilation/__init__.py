"""Options that make `torch.compile` rewrite unconverted code."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import fx

from .._torch_private import checkpoint_contexts, inductor_modes, register_graph_pass
from ..flops import GEMM_OPS
from ._caches import BUILD
from ._rewrite import rewrite

Mode = Literal["default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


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

    build: str

    def __call__(self, graph: fx.Graph) -> None:
        if not _would_escape_its_policy(graph):
            rewrite(graph)

    def uuid(self) -> str:
        return self.build


def compile_options(mode: Mode | None = None) -> dict[str, Any]:
    """Options for `torch.compile(model, options=...)` that rewrite linears and MLPs to our ops.

    The result is a new dict, to which you may add options.

    Args:
        mode: `torch.compile`'s own, which it does not take together with `options`.

    Example:
        >>> model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
        >>> compiled = torch.compile(model, options=lt.compile_options("reduce-overhead"))
    """
    modes = inductor_modes()
    if mode not in (None, *modes):
        raise ValueError(f"mode must be None or one of {', '.join(modes)}, but got {mode!r}")
    register_graph_pass(_RewritePass)
    # The mode "lite" turns such passes off.
    ours = {"pre_grad_custom_pass": _RewritePass(BUILD), "use_pre_grad_passes": True}
    return {**modes[mode or "default"], **ours}
