"""Adapted layers and blocks: their operands, and the same computation as PEFT spells it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

import torch_ltmatmul as lt
from tests.support.oracle import ACTIVATIONS, assert_accurate, randn, to_float64
from torch_ltmatmul.functional import LoraLayer, lora_block

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
BLOCKS = ("mlp", "gated_mlp", "packed_gated_mlp")
KINDS = ("linear", *BLOCKS)
STREAMS = {"linear": (0,), "mlp": (0, 2), "gated_mlp": (0, 1, 2), "packed_gated_mlp": (0, 2)}


def masks_after(seed, case):
    """Each layer's mask in the first call after `torch.manual_seed(seed)`."""
    torch.manual_seed(seed)
    drawn = torch.randint(0, 2**62, (1,), device=case.input.device)
    masks = []
    for layer, stream in zip(case.layers, STREAMS[case.kind], strict=True):
        ones = torch.ones(*case.input.shape[:-1], layer.weight.shape[1])
        # Always the CPU's, which thus checks the kernels' too.
        mask = torch.ops.torch_ltmatmul._lora_dropout(
            ones, drawn.cpu(), stream, layer.dropout, None
        )
        masks.append(mask.to(drawn.device))
    return masks


def stock_layer(input, layer, mask=None):
    weight, bias, a, b, alpha, dropout, weight_scale, input_scale, scaling = layer
    if scaling is None:
        out = F.linear(input, weight, bias)
    else:
        scales = {"weight_scale": weight_scale, "input_scale": input_scale}
        out = lt.linear_fp8(input, weight, bias, scaling=scaling, **scales)
    if a is None:
        return out
    kept = input.to(a.dtype)
    if dropout:
        kept = kept * mask.to(a.dtype) * (1 / (1 - dropout) if dropout < 1 else 0)
    return (out + F.linear(F.linear(kept, a), b) * alpha).to(out.dtype)


class Case(NamedTuple):
    kind: str
    input: torch.Tensor
    layers: list[LoraLayer]
    activation: str = "silu"
    residual: torch.Tensor | None = None
    gate_first: bool = True

    def ours(self):
        if self.kind == "linear":
            layer = self.layers[0]
            options = dict(zip(layer._fields[4:], layer[4:], strict=True))
            return lt.lora_linear(self.input, *layer[:4], **options)
        options = {"residual": self.residual, "gate_first": self.gate_first}
        return lora_block(self.kind, self.input, self.layers, self.activation, **options)

    def stock(self, masks=(None,) * 3):
        layers = list(zip(self.layers, masks, strict=False))
        if self.kind == "linear":
            return stock_layer(self.input, *layers[0])
        gate, *up = (stock_layer(self.input, *layer) for layer in layers[:-1])
        if self.kind == "packed_gated_mlp":
            gate, *up = gate.chunk(2, -1)[:: 1 if self.gate_first else -1]
        hidden = ACTIVATIONS[self.activation](gate)
        out = stock_layer(hidden * up[0] if up else hidden, *layers[-1])
        return out if self.residual is None else out + self.residual

    def tensors(self):
        """By name."""
        named = {"input": self.input, "residual": self.residual}
        for i, layer in enumerate(self.layers):
            named |= {f"{field}{i}": getattr(layer, field) for field in layer._fields[:4]}
        return {name: tensor for name, tensor in named.items() if tensor is not None}

    def with_tensors(self, named):
        named = self.tensors() | named
        layers = [
            layer._replace(**{field: named.get(f"{field}{i}") for field in layer._fields[:4]})
            for i, layer in enumerate(self.layers)
        ]
        return self._replace(input=named["input"], residual=named.get("residual"), layers=layers)

    def with_layers(self, **fields):
        return self._replace(layers=[layer._replace(**fields) for layer in self.layers])

    def names(self, prefixes=("input", "residual", "lora")):
        return [name for name in self.tensors() if name.startswith(prefixes)]

    def training(self, names=None):
        """With new leaves for those tensors, which are also returned."""
        tensors = self.tensors()
        leaves = {name: tensors[name].detach().requires_grad_() for name in names or self.names()}
        return self.with_tensors(leaves), leaves

    def in_float64(self):
        """FP8 bases keep their weights' rounding, and lose their inputs'."""

        def real(layer):
            if layer.scaling is None:
                return layer
            stored = layer.weight, layer.weight_scale
            stored = lt.quantize(layer.weight, layer.scaling) if stored[1] is None else stored
            return LoraLayer(lt.dequantize(*stored, FP32), *layer[1:6])

        case = self._replace(layers=[real(layer) for layer in self.layers])
        tensors = case.tensors()
        return case.with_tensors(dict(zip(tensors, to_float64(*tensors.values()), strict=True)))

    def frozen(self, scaling):
        def freeze(layer):
            weight, scale = lt.quantize(layer.weight, scaling)
            return layer._replace(weight=weight, weight_scale=scale, scaling=scaling)

        return self._replace(layers=[freeze(layer) for layer in self.layers])


