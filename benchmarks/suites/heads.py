"""Heads with a few outputs, as in classifiers, and unaligned vocabularies on a few tokens."""

from ..report import Report
from ..timer import Timer
from ..workloads import Shape, linear

SHAPES = (
    Shape(1, 2048, 1),
    Shape(1, 8192, 4),
    Shape(12, 1600, 2),
    Shape(256, 768, 3),
    Shape(1188, 5120, 1),
    Shape(4096, 1024, 7),
    Shape(8192, 4096, 4),
    Shape(15376, 3584, 1),
    Shape(1_000_000, 64, 1),
    Shape(2157, 1536, 10),
    Shape(700, 4096, 20),
    Shape(2, 768, 30522),
    Shape(2, 768, 50257),
    Shape(16, 768, 50257),
    Shape(37, 1280, 51866),
)


def run(timer: Timer, report: Report) -> None:
    forward = report.table("Narrow heads with bias, forward")
    training = report.table("Narrow heads with bias, forward + backward")
    for shape in SHAPES:
        workload = linear(shape)
        forced = {route: workload.routed(route) for route in ("padded", "unpadded")}
        workload.measure(timer, forward, extra=forced)
        workload.training().measure(timer, training, extra=forced)
    for table in report.tables:
        report.at_least(0.95, f"{table.title}: worst vs eager", table.column("vs eager"))
