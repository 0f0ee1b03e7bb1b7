"""`python -m torch_ltmatmul` prints versions and each GPU's capabilities, and checks results."""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from . import __version__, cublaslt_version, gated_mlp, linear, mlp, supported
from .activations import STOCK, Activation
from .functional import Epilogue

EPILOGUES: tuple[Epilogue, ...] = get_args(Epilogue)
# Relative error by norm: far above rounding, far below what a wrong kernel gives. The bound of
# float32 leaves room for TF32, which the environment can switch on.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 3e-3, torch.float64: 1e-10}

Forward = Callable[..., Tensor]
Check = Callable[[], str | None]  # returns what is wrong


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _has_epilogue(epilogue: Epilogue, dtype: torch.dtype, device: str) -> bool:
    """Whether cuBLASLt has it in some layout: most epilogues exist in only some."""
    matrix = torch.empty(128, 128, dtype=dtype, device="meta")
    operands = {}
    if epilogue.endswith("bias"):
        operands["bias"] = matrix.new_empty(128)
    if epilogue.startswith("dgelu"):
        operands["aux"] = matrix
    if epilogue.startswith("drelu"):
        operands["aux"] = matrix.new_empty(128, 16, dtype=torch.uint8)
    layouts = (matrix, matrix.T)
    return any(
        supported(a, b, epilogue, device=device, **operands) for a in layouts for b in layouts
    )


def _describe_gpu(device: str) -> None:
    gpu = torch.cuda.get_device_properties(device)
    print(
        f"\n{device}: {gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
        f"{gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.1f} GiB"
    )
    for dtype in TOLERANCES:
        missing = [name for name in EPILOGUES if not _has_epilogue(name, dtype, device)]
        found = f"{len(EPILOGUES) - len(missing)} of {len(EPILOGUES)} epilogues"
        print(f"  {_name(dtype)}: {found}" + (f", without {', '.join(missing)}" if missing else ""))


def _results(
    layer: Forward, operands: list[Tensor], device: str, dtype: torch.dtype
) -> list[Tensor]:
    """The output and every operand's gradient, as float64 on the CPU."""
    leaves = [operand.to(device, dtype, copy=True).requires_grad_() for operand in operands]
    out = layer(*leaves)
    # Under this loss a ReLU input that rounds across zero changes no gradient by much.
    gradients = torch.autograd.grad(out, leaves, out.detach())
    return [tensor.detach().cpu().double() for tensor in (out, *gradients)]


def _compare(
    ours: Forward, stock: Forward, sizes: list[tuple[int, ...]], device: str, dtype: torch.dtype
) -> str | None:
    generator = torch.Generator().manual_seed(0)
    input, *parameters = (torch.randn(size, generator=generator) for size in sizes)
    operands = [input.to(dtype), *((p * p.shape[-1] ** -0.5).to(dtype) for p in parameters)]
    actual = _results(ours, operands, device, dtype)
    expected = _results(stock, operands, "cpu", torch.float64)
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        error = float(torch.dist(got, want) / torch.linalg.vector_norm(want))
        if not error <= TOLERANCES[dtype]:
            return f"{f'gradient {index}' if index else 'the output'} is off by {error:.1e}"
    return None


def _split_k(device: str) -> str | None:
    """Some of cuBLASLt's split-K algorithms drop the end of this K, and all our ones are there."""
    tail = torch.zeros(64, 11528, dtype=torch.bfloat16, device=device)
    tail[:, -8:] = 1
    ones = torch.ones_like(tail)
    weight = tail.new_zeros(64, 64).requires_grad_()
    tokens = linear(tail.T.contiguous(), weight)
    (grad_weight,) = torch.autograd.grad(tokens, weight, torch.ones_like(tokens))
    for name, result in (("the output", linear(tail, ones)), ("the weight gradient", grad_weight)):
        if (wrong := result[result != 8]).numel():
            return f"{name} holds {wrong[0].item()} where 8 is right"
    return None


def _stock_linear(input: Tensor, weight: Tensor, bias: Tensor, activation: str) -> Tensor:
    return STOCK[activation](F.linear(input, weight, bias))


def _stock_mlp(input: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return F.linear(_stock_linear(input, w1, b1, "gelu_tanh"), w2, b2)


def _stock_swiglu(input: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(input, gate)) * F.linear(input, up), down)


def _checks(device: str) -> Iterator[tuple[str, Check]]:
    m, k, n = 96, 64, 128
    cases: dict[str, tuple[Forward, Forward, list[tuple[int, ...]]]] = {
        "MLP": (
            partial(mlp, activation="gelu_tanh"),
            _stock_mlp,
            [(m, k), (n, k), (n,), (k, n), (k,)],
        ),
        "SwiGLU": (gated_mlp, _stock_swiglu, [(m, k), (n, k), (n, k), (k, n)]),
        "unaligned linear": (linear, F.linear, [(33, 63), (127, 63), (127,)]),
    }
    for activation in get_args(Activation):
        ours, stock = (partial(layer, activation=activation) for layer in (linear, _stock_linear))
        cases[f"linear with activation {activation}"] = (ours, stock, [(m, k), (n, k), (n,)])
    for dtype in TOLERANCES:
        for name, case in cases.items():
            yield f"{name} in {_name(dtype)}", partial(_compare, *case, device, dtype)
    yield "split-K", partial(_split_k, device)


def _self_check(device: str) -> bool:
    checks = dict(_checks(device))
    passed = 0
    for name, check in checks.items():
        try:
            fault = check()
        except Exception as error:  # the other checks help to place the fault
            fault = f"{type(error).__name__}: {error}"
        if fault is None:
            passed += 1
        else:
            print(f"  FAILED {name}: {fault}")
    print(f"  self-check on {device}, forward and backward: {passed} of {len(checks)} passed")
    return passed == len(checks)


def main(argv: list[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python -m torch_ltmatmul", description=__doc__).parse_args(argv)
    versions = f"torch_ltmatmul {__version__}, PyTorch {torch.__version__}"
    if lt_version := cublaslt_version():
        cublaslt = f"{lt_version // 10000}.{lt_version // 100 % 100}.{lt_version % 100}"
        print(f"{versions}, CUDA {torch.version.cuda}, cuBLASLt {cublaslt}")
    else:
        print(f"{versions}, built without CUDA and cuBLASLt")
    if not (lt_version and torch.cuda.is_available()):  # ROCm's GPUs pass for CUDA's
        print("\nNo CUDA GPU: only the CPU kernels can be checked.")
        return 0 if _self_check("cpu") else 1
    passed = True
    for index in range(torch.cuda.device_count()):
        _describe_gpu(f"cuda:{index}")
        passed &= _self_check(f"cuda:{index}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
