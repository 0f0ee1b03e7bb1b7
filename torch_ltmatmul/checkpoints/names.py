"""A checkpoint's tensors under a model's own names, which transformers may store otherwise."""

import copy
import re
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._libraries import is_transformers_model
from .files import StoredTensor
from .formats import BYSTANDERS, INPUT_SCALES, OF_A_STACK, WEIGHT_SCALES


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


class _Renamer:
    """Applies transformers' rules for one model."""

    def __init__(self, model: Any, rules: list[Any] | None = None) -> None:
        from transformers import conversion_mapping, core_model_loading

        self.model, self.library = model, core_model_loading
        rules = conversion_mapping.get_model_conversion_mapping(model) if rules is None else rules
        rules = copy.deepcopy(rules)  # they remember what they have matched
        self.converters = [r for r in rules if isinstance(r, core_model_loading.WeightConverter)]
        self.renamings = [r for r in rules if isinstance(r, core_model_loading.WeightRenaming)]
        self.own = model.state_dict()

    def __call__(self, name: str) -> tuple[str, str | None]:
        """The model's name, and the pattern of the converter that the tensor goes through."""
        rename = partial(
            self.library.rename_source_key,
            name,
            base_model_prefix=self.model.base_model_prefix,
            meta_state_dict=self.own,
        )
        is_scale = _leaf(name) in (*WEIGHT_SCALES, *INPUT_SCALES) or re.search(OF_A_STACK, name)
        renamed, pattern = rename(self.renamings, [] if is_scale else self.converters)
        if renamed not in self.own and name in self.own:
            return name, None
        return renamed, pattern

    def _convert(
        self, name: str, sources: list[tuple[str, StoredTensor]], *tensors: Tensor
    ) -> dict[str, Tensor]:
        converter = next(c for c in self.converters[::-1] if sources[0][0] in c.source_patterns)
        twin: Any = copy.deepcopy(converter)
        for (pattern, part), tensor in zip(sources, tensors, strict=True):
            twin.add_tensor(name, part.name, pattern, tensor)
        results = twin.convert(name, model=self.model, config=self.model.config)
        return {
            key: value[0] if isinstance(value, list) else value for key, value in results.items()
        }

    def converted(
        self, name: str, sources: list[tuple[str, StoredTensor]]
    ) -> dict[str, StoredTensor]:
        """What a converter makes of its sources. Meta tensors show the names and shapes."""
        parts = tuple(part for _, part in sources)
        if len({part.is_fp8 for part in parts}) > 1:
            raise ValueError(f"the model joins {name} from tensors of which only some are FP8")

        def join(key: str, *tensors: Tensor) -> Tensor:
            return self._convert(name, sources, *tensors)[key]

        shapes = self._convert(name, sources, *(torch.empty(p.shape, device="meta") for p in parts))
        return {
            key: StoredTensor(key, parts[0].dtype, tuple(value.shape), partial(join, key), parts)
            for key, value in shapes.items()
        }


class Names:
    """`stored` has the tensors by their names in the file, and `renamed` by those in the model."""

    def __init__(
        self, model: nn.Module, stored: dict[str, StoredTensor], rules: list[Any] | None = None
    ) -> None:
        self.stored = self.renamed = stored
        self._ties: dict[str, str] = {}
        self._in_model: dict[str, str] = {}
        buffers = [name for name, _ in model.named_buffers()]
        self._unstored = set(buffers) - set(model.state_dict())
        self._spare = [rf"(^|\.)({'|'.join(BYSTANDERS)})$"]
        if is_transformers_model(model):
            self._follow_transformers(model, rules)

    def _follow_transformers(self, model: Any, rules: list[Any] | None) -> None:
        rename, groups = _Renamer(model, rules), defaultdict(list)
        self.renamed = {}
        for name in sorted(self.stored, key=rename.library.dot_natural_key):
            own, pattern = rename(name)
            self._in_model[name] = own
            if pattern is not None and own in rename.own:
                groups[own].append((pattern, self.stored[name]))
            else:
                self.renamed.setdefault(own, self.stored[name])
        for own, sources in groups.items():
            self.renamed |= rename.converted(own, sources)
        self._ties = dict(model.all_tied_weights_keys)
        self._spare += model._keys_to_ignore_on_load_unexpected or ()
        self._spare += [r"rotary_emb\.inv_freq$", r"(^|\.)mtp(_layers)?\."]
        config = model.config.get_text_config()
        # The layers that predict further tokens are numbered on from the model's own.
        for extra in range(getattr(config, "num_nextn_predict_layers", None) or 0):
            self._spare.append(rf"(^|\.)layers\.{config.num_hidden_layers + extra}\.")

    def tied_to(self, name: str) -> list[str]:
        """The names that the model declares to be one tensor with `name`, itself included."""
        first = self._ties.get(name, name)
        others = [other for other, source in self._ties.items() if source == first]
        return [first, *others] if others else []

    def is_spare(self, name: str) -> bool:
        """Whether a stored tensor that the model did not ask for is known to be of no use to it."""
        names = {name, self._in_model.get(name, name)}
        is_listed = any(re.search(pattern, each) for pattern in self._spare for each in names)
        return is_listed or bool(names & self._unstored)


def is_rearranged_when_saved(model: Any, weights: list[str]) -> bool:
    """Whether transformers would cut, join, permute or rename one of these, but not its scale."""
    from transformers import conversion_mapping, core_model_loading

    rules = getattr(model, "_weight_conversions", None)
    rules = conversion_mapping.get_model_conversion_mapping(model) if rules is None else rules
    for rule in (each.reverse_transform() for each in rules):
        converts = isinstance(rule, core_model_loading.WeightConverter)
        for saved, pattern in map(rule.rename_source_key, weights):
            if pattern is not None and (converts or not saved.endswith("weight")):
                return True
    return False
