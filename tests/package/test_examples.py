"""Runs the examples and the demo, in this process to save their start-up time."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.frozen import tiny_llama

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = ("--width", 64, "--depth", 1, "--context", 16, "--batch", 8)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a script as `python script arguments` would, and returns what it printed."""

    def run(script, *arguments):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        try:
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise
        return capsys.readouterr().out

    yield run
    lt.cache_clear()  # one example tunes


@pytest.mark.parametrize("script", sorted(path.name for path in EXAMPLES.glob("[0-9]*.py")))
def test_example_runs(run, script):
    assert run(script)


def table(printed):
    """The cells of each run's row, by its name."""
    rows = printed.split("our GEMMs\n")[1].split("\n\n")[0].splitlines()
    columns = "loss", "speed", "speed-up", "kept", "peak", "gemms"
    cells = (row.rsplit(maxsplit=len(columns)) for row in rows)
    return {name: dict(zip(columns, rest, strict=True)) for name, *rest in cells}


@pytest.mark.parametrize(
    ("script", "names", "gemms"),
    [
        # The block's linears and the head, with three GEMMs each.
        ("train_gpt.py", ["nn.Linear", "lt.Linear", "lt.Linear + lt.MLP"], 15),
        ("train_llama.py", ["stock", "lt.convert"], 24),
    ],
)
def test_every_run_of_a_demo_learns_the_same(run, script, names, gemms):
    out = run(script, *TINY, "--steps", 30, "--learning-rate", 5e-3, "--fp8", "row")
    on_gpu = torch.cuda.is_available()
    assert ("No CUDA GPU" in out) != on_gpu
    rows = table(out)
    assert list(rows) == [*names, "FP8, row scaling"]
    stock, *ours = (rows[name] for name in names)
    assert float(stock["loss"]) < 4  # guessing gives ln 256 = 5.5
    for row in rows.values():
        assert float(row["loss"]) == pytest.approx(float(stock["loss"]), rel=0.02)
        assert (row["peak"] != "-") == on_gpu
    assert float(rows["FP8, row scaling"]["kept"]) < float(ours[-1]["kept"])
    assert int(stock["gemms"]) == 0
    assert {int(row["gemms"]) for row in ours} == {gemms if on_gpu else 0}


def test_convert_reaches_every_part_of_the_demos_llama(run):
    out = run("train_llama.py", *TINY, "--steps", 1)
    assert "Fused: 1 x gated_mlp, 3 x norm, 1 x rotary" in out
    rows = table(out)
    assert float(rows["lt.convert"]["kept"]) < float(rows["stock"]["kept"])


def test_demo_trains_on_the_shortest_file_that_it_accepts(run, tmp_path):
    path = tmp_path / "any bytes.txt"
    path.write_bytes(bytes(range(256 - 170, 256)))
    assert "170 bytes of text" in run("train_llama.py", path, *TINY, "--steps", 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "cannot read missing.txt: No such file"),
        (["."], "cannot read .: Is a directory"),
        (["short.txt"], "short.txt is too short: it has 169 bytes, and --context 16 needs 170"),
        (["--width", 100], "--width must be a multiple of 64, but got 100"),
        (["--steps", 0], "--steps must be positive, but got 0"),
    ],
)
def test_demo_names_bad_input(run, monkeypatch, tmp_path, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("x" * 169)
    with pytest.raises(SystemExit):
        run("train_llama.py", *TINY, *arguments)
    assert message in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore")
def test_a_fine_tuned_model_loads_in_stock_transformers(run, tmp_path):
    """On a tiny model with a word for a token. The script fails if the perplexities differ."""
    for name in ("transformers", "peft", "compressed_tensors"):
        pytest.importorskip(name)
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "the": 1, "a": 2, "is": 3}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    tiny_llama().save_pretrained(tmp_path)
    out = run("finetune.py", "--model", tmp_path, "--steps", 5, "--dtype", "bfloat16")
    figures = re.findall(r"perplexity (\S+) before LoRA, (\S+) as saved", out)
    assert [float(saved) < 0.9 * float(before) for before, saved in figures] == [True, True]
    assert out.count("1 x gated_mlp, 7 x lora") == 2
