"""Blocks that change how ops are cut into GEMMs and kernels.

They are process-wide, because backward runs on another thread. In eager mode, a backward that
runs after a block has ended keeps the routes and the invariance of its forward.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ._library import ops
from ._switches import Setting, switched_on

ROUTES: tuple[str, ...] = tuple(ops._route_names())

_forced: Setting[tuple[str, ...]] = Setting(
    lambda blocks: ops._force_routes([name for names in blocks for name in names])
)


@contextmanager
def force_route(*names: str) -> Iterator[None]:
    """Takes the named routes wherever they apply and have a kernel.

    | step | routes |
    |---|---|
    | bias, activation, residual | `fused`, `unfused` |
    | a hidden layer's gradient | `dgelu_bgrad`, `dgelu`, `drelu_bgrad`, `drelu`, `unfused` |
    | a bias gradient | `bgradb`, `column_sum` |
    | unaligned operands | `padded`, `unpadded` |
    | FP8 operands | `dequantized` |
    | an FP8 weight against a 16-bit input | `weight_only`, `dequantized` |

    Blocks nest. Of two routes for one step, the later wins.
    """
    for name in names:
        if name not in ROUTES:
            raise ValueError(f"a route must be one of {', '.join(ROUTES)}, but got {name!r}")
    with _forced.held(names):
        yield


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Gives a row of the output, and of the input's gradient, the same bits in any batch.

    It holds on CUDA for `linear`, `mlp` and `gated_mlp`, at any batch size and position.
    """
    with switched_on("batch_invariant"):
        yield
