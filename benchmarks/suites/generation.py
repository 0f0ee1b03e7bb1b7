"""Eager `generate` on one prompt, where the host's time is all that counts."""

from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention import sdpa_kernel

from ..contenders import OURS, STOCK, Contender
from ..environment import installed_version
from ..models import LANGUAGE_MODELS
from ..report import Report
from ..timer import Timer, Variant
from .models import ATTENTION

PROMPT, NEW_TOKENS = 32, 8
GOAL = 1.4


def _generate(module: Any, prompt: Tensor) -> object:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return module.generate(prompt, do_sample=False, use_cache=True, pad_token_id=0, **lengths)


def run(timer: Timer, report: Report) -> None:
    if installed_version("transformers") is None:
        report.skip("generation", "transformers is not installed")
        return
    table = report.table(f"{NEW_TOKENS} tokens after {PROMPT}: wall time", live=True)
    for model in LANGUAGE_MODELS.values():
        with table.case(model.title) as row, sdpa_kernel(ATTENTION):
            sides = {name: Contender(model, name, timer.device) for name in (STOCK, OURS)}
            variants: dict[str, Variant] = {
                name: partial(_generate, side.module.eval()) for name, side in sides.items()
            }
            timing = timer.wall_time(variants, [(sides[STOCK].batch[0][:1, :PROMPT],)])
            times = timing.microseconds
            row.cells.update(
                {f"{name} ms a token": times[name] / NEW_TOKENS / 1e3 for name in times}
            )
            row.cells["control %"] = 100 * timing.control
            row.cells["vs stock"] = times[STOCK] / times[OURS]
        report.at_least(GOAL, f"{model.title} vs stock", [table.cell(model.title, "vs stock")])
