"""The chart, drawn from saved results."""

import json

import pytest

from benchmarks.__main__ import main

pytest.importorskip("matplotlib")


def save(path, *ratios):
    rows = [{"cells": {"case": "a shape", **({"vs eager": r} if r else {})}} for r in ratios]
    suite = {"suite": "gated", "tables": [{"title": "SwiGLU", "rows": rows}]}
    path.write_text(json.dumps({"environment": {"GPU": "a stand-in"}, "suites": [suite]}))
    return str(path)


def test_chart_shows_the_latest_results_and_is_reproducible(tmp_path, capsys):
    saved = save(tmp_path / "old.json", 7.0), save(tmp_path / "new.json", 1.0, 4.0)
    paths = tmp_path / "first.svg", tmp_path / "new" / "second.svg"
    for path in paths:
        assert main(["--chart", str(path), "--from", *saved]) == 0
    first, second = (path.read_text() for path in paths)
    assert first == second
    assert all(text in first for text in ("SwiGLU, 2 shapes", ">2.00", "a stand-in"))
    assert "GPT-2" not in first
    assert "not in the chart: GPT-2 small" in capsys.readouterr().err


@pytest.mark.parametrize("way", ["compile", "layer-wise compile"])
def test_a_model_is_drawn_against_whichever_way_to_compile_won(tmp_path, way):
    case, results, chart = "Qwen3-0.6B, converted", tmp_path / "run.json", tmp_path / "chart.svg"
    rows = [{"cells": {"case": case, f"vs {way}": 3.0}}]
    tables = [{"title": f"{case} against {way}, wall time", "rows": rows}]
    suites = [{"suite": "language", "tables": tables}]
    results.write_text(json.dumps({"environment": {"GPU": "a stand-in"}, "suites": suites}))
    assert main(["--chart", str(chart), "--from", str(results)]) == 0
    assert ">3.00" in chart.read_text()


def test_unusable_results_draw_nothing(tmp_path, capsys):
    (tmp_path / "other.json").write_text("{}")
    save(tmp_path / "partly_failed.json", 2.0, None)
    for name, why in {"other": "suites", "partly_failed": "got none", "absent": "absent"}.items():
        assert main(["--chart", f"{tmp_path}/chart.svg", "--from", f"{tmp_path}/{name}.json"]) == 1
        assert why in capsys.readouterr().err
    assert not (tmp_path / "chart.svg").exists()
