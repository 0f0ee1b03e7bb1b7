"""The report and self-check of `python -m torch_ltmatmul`."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_ltmatmul as lt
from torch_ltmatmul import __main__ as cli


def test_command_prints_versions_and_passes():
    command = [sys.executable, "-m", "torch_ltmatmul"]
    folder = Path(lt.__file__).parents[1]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    for word in (lt.__version__, torch.__version__, "cuBLASLt", "passed"):
        assert word in done.stdout
    assert ("No CUDA GPU" in done.stdout) != torch.cuda.is_available()


@pytest.mark.gpu
def test_gpu_is_described(capsys):
    assert cli.main([]) == 0
    out = capsys.readouterr().out
    assert torch.cuda.get_device_name(0) in out
    assert "of 16 epilogues" in out


@pytest.mark.parametrize("epilogue", cli.EPILOGUES)
def test_question_about_an_epilogue_is_well_formed(epilogue):
    assert cli._has_epilogue(epilogue, torch.bfloat16, "cuda:0") == torch.cuda.is_available()


def wrong_gradient(input, *args, **kwargs):
    return lt.linear(2 * input - input.detach(), *args, **kwargs)


def not_a_number(*args, **kwargs):
    return lt.linear(*args, **kwargs) * torch.nan


def drops_the_end_of_a_long_k(input, weight, *args, **kwargs):
    return lt.linear(input[:, :11520], weight[:, :11520], *args, **kwargs)


def raises(*args, **kwargs):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("linear", "message"),
    [
        (wrong_gradient, "gradient 1 is off by 1.0e+00"),
        (not_a_number, "the output is off by nan"),
        (drops_the_end_of_a_long_k, "split-K: the output holds 0.0 where 8 is right"),
        (raises, "RuntimeError: no kernel image"),
    ],
)
def test_fault_fails_the_check(monkeypatch, capsys, linear, message):
    monkeypatch.setattr(cli, "linear", linear)
    assert cli.main([]) == 1
    assert message in capsys.readouterr().out
