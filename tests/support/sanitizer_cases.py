"""`python -m tests.support.sanitizer_cases [--no-gemms]` launches each kernel in each form.

scripts/sanitize.sh runs it under compute-sanitizer. Operands are made on the CPU and end where
their allocation ends, and every result is copied back, which shows an element that nobody wrote.
"""

import itertools
import sys

import torch

import torch_ltmatmul as lt
from tests.support.experts import Gathering
from tests.support.fp8 import BF16, E4M3, E5M2, FP16, FP32
from tests.support.oracle import ACTIVATIONS, DTYPES
from torch_ltmatmul._library import ops

# The values of the enums in csrc/common/fp8_types.h.
NONE, TENSOR, ROW, BLOCKS_1X128, BLOCKS_128X128 = range(5)

# The straight and the transposed grain in each scaling.
OF_A_GRADIENT = [(TENSOR, TENSOR), (ROW, ROW), (BLOCKS_1X128, BLOCKS_1X128)]
OF_AN_INPUT = [*OF_A_GRADIENT[:2], (BLOCKS_1X128, BLOCKS_128X128), (NONE, BLOCKS_128X128)]
OF_A_COPY = [*OF_AN_INPUT, OF_A_GRADIENT[-1], (TENSOR, NONE), (NONE, TENSOR)]

# In the order of their enum, each with the number of its operands.
PRODUCERS = [
    (1, OF_A_COPY),
    (1, OF_AN_INPUT),
    (2, OF_AN_INPUT),
    (2, OF_A_GRADIENT),
    (3, OF_A_GRADIENT),
]

# Rows, columns, the gap after each row, and the offset of the first.
FORMS = (
    (128, 128, 0, 0),  # a whole tile
    (133, 136, 0, 0),  # dense and aligned, with ragged tiles
    (131, 144, 8, 8),  # aligned and strided
    (37, 131, 0, 0),  # unaligned by its width
    (5, 24, 1, 1),  # unaligned by its address
    (1, 1, 0, 0),
)
TALL = (2051, 16, 0, 0)  # its column sums take several slabs


def matrix(form, dtype, device):
    rows, columns, gap, offset = form
    buffer = torch.randn(offset + rows * (columns + gap) - gap).to(dtype).to(device)
    return buffer.as_strided((rows, columns), (columns + gap, 1), offset)


def vector(size, dtype, device):
    return torch.randn(size).to(dtype).to(device)


def pointwise(device):
    activations = itertools.cycle(name for name in ACTIVATIONS if name != "none")
    for dtype, form in itertools.product(DTYPES, (*FORMS, TALL)):
        x, activation = matrix(form, dtype, device), next(activations)
        yield ops._activate(x, activation)
        yield ops._activate(x, activation, x)
        yield from ops._gate_backward(x, x, x, activation)
        packed = matrix((form[0], 2 * form[1], *form[2:]), dtype, device)
        yield ops._activate(packed[:, : form[1]], activation, packed[:, form[1] :])
        yield ops._gate_backward(x, packed, None, activation, dtype in (BF16, FP32))[0]
        sums_dtype = torch.promote_types(dtype, FP32)
        yield ops._linear_backward(x, None, None, None, "none", True, dtype)[2]
        yield ops._linear_backward(x, None, None, x, activation, True, sums_dtype)[2]
        for rows, columns in ((form[0] + 3, form[1] + 13), (form[0], max(form[1] - 3, 1))):
            yield ops._pad(x, rows, columns) if device == "cuda" else None


