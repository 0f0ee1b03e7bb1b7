"""Which modules `convert` takes for RMS norms, and when they run their own code again."""

import copy
import itertools
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import torch_ltmatmul as lt
from tests.support.kinds import counted
from torch_ltmatmul.conversion.kinds import running

pytestmark = pytest.mark.filterwarnings("ignore:convert changed nothing", "ignore:Mismatch dtype")

WIDTH = 32
DTYPES = torch.float32, torch.bfloat16, torch.float16
SEEN = []


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))
        self.eps = 1e-2

    def normed(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.weight * self.normed(x.float()).to(x.dtype)


def spelled(forward):
    return type("Norm", (Llama,), {"forward": forward})


def t5(self, x):
    x = x * torch.rsqrt(x.to(torch.float32).pow(2).mean(-1, keepdim=True) + self.eps)
    if self.weight.dtype in (torch.float16, torch.bfloat16):
        x = x.to(self.weight.dtype)
    return self.weight * x


def counting(self, x):
    self.eps += 0.0
    return self.normed(x) * self.weight


def logging(self, x):
    SEEN.append(x)
    return self.normed(x) * self.weight


def in_place(self, x):
    x *= torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
    return x * self.weight


NORMS = {
    "llama": Llama,
    "gemma": spelled(lambda s, x: (s.normed(x.float()) * (1.0 + s.weight.float())).type_as(x)),
    "olmo": spelled(lambda s, x: (s.weight * s.normed(x.float())).to(x.dtype)),
    "t5": spelled(t5),
    "divided": spelled(lambda s, x: x / (s.eps + (x * x).sum(-1, True) / WIDTH).sqrt() * s.weight),
    "torch": lambda: nn.RMSNorm(WIDTH),
    "no weight": lambda: nn.RMSNorm(WIDTH, 1e-2, elementwise_affine=False),
}
OTHERS = {
    "centred": lambda s, x: s.normed(x - x.mean(-1, keepdim=True)) * s.weight,
    "grouped": lambda s, x: s.normed(x.view(*x.shape[:-1], 2, -1)).flatten(-2) * s.weight,
    "gated": lambda s, x, gate=None: s.normed(x if gate is None else x * F.silu(gate)) * s.weight,
    "eps outside": lambda s, x: x / (x.pow(2).mean(-1, True).sqrt() + 1e-9) * s.weight,
    "third dimension": lambda s, x: x * (x.pow(2).mean(2, True) + s.eps).rsqrt() * s.weight,
    "scaled": lambda s, x: s.normed(x) * s.weight * 1.0001,
    "clamped": lambda s, x: s.normed(x.clamp(-1e9, 1e9)) * s.weight,
    "detached": lambda s, x: s.normed(x) * s.weight.detach(),
    "by size": lambda s, x: s.normed(x) * s.weight if x.shape[0] < 999 else x,
    "by device": lambda s, x: x if x.is_cuda else s.normed(x) * s.weight,
    "sets state": counting,
    "changes a global": logging,
    "in place": in_place,
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_keeps_its_values_and_dtypes(name, autocast, device):
    stock = NORMS[name]().to(device)
    norm = lt.convert(copy.deepcopy(stock))
    assert running(norm) == {norm: "norm"} and isinstance(norm, type(stock))
    for dtype, weight_dtype in itertools.product(DTYPES, DTYPES):
        x = (0.1 * torch.randn(3, 5, WIDTH, device=device)).to(dtype).requires_grad_()
        modules = [copy.deepcopy(each).to(weight_dtype) for each in (norm, stock)]
        with torch.autocast(device, torch.bfloat16, enabled=autocast), counted() as calls:
            outputs = [module(x) for module in modules]
        assert calls["rms_norm"] == 1 or autocast or dtype != weight_dtype
        unit = max(torch.finfo(each).eps for each in (dtype, weight_dtype))
        grad = torch.randn_like(outputs[1])
        results = [
            (out, *torch.autograd.grad(out, [x, *module.parameters()], grad))
            for out, module in zip(outputs, modules, strict=True)
        ]
        for actual, expected in zip(*results, strict=True):
            assert actual.dtype == expected.dtype
            assert (actual - expected).float().norm() <= 8 * unit * expected.float().norm()


@pytest.mark.parametrize("name", OTHERS)
def test_anything_else_is_left_alone(name):
    kind = spelled(OTHERS[name])
    assert type(lt.convert(kind())) is kind and not SEEN


def test_recognition_leaves_no_trace():
    norm, hooked = Llama(), []
    norm.register_forward_hook(lambda *args: hooked.append(args))
    state = torch.get_rng_state()
    assert running(lt.convert(norm)) and not hooked
    assert torch.equal(torch.get_rng_state(), state)
    norm(torch.ones(WIDTH))
    assert len(hooked) == 1


CHANGES = {
    "eps": lambda norm, patch: setattr(norm, "eps", 3.0),
    "helper": lambda norm, patch: setattr(norm, "normed", torch.sin),
    "forward": lambda norm, patch: setattr(norm, "forward", torch.sin),
    "class helper": lambda norm, patch: patch(Llama, "normed", lambda self, x: x.sin()),
    "class forward": lambda norm, patch: patch(Llama, "forward", lambda self, x: x.sin()),
    "parametrized": lambda norm, _: parametrize.register_parametrization(norm, "weight", nn.Tanh()),
    "float64": lambda norm, patch: norm.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_not_skipped(change, monkeypatch):
    stock, x = Llama(), torch.randn(4, WIDTH)
    norm = lt.convert(copy.deepcopy(stock))
    for each in (stock, norm):
        CHANGES[change](each, monkeypatch.setattr)
    assert torch.equal(norm(x), stock(x)) and not running(norm)


def biased(self, x):
    return self.normed(x) * self.weight if self.bias is None else self.bias + x


@pytest.mark.parametrize("register", [nn.Module.__setattr__, nn.Module.register_buffer])
def test_a_tensor_that_takes_the_place_of_none_is_not_skipped(register):
    norm, x = spelled(biased)(), torch.randn(4, WIDTH)
    norm.bias = None
    assert running(lt.convert(norm))
    del norm.bias
    register(norm, "bias", nn.Parameter(torch.ones(WIDTH)))
    assert torch.equal(norm(x), x + 1) and not running(norm)


class Overwriting(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(Llama(), nn.Tanh())

    def forward(self, x):
        x = x * 2
        x += self.branch(x)
        return x.float().square().sum()


@pytest.mark.parametrize("run", [nn.Module.__call__, partial(checkpoint, use_reentrant=False)])
def test_a_block_may_add_to_the_input_of_its_norm_in_place(run):
    stock, x = Overwriting().bfloat16(), torch.randn(64, WIDTH).bfloat16().requires_grad_()
    block = lt.convert(copy.deepcopy(stock))
    assert running(block)
    grads = [torch.autograd.grad(run(each, x), [x, *each.parameters()]) for each in (block, stock)]
    for actual, expected in zip(*grads, strict=True):
        assert (actual - expected).float().norm() < 0.03 * expected.float().norm()


def test_an_input_that_only_broadcasts_runs_the_stock_code():
    stock, x = Llama(), torch.randn(4, 1)
    assert torch.equal(lt.convert(copy.deepcopy(stock))(x), stock(x))


def test_copies_are_converted_and_revert_undoes_it():
    with torch.device("meta"):
        norm = lt.convert(Llama())
    norm.to_empty(device="cpu")
    for each in (copy.deepcopy(norm), pickle.loads(pickle.dumps(norm))):
        with counted() as calls:
            each(torch.ones(WIDTH))
        assert calls == {"rms_norm": 1}
    assert type(lt.revert(norm)) is Llama and vars(norm).keys() == vars(Llama()).keys()
