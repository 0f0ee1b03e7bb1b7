"""Float64 values with a bound on each element's error, carried through every step of an op.

A bound holds for any order of a sum and for any route, because each step allows for every rounding
that a route may make there. Tiny sizes, cancellation and ReLU's kink thus need no special rule.
"""

from dataclasses import dataclass

import torch

from tests.support.blocks import EPILOGUE_GELU_EPS
from tests.support.fp8 import dynamic_scale, spread
from tests.support.oracle import ACTIVATIONS, TF32_EPS

STEEPEST = 1.13  # no activation but relu2 has a larger slope or curvature
FAST_TANH_EPS = 2.0**-11  # of the GPU's instruction, which 16-bit and TF32 kernels may use

# FP8 tensor cores cut each of 128 products to 13 bits of the running sum. Where the terms have one
# sign those errors add up, and elsewhere most of them cancel. The second figure, unlike the rest of
# this file, is an estimate: the worst case is the first.
FP8_ERROR_OF_SUM, FP8_ERROR_OF_TERMS = 2.0**-6, 2.0**-9

SLOPES = {
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": torch.ops.aten.silu_backward,
    "quick_gelu": lambda grad, x: torch.ops.aten.silu_backward(grad, 1.702 * x),
}


@dataclass(frozen=True)
class Bounded:
    value: torch.Tensor
    error: torch.Tensor

    @property
    def size(self):
        return self.value.abs() + self.error

    @property
    def t(self):
        return self.map(lambda tensor: tensor.mT)

    def map(self, rearrange):
        return Bounded(rearrange(self.value), rearrange(self.error))

    def widened(self, error):
        return Bounded(self.value, self.error + error)

    def scaled(self, factor):
        return Bounded(self.value * factor, self.error * abs(factor))


def exactly(tensor):
    value = tensor.double()
    return Bounded(value, torch.zeros_like(value))


def halves(x):
    return [Bounded(*pair) for pair in zip(x.value.chunk(2, -1), x.error.chunk(2, -1), strict=True)]


def side_by_side(a, b):
    return Bounded(torch.cat([a.value, b.value], -1), torch.cat([a.error, b.error], -1))


def quantize(x, group, dtype, static_scale=None):
    """What FP8 data stands for. Rounding is monotonic, so the ends of a range decide its image."""
    if x.value.numel() == 0:
        return x
    info, fuzz = torch.finfo(dtype), 1e-6  # a float32 quotient may fall on either side of a tie

    def scale_of(matrix):
        if static_scale is not None:
            return static_scale.double()
        return spread(dynamic_scale(matrix, group, dtype), matrix.shape)

    def code(ratio):
        return ratio.clamp(-info.max, info.max).float().to(dtype).double()

    magnitude, scale = x.value.abs(), scale_of(x.value)
    low, high = magnitude - x.error, magnitude + x.error
    least, most = scale_of(low.clamp(min=0)) * (1 - fuzz), scale_of(high) * (1 + fuzz)
    bottom = torch.where(low < 0, -code(-low / least) * most, code(low / most) * least)
    top = code(high / least) * most
    if static_scale is None:  # nothing saturates, so no element moves by more than half a step
        half_step = info.eps / 2 * (high + info.tiny * most) * (1 + fuzz)
        bottom, top = bottom.maximum(low - half_step), top.minimum(high + half_step)
    nearest = code(magnitude / scale) * scale
    return Bounded(nearest.copysign(x.value), (top - nearest).maximum(nearest - bottom))


