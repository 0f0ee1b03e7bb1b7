"""Drawn cases of `matmul_epilogue` and `Plan`, on 16-bit, wide and FP8 operands."""

import math
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

import torch_ltmatmul as lt
from tests.matmul.test_matmul_epilogue import EPILOGUES, FORWARD, pack_mask, unpack_mask
from tests.support.bounds import Bounded, assert_within, exactly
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
from tests.support.fp8 import BF16, E4M3, E5M2, FP16, FP32, spread
from tests.support.fp8_matmul import GRAINS, USUAL, random_scale

BATCHES = [((), ())] * 6 + [((3,), (3,)), ((2,), ()), ((), (2,)), ((2, 1), (1, 3))]
ACTIVATION_OF = {"relu": "relu", "gelu": "gelu_tanh", "dgelu": "gelu_tanh"}
PLAN_LAYOUTS = ("column_major", "rows_longer_by_64", "rows_longer_by_1", "offset_2", "offset_8")


@dataclass(frozen=True, kw_only=True)
class MatmulCase(Case):
    """`dtype` is that of the output and of the epilogue's operands."""

    factors: tuple[torch.dtype, torch.dtype]
    epilogue: str = "none"
    batches: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())
    alpha: float = 1
    beta: float | None = None  # without it there is no c
    grains: tuple[str, str] | None = None
    fast_accum: bool = False
    backward: bool = False
    candidate: int | None = None  # with it, the call is that candidate of a `Plan`


@st.composite
def matmul_cases(draw, device, *, plan=False, fp8=False, whole_numbers=False):
    factor = dtype = draw(weighted({BF16: 3, FP16: 3, FP32: 2, torch.float64: 0 if fp8 else 1}))
    if dtype.itemsize == 2 and not fp8 and draw(weighted({False: 7, True: 1})):
        dtype = FP32
    epilogues = [name for name in EPILOGUES if not (whole_numbers and "gelu" in name)]
    epilogue = draw(st.sampled_from(epilogues) | st.sampled_from(["none", "bias"]))
    if whole_numbers:
        shape, batches = draw(sizes_with_a_long_sum(3, [1, 1, 0])), ((), ())
    else:
        shape = draw(sizes(3, device, aligned=plan and (fp8 or draw(st.booleans()))))
        batches = draw(st.sampled_from(BATCHES[: 1 if min(shape) > 512 else -1 if plan else None]))
    beta = draw(st.sampled_from([None, None, None, 1, -2, 0 if whole_numbers else 0.375]))
    names = ["a", "b", *["bias"] * epilogue.endswith("bias"), *["c"] * (beta is not None)]
    names += ["aux"] * epilogue.startswith("d") + ["a_scale", "b_scale"] * fp8
    case = MatmulCase(
        sizes=shape,
        dtype=dtype,
        factors=(factor, factor),
        epilogue=epilogue,
        batches=batches,
        alpha=1 if whole_numbers else draw(st.sampled_from([1, 1, 1, 1, -0.75, 2, 0])),
        beta=beta,
        switches=draw(switches(dtype if fp8 else factor)),
        whole_numbers=whole_numbers,
    )
    if fp8:
        any_pair = st.tuples(*[st.sampled_from(list(GRAINS))] * 2)
        case = replace(
            case,
            factors=draw(weighted({(E4M3, E4M3): 4, (E4M3, E5M2): 1, (E5M2, E4M3): 1})),
            grains=draw(st.sampled_from(USUAL) if plan else st.sampled_from(USUAL) | any_pair),
            fast_accum=draw(RARELY),
        )
    if not plan:
        return replace(
            case,
            backward=epilogue in FORWARD and not fp8 and draw(st.booleans()),
            layouts=draw(layouts([*names, "grad"])),
            routes=draw(routes(*["dequantized"] * fp8)),
        )
    if fp8:  # the only layouts that the library has
        arranged = (("b", "column_major"),)
        case = replace(case, sizes=(math.ceil(shape[0] / 4) * 4, shape[1] * 2, shape[2]))
    else:
        arranged = tuple((name, "column_major") for name in "ab" if draw(st.booleans()))
        arranged += draw(layouts(names, choices=PLAN_LAYOUTS)) if draw(st.booleans()) else ()
    if "bgrad" in epilogue:  # a plan refuses to write sums with an alpha of zero
        case = replace(case, alpha=case.alpha or 1)
    return replace(case, layouts=arranged, candidate=draw(st.sampled_from(range(8))))


