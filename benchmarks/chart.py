"""The README's chart of speed-ups, drawn from the results as the JSON holds them."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from .contenders import COMPILED, FP8, LAYERWISE, NO_LOGITS, OURS
from .model_tables import label
from .models import ADAPTED_MODELS, LANGUAGE_MODELS, MIXTURES, MODELS, Model

Results = Mapping[str, Any]


class Figure(NamedTuple):
    """One case in a table's column, or else the geometric mean of all.

    `{}` in `table` and `column` stands for the way to compile that the run found faster.
    """

    name: str
    suite: str
    table: str
    column: str
    case: str | None = None


def _duel(suite: str, model: Model, variant: str = OURS, suffix: str = "") -> Figure:
    case = label(model, variant)
    return Figure(model.title + suffix, suite, case + " against {}, wall time", "vs {}", case)


def _race(name: str, suite: str, model: Model, variant: str, peer: str) -> Figure:
    table = f"{model.title} against {peer}, wall time"
    return Figure(name, suite, table, f"vs {peer}", label(model, variant))


GROUPS = {
    "A converted model's training step against torch.compile, wall time": (
        _race("GPT-2 small", "language", MODELS["gpt2"], OURS, COMPILED),
        *(_duel("language", model) for model in LANGUAGE_MODELS.values()),
        _duel("language", LANGUAGE_MODELS["llama3"], FP8, ", FP8"),
        _race("8-layer Llama 8B, LoRA", "lora_model", ADAPTED_MODELS[16], NO_LOGITS, LAYERWISE),
        _duel("experts_model", MIXTURES["qwen3"]),
    ),
    "Layers against eager bf16, GPU time": (
        Figure("SwiGLU", "gated", "SwiGLU", "vs eager"),
        Figure("SwiGLU with LoRA", "lora", "Against PEFT, GPU time", "vs PEFT"),
        Figure(
            "Decoding on FP8 weights",
            "decode",
            "After quantize_weights, forward, at decode sizes",
            "row vs bf16",
        ),
    ),
}

# The background is transparent, so these must stand out from both white and near black.
_INK, _BF16, _FP8 = "#737d89", "#3b82d9", "#d9822b"
_STYLE = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "torch_ltmatmul",  # ids are random without it
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
}
_TIMES = "\N{MULTIPLICATION SIGN}"


def _values(figure: Figure, runs: Sequence[Results]) -> list[float]:
    """From the last run that has the cases, and only if it measured them all."""
    suites = [s for run in runs for s in run["suites"] if s["suite"] == figure.suite]
    columns = {figure.table.format(way): figure.column.format(way) for way in (LAYERWISE, COMPILED)}
    tables = [t for suite in suites for t in suite["tables"] if t["title"] in columns]
    for table in reversed(tables):
        rows, column = [row["cells"] for row in table["rows"]], columns[table["title"]]
        if values := [r.get(column) for r in rows if figure.case in (None, r["case"])]:
            return [] if None in values else values
    return []


def _plot(axes: Any, groups: Mapping[str, Mapping[str, list[float]]]) -> None:
    ticks, y = {}, 0.0
    for title, bars in groups.items():
        axes.text(0, y, title, weight="bold", va="center")
        for name, values in bars.items():
            y += 1
            mean = geometric_mean(values)
            ticks[y] = name if len(values) == 1 else f"{name}, {len(values)} shapes"
            axes.barh(y, mean, height=0.68, color=_FP8 if "FP8" in name else _BF16)
            position = {"xy": (max(mean, 1), y), "xytext": (4, 0), "textcoords": "offset points"}
            axes.annotate(f"{mean:.2f}{_TIMES}", va="center", **position)
        axes.vlines(1, y - len(bars) + 0.45, y + 0.55, color=_INK, linewidth=1.2)
        y += 1.5
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set_xticks([1], [f"baseline, 1{_TIMES}"])
    axes.set(xlim=(0, 1.08 * axes.get_xlim()[1]), ylim=(y - 0.9, -0.6))
    axes.tick_params(length=0)
    axes.set_frame_on(False)


def draw(runs: Sequence[Results], path: Path) -> list[str]:
    """Writes the chart in the format of `path`'s suffix. Returns the figures that are missing."""
    found = {figure: _values(figure, runs) for group in GROUPS.values() for figure in group}
    groups = {
        title: bars
        for title, group in GROUPS.items()
        if (bars := {figure.name: found[figure] for figure in group if found[figure]})
    }
    if not groups:
        suites = ", ".join(dict.fromkeys(figure.suite for figure in found))
        raise ValueError(f"the chart needs results of at least one of {suites}, but got none")
    gpus = " and ".join(sorted({run["environment"]["GPU"] for run in runs}))
    lines = sum(len(bars) + 1.5 for bars in groups.values())
    with import_module("matplotlib.style").context(["default", _STYLE]):
        canvas = import_module("matplotlib.figure").Figure(
            figsize=(7.4, 0.5 + 0.215 * lines), layout="constrained"
        )
        axes = canvas.subplots()
        _plot(axes, groups)
        caption = f"Speed-up on {gpus}. Several shapes give their geometric mean."
        canvas.supxlabel(caption, size=8)
        path.parent.mkdir(parents=True, exist_ok=True)
        undated = {"Date": None, "Creator": None} if path.suffix == ".svg" else None
        canvas.savefig(path, transparent=True, dpi=150, metadata=undated)
    return [figure.name for figure, values in found.items() if not values]
