"""A bad argument raises at once and shows its value."""

import math

import pytest
import torch

import torch_ltmatmul as lt

BAD_OPTIONS = [
    ("reduction", "average"),
    ("label_smoothing", 1.5),
    ("label_smoothing", -0.5),
    ("z_loss", -0.25),
    ("scale", math.inf),
    ("softcap", -3.5),
    ("softcap", 0),
]


def operands(device):
    input, weight = torch.ones(4, 8, device=device), torch.ones(6, 8, device=device)
    return input, weight, torch.zeros(4, dtype=torch.int64, device=device)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(("name", "value"), BAD_OPTIONS)
def test_options(device, mode, name, value):
    input, weight, target = operands(device)
    with mode(), pytest.raises(ValueError, match=f"{name} must .* got '?{value}"):
        lt.cross_entropy(input, target, **{name: value})
    with mode(), pytest.raises(ValueError, match=f"{name} must .* got '?{value}"):
        lt.linear_cross_entropy(input, weight, target, **{name: value})


def test_tensors(device):
    x, w, t = operands(device)
    for call, message in [
        (lambda: lt.cross_entropy(x, t[:3]), r"shape of logits .* int64 \[3\].*\[4, 8\]"),
        (lambda: lt.cross_entropy(x, x), r"int64 class indices, but got float32 \[4, 8\]"),
        (lambda: lt.cross_entropy(x.long(), t), "logits must be float16.* got int64"),
        (lambda: lt.cross_entropy(x[:, :0], t), r"must be a class.*\[4, 0\]"),
        (lambda: lt.cross_entropy(x, t.to("meta")), "one device.*meta"),
        (lambda: lt.linear_cross_entropy(x, w, t[None]), r"shape of input .*\[1, 4\]"),
        (lambda: lt.linear_cross_entropy(x, w.T, t), r"do not match.*\[8, 6\]"),
        (lambda: lt.linear_cross_entropy(x, w.half(), t), "one dtype.*float16"),
        (lambda: lt.linear_cross_entropy(x, w[:0], t), r"must be a class.*\[0, 8\]"),
        (lambda: lt.linear_cross_entropy(x, w, t, w[0]), r"bias \[N\].*\[8\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.parametrize("bad", [-1, 8, 2**40])
def test_a_bad_target_on_the_cpu(bad):
    input, weight, target = operands("cpu")
    target[2] = bad
    with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
        lt.cross_entropy(input, target)
    with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
        lt.linear_cross_entropy(input, weight, target)
