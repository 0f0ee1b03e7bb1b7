"""The losses in stock PyTorch, their operands, and the check that joins them."""

import torch
import torch.nn.functional as F

import torch_ltmatmul as lt
from tests.support.oracle import check, linear_operands

REDUCTIONS = ("mean", "sum", "none")
EVERYTHING = {"label_smoothing": 0.1, "z_loss": 0.01, "scale": 0.7, "softcap": 4.0}
OPTIONS = {"plain": {}, **{name: {name: value} for name, value in EVERYTHING.items()}}
OPTIONS["everything"] = EVERYTHING


def stock_loss(logits, target, *, reduction="mean", z_loss=0.0, scale=1.0, softcap=None, **options):
    scores = logits.to(torch.promote_types(logits.dtype, torch.float32)) * scale
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    scores, flat = scores.reshape(-1, scores.shape[-1]), target.reshape(-1)
    loss = F.cross_entropy(scores, flat, reduction=reduction, **options)
    if z_loss:
        counts = flat != options.get("ignore_index", -100)
        extra = z_loss * scores.logsumexp(-1).square() * counts
        totals = {"none": extra, "sum": extra.sum(), "mean": extra.sum() / counts.sum()}
        loss = loss + totals[reduction]
    return loss.view(target.shape) if reduction == "none" else loss


def stock_head_loss(input, weight, target, bias=None, **options):
    return stock_loss(F.linear(input, weight, bias), target, **options)


def targets(shape, classes, device, ignored=0.25):
    """Random classes, with the first and the last among them, and a share that is ignored."""
    target = torch.randint(classes, shape, device=device)
    target[torch.rand(shape, device=device) < ignored] = -100
    if target.numel() >= 2:
        target.view(-1)[0], target.view(-1)[-1] = 0, classes - 1
    return target


def head_operands(tokens, width, classes, dtype, device, ignored=0.25):
    """The input, the weight, the target and the bias."""
    input, weight, bias = linear_operands(tokens, width, classes, dtype, device)
    return input, weight, targets((tokens,), classes, device, ignored), bias


def check_loss(logits, target, fn=lt.cross_entropy, **options):
    return check(
        lambda z: fn(z, target, **options), lambda z: stock_loss(z, target, **options), logits
    )


def check_head_loss(input, weight, target, bias=None, fn=lt.linear_cross_entropy, **options):
    """The loss is float32, but only as fine as the logits, which either side may round its way."""
    return check(
        lambda x, w, b: fn(x, w, target, b, **options),
        lambda x, w, b: stock_head_loss(x, w, target, b, **options),
        *(input, weight, bias),
        eps=torch.finfo(input.dtype).eps,
    )
