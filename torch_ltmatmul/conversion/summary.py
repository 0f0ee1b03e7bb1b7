"""The lines that head a report, and its rows with repeated layers folded."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torch import nn

_INDEX = re.compile(r"(?<![^.])\d+(?=\.)")  # of a repeated module, and not of a layer itself


class Work(NamedTuple):
    """The multiplications that a module's own GEMMs make for one token."""

    name: str
    size: float
    fp8: bool = False
    why_not_ours: str = ""


def other_work(model: nn.Module, experts: Mapping[str, str]) -> Iterator[Work]:
    """That of the weights which no linear layer holds.

    `experts` names the modules that our op could serve, each with the reason why it does not.
    """
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    for name, module in model.named_modules():
        own = [*module.parameters(recurse=False)]
        if isinstance(module, nn.MultiheadAttention):
            size = sum(each.numel() for each in own if each.dim() == 2)
            yield Work(name, size, False, "MultiheadAttention multiplies by its own weights")
        elif name in experts or "expert" in type(module).__name__.lower():
            why = experts.get(name, "its experts do not follow transformers' experts interface")
            for stack in (each for each in own if each.dim() == 3 and len(each)):
                chosen = getattr(config, "num_experts_per_tok", None) or len(stack)
                size = stack.numel() * min(chosen, len(stack)) // len(stack)
                yield Work(name, size, not why and stack.element_size() == 1, why)


def _ranges(indices: Iterable[int]) -> str:
    runs = groupby(enumerate(sorted(set(indices))), key=lambda pair: pair[1] - pair[0])
    spans = ([index for _, index in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def _folded_name(names: Sequence[str]) -> str:
    """`layers.{0-31}.mlp` for names that differ in their indices alone."""
    columns = zip(*(map(int, _INDEX.findall(name)) for name in names), strict=True)
    texts = (_ranges(column) for column in columns)
    return _INDEX.sub(lambda _: t if (t := next(texts)).isdigit() else f"{{{t}}}", names[0])


def folded(rows: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """One row for all those that differ only in the indices of their first cell, a name."""
    groups = defaultdict(list)
    for name, *rest in rows:
        groups[(_INDEX.sub("*", name), *rest)].append(name)
    return [(_folded_name(names), *key[1:]) for key, names in groups.items()]


def _percent(part: float, whole: float) -> str:
    """Rounding never makes all of most, or none of some."""
    share = 100 * part / whole if whole else 0
    return f"{round(share) if share in (0, 100) else min(max(round(share), 1), 99)}%"


def totals(work: Sequence[Work], kinds: Counter[str]) -> str:
    whole = sum(each.size for each in work)
    ours = sum(each.size for each in work if not each.why_not_ours)
    fp8 = sum(each.size for each in work if each.fp8)
    fused = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    lines = [
        f"GEMM work: {_percent(ours, whole)} runs our ops, {_percent(fp8, whole)} in FP8",
        f"Fused: {fused or 'nothing'}",
    ]
    left = defaultdict(list)
    for each in work:
        if each.why_not_ours:
            left[_INDEX.sub("*", each.name), each.why_not_ours].append(each)
    if left:
        largest = max(left.values(), key=lambda group: sum(each.size for each in group))
        name = _folded_name([each.name for each in largest]) or "(model)"
        share = _percent(sum(each.size for each in largest), whole)
        lines.append(f"Largest left alone: {name}, with {share}: {largest[0].why_not_ours}")
    return "\n".join(lines)
