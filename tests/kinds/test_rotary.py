"""Which functions `convert` takes for rotary embeddings, and when they run again."""

import copy
import functools
import pickle
import sys

import pytest
import torch
from torch import nn

import torch_ltmatmul as lt
from tests.support.kinds import counted
from torch_ltmatmul.conversion.kinds import running

pytestmark = pytest.mark.filterwarnings("ignore:convert changed nothing")

THIS = sys.modules[__name__]
GAIN = 1.0


def turned(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def paired(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def embed(q, k, cos, sin, axis=1):
    cos, sin = cos.unsqueeze(axis), sin.unsqueeze(axis)
    return q * cos + turned(q) * sin, k * cos + turned(k) * sin


def doubling(method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        return 2 * method(*args, **kwargs)

    return wrapper


class Attention(nn.Module):
    @doubling
    def forward(self, q, cos, sin, **options):
        q, k = embed(q, q[:, :1] if not options else q, cos, sin, **options)
        return GAIN * (q + k)


def calling(function):
    """A module whose forward passes its arguments to `function`, which is a global."""
    forward = eval("lambda self, *args: embed(*args)", {"embed": function})
    return type("Attention", (nn.Module,), {"forward": forward})()


def in_part(x, cos, sin):
    head, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat((head * cos[:, None] + turned(head) * sin[:, None], rest), dim=-1)


def half_tables(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def repeated(x, sin, cos):
    cos = cos[:, None].repeat_interleave(2, -1)
    return x * cos + paired(x) * sin[:, None].repeat_interleave(2, -1)


# With the width of their tables, for an input of 16 features.
ROTATIONS = {
    "halves": (lambda x, cos, sin: x * cos[:, None] + turned(x) * sin[:, None], 16),
    "pairs": (lambda x, cos, sin: x * cos[:, None] + paired(x) * sin[:, None], 16),
    "cast": (lambda x, cos, sin: (x * cos[:, None] + turned(x) * sin[:, None]).to(x.dtype), 16),
    "in part": (in_part, 8),
    "half tables": (half_tables, 8),
    "repeated": (repeated, 8),
}
OTHERS = {
    "backwards": lambda x, cos, sin: x * cos[:, None] - turned(x) * sin[:, None],
    "fixed width": lambda x, cos, sin: x[..., :64] * cos[:, None] + turned(x) * sin[:, None],
    "detached": lambda x, cos, sin: x * cos[:, None] + turned(x.detach()) * sin[:, None],
}


def operands(device="cpu", width=16, dtype=torch.float32, table_dtype=torch.float32):
    x = torch.randn(2, 7, 3, 16, device=device, dtype=dtype).transpose(1, 2).requires_grad_()
    return x, *torch.randn(2, 1, 7, width, device=device, dtype=table_dtype)


@pytest.mark.parametrize("table_dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ROTATIONS)
def test_a_rotation_keeps_its_values_and_dtype(name, dtype, table_dtype, device):
    function, width = ROTATIONS[name]
    args = operands(device, width, dtype, table_dtype)
    with counted() as calls:
        outputs = lt.convert(calling(function))(*args), function(*args)
    assert calls == {"rotary": 1}
    grad = torch.randn_like(outputs[1])
    for actual, expected in (outputs, [torch.autograd.grad(o, args[0], grad)[0] for o in outputs]):
        assert actual.dtype == expected.dtype
        error = (actual - expected).float().norm()
        assert error <= 4 * torch.finfo(dtype).eps * expected.float().norm()


@pytest.mark.parametrize("name", OTHERS)
def test_anything_else_is_left_alone(name):
    module = calling(OTHERS[name])
    kind = type(module)
    assert type(lt.convert(module)) is kind


def test_decorators_and_options_are_kept_and_other_instances_untouched():
    module, (x, cos, sin) = lt.convert(Attention()), operands()
    for q, options in ((x, {}), (x.transpose(1, 2), {"axis": 2})):
        with counted() as calls:
            expected = Attention()(q, cos, sin, **options)
            assert not calls
            torch.testing.assert_close(module(q, cos, sin, **options), expected)
        assert calls == {"rotary": 2}


@pytest.mark.parametrize("case", ["larger tables", "learnt tables", "float64"])
def test_operands_that_the_op_is_not_known_to_match_run_the_stock_code(case):
    x, cos, sin = operands()
    args = {
        "larger tables": (x[:1], cos.expand(2, -1, -1), sin.expand(2, -1, -1)),
        "learnt tables": (x, cos.clone().requires_grad_(), sin),
        "float64": (x.double(), cos, sin),
    }[case]
    with counted() as calls:
        assert torch.equal(lt.convert(Attention())(*args), Attention()(*args))
    assert not calls


@pytest.mark.parametrize(
    "owner, name, value, still_runs",
    [
        (THIS, "embed", lambda q, k, cos, sin: (q, k), False),
        (THIS, "turned", paired, False),
        (THIS, "GAIN", 3.0, True),
        (Attention, "forward", lambda self, q, cos, sin: q, False),
    ],
)
def test_a_later_patch_is_followed_while_it_lasts(owner, name, value, still_runs, monkeypatch):
    module, args = lt.convert(Attention()), operands()
    for is_patched in (True, False):
        with monkeypatch.context() as patches, counted() as calls:
            if is_patched:
                patches.setattr(owner, name, value)
            torch.testing.assert_close(module(*args), Attention()(*args))
            assert bool(calls) == bool(running(module)) == (still_runs or not is_patched)


def test_copies_are_converted_and_revert_undoes_it():
    module = lt.convert(Attention())
    for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert running(each) == {each: "rotary"}
    assert type(lt.revert(module)) is Attention
