"""The rows of `_ops.py` agree with what the library registers."""

import inspect

import pytest
import torch

import torch_ltmatmul as lt
from torch_ltmatmul._ops import OPS, OVERLOADS


def test_each_op_on_tensors_has_one_row():
    schemas = (s for s in torch._C._jit_get_all_schemas() if s.name.startswith("torch_ltmatmul::"))
    on_tensors = [s.name for s in schemas if any("Tensor" in str(a.type) for a in s.arguments)]
    eager = "_pad", "_early_loss", "_losses_and_gradient", "_scale_in_place", "_sibling_linear"
    never_traced = {f"torch_ltmatmul::{name}" for name in eager}
    assert sorted(op.name() for op in OVERLOADS) == sorted(set(on_tensors) - never_traced)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_function_has_the_parameters_of_its_schema(op):
    assert op.function is getattr(lt, op.name)
    parameters = inspect.signature(op.function).parameters
    assert [(name, p.default) for name, p in parameters.items()] == [
        (a.name, a.default_value if a.has_default_value() else inspect.Parameter.empty)
        for a in op.overload._schema.arguments
    ]
    assert {name for layer in op.layers for name in layer[:2]} <= parameters.keys()
    assert (op.unfused is not None) == (op.sharding == "block")


def test_the_routes_that_python_names_are_the_librarys():
    assert tuple(torch.ops.torch_ltmatmul._route_names()) == lt.routes.ROUTES
