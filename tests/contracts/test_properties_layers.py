"""Drawn cases of `linear`, `linear_fp8` and the blocks, forward and backward."""

import contextlib
import math
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

import torch_ltmatmul as lt
from tests.support.blocks import GATED, MLP, PACKED
from tests.support.bounds import assert_within, exactly, halves, quantize, side_by_side
from tests.support.drawn import (
    RARELY,
    Arena,
    Case,
    check_drawn,
    each_seed,
    layouts,
    routes,
    showing,
    sizes,
    sizes_with_a_long_sum,
    switches,
    weighted,
)
from tests.support.fp8 import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    INPUT_GROUPS,
    SCALINGS,
    WEIGHT_GROUPS,
    dynamic_scale,
    spread,
)
from tests.support.oracle import ACTIVATIONS

BLOCKS = {
    block.name: list(zip(block.weights, block.biases, strict=True))
    for block in (MLP, GATED, PACKED)
}
LAYERS = {"linear": [("weight", "bias")], **BLOCKS}


@dataclass(frozen=True, kw_only=True)
class LayerCase(Case):
    """`sizes` are tokens, inputs, a block's hidden units, and outputs."""

    op: str = "linear"
    activation: str = "none"
    leading: int = 0  # if not 0, the tokens are split into this many sequences
    absent: tuple[str, ...] = ()
    untrained: tuple[str, ...] = ()
    backward: bool = True
    vector_residual: bool = False
    recompute: bool = False
    gate_first: bool = True
    scaling: str | None = None
    grad_dtype: torch.dtype = E4M3
    fast_accum: bool = False
    stored_scaling: str | None = None  # the weight comes in FP8, scaled like this
    static_scale: bool = False


@st.composite
def layer_cases(draw, ops, device, *, fp8=False, whole_numbers=False):
    op = draw(st.sampled_from(ops))
    count = 3 if op == "linear" else 4
    dtype = draw(weighted({BF16: 3, FP16: 3, FP32: 2, torch.float64: 0 if fp8 else 1}))
    shape = draw(
        sizes_with_a_long_sum(count, range(count)) if whole_numbers else sizes(count, device)
    )
    weights, biases = zip(*LAYERS[op], strict=True)
    absent = [name for name in biases if draw(RARELY)] + ["residual"] * draw(st.booleans())
    names = [name for name in ("input", *weights, *biases, "residual") if name not in absent]
    backward = whole_numbers or not draw(RARELY)
    activations = ["none"] if fp8 and whole_numbers else ["none", "relu"]
    more = ["autocast"] * (dtype.itemsize == 2) + ["batch_invariant"] * (not fp8)
    case = LayerCase(
        op=op,
        sizes=shape,
        dtype=dtype,
        activation=draw(st.sampled_from(activations if whole_numbers else list(ACTIVATIONS))),
        leading=draw(st.sampled_from([0, 0, 1, *(n for n in (2, 3) if shape[0] % n == 0)])),
        absent=tuple(absent),
        untrained=tuple(name for name in names if backward and draw(RARELY)),
        backward=backward,
        vector_residual="residual" in names and draw(RARELY),
        recompute=op != "linear" and draw(st.booleans()),
        gate_first=op != PACKED.name or draw(st.booleans()),
        layouts=draw(
            layouts([*names, "grad"], expandable=() if whole_numbers else ("input", "grad"))
        ),
        routes=draw(routes(*["dequantized", "weight_only", "widened"] * fp8)),
        switches=draw(switches(dtype, *more)),
        whole_numbers=whole_numbers,
    )
    if not fp8:
        return case
    if op != "linear":
        return replace(case, scaling=draw(st.sampled_from(SCALINGS)))
    scaling = draw(st.sampled_from(list(WEIGHT_GROUPS)))
    stored = draw(st.sampled_from([None, None, None, None, *SCALINGS])) if all(shape) else None
    static = scaling != "weight_only" and not whole_numbers and draw(RARELY)
    scales = ["weight_scale"] * bool(stored) + ["input_scale"] * static
    return replace(
        case,
        scaling=scaling,
        grad_dtype=draw(st.sampled_from([E4M3, E5M2])),
        fast_accum=not whole_numbers and draw(RARELY),
        stored_scaling=stored,
        static_scale=static,
        layouts=case.layouts + draw(layouts(scales)),
    )


