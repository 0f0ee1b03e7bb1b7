"""What every drawn case has: sizes, a dtype, layouts and switches, and operands made from them."""

import contextlib
import math
import os
import zlib
from dataclasses import dataclass, replace

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import torch_ltmatmul as lt
from tests.support.bounds import Arithmetic
from tests.support.layouts import LAYOUTS, contiguous
from torch_ltmatmul.testing import unmeasured_gpu

PROPERTIES, CASES_PER_TEST = 10, 100
CASES = int(os.environ.get("LTMATMUL_PROPERTY_CASES", PROPERTIES * CASES_PER_TEST))
FIRST_SEED = int(os.environ.get("LTMATMUL_PROPERTY_SEED", 0))

each_seed = pytest.mark.parametrize(
    "seed", range(FIRST_SEED, FIRST_SEED + math.ceil(CASES / PROPERTIES / CASES_PER_TEST))
)

GUARD = 256  # bytes of NaN around each operand, and the alignment of its buffer

# An expanded operand repeats its first row or its first element.
EXPANSIONS = {"same_rows": lambda dim: dim - 1, "same_elements": lambda dim: dim}

ROUTES_BY_STEP = (
    ("fused_gate",),  # first, so that it leaves a plain layer's steps to the next three
    ("fused", "unfused"),
    ("dgelu", "dgelu_bgrad"),
    ("drelu", "drelu_bgrad"),
    ("bgradb", "column_sum"),
    ("padded", "unpadded", "narrow"),
)


def weighted(weights):
    return st.sampled_from([value for value, weight in weights.items() for _ in range(weight)])


def multiples(step, low, high):
    return st.sampled_from(range(low, high + 1, step))


RARELY = weighted({False: 4, True: 1})
ALIGNED = multiples(16, 16, 272) | multiples(8, 8, 136)
EDGES = st.sampled_from([1, 0, 1, 2, 3, 7, 9, 15, 17, 31, 33, 63, 65, 127, 129, 255, 257])
ANY_SIZE = multiples(1, 2, 160) | EDGES | ALIGNED
# Some splits of a sum drop the last 8 terms of a length that is 8 more than a multiple of 64.
LONG_SUM = multiples(64, 1032, 18000) | multiples(8, 1024, 18000) | multiples(1, 1024, 18000)


@st.composite
def sizes(draw, count, device, *, aligned=False):
    """The first counts tokens. Large cases would take too long without a GPU."""
    kind = draw(weighted({"aligned": 8, "any": 0 if aligned else 12, "long": 2, "large": 1}))
    if kind == "large" and device == "cuda":
        ragged = multiples(1, 513, 1600)
        width = multiples(16, 528, 1600) if aligned else multiples(64, 576, 1600) | ragged
        return draw(multiples(1, 513, 2600)), *(draw(width) for _ in range(count - 1))
    width = ANY_SIZE if kind != "aligned" and not aligned else ALIGNED
    drawn = [draw(ANY_SIZE), *(draw(width) for _ in range(count - 1))]
    if kind == "long":
        drawn = [min(size, 48) for size in drawn]
        drawn[draw(multiples(1, 0, count - 1))] = draw(multiples(8 if aligned else 1, 512, 4200))
    return tuple(drawn)


@st.composite
def sizes_with_a_long_sum(draw, count, positions):
    drawn = [draw(st.sampled_from([64, 16, 8, 24, 37])) for _ in range(count)]
    drawn[draw(st.sampled_from(positions))] = draw(LONG_SUM)
    return tuple(drawn)


@st.composite
def layouts(draw, names, *, expandable=(), choices=tuple(LAYOUTS)):
    """Pairs of an operand's name and its layout, for none, a few or all of the operands."""
    chosen = draw(st.sampled_from([st.just(False), RARELY, RARELY, st.just(True)]))
    return tuple(
        (name, draw(st.sampled_from([*choices, *(EXPANSIONS if name in expandable else ())])))
        for name in names
        if draw(chosen)
    )


@st.composite
def routes(draw, *more):
    if draw(weighted({True: 1, False: 2})):
        return ()
    drawn = [draw(st.sampled_from([None, *names])) for names in ROUTES_BY_STEP]
    return *filter(None, drawn), *(name for name in more if draw(RARELY))


def switches(dtype, *more):
    names = ["unmeasured_gpu", *more, *(["tf32"] * 2 if dtype == torch.float32 else [])]
    exact_sums = st.sampled_from([(), ("no_reduced_precision",)])
    others = st.sampled_from([()] * 4 + [(name,) for name in names])
    return st.builds(tuple.__add__, exact_sums, others)