def casts(device):
    activations = range(1, len(ACTIVATIONS))
    variants = itertools.cycle(itertools.product((E4M3, E5M2), activations, (True, True, False)))
    scale = torch.full((1,), 0.01).to(device)
    for dtype, form in itertools.product((BF16, FP16, FP32), FORMS):
        x = matrix(form, dtype, device)
        for producer, (count, grains) in enumerate(PRODUCERS):
            # float16 shares its code with bfloat16, but for the conversions.
            for straight, transposed in grains[: 2 if dtype == FP16 else None]:
                fp8, activation, sums = next(variants)
                sums = FP32 if sums and OF_A_GRADIENT[-1] in grains else None
                request = [x] * count, producer, activation, fp8, straight, transposed, True
                results = ops._cast_fp8(*request, None, None, sums)
                # Transposed block scales have padding that nobody reads or writes.
                padded = transposed >= BLOCKS_1X128
                yield from (t for t in results if not (padded and t.dtype == FP32 and t.dim() == 2))
        yield from ops._cast_fp8([x], 0, 0, E4M3, TENSOR, TENSOR, True, scale, None, None)
        yield from ops._cast_fp8([x], 0, 0, E4M3, ROW, ROW, False, None, None, None)
        for scaling in ("tensor", "row", "block"):
            yield lt.dequantize(*lt.quantize(x, scaling, dtype=next(variants)[0]), dtype)