def operands_of(case, device):
    """The op's tensors and `grad`, scaled so that no result nears the end of float16's range."""
    m, k, *hidden, n = case.sizes
    tokens = (case.leading, m // case.leading) if case.leading else (m,)

    def make(*shape, scale=1.0):
        density = None
        if case.whole_numbers:  # so many terms of a long sum are not zero
            terms, length = 24 if hidden else 160, max(case.sizes)
            density = math.sqrt(terms / length) if math.prod(shape) % length == 0 else 0.25
            density = min(density, terms / length) if shape == (m, n) and hidden else density
        return case.random(device, *shape, scale=scale, density=density).to(case.dtype)

    tensors = {"input": make(m, k).view(*tokens, k)}
    stacked = 2 if case.op == PACKED.name else 1
    shapes = [(stacked * sum(hidden), k)] * (len(LAYERS[case.op]) - 1) + [(n, *(hidden or [k]))]
    wide = FP32 if "autocast" in case.switches else case.dtype
    for (weight, bias), shape in zip(LAYERS[case.op], shapes, strict=True):
        tensors[weight] = make(*shape, scale=max(shape[1], 1) ** -0.5).to(wide)
        tensors[bias] = make(shape[0]).to(wide)
    tensors["residual"] = make(n) if case.vector_residual else make(m, n).view(*tokens, n)
    tensors["grad"] = make(m, n, scale=max(m, n, 1) ** -0.5).view(*tokens, n)
    if case.stored_scaling:
        weight = tensors["weight"].float()
        scale = dynamic_scale(weight, WEIGHT_GROUPS[case.stored_scaling], E4M3)
        tensors["weight"] = (weight / spread(scale, weight.shape)).clamp(-448, 448).to(E4M3)
        tensors["weight_scale"] = scale
    if case.static_scale:  # the largest inputs saturate
        tensors["input_scale"] = torch.full((1,), 2.5 / 448, device=case.home(device))
    return {name: tensor for name, tensor in tensors.items() if name not in case.absent}


class Reference:
    """An op's output and gradients by name, with their bounds."""

    def __init__(self, case, tensors, device, gemms):
        self.case, self.on_gpu = case, device == "cuda"
        self.steps = case.arithmetic(
            device, gemms, narrow_factors=self.on_gpu and bool(case.scaling)
        )
        taken = {gemm.route.split("+")[0] for gemm in gemms}
        self.dequantized = "dequantized" in taken
        uncast = any(
            g.op == "forward" and g.route.startswith(("weight_only", "widened")) for g in gemms
        )
        self.weight_only = case.scaling == "weight_only" or uncast
        self.static_scale = tensors.get("input_scale")
        self.values = {name: exactly(tensor) for name, tensor in tensors.items()}
        if case.stored_scaling:
            scale = spread(tensors["weight_scale"].double(), tensors["weight"].shape)
            self.values["weight"] = self.values["weight"].scaled(scale)

    def product(self, a, b, *, fp8):
        if fp8 and self.dequantized:
            a, b = self.steps.stored(a), self.steps.stored(b)
        return self.steps.stored(self.steps.product(a, b.t, fp8_cores=fp8 and self.on_gpu))

    def cast(self, x, groups, dtype=E4M3, static_scale=None):
        return quantize(x, groups[self.case.scaling], dtype, static_scale)

    @property
    def quantizes(self):
        """Every scaling keeps -1, 0 and 1 as they are."""
        return self.case.scaling and not self.case.whole_numbers

    def fp8_weight(self, name):
        weight = self.values[name]
        return weight if self.case.stored_scaling else self.cast(weight, WEIGHT_GROUPS)

    def forward(self, input, weight, bias):
        if not self.quantizes:
            product = self.product(input, self.values[weight], fp8=False)
        elif self.weight_only:
            product = self.product(input, self.steps.stored(self.fp8_weight(weight)), fp8=False)
        else:
            cast = self.cast(input, INPUT_GROUPS, static_scale=self.static_scale)
            product = self.product(cast, self.fp8_weight(weight), fp8=True)
        return self.steps.add(product, self.values.get(bias))

    def backward(self, grad, input, weight, bias, results):
        """Adds the layer's own gradients to `results`, and returns its input's."""
        results[bias] = self.steps.sum_to(grad, grad.value.shape[1])
        grad_t, input_t, weight_t = grad.t, input.t, self.values[weight].t
        fp8 = self.quantizes and not (self.case.stored_scaling or self.weight_only)
        if fp8:
            grad, grad_t = (
                self.cast(x, INPUT_GROUPS, self.case.grad_dtype) for x in (grad, grad_t)
            )
            input_t = self.cast(input_t, WEIGHT_GROUPS, static_scale=self.static_scale)
            weight_t = self.cast(weight_t, WEIGHT_GROUPS)
        elif self.quantizes:
            weight_t = self.steps.stored(self.fp8_weight(weight)).t
        results[weight] = self.product(grad_t, input_t, fp8=fp8)
        return self.product(grad, weight_t, fp8=fp8)

    def results(self):
        case, steps, values = self.case, self.steps, self.values
        (m, k, *_, n), activation = case.sizes, case.activation
        first, *others = LAYERS[case.op]
        input = values["input"].map(lambda t: t.reshape(m, k))
        pre = self.forward(input, *first)
        order = slice(None, None, 1 if case.gate_first else -1)
        if case.op == PACKED.name:
            pre, up = halves(pre)[order]
        out = hidden = activated = steps.activate(pre, activation)
        if case.op == GATED.name:
            up = self.forward(input, *others[0])
        if case.op in (GATED.name, PACKED.name):
            hidden = steps.multiply(activated, up)
        if others:
            out = self.forward(hidden, *others[-1])
        grad = values["grad"]
        out = out.map(lambda t: t.reshape(grad.value.shape))
        results = {"out": steps.add(out, values.get("residual"))}
        if not case.backward:
            return results

        results["residual"] = steps.sum_to(grad, n) if case.vector_residual else grad
        grad, through_up = grad.map(lambda t: t.reshape(m, n)), None
        if others:
            grad = self.backward(grad, hidden, *others[-1], results)
        if case.op in (GATED.name, PACKED.name):
            grad, grad_up = steps.multiply(grad, up), steps.multiply(grad, activated)
        grad = steps.derive(grad, pre, activation)
        if case.op == GATED.name:
            through_up = self.backward(grad_up, input, *others[0], results)
        if case.op == PACKED.name:
            grad = side_by_side(*[grad, grad_up][order])
        grad = self.backward(grad, input, *first, results)
        shape = values["input"].value.shape
        return results | {"input": steps.add(grad, through_up).map(lambda t: t.reshape(shape))}


def op_of(case):
    if case.op != "linear":
        biases = {bias: None for _, bias in LAYERS[case.op]}
        options = {"recompute": case.recompute, "fp8": case.scaling}
        if case.op == PACKED.name:
            options["gate_first"] = case.gate_first
        return partial(getattr(lt, case.op), **biases, **options)
    if not case.scaling:
        return lt.linear
    options = {"grad_dtype": case.grad_dtype, "fast_accum": case.fast_accum}
    return partial(lt.linear_fp8, scaling=case.scaling, **options)


def norm_limit(case):
    """Errors that the bounds add up do cancel, given enough distinct terms and no kink."""
    repeats = any(layout.startswith("same") for _, layout in case.layouts)
    if min(case.sizes) < 16 or repeats or case.activation == "relu" or case.whole_numbers:
        return None
    if case.scaling:
        return torch.finfo(case.grad_dtype).eps
    return 8 * torch.finfo(case.dtype).eps if case.dtype.itemsize == 2 else None


def check_layer(case, device, op=None):
    def step():
        with torch.autocast(device, case.dtype) if autocast else contextlib.nullcontext():
            out = (op or op_of(case))(**operands, activation=case.activation)
        gradients = torch.autograd.grad(out, list(trained.values()), grad) if trained else []
        actual.update(zip(trained, gradients, strict=True), out=out)

    with case.applied():
        arena = Arena(operands_of(case, device), case.layouts, device)
        operands, actual, autocast = dict(arena.given), {}, "autocast" in case.switches
        grad = operands.pop("grad")
        trained = {
            name: tensor.requires_grad_()
            for name, tensor in operands.items()
            if case.backward and name not in case.untrained
            if tensor.dtype != E4M3 and not name.endswith("_scale")
        }
        gemms = lt.explain(step)
    with showing(gemms):
        arena.assert_unchanged()
        assert (actual["out"].dtype, actual["out"].is_contiguous()) == (case.dtype, True)
        expected = Reference(case, arena.values, device, gemms).results()
        for name, result in actual.items():
            bounded = expected[name]
            if case.whole_numbers and case.scaling:  # 1 / 448 is no float32 number
                bounded = bounded.widened(2.0**-7)
            assert_within(result, bounded, name, by_norm=norm_limit(case))
    return True


@each_seed
def test_linear(device, seed, request):
    check_drawn(layer_cases(["linear"], device), check_layer, device, seed, request)


@each_seed
def test_blocks(device, seed, request):
    check_drawn(layer_cases(list(BLOCKS), device), check_layer, device, seed, request)


@each_seed
def test_linear_fp8(device, seed, request):
    check_drawn(layer_cases(["linear"], device, fp8=True), check_layer, device, seed, request)


@each_seed
def test_fp8_blocks(device, seed, request):
    cases = layer_cases(list(BLOCKS), device, fp8=True)
    check_drawn(cases, check_layer, device, seed, request)


@pytest.mark.gpu
@each_seed
def test_our_hopper_gemms(seed, request):
    """Few of the cases above are both forced onto them and readable by them."""

    def steered(case):
        m, *widths = case.sizes
        return replace(
            case,
            sizes=(m, *(width + -width % 16 for width in widths)),
            routes=(*case.routes, "fused_gate", "widened"),
        )

    blocks = layer_cases(list(BLOCKS), "cuda")
    frozen = layer_cases(["linear"], "cuda", fp8=True).filter(
        lambda case: case.stored_scaling or case.scaling == "weight_only"
    )
    cases = (blocks | frozen).filter(lambda case: case.dtype.itemsize == 2).map(steered)
    check_drawn(cases, check_layer, "cuda", seed, request)


@each_seed
def test_long_sums_of_whole_numbers(device, seed, request):
    plain = layer_cases(["linear", *LAYERS], device, whole_numbers=True)
    fp8 = layer_cases(["linear"], device, fp8=True, whole_numbers=True)
    cases = weighted({plain: 3, fp8: 1}).flatmap(lambda cases: cases)
    check_drawn(cases, check_layer, device, seed, request)


def without_the_last_input(input, **operands):
    return lt.linear(torch.cat([input[:, :-1], 0 * input[:, -1:]], 1), **operands)


def with_the_other_gelu(activation, **operands):
    return lt.linear(**operands, activation="gelu_tanh")


@pytest.mark.parametrize(
    ("faulty", "case"),
    [
        (without_the_last_input, LayerCase(sizes=(33, 257, 17), dtype=BF16)),
        (without_the_last_input, LayerCase(sizes=(64, 11528, 64), dtype=BF16, whole_numbers=True)),
        (with_the_other_gelu, LayerCase(sizes=(33, 65, 17), dtype=FP32, activation="gelu")),
    ],
    ids=["dropped_term", "dropped_term_of_many", "other_gelu"],
)
def test_the_bounds_are_tight_enough_to_show_a_fault(device, faulty, case):
    assert check_layer(case, device)
    with pytest.raises(AssertionError, match="is wrong in"):
        check_layer(case, device, faulty)