@dataclass(frozen=True, kw_only=True)
class Case:
    """Its `repr` is the whole case: the values of the operands follow from that."""

    sizes: tuple[int, ...]
    dtype: torch.dtype
    layouts: tuple[tuple[str, str], ...] = ()
    routes: tuple[str, ...] = ()
    switches: tuple[str, ...] = ()
    whole_numbers: bool = False

    def home(self, device):
        """Where the reference runs. A GPU that other workers share is slow for small ones."""
        return device if min(self.sizes) > 512 else "cpu"

    def random(self, device, *shape, scale=1.0, density=None):
        """Normal values, or -1, 0 and 1 of which `density` are not zero."""
        if density is None:
            wide = torch.promote_types(self.dtype, torch.float32)
            return torch.randn(shape, dtype=wide, device=self.home(device)) * scale
        uniform = torch.rand(shape, device=self.home(device)) * 2 - 1
        return uniform.sign() * (uniform.abs() < density)

    def arithmetic(self, device, gemms, **changes):
        on_gpu, rounds = device == "cuda", "no_reduced_precision" not in self.switches
        if any(gemm.dtype.itemsize == 1 for gemm in gemms):  # PyTorch has no such switch for FP8
            rounds = any("splits" in (gemm.algorithm or "") for gemm in gemms)
        arithmetic = Arithmetic(
            self.dtype,
            tf32=on_gpu and "tf32" in self.switches,
            rounded_partial_sums=on_gpu and rounds,
            library_gelu=on_gpu and bool({"fused", "dgelu", "dgelu_bgrad"} & set(self.routes)),
            whole_numbers=self.whole_numbers,
        )
        return replace(arithmetic, **changes)

    @contextlib.contextmanager
    def applied(self):
        """Seeds, and sets the switches. The `clean_state` fixture restores PyTorch's."""
        seed = zlib.crc32(repr(self).encode())
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        matmul, reduced = torch.backends.cuda.matmul, "no_reduced_precision" not in self.switches
        matmul.fp32_precision = "tf32" if "tf32" in self.switches else "ieee"
        matmul.allow_fp16_reduced_precision_reduction = reduced
        matmul.allow_bf16_reduced_precision_reduction = reduced
        blocks = {"unmeasured_gpu": unmeasured_gpu, "batch_invariant": lt.batch_invariant}
        with lt.force_route(*self.routes), contextlib.ExitStack() as stack:
            for name in blocks.keys() & self.switches:
                stack.enter_context(blocks[name]())
            yield


class Arena:
    """Operands in their layouts, all in one buffer that is NaN between and around them.

    `given` holds them on the device, and `values` a copy that the op never sees.
    """

    def __init__(self, tensors, layouts, device):
        places, end, layouts = {}, GUARD, dict(layouts)
        for name, tensor in tensors.items():
            repeated = EXPANSIONS.get(layouts.get(name), lambda dim: 0)(tensor.dim())
            stored = tensor[(slice(1),) * repeated]
            model = LAYOUTS.get(layouts.get(name), contiguous)(torch.empty(stored.shape))
            start = end // tensor.itemsize + model.storage_offset()
            places[name] = stored, (start, stored.shape, model.stride())
            length = model.untyped_storage().nbytes() // model.itemsize * tensor.itemsize
            end += math.ceil(length / GUARD + 1) * GUARD

        def view(buffer, name):
            stored, place = places[name]
            return buffer.new_empty(0, dtype=stored.dtype).set_(buffer.untyped_storage(), *place)

        home = next(iter(tensors.values())).device
        self._original = torch.full((end,), 0xFF, dtype=torch.uint8, device=home)
        for name, (stored, _) in places.items():
            view(self._original, name).copy_(stored)
        self._buffer = self._original.to(device, copy=True)
        self.values, self.given = (
            {name: view(buffer, name).expand(tensor.shape) for name, tensor in tensors.items()}
            for buffer in (self._original, self._buffer)
        )

    def assert_unchanged(self):
        same = torch.equal(self._buffer.to(self._original.device), self._original)
        assert same, "an operand, or the memory around one, was written to"


@contextlib.contextmanager
def showing(gemms):
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{error}\n{gemms!r}") from None


def check_drawn(cases, check, device, seed, request):
    """Runs `check(case, device)` on drawn cases, and notes those that it judged for the summary."""
    judged, passed = [], set()
    request.node.user_properties.append((f"property cases on {device}", judged))
    shrinks = device == "cpu" and "LTMATMUL_PROPERTY_CASES" not in os.environ

    @hypothesis.seed(zlib.crc32(f"{request.node.originalname} {seed}".encode()))
    @hypothesis.settings(
        max_examples=CASES_PER_TEST * 5 // 4,  # about a fifth of them are repeats
        phases=[hypothesis.Phase.generate, *([hypothesis.Phase.shrink] if shrinks else [])],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases)
    def run(case):
        hypothesis.note(f"{check.__name__}({case!r}, {device!r})")
        if case not in passed and check(case, device):
            judged.append(zlib.crc32(repr(case).encode()))
        passed.add(case)

    run()
    if device == "cuda":
        torch.cuda.empty_cache()
    assert len(judged) >= CASES_PER_TEST // 10, "nearly every case was refused"
