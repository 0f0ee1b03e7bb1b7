"""Blocks that change how ops are cut into GEMMs and kernels.

They are process-wide, because backward runs on another thread. In eager mode, a backward that
runs after a block has ended keeps the routes and the invariance of its forward.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

from ._choices import check_choice
from ._library import ops
from ._switches import Setting, switched_on

Route = Literal[
    "fused", "unfused", "dgelu_bgrad", "dgelu", "drelu_bgrad", "drelu",
    "bgradb", "column_sum", "padded", "unpadded", "dequantized", "weight_only",
    "fused_gate", "widened", "grouped", "streamed", "grouped_mm", "looped", "tiled", "narrow",
]  # fmt: skip
ROUTES: tuple[Route, ...] = get_args(Route)

_forced: Setting[tuple[str, ...]] = Setting(
    lambda blocks: ops._force_routes([name for names in blocks for name in names])
)


@contextmanager
def force_route(*names: Route) -> Iterator[None]:
    """Takes the named routes wherever they apply and have a kernel.

    | step | routes |
    |---|---|
    | bias, activation, residual | `fused`, `unfused`; for an activation also `fused_gate` |
    | a hidden layer's gradient | `dgelu_bgrad`, `dgelu`, `drelu_bgrad`, `drelu`, `unfused` |
    | the same, for any activation | `fused_gate` |
    | a gate, forward and backward | `fused_gate`, `unfused` |
    | experts, in the place of a gate's | `grouped`, `streamed`, `grouped_mm`, `looped`, `tiled` |
    | a bias gradient | `bgradb`, `column_sum` |
    | unaligned operands, or one small size | `padded`, `unpadded`, `narrow` |
    | FP8 operands | `dequantized` |
    | an FP8 weight against a 16-bit input | `weight_only`, `widened`, `dequantized` |

    Args:
        names: routes from the table. Blocks nest, and of two routes for one step the later wins.

    Example:
        >>> with lt.force_route("unfused", "column_sum"):
        ...     lt.MLP(16, 64)(torch.randn(4, 16)).sum().backward()
    """
    for name in names:
        check_choice("a route", name, ROUTES)
    with _forced.held(names):
        yield


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Gives a row of the output, and of the input's gradient, the same bits in any batch.

    It holds on CUDA at any batch size and position: for linear layers and blocks, also in FP8 or
    with adapters, for `experts`, and for each token's loss. `matmul_epilogue` is not covered.

    Example:
        >>> layer, x = lt.Linear(16, 32), torch.randn(64, 16)
        >>> with lt.batch_invariant():
        ...     alone, in_a_batch = layer(x[:1]), layer(x)[:1]
    """
    with switched_on("batch_invariant"):
        yield