def decoding(device):
    shapes = ((1, 16, 1), (8, 1040, 33), (9, 4096, 32), (33, 272, 70))
    for dtype, (m, k, n) in itertools.product((BF16, FP16), shapes):
        for gap, scale_shape in ((0, (n, 1)), (16, (1,)), (0, (-(-n // 128), -(-k // 128)))):
            input, weight = matrix((m, k, gap // 16, 0), dtype, device), (n, k, gap, 0)
            scale, bias = torch.ones(scale_shape).to(device), vector(n, dtype, device)
            yield ops._weight_only_linear(input, matrix(weight, E4M3, device), scale, bias)


def narrow(device):
    """The gradients of the last two sizes would be the library's GEMMs."""
    sizes = (1, 8, 1), (37, 264, 2), (5, 2056, 3), (2051, 16, 7), (1203, 136, 19), (9, 520, 1101)
    for dtype, (m, k, n) in itertools.product((BF16, FP16, FP32), sizes):
        x, weight = (matrix((rows, k, 8, 8), dtype, device).requires_grad_() for rows in (m, n))
        with lt.force_route("narrow"):
            out = lt.linear(x, weight, vector(n, dtype, device))
        yield out
        if n < 8:
            yield from torch.autograd.grad(out, (x, weight), out.detach())


def widening(device):
    shapes = ((1, 16, 1), (3, 16, 8), (17, 1040, 133), (33, 2064, 128), (65, 784, 70))
    shapes += ((65, 784, 72), (260, 528, 136))
    shapes += ((260, 528, 8200), (256, 272, 16384)) * (device == "cuda")  # the two widest tiles
    for dtype, (m, k, n) in itertools.product((BF16, FP16), shapes):
        input, weight = matrix((m, k, 0, 0), dtype, device), matrix((n, k, 16, 0), E4M3, device)
        for scale_shape in ((n, 1), (-(-n // 128), -(-k // 128))):
            scale, bias = torch.ones(scale_shape).to(device), vector(n, dtype, device)
            with lt.force_route("widened"):
                yield ops._weight_only_linear(input, weight, scale, bias)
                if n % 8 == 0:
                    grad = matrix((m, n, 0, 0), dtype, device)
                    yield ops._weight_only_backward(grad, weight, scale, input, 0)


def gates(device):
    """The third shape gives some blocks three tiles, and the fourth takes the wide tile."""
    shapes = ((1, 8, 8), (133, 392, 200), (2200, 8, 3080), (2048, 1024, 1536))[
        : 4 if device == "cuda" else 2
    ]
    for dtype, (m, k, n) in itertools.product((BF16, FP16), shapes):
        input, kept = (matrix((m, width, 8, 8), dtype, device) for width in (k, n))
        weight, down = (matrix((*sizes, 0, 0), dtype, device) for sizes in ((n, k), (k, n)))
        bias = vector(n, dtype, device)
        with lt.force_route("fused_gate"):
            yield from ops._gated_forward(input, weight, bias, weight, bias, "silu", True, True)
            yield from ops._gated_backward(input, down, kept, kept, "silu", 0, True)
            yield from ops._linear_forward(input, weight, bias, "gelu", None, False)
            yield ops._linear_backward(input, None, None, kept, "gelu", True, dtype, down)[2]


def norms(device):
    wide = (3, 1032, 0, 0), (2, 8200, 0, 0)  # rows of several warps, and of four chunks a thread
    for dtype, form in itertools.product(DTYPES, (*FORMS, TALL, *wide)):
        x, columns = matrix(form, dtype, device), form[1]
        for factor_dtype, interleaved in ((dtype, False), (FP32, True)):
            weight = vector(columns, factor_dtype, device)
            yield lt.rms_norm(x, weight)
            yield from ops._rms_norm_backward(x, x, weight, 1e-6, 0.0, True, True)
            table = vector(
                columns // 2 * 2 if interleaved else columns // 32 * 16, factor_dtype, device
            )
            yield lt.rotary(x, table, table, interleaved=interleaved)


def losses(device):
    longer_than_shared_memory = (2, 120_011, 0, 0)
    options = itertools.cycle(({}, {"softcap": 5.0, "label_smoothing": 0.1}, {}))
    for dtype, form in itertools.product(DTYPES, (*FORMS[2:], longer_than_shared_memory)):
        logits = matrix(form, dtype, device).requires_grad_()
        target = (torch.arange(form[0]) * 7 % form[1]).to(device)
        out = lt.cross_entropy(logits, target, ignore_index=7, reduction="none", **next(options))
        yield out
        yield from torch.autograd.grad(out.sum(), logits)
        yield from torch.autograd.grad(ops._early_loss(logits, target, target[0], 7), logits)
    factor = torch.tensor(0.5).to(device)
    for dtype, size in itertools.product((BF16, FP16), (5, 2051)):
        yield ops._scale_cast(vector(size, FP32, device), factor, dtype)
        yield ops._scale_cast(vector(size, dtype, device), factor, dtype)
        ops._scale_in_place(values := vector(size, dtype, device), factor)
        yield values


def adapters(device):
    seed = torch.tensor([5]).to(device)
    for dtype, form in itertools.product(DTYPES, FORMS):
        x = matrix(form, dtype, device)
        yield ops._lora_dropout(x, seed, 1, 0.5, x if dtype == BF16 else None)
        factors = [matrix((*form[:2], 0, form[3]), FP32, device)] * 3
        yield from ops._lora_factors(factors, dtype, True)
    # Of each kind of block: its number, how many halves its first layer has, and whether it has up.
    kinds = itertools.cycle(((1, 1, False), (2, 1, True), (3, 2, False)))
    sizes = ((1, 8), (37, 264), (133, 136), (16, 256))
    for dtype, rank, (rows, width) in itertools.product((BF16, FP16), (3, 16, 17, 32), sizes):
        kind, halves, has_up = next(kinds)
        shapes = (rows, halves * width), (rows, rank), (halves * width, rank), (rank, width)
        first, low, b, a, grad = (
            matrix((*s, 0, 0), dtype, device) for s in (*shapes, (rows, width))
        )
        up = (first, low, b) if has_up else (None,) * 3
        hidden = first, low, b, *up, a, seed, 2, 0.1 * (rank % 2), kind, 4, dtype == BF16
        yield from ops._lora_hidden(*hidden, 0.5)
        yield from ops._lora_hidden_backward(*hidden, grad, low, 0.5, 2.0, dtype == BF16, 0)


def experts(device):
    """The loop's float32 GEMMs are not of the kind that racecheck crashes in."""
    forms = [(BF16, 272, 24, "tiled"), (FP32, 13, 5, "looped")]
    return _experts(device, forms + [(dtype, 13, 5, "tiled") for dtype in DTYPES])


def hoppers_experts(device):
    """Backward never streams, so it takes our GEMM here too."""
    sizes = (BF16, 272, 24), (FP16, 16, 8)
    routes = "streamed", "grouped"
    yield from _experts(device, [(*each, route) for each in sizes for route in routes])
    for dtype, k, h in sizes:
        with lt.force_route("grouped"):
            yield from Gathering((3, 0, 70, 37), 5, 2 * h, k, dtype, device).through_numbers()


def pytorchs_experts(device):
    return _experts(device, [(BF16, 272, 24, "grouped_mm")])


def _experts(device, forms):
    """A group is empty, and some slots name no expert."""
    index = (torch.arange(70 * 3).view(70, 3) % 5 * 2 % 7).to(device)
    for dtype, k, h, route in forms:
        shapes = (70, k), (70, 3), (5, 2 * h, k), (5, k, h), (5, 2 * h), (5, k)
        leaves = [torch.randn(shape).to(dtype).to(device).requires_grad_() for shape in shapes]
        x, weights, first, down, first_bias, bias = leaves
        options = {"gate_up_bias": first_bias, "down_bias": bias, "gate": "interleaved"}
        data, scale = first.detach().to(E4M3), torch.ones(5, 2 * h, 1).to(device)
        offsets = torch.tensor([3, 3, 40, 41, 66], dtype=torch.int32).to(device)
        with lt.force_route(route):
            out = lt.experts(x, index, weights.detach(), first, down, **options)
            yield from torch.autograd.grad(out, [x, *leaves[2:]], x.detach())
            yield out
            out = lt.grouped_linear(x, data, offsets, weight_scale=scale)
            yield from torch.autograd.grad(out, x, out.detach())


def heads(device):
    """The row kernel writes in place, and uses shared memory, only behind a GEMM."""
    for dtype, classes in itertools.product((BF16, FP32), (8, 131, 120_011)):
        input = matrix((3, 8, 0, 0), dtype, device).requires_grad_()
        weight = matrix((classes, 8, 0, 0), dtype, device)
        target = torch.tensor([0, -100, classes - 1]).to(device)
        yield from torch.autograd.grad(lt.linear_cross_entropy(input, weight, target), input)


def around_gemms(device):
    """What only an op reaches: bias, residual and mask in the activation kernels, and cropping."""
    routes = (("unfused", "drelu", "padded", "column_sum"), ("fused", "unpadded"))
    for dtype, form, names in itertools.product((BF16, FP32), FORMS[2:4], routes):
        x = matrix(form, dtype, device).requires_grad_()
        weight = matrix((form[1], form[1], 0, 0), dtype, device).requires_grad_()
        bias = vector(form[1], dtype, device).requires_grad_()
        fp8 = "tensor" if dtype == BF16 else None
        with lt.force_route(*names):
            for out in (
                lt.linear(x, weight, bias, "gelu", residual=x),
                lt.mlp(x, weight, bias, weight, bias, "relu"),
                lt.gated_mlp(x, weight, weight, weight, fp8=fp8),
                lt.packed_gated_mlp(x, weight.repeat(2, 1), weight, fp8=fp8),
            ):
                yield from torch.autograd.grad(out, (x, weight), x.detach())
    batches = matrix((3 * 5, 9, 0, 1), FP16, device).unflatten(0, (3, 5))
    with lt.force_route("padded"):
        yield lt.matmul_epilogue(batches, batches.mT).out


def run(device, *, gemms=True, bulk_stores=True):
    """Returns the number of results. `gemms` are those of libraries."""
    count = 0
    chosen = [pointwise, casts, decoding, narrow, widening, norms, losses, adapters, experts]
    chosen += [gates, hoppers_experts] * bulk_stores
    chosen += [around_gemms, heads, pytorchs_experts] * gemms
    for cases in chosen:
        for result in cases(device):
            if result is not None:
                result.detach().cpu()
                count += 1
    return count


if __name__ == "__main__":
    torch.set_num_threads(1)
    # On a busy machine, autograd's thread may still be freeing tensors when Python ends, and abort.
    torch.autograd.set_multithreading_enabled(False)
    options = {name: f"--no-{name}" not in sys.argv for name in ("gemms", "bulk_stores")}
    print(run("cuda", **options), "results")
