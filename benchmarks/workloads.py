"""The layers that are measured: their operands, and how PyTorch and we compute them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_ltmatmul as lt
from torch_ltmatmul.activations import STOCK, Activation
from torch_ltmatmul.functional import BLOCK_SCALINGS, BlockScaling, Scaling
from torch_ltmatmul.routes import Route

from .report import Table
from .timer import Operands, Timer, Variant

Layer = Callable[..., Tensor]


class Shape(NamedTuple):
    """Tokens, input features, and output features (in a block, hidden features)."""

    m: int
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.m}x{self.k}x{self.n}"


MLP_SHAPES = (
    Shape(2048, 1024, 4096),
    Shape(8192, 768, 3072),
    Shape(16384, 1024, 4096),
    Shape(8192, 4096, 16384),
)
GATED_SHAPES = (Shape(8192, 2048, 5632), Shape(8192, 4096, 14336))
FP8_SHAPES = (
    Shape(2048, 2048, 2048),
    Shape(8192, 1024, 4096),
    Shape(4096, 4096, 4096),
    Shape(8192, 4096, 14336),
    Shape(16384, 8192, 8192),
)
SMALL = Shape(16, 256, 256)  # the host sets its time
SCALINGS = BLOCK_SCALINGS
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32}


def compile_static(layer: Layer) -> Layer:
    return torch.compile(layer, dynamic=False, fullgraph=True)


@dataclass(frozen=True)
class Workload:
    """`stock` and `ours` take the input and then the parameters."""

    shape: Shape
    parameters: tuple[tuple[int, ...], ...]
    out_features: int
    stock: Layer
    ours: Layer
    backward: bool = False
    dtype: torch.dtype = torch.bfloat16

    def training(self) -> "Workload":
        """The same with a backward for the input and every parameter."""
        return replace(self, backward=True)

    @property
    def flops(self) -> int:
        weights = sum(size[0] * size[1] for size in self.parameters if len(size) == 2)
        return (6 if self.backward else 2) * self.shape.m * weights

    def operands(self, timer: Timer) -> Operands:
        """The input, the parameters and, for a backward, the output's gradient."""
        leaves = [timer.randn(self.shape.m, self.shape.k, dtype=self.dtype)]
        for size in self.parameters:
            leaves.append(timer.randn(*size, dtype=self.dtype).mul_(size[-1] ** -0.5))
        if not self.backward:
            return tuple(leaves)
        grad = timer.randn(self.shape.m, self.out_features, dtype=self.dtype)
        return (*(leaf.requires_grad_() for leaf in leaves), grad)

    def rotation(self, timer: Timer) -> list[Operands]:
        return timer.rotation(lambda: self.operands(timer))

    def step(self, layer: Layer) -> Variant:
        """One call of `layer` on `operands`, with its backward if there is one."""

        def forward_and_backward(*operands: Tensor) -> object:
            *leaves, grad = operands
            return torch.autograd.grad(layer(*leaves), leaves, grad)

        return forward_and_backward if self.backward else layer

    def variants(self, extra: Mapping[str, Layer] | None = None) -> dict[str, Variant]:
        layers = {"eager": self.stock, **(extra or {}), "ours": self.ours}
        return {name: self.step(layer) for name, layer in layers.items()}

    def routed(self, *routes: Route) -> Layer:
        """Ours with the routes forced. A backward keeps the routes of its forward."""
        return lt.force_route(*routes)(self.ours)

    def compiled(self, timer: Timer) -> dict[str, Layer]:
        """The stock layer compiled for just this shape, unless the run is a quick one."""
        if timer.quick:
            return {}
        torch.compiler.reset()  # past its limit of recompilations, Dynamo would run eager code
        return {"compiled": compile_static(self.stock)}

    def measure(
        self, timer: Timer, table: Table, label: str = "", extra: Mapping[str, Layer] | None = None
    ) -> None:
        """Adds a row of GPU times: eager PyTorch, any `extra` layers, and ours."""
        with table.case(f"{self.shape} {label}".strip()) as row:
            row.compare(timer.gpu_time(self.variants(extra), self.rotation(timer)), self.flops)


@contextmanager
def _tf32() -> Iterator[None]:
    previous = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous


def measure_in_dtypes(
    timer: Timer, table: Table, cases: Iterable[tuple[str, str, Workload]]
) -> None:
    """Adds a row for each name in `DTYPES`, label and workload."""
    with _tf32():
        for dtype, label, workload in cases:
            replace(workload, dtype=DTYPES[dtype]).measure(timer, table, f"{dtype} {label}")


def linear(shape: Shape, activation: Activation = "none", bias: bool = True) -> Workload:
    def stock(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return STOCK[activation](F.linear(input, weight, bias))

    def ours(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return lt.linear(input, weight, bias, activation)

    _, k, n = shape
    return Workload(shape, ((n, k), (n,)) if bias else ((n, k),), n, stock, ours)


def fp8_linear(
    shape: Shape, scaling: Scaling, bias: bool = False, fast_accum: bool | None = None
) -> Workload:
    """Forward + backward. The stock layer stays in bf16."""
    ours = partial(lt.linear_fp8, scaling=scaling, fast_accum=fast_accum)
    return replace(linear(shape, bias=bias), ours=ours, backward=True)


def mlp(shape: Shape, activation: Activation, recompute: bool = False) -> Workload:
    act = STOCK[activation]

    def stock(input: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
        return F.linear(act(F.linear(input, w1, b1)), w2, b2)

    def ours(input: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
        return lt.mlp(input, w1, b1, w2, b2, activation, recompute=recompute)

    _, k, n = shape
    return Workload(shape, ((n, k), (n,), (k, n), (k,)), k, stock, ours, backward=True)


def swiglu(shape: Shape, recompute: bool = False, fp8: BlockScaling | None = None) -> Workload:
    def stock(input: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return F.linear(F.silu(F.linear(input, gate)) * F.linear(input, up), down)

    def ours(input: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return lt.gated_mlp(input, gate, up, down, "silu", recompute=recompute, fp8=fp8)

    _, k, n = shape
    return Workload(shape, ((n, k), (n, k), (k, n)), k, stock, ours, backward=True)


def packed_swiglu(shape: Shape, fp8: BlockScaling | None = None) -> Workload:
    def stock(input: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = F.linear(input, gate_up).chunk(2, -1)
        return F.linear(F.silu(gate) * up, down)

    _, k, n = shape
    ours = partial(lt.packed_gated_mlp, fp8=fp8)
    return Workload(shape, ((2 * n, k), (k, n)), k, stock, ours, backward=True)


def adopt(kind: Callable[..., nn.Linear], weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """A module that has these tensors for its parameters."""
    module = kind(weight.shape[1], weight.shape[0], bias=False, device="meta")
    module.weight = nn.Parameter(weight)
    if bias is not None:
        module.bias = nn.Parameter(bias)
    return module


def module_step(kind: Callable[..., nn.Linear], weight: Tensor, bias: Tensor) -> Variant:
    """A module's forward, and its backward if the step is given a gradient."""
    module = adopt(kind, weight, bias)
    parameters = tuple(module.parameters())

    def step(input: Tensor, grad: Tensor | None = None) -> object:
        out = module(input)
        return out if grad is None else torch.autograd.grad(out, (input, *parameters), grad)

    return step