def make_case(
    kind,
    device,
    dtype=BF16,
    *,
    tokens=(2, 21),
    k=24,
    hidden=40,
    ranks=8,
    factors=None,
    bias=True,
    residual=False,
    alpha=0.7,
    dropout=0.0,
    **fields,
):
    """`ranks`, `alpha` and `dropout` may be tuples, one for each layer. Rank None is no adapter."""
    first = (2 * hidden if kind == "packed_gated_mlp" else hidden, k)
    sizes = [first] if kind == "linear" else [*[first] * (len(STREAMS[kind]) - 1), (k, hidden)]

    def make(*shape, dtype=dtype):
        return randn(*shape, dtype=dtype, device=device, scale=max(shape[-1], 1) ** -0.5)

    def each(value):
        return value if isinstance(value, tuple) else (value,) * len(sizes)

    layers = []
    for (n, width), rank, *numbers in zip(sizes, *map(each, (ranks, alpha, dropout)), strict=True):
        shapes = [] if rank is None else [(rank, width), (n, rank)]
        adapter = [make(*shape, dtype=factors or dtype) for shape in shapes] or [None, None]
        layers.append(LoraLayer(make(n, width), make(n) if bias else None, *adapter, *numbers))
    input = randn(*tokens, k, dtype=dtype, device=device)
    addend = torch.randn_like(input) if residual and kind != "linear" else None
    return Case(kind, input, layers, residual=addend, **fields)


def results(run, case, grad=None, *, trained=None, autocast=None, seed=1):
    """The output of `run(case)` and the gradients, by name."""
    case, leaves = case.training(trained)
    torch.manual_seed(seed)
    with torch.autocast(case.input.device.type, autocast, enabled=autocast is not None):
        out = run(case)
    grad = torch.ones_like(out) if grad is None else grad.to(out.dtype)
    gradients = torch.autograd.grad(out, list(leaves.values()), grad)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def check_case(case, *, run=Case.ours, trained=None, autocast=None, eps=None):
    """Judges the output and the gradients by `assert_accurate`, and returns them."""
    shape = (*case.input.shape[:-1], len(case.layers[-1].weight))
    grad = randn(*shape, dtype=autocast or case.input.dtype, device=case.input.device)
    masks = masks_after(1, case)
    actual = results(run, case, grad, trained=trained, autocast=autocast)
    stock = results(lambda c: c.stock(masks), case, grad, trained=trained, autocast=autocast)
    exact = results(lambda c: c.stock(masks), case.in_float64(), grad, trained=trained)
    terms = max(grad.numel() // max(shape[-1], 1), *case.layers[0].weight.shape)
    eps = eps or (autocast and torch.finfo(autocast).eps)
    for name, result in actual.items():
        assert_accurate(result, stock[name], exact[name], terms=terms, eps=eps, what=name)
    return actual