@dataclass(frozen=True)
class Arithmetic:
    """The steps of an op whose tensors are stored in `dtype`."""

    dtype: torch.dtype
    tf32: bool = False
    rounded_partial_sums: bool = False  # PyTorch's reduced-precision reduction
    library_gelu: bool = False
    narrow_factors: bool = False  # they have 16 bits or fewer, whatever `dtype` is
    whole_numbers: bool = False  # nothing rounds while it is small enough

    def rounding(self, size):
        info = torch.finfo(self.dtype)
        # In wide types, the reference and a kernel's own registers round about as much again.
        error = (0.51 if info.bits == 16 else 1) * info.eps * size + info.eps * info.tiny
        return error * (size > 2 / info.eps) if self.whole_numbers else error

    def stored(self, x):
        return x.widened(self.rounding(x.size))

    def _summed(self, x, magnitudes, count, rounded_partial_sums):
        """`x` is a sum of `count` terms whose absolute values add up to `magnitudes`."""
        eps = torch.finfo(torch.promote_types(self.dtype, torch.float32)).eps
        relative = (count + 8) * eps + (1.01 * TF32_EPS if self.tf32 else 0)
        if self.whole_numbers:  # TF32 holds them up to 2048
            relative = relative * (magnitudes > (2048 if self.tf32 else 1 / eps)).double()
        x = x.widened(relative * magnitudes)
        if rounded_partial_sums:  # none exceeds the sum of the terms of one sign
            x = x.widened(4 * self.rounding((magnitudes + x.size) / 2))
        return x

    def product(self, a, b, *, fp8_cores=False):
        b_size = b.size
        magnitudes = a.size @ b_size
        x = Bounded(a.value @ b.value, (magnitudes - a.value.abs() @ b.value.abs()).clamp(min=0))
        if fp8_cores:
            x = x.widened(FP8_ERROR_OF_SUM * x.size + FP8_ERROR_OF_TERMS * magnitudes)
        return self._summed(x, magnitudes, b_size.shape[-2], self.rounded_partial_sums)

    def sum_to(self, x, *shape):
        count = x.value.numel() // max(torch.Size(shape).numel(), 1)
        total = x.map(lambda tensor: tensor.sum_to_size(shape))
        return self.stored(self._summed(total, x.size.sum_to_size(shape), count, True))

    def add(self, a, b):
        """A chain of these allows for its terms to be added in any order."""
        if b is None:
            return a
        return Bounded(a.value + b.value, a.error + b.error + 2 * self.rounding(a.size + b.size))

    def multiply(self, a, b):
        return self.stored(Bounded(a.value * b.value, a.error * b.size + a.value.abs() * b.error))

    def _approximation(self, x, activation):
        eps = 16 * torch.finfo(self.dtype).eps
        if self.dtype.itemsize == 2 or self.tf32 or self.narrow_factors:
            eps = FAST_TANH_EPS
        elif self.library_gelu and activation == "gelu_tanh":
            eps = EPILOGUE_GELU_EPS[self.dtype]
        return eps * (1 + x.size)

    def activate(self, x, activation):
        if activation == "none":
            return x
        if activation == "relu":
            return Bounded(x.value.relu(), x.error * (x.value + x.error > 0))
        if activation == "relu2":
            positive = self.activate(x, "relu")
            return self.multiply(positive, positive)
        error = STEEPEST * x.error + self._approximation(x, activation)
        return self.stored(Bounded(ACTIVATIONS[activation](x.value), error))

    def derive(self, grad, x, activation):
        """`grad` times the activation's slope at `x`."""
        if activation == "none":
            return grad
        if activation == "relu":
            surely, perhaps = x.value - x.error > 0, x.value + x.error > 0
            slope = (surely.double() + perhaps.double()) / 2
            return Bounded(
                grad.value * slope, grad.error * slope + grad.size * (slope - surely * 1)
            )
        if activation == "relu2":
            return self.multiply(grad, self.activate(x, "relu").scaled(2))
        slope = SLOPES[activation](torch.ones_like(x.value), x.value)
        error = STEEPEST * x.error + 5 * self._approximation(x, activation)
        return self.multiply(grad, Bounded(slope, error))


def assert_within(actual, bounded, what, *, by_norm=None):
    """Each element is inside its bound, and the relative error's norm is at most `by_norm`."""
    value, error = bounded.value, bounded.error
    assert actual.shape == value.shape, f"{what} has the shape {actual.shape}, not {value.shape}"
    actual = actual.detach().to(value.device).double()
    distance = (actual - value).abs()
    wrong = ~(distance <= error)
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what} is wrong in {int(wrong.sum())} of {wrong.numel()} elements: at {first} it is "
            f"{actual[first].item()}, not {value[first].item()} ± {error[first].item():.3g}"
        )
    if by_norm and value.numel() >= 64:
        relative = (distance.norm() / value.norm()).item()
        assert relative <= by_norm, f"{what} is off by {relative:.3g} > {by_norm:.3g} by norm"
