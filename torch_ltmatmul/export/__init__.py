"""Our ops as stock ATen ops, and what ONNX and AOTInductor need of them."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .._ops import OVERLOADS
from .._torch_private import TracingMode, is_compiling_ahead_of_time


def _reference(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Traces the op's CPU kernel, which is functional ATen on symbolic sizes, for any device."""
    kernel: Any = torch.library.get_kernel(op, "CPU")
    return kernel.call_boxed(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {op: partial(_reference, op) for op in OVERLOADS}


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions` that replaces each of our ops by stock ones.

    FP8 operands are rounded as on the CPU, and multiplied in float32. The table holds our ops
    alone: for the core ATen set, add it to `torch.export.default_decompositions()`.

    Example:
        >>> program = torch.export.export(lt.MLP(16, 64), (torch.randn(4, 16),))
        >>> "torch_ltmatmul" in str(program.run_decompositions(lt.decompositions()).graph)
        False
    """
    return dict(_DECOMPOSITIONS)


def _default_out_dtype(input: torch.Tensor) -> torch.dtype:
    return torch.bfloat16 if input.itemsize == 1 else input.dtype


def _without_idle_dtypes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """`kwargs` less the dtypes that change nothing in a forward."""
    kept = {name: value for name, value in kwargs.items() if name != "grad_dtype"}
    if "out_dtype" in kept and kept["out_dtype"] == _default_out_dtype(args[0]):
        del kept["out_dtype"]
    return kept


def _functionalize(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Every compiler and exporter functionalises its graph, and so comes through here."""
    # The ONNX exporter takes no table. PyTorch's global one would reach it, but would also replace
    # our meta kernels under torch.compile.
    decompose = "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    if is_compiling_ahead_of_time():
        # The runtime of AOTInductor 2.11 hands a custom op the wrong dtype: float32 for float16.
        kwargs = _without_idle_dtypes(args, kwargs)
        decompose |= any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if not decompose:
        return mode.__torch_dispatch__(op, types, args, kwargs)
    with mode:
        return _DECOMPOSITIONS[op](*args, **kwargs)


for _op in _DECOMPOSITIONS:
    torch.library.register_torch_dispatch(_op, TracingMode, _functionalize)
