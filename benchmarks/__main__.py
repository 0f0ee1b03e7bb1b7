"""Measures torch_ltmatmul beside stock PyTorch, and prints Markdown tables."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from .environment import describe_environment
from .report import Report, summary
from .suites import SUITES
from .timer import Timer

LEGEND = (
    "Shapes are tokens x in x out, in bf16 unless said. Times are medians of GPU time unless "
    "said. `vs X` is X's time over ours, with losses in bold. `control %` is how far the first "
    "variant came out from a second copy of itself: smaller differences are noise."
)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results here")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, no compiled peers")
    arguments = parser.parse_args(argv)
    for name in arguments.suites:
        if name not in SUITES:
            parser.error(f"a suite must be one of {', '.join(SUITES)}, but got {name!r}")
    return arguments


def write_json(path: Path, environment: dict[str, str], quick: bool, reports: list[Report]) -> None:
    results = {"environment": environment, "quick": quick, "suites": list(map(asdict, reports))}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    if not torch.cuda.is_available():
        print("The benchmarks need a CUDA GPU, and PyTorch finds none.", file=sys.stderr)
        return 1
    environment = describe_environment()
    print(", ".join(f"{name} {value}" for name, value in environment.items()), LEGEND, sep="\n\n")
    timer = Timer(arguments.quick)
    reports: list[Report] = []
    for name in arguments.suites or SUITES:
        report = Report(name)
        with report.running(), timer.session():
            SUITES[name](timer, report)
        reports.append(report)
        print(f"\n{report.markdown()}", flush=True)
        if arguments.json:
            write_json(arguments.json, environment, arguments.quick, reports)
    print(f"\n{summary(reports)}")
    return int(any(report.failures() for report in reports))


if __name__ == "__main__":
    sys.exit(main())
