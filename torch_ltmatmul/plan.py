"""One explicit cuBLASLt call, for those who want it under their own control."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from . import _library  # noqa: F401 - registers the class that Plan wraps
from .functional import Epilogue, MatmulResult

Scalar = float | complex | Tensor
Compute = Literal["fp32", "tf32", "fast_fp16", "fast_bf16", "bf16x9", "fp16", "fp64"]


class UnsupportedError(RuntimeError):
    """The request is well formed, but cuBLASLt has no safe algorithm for it on this GPU."""


class Candidate(NamedTuple):
    """An algorithm that can run a plan. `microseconds` is set by `Plan.autotune`."""

    algorithm: str
    workspace_size: int
    microseconds: float | None = None


def _split(scalar: Scalar) -> tuple[complex, Tensor | None]:
    """A scalar as the library takes it: a number on the host, or a tensor on the device."""
    return (1 + 0j, scalar) if isinstance(scalar, Tensor) else (complex(scalar), None)


class Plan:
    """`epilogue(alpha * a @ b + beta * c + bias)` as exactly one cuBLASLt call.

    The tensors that it is built from are examples: real or meta ones, whose sizes,
    strides, dtypes, conjugation and alignment every later call must keep. Nothing is copied,
    padded or recorded for autograd. A matrix must be dense along one of its two dimensions (`c`,
    `aux` and `out` along the last), and batch dimensions must flatten to one stride.

    Args:
        a, b, epilogue, bias, aux, c, out_dtype, amax, fast_accum: as in `matmul_epilogue`.
        alpha, beta: numbers, or one-element tensors on the device, which a replayed graph reads
            anew. Both are of one kind if `c` is given. Tensors have the dtype of the compute
            type: float32, unless that is fp16, fp64 or the operands are complex.
        out: an example of the output, if it is not contiguous. `out` may be `c`.
        compute: the arithmetic. By default PyTorch's switches decide when the plan is built.
        bias_dtype, aux_dtype: of the bias gradient and GELU aux that the plan writes; by default
            the output's.
        max_workspace: the most bytes of workspace that an algorithm may need.
        device: the GPU to plan for when the examples are meta tensors; by default the current one.
        a_scale, b_scale: for FP8 or FP4 operands, from `pack_scales`. `a` must be row-major and `b`
            column-major. Unless both are single elements, each batch is a launch of its own.
        c_scale, out_scale: one float32 element each, applied by a small kernel before the GEMM.
        out_block_scale: a buffer for the scales that the GEMM computes along its output's rows: in
            the mxfp8 layout for an FP8 output, in the nvfp4 layout for an FP4 one. FP4 operands
            alone can have an FP4 output, which is `[..., M, N / 2]` and needs this buffer. Both
            need Blackwell, and have not been run on hardware.

    Raises:
        UnsupportedError: if cuBLASLt cannot do this in one call. A malformed request raises
            `ValueError` or `RuntimeError`, even without a GPU.

    Example:
        >>> device = "cuda" if torch.cuda.is_available() else "cpu"
        >>> a, b = torch.randn(2, 64, 64, device=device, dtype=torch.bfloat16)
        >>> plan = lt.Plan(a, b, "relu")
        >>> plan(a, b).out.shape
        torch.Size([64, 64])
    """

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        epilogue: Epilogue = "none",
        *,
        bias: Tensor | None = None,
        aux: Tensor | None = None,
        c: Tensor | None = None,
        alpha: Scalar = 1,
        beta: Scalar = 1,
        out_dtype: torch.dtype | None = None,
        out: Tensor | None = None,
        compute: Compute | None = None,
        bias_dtype: torch.dtype | None = None,
        aux_dtype: torch.dtype | None = None,
        max_workspace: int | None = None,
        device: torch.device | str | int | None = None,
        a_scale: Tensor | None = None,
        b_scale: Tensor | None = None,
        c_scale: Tensor | None = None,
        out_scale: Tensor | None = None,
        out_block_scale: Tensor | None = None,
        amax: bool = False,
        fast_accum: bool = False,
    ) -> None:
        self._alpha, self._beta = alpha, beta
        scalars = (_split(alpha)[1], _split(beta)[1])
        scales = (a_scale, b_scale, c_scale, out_scale, out_block_scale)
        largest = torch.empty(1, dtype=torch.float32, device="meta") if amax else None
        self._plan = torch.classes.torch_ltmatmul._Plan(
            epilogue,
            [a, b, bias, aux, c, out, None, *scalars, *scales, largest, None],
            [out_dtype, bias_dtype, aux_dtype],
            compute,
            max_workspace,
            None if device is None else torch.device(device),
            fast_accum,
        )
        if refusal := self._plan.refusal():
            raise UnsupportedError(refusal)

    @property
    def workspace_size(self) -> int:
        """The bytes of workspace that the selected algorithm needs."""
        return int(self._plan.selected()[1])

    @property
    def algorithm(self) -> str:
        """The selected algorithm's attributes, as `explain` shows them."""
        return str(self._plan.selected()[0])

    def candidates(self, n: int = 8) -> list[Candidate]:
        """Up to `n` algorithms that pass the fault filter. The first is the default."""
        return [Candidate(*entry) for entry in self._plan.candidates(n)]

    def select(self, i: int) -> None:
        """Uses entry `i` of `candidates` from now on."""
        self._plan.select(i)

    def autotune(self, a: Tensor, b: Tensor, *, n: int = 8, **operands: Any) -> list[Candidate]:
        """Times `candidates(n)` on these operands, selects the winner, and returns the times.

        The operands are those of a call, and none is written to. The default stays selected unless
        another agrees with it numerically and beats it by more than the noise. A candidate that
        disagrees has an infinite time.
        """
        times = self._plan.autotune(*self._arguments(a, b, **operands), n)
        return [
            candidate._replace(microseconds=time)
            for candidate, time in zip(self.candidates(n), times, strict=True)
        ]

    def __call__(self, a: Tensor, b: Tensor, **operands: Any) -> MatmulResult:
        """Launches the GEMM on the current stream.

        Keywords: the inputs `bias`, `aux`, `c` and the scales; `alpha` and `beta`, by default the
        plan's own; the buffers `out`, `aux`, `bias_grad` and `amax` to write; and `workspace`, a
        contiguous, 256-byte aligned tensor of at least `workspace_size` bytes. Only the buffers
        that are left out are allocated. Overlap between operands is detected only for dense ones.
        """
        return MatmulResult(*self._plan.run(*self._arguments(a, b, **operands)))

    def __repr__(self) -> str:
        return f"Plan({self.algorithm}, workspace_size={self.workspace_size})"

    def _arguments(
        self,
        a: Tensor,
        b: Tensor,
        *,
        bias: Tensor | None = None,
        aux: Tensor | None = None,
        c: Tensor | None = None,
        alpha: Scalar | None = None,
        beta: Scalar | None = None,
        out: Tensor | None = None,
        bias_grad: Tensor | None = None,
        workspace: Tensor | None = None,
        a_scale: Tensor | None = None,
        b_scale: Tensor | None = None,
        c_scale: Tensor | None = None,
        out_scale: Tensor | None = None,
        out_block_scale: Tensor | None = None,
        amax: Tensor | None = None,
    ) -> tuple[list[Tensor | None], complex, complex]:
        host_alpha, device_alpha = _split(self._alpha if alpha is None else alpha)
        host_beta, device_beta = _split(self._beta if beta is None else beta)
        tensors = [a, b, bias, aux, c, out, bias_grad, device_alpha, device_beta]
        tensors += [a_scale, b_scale, c_scale, out_scale, out_block_scale, amax, workspace]
        return tensors, host_alpha, host_beta


def supported(a: Tensor, b: Tensor, epilogue: Epilogue = "none", **options: Any) -> bool:
    """Whether `Plan` can be built from these arguments. It launches nothing.

    Without a GPU the answer is `False`. A malformed question raises, as it does in `Plan`.

    Args:
        a, b, epilogue, options: as in `Plan`.

    Example:
        >>> a = torch.empty(64, 64, device="meta", dtype=torch.bfloat16)
        >>> epilogue = "gelu" if lt.supported(a, a, "gelu") else "none"
    """
    try:
        Plan(a, b, epilogue, **options)
    except UnsupportedError:
        return False
    return True