def operands_of(case, device):
    m, k, n = case.sizes
    out_shape = (*torch.broadcast_shapes(*case.batches), m, n)
    density = math.sqrt(160 / max(case.sizes)) if case.whole_numbers else None

    def make(*shape, scale=1.0, dtype=case.dtype):
        return case.random(device, *shape, scale=scale, density=density).to(dtype)

    size = 16 if case.grains else 1  # an FP8 operand's scales are about 1/16
    tensors = {
        "a": make(*case.batches[0], m, k, scale=size, dtype=case.factors[0]),
        "b": make(*case.batches[1], k, n, scale=size * max(k, 1) ** -0.5, dtype=case.factors[1]),
        "grad": make(*out_shape),
    }
    if case.epilogue.endswith("bias"):
        tensors["bias"] = make(n)
    if case.epilogue.startswith("drelu"):
        tensors["aux"] = pack_mask(case.random(device, *out_shape) > 0)
    if case.epilogue.startswith("dgelu"):
        tensors["aux"] = make(*out_shape)
    if case.beta is not None:
        tensors["c"] = make(*out_shape)
    if case.grains:
        home = case.home(device)
        tensors["a_scale"] = random_scale(case.grains[0], m, k, case.batches[0], home)
        tensors["b_scale"] = random_scale(case.grains[1], n, k, case.batches[1], home).mT
    return tensors


def reference(case, tensors, device, gemms):
    """The outputs and gradients by name, and the pre-activation, with their bounds."""
    narrow = case.factors[0].itemsize <= 2
    steps = case.arithmetic(device, gemms, library_gelu=device == "cuda", narrow_factors=narrow)
    # With a float32 output, sums and the backward may still round to the factors' 16 bits.
    coarse = steps
    if narrow and case.dtype == FP32:
        coarse = replace(steps, dtype=BF16 if case.grains else case.factors[0])
    values = {name: exactly(tensor) for name, tensor in tensors.items()}
    for name in "ab" if case.grains else "":
        scale = spread(tensors[f"{name}_scale"].double(), tensors[name].shape)
        values[name] = values[name].scaled(scale)
        if any(gemm.route.startswith("dequantized") for gemm in gemms):
            values[name] = steps.stored(values[name])

    a, b = values["a"], values["b"]
    product = steps.product(a, b, fp8_cores=bool(case.grains) and device == "cuda")
    pre = steps.stored(product.scaled(case.alpha))
    if case.beta is not None:
        pre = steps.add(pre, steps.stored(values["c"].scaled(case.beta)))
    pre = steps.add(pre, values.get("bias"))
    function, (*batch, m, n) = case.epilogue.split("_")[0], pre.value.shape
    activation = ACTIVATION_OF.get(function, "none")
    if function == "drelu":
        out = pre.scaled(unpack_mask(tensors["aux"], n).double())
    elif function == "dgelu":
        out = steps.derive(pre, values["aux"], activation)
    else:
        out = steps.activate(pre, activation)
    results = {"out": out, "pre": pre}
    if "bgrad" in case.epilogue:
        summed = {"bgrada": a.t, "bgradb": b}.get(case.epilogue, out)
        summed = summed.map(lambda t: t.expand(*batch, *t.shape[-2:]))
        sums = coarse.sum_to(summed, *batch, 1, m if function == "bgrada" else n)
        results["bias_grad"] = sums.map(lambda t: t.squeeze(-2))
    if case.backward:
        grad = steps.derive(values["grad"], pre, activation)
        grad = grad if coarse is steps else coarse.stored(grad)
        full = {
            "a": coarse.product(grad, b.t).scaled(case.alpha),
            "b": coarse.product(a.t, grad).scaled(case.alpha),
            "bias": grad,
            "c": grad.scaled(case.beta or 0),
        }
        for name in full.keys() & tensors.keys():
            results[name], shape = coarse.stored(full[name]), tensors[name].shape
            if results[name].value.shape != shape:
                results[name] = coarse.sum_to(results[name], *shape)
    return results


