"""Measures torch_ltmatmul beside stock PyTorch, and prints Markdown tables."""

import argparse
import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import torch

from . import chart
from .environment import describe_environment, installed_version
from .models import MODELS, Scope
from .report import Report, summary
from .suites import PARTS, SUITES, scoped
from .timer import Timer

LEGEND = (
    "Shapes are tokens x in x out, in bf16 unless said. Times are medians of GPU time unless "
    "said. `vs X` is X's time over ours, with losses in bold. `control %` is how far the first "
    "variant came out from a second copy of itself: smaller differences are noise."
)


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = [*SUITES, *PARTS]
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(names)}")
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the results here")
    parser.add_argument("--quick", action="store_true", help="fewer rounds, no compiled peers")
    parser.add_argument(
        "--model",
        action="append",
        choices=MODELS,
        help="keep `models` and `compiled` to this model; may be repeated",
    )
    parser.add_argument(
        "--kernels", action="store_true", help="list each whole model's costliest kernels"
    )
    parser.add_argument("--chart", type=Path, metavar="PATH", help="draw the speed-ups, as an SVG")
    parser.add_argument(
        "--from",
        dest="saved",
        type=Path,
        nargs="+",
        metavar="JSON",
        help="draw the chart from saved results, of which the later win, and measure nothing",
    )
    arguments = parser.parse_args(argv)
    for name in arguments.suites:
        if name not in names:
            parser.error(f"a suite must be one of {', '.join(names)}, but got {name!r}")
    if arguments.saved and (arguments.suites or not arguments.chart):
        parser.error("--from needs --chart, and takes no suites")
    if arguments.chart and installed_version("matplotlib") is None:
        parser.error("--chart needs: pip install matplotlib")
    return arguments


def measure(arguments: argparse.Namespace) -> tuple[chart.Results, bool]:
    """Returns the results, and whether anything failed. The JSON is written after each suite."""
    environment = describe_environment()
    print(", ".join(f"{name} {value}" for name, value in environment.items()), LEGEND, sep="\n\n")
    timer = Timer(arguments.quick)
    suites = scoped(Scope(tuple(arguments.model or MODELS), arguments.kernels))
    results = {"environment": environment, "quick": arguments.quick, "suites": []}
    reports: list[Report] = []
    for name in arguments.suites or SUITES:
        report = Report(name)
        with report.running(), timer.session():
            suites[name](timer, report)
        reports.append(report)
        results["suites"].append(asdict(report))
        print(f"\n{report.markdown()}", flush=True)
        if arguments.json:
            arguments.json.parent.mkdir(parents=True, exist_ok=True)
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\n{summary(reports)}")
    return results, any(report.failures() for report in reports)


def draw_chart(runs: Iterable[chart.Results], path: Path) -> bool:
    try:
        missing = chart.draw(list(runs), path)
    except (OSError, ValueError, KeyError, TypeError) as error:  # a saved file may hold anything
        print(f"No chart was drawn: {type(error).__name__}: {error}", file=sys.stderr)
        return False
    if missing:
        print(f"Not measured, so not in the chart: {'; '.join(missing)}.", file=sys.stderr)
    return True


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    if arguments.saved:
        runs = (json.loads(path.read_text()) for path in arguments.saved)
        return int(not draw_chart(runs, arguments.chart))
    if not torch.cuda.is_available():
        print("The benchmarks need a CUDA GPU, and PyTorch finds none.", file=sys.stderr)
        return 1
    results, failed = measure(arguments)
    if arguments.chart and not draw_chart([results], arguments.chart):
        return 1
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
