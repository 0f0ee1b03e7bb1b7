"""What the tests of the kinds that `convert` reaches beside layers and blocks share."""

import contextlib
from collections import Counter
from unittest import mock

import torch

from tests.support import zoo
from torch_ltmatmul import _stacked
from torch_ltmatmul.conversion import adapters
from torch_ltmatmul.conversion.kinds import loss, norm, rotation

_CALLERS = {
    "rms_norm": (norm, "rms_norm"),
    "rotary": (rotation, "rotary"),
    "cross_entropy": (loss, "loss_of_logits"),
    "linear_cross_entropy": (loss, "linear_cross_entropy"),
    "lora_linear": (adapters, "lora_linear"),
    "lora_block": (adapters, "lora_block"),
    "experts": (_stacked, "experts"),
}


@contextlib.contextmanager
def counted():
    """The calls of each function that converted modules make meanwhile."""
    counts = Counter()

    def counting(name, function):
        def call(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        return call

    with contextlib.ExitStack() as stack:
        for name, (caller, function) in _CALLERS.items():
            spy = counting(name, getattr(caller, function))
            stack.enter_context(mock.patch.object(caller, function, spy))
        yield counts


def batch_for(model):
    inputs = zoo.tokens_for(model)
    if "input_ids" not in inputs:
        return inputs
    labels = inputs["input_ids"].clone()
    labels[0, 3:7] = -100
    return inputs | {"labels": labels}


def step(model, **inputs):
    """The output of one training step, and its gradients by name."""
    model.zero_grad()
    torch.manual_seed(0)
    output = model(**batch_for(model) | inputs)
    output.loss.backward()
    return output, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_step(actual, expected, tolerance=1e-4):
    """Some gradients are zero but for rounding, so each is also allowed a share of the whole."""
    (output, grads), (stock_output, stock_grads) = actual, expected
    torch.testing.assert_close(output.loss, stock_output.loss, rtol=tolerance, atol=0)
    assert grads.keys() == stock_grads.keys()
    whole = torch.stack([each.float().norm() for each in stock_grads.values()]).norm()
    for name, grad in stock_grads.items():
        error = (grads[name].float() - grad.float()).norm()
        assert error <= tolerance * (grad.float().norm() + 0.01 * whole), name
