"""Shapes and dtypes outside the other suites, to show whether the rules generalise."""

from itertools import product

from ..report import Report
from ..timer import Timer
from ..workloads import Shape, linear, measure_in_dtypes, mlp, swiglu

WORKLOADS = (
    ("bf16", "linear, forward", linear(Shape(5743, 1280, 5120))),
    ("bf16", "linear, forward", linear(Shape(3, 5120, 13824))),
    ("bf16", "linear, forward + backward", linear(Shape(777, 3584, 3584)).training()),
    ("bf16", "linear + silu, forward", linear(Shape(1531, 1536, 6144), "silu")),
    ("bf16", "gelu MLP, forward + backward", mlp(Shape(12611, 384, 1536), "gelu")),
    ("bf16", "SwiGLU, forward + backward", swiglu(Shape(3001, 896, 4864))),
    ("fp16", "linear, forward", linear(Shape(93, 2560, 10240))),
    ("fp16", "linear, forward + backward", linear(Shape(5743, 1600, 4800)).training()),
    ("fp16", "gelu_tanh MLP, forward + backward", mlp(Shape(4099, 1280, 5120), "gelu_tanh")),
    ("tf32", "linear + relu, forward", linear(Shape(1001, 2048, 2048), "relu")),
    ("tf32", "linear, forward + backward", linear(Shape(3333, 1024, 3072)).training()),
    ("tf32", "gelu_tanh MLP, forward + backward", mlp(Shape(2501, 512, 2048), "gelu_tanh")),
)
UNALIGNED = (
    Shape(1, 768, 50257),
    Shape(16, 1023, 4095),
    Shape(128, 768, 50257),
    Shape(256, 1023, 1023),
    Shape(333, 255, 511),
    Shape(1024, 1001, 1024),
    Shape(2048, 1020, 2044),
    Shape(4096, 512, 1002),
    Shape(32000, 768, 100),
    Shape(65536, 10, 10),
)
# Over so long a K, the heuristic splits the sum for some token counts and not for others.
LONG_WEIGHTS = ((8192, 4608), (8192, 10240), (12288, 12288), (13824, 5120), (18944, 3584))
FEW_TOKENS = (4, 18, 40, 64, 72, 176, 400)


def run(timer: Timer, report: Report) -> None:
    measure_in_dtypes(timer, report.table("Other widths, token counts and dtypes"), WORKLOADS)

    forward = report.table("Small and mid-sized unaligned linears, forward")
    training = report.table("Small and mid-sized unaligned linears, forward + backward")
    for shape in UNALIGNED:
        workload = linear(shape)
        forced = {route: workload.routed(route) for route in ("padded", "unpadded")}
        workload.measure(timer, forward, extra=forced)
        if shape.m >= 1024:
            workload.training().measure(timer, training, extra=forced)

    few = report.table("Few tokens over a long K, with bias, forward")
    for weight, tokens in product(LONG_WEIGHTS, FEW_TOKENS):
        linear(Shape(tokens, *weight)).measure(timer, few)

    for table in report.tables:
        report.at_least(0.95, f"{table.title}: worst vs eager", table.column("vs eager"))
