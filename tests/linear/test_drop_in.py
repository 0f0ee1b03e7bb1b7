"""Whatever `F.linear` accepts, `linear` accepts, also where our kernels do not apply."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

import torch_ltmatmul as lt
from tests.support.oracle import (
    ACTIVATIONS,
    assert_equal,
    check_linear,
    integers,
    linear_operands,
    name_of,
    output_and_gradients,
    randn,
    stock_linear,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype stage|beta state|torch.jit.script)")


@pytest.mark.parametrize("activation", ["none", "gelu"])
@pytest.mark.parametrize("shape", [(16,), (5, 16), (3, 5, 16)], ids=name_of)
def test_a_vector_as_weight(device, activation, shape):
    make = partial(randn, dtype=torch.float16, device=device)
    check_linear(make(*shape), make(16, scale=0.25), None, activation)


@pytest.mark.parametrize("activation", ["none", "gelu"])
@pytest.mark.parametrize("shape", [(), (1,), (1, 8), (5, 1), (5, 8)], ids=str)
def test_a_bias_that_broadcasts(device, activation, shape):
    x, w, _ = linear_operands(5, 16, 8, torch.float32, device)
    check_linear(x, w, randn(*shape, dtype=torch.float32, device=device), activation)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=name_of)
def test_integers(dtype):
    make = partial(integers, dtype=dtype, device="cpu", bound=100)
    operands = make(5, 16), make(8, 16), make(8)
    assert_equal(lt.linear(*operands), F.linear(*operands))
    assert_equal(lt.linear(*operands, "relu"), F.linear(*operands).relu())


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=name_of)
def test_complex_numbers(device, dtype):
    make = partial(torch.randn, dtype=dtype, device=device)
    operands, grad = (make(5, 16).conj(), make(8, 16), make(8)), make(5, 8)
    ours, stock = (output_and_gradients(fn, operands, grad) for fn in (lt.linear, F.linear))
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=name_of)
def test_nested_input(device, layout):
    x, w, b = linear_operands(8, 16, 24, torch.float32, device)
    nested = torch.nested.nested_tensor([x[:3], x[3:]], layout=layout)
    ours = torch.cat(lt.linear(nested, w.requires_grad_(), b, "relu").unbind())
    torch.testing.assert_close(ours, stock_linear(x, w, b, "relu"))
    assert ours.requires_grad


@pytest.mark.parametrize("sparsify", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_input(device, sparsify):
    x, w, b = linear_operands(8, 16, 24, torch.float32, device)
    x = x.relu()
    torch.testing.assert_close(lt.linear(sparsify(x), w, b, "relu"), stock_linear(x, w, b, "relu"))


def test_sparse_weight(device):
    x, w, _ = linear_operands(8, 16, 24, torch.float32, device)
    w = w.relu()
    torch.testing.assert_close(lt.linear(x, w.to_sparse_csr()), F.linear(x, w))


def test_a_subclass_that_overrides_linear_is_asked(device):
    class Halved(torch.Tensor):
        @classmethod
        def __torch_function__(cls, fn, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = fn(*args, **(kwargs or {}))
                return result / 2 if fn is F.linear else result

    x, w, b = linear_operands(8, 16, 16, torch.float32, device)
    out = lt.linear(x, w.as_subclass(Halved), b, "silu", residual=x)
    torch.testing.assert_close(out, F.silu(F.linear(x, w, b) / 2) + x)


def test_a_wrapper_subclass(device):
    x, w, b = linear_operands(8, 16, 24, torch.float32, device)
    out = lt.linear(TwoTensor(x, -x), w, b, "gelu")
    torch.testing.assert_close([out.a, out.b], [stock_linear(t, w, b, "gelu") for t in (x, -x)])


def summed(fn):
    return lambda *args: fn(*args).square().sum()


TRANSFORMS = {
    "vmap_input": lambda fn, x, w, b: func.vmap(fn, (0, None, None))(x, w, b),
    "vmap_weight": lambda fn, x, w, b: func.vmap(fn, (None, 0, None))(x, torch.stack([w, -w]), b),
    "vmap_bias": lambda fn, x, w, b: func.vmap(fn, (None, None, 0))(x, w, torch.stack([b, -b])),
    "grad": lambda fn, *args: func.grad(summed(fn), (0, 1, 2))(*args),
    "grad_per_sample": lambda fn, *args: func.vmap(func.grad(summed(fn), 1), (0, None, None))(
        *args
    ),
    "jvp": lambda fn, *args: func.jvp(fn, args, tuple(t.cos() for t in args)),
    "jacrev": lambda fn, *args: func.jacrev(fn, (0, 1, 2))(*args),
    "jacfwd": lambda fn, *args: func.jacfwd(fn, (0, 1, 2))(*args),
    "hessian": lambda fn, *args: func.hessian(summed(fn))(*args),
    "functionalize": lambda fn, *args: func.functionalize(fn)(*args),
    "vectorized_jacobian": lambda fn, *args: torch.autograd.functional.jacobian(
        fn, args, vectorize=True
    ),
}


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_function_transforms(device, activation, transform):
    operands = linear_operands(3, 4, 5, torch.float64, device)
    ours, stock = (
        TRANSFORMS[transform](partial(fn, activation=activation), *operands)
        for fn in (lt.linear, stock_linear)
    )
    torch.testing.assert_close(ours, stock)


def test_a_transform_over_a_function_that_captures_parameters(device):
    x, w, b = (t.requires_grad_() for t in linear_operands(3, 4, 5, torch.float64, device))

    def derivative(linear):
        return func.grad(lambda scale: (scale * linear(x, w, b, "gelu")).sum())(x.new_ones(()))

    torch.testing.assert_close(derivative(lt.linear), derivative(stock_linear))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dual", ["input", "weight", "bias", "residual"])
def test_forward_mode_never_loses_a_tangent(device, activation, dual):
    x, w, b = linear_operands(3, 8, 8, torch.float64, device)
    operands = {"input": x, "weight": w, "bias": b, "residual": -x}
    with forward_ad.dual_level():
        operands[dual] = forward_ad.make_dual(operands[dual], torch.randn_like(operands[dual]))
        ours, stock = (
            tuple(forward_ad.unpack_dual(fn(**operands, activation=activation)))
            for fn in (lt.linear, stock_linear)
        )
        torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("activation", ["none", "gelu"])
def test_a_tangent_on_the_incoming_gradient_is_kept(device, activation):
    operands = [t.requires_grad_() for t in linear_operands(3, 4, 5, torch.float64, device)]
    grad, tangent = torch.randn(2, 3, 5, dtype=torch.float64, device=device)

    def tangents(linear):
        out = linear(*operands, activation)
        with forward_ad.dual_level():
            grads = torch.autograd.grad(out, operands, forward_ad.make_dual(grad, tangent))
            return [forward_ad.unpack_dual(g).tangent for g in grads]

    torch.testing.assert_close(tangents(lt.linear), tangents(stock_linear))