def options_of(case):
    options = {"alpha": case.alpha, "out_dtype": case.dtype, "fast_accum": case.fast_accum}
    return options | {"epilogue": case.epilogue, "beta": 1 if case.beta is None else case.beta}


def plan_for(case, operands):
    """The plan and its operands, or `None` where cuBLASLt cannot do this in one call."""
    if case.grains:
        operands = operands | {
            "a_scale": lt.pack_scales(operands["a_scale"], case.grains[0]),
            "b_scale": lt.pack_scales(operands["b_scale"].mT, case.grains[1]),
        }
    try:
        plan = lt.Plan(**operands, **options_of(case))
    except lt.UnsupportedError:
        return None
    plan.select(case.candidate % len(plan.candidates(8)))
    return partial(plan, **operands)


def check_matmul(case, device):
    """Whether there was a result to judge."""

    def step():
        result = call()
        actual.update({name: t for name, t in result._asdict().items() if t is not None})
        if case.backward:
            leaves = list(operands.values())
            actual.update(zip(operands, torch.autograd.grad(result.out, leaves, grad), strict=True))

    with case.applied():
        arena = Arena(operands_of(case, device), case.layouts, device)
        operands, actual = dict(arena.given), {}
        grad = operands.pop("grad")
        for tensor in operands.values() if case.backward else ():
            tensor.requires_grad_()
        if case.candidate is None:
            call = partial(lt.matmul_epilogue, **operands, **options_of(case))
        elif not (call := plan_for(case, operands)):
            return False
        gemms = lt.explain(step)

    with showing(gemms):
        arena.assert_unchanged()
        expected = reference(case, arena.values, device, gemms)
        assert (actual["out"].dtype, actual["out"].is_contiguous()) == (case.dtype, True)
        assert ("aux" in actual) == ("aux" in case.epilogue)
        assert ("bias_grad" in actual) == ("bgrad" in case.epilogue)
        pre = expected["aux"] = expected["pre"]
        if case.epilogue.startswith("relu_aux"):  # a bit is set from zero upwards
            actual["aux"] = unpack_mask(actual["aux"].to(pre.value.device), case.sizes[2])
            surely, perhaps = (pre.value + sign * pre.error >= 0 for sign in (-1, 1))
            expected["aux"] = Bounded(surely.double(), (surely != perhaps).double())
        for name, result in actual.items():
            assert_within(result, expected[name], name)
    return True


@each_seed
def test_matmul_epilogue(device, seed, request):
    check_drawn(matmul_cases(device), check_matmul, device, seed, request)


@each_seed
def test_matmul_epilogue_in_fp8(device, seed, request):
    check_drawn(matmul_cases(device, fp8=True), check_matmul, device, seed, request)


@each_seed
def test_long_sums_in_matmul_epilogue(device, seed, request):
    check_drawn(matmul_cases(device, whole_numbers=True), check_matmul, device, seed, request)


@pytest.mark.gpu
@each_seed
def test_plan(seed, request):
    cases = RARELY.flatmap(lambda fp8: matmul_cases("cuda", plan=True, fp8=fp8))
    check_drawn(cases, check_matmul, "cuda", seed, request)


@pytest.mark.gpu
@each_seed
def test_long_sums_in_a_plans_candidates(seed, request):
    cases = matmul_cases("cuda", plan=True, whole_numbers=True)
    check_drawn(cases, check_matmul, "cuda", seed, request)
