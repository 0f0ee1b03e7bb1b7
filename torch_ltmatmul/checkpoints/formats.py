"""The FP8 formats: what a `quantization_config` says about each layer, to read and to write."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..functional import BLOCK, SCALINGS, Scaling
from ..quantized.stacks import WIDENED
from .files import read_json

# The names of a layer's scales in all formats. Ours come first. Each multiplies, also an "_inv".
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")
INPUT_SCALES = ("input_scale", "activation_scale", "scale_input")
# What follows the name of a stack of experts in those of its scales.
STACK_SCALES = ("_scale", "_scale_inv")
STACK_INPUT_SCALES = ("_input_scale", "_activation_scale")
OF_A_STACK = rf"_proj({'|'.join(STACK_SCALES + STACK_INPUT_SCALES)})$|(^|\.){WIDENED}\w+$"
# Scales for an FP8 attention or KV cache, and ComfyUI's marker, which a model here has no use for.
BYSTANDERS = ("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale", "scaled_fp8")

OURS = "torch_ltmatmul"  # the key for what compressed-tensors cannot say about a layer

# The arguments of compressed-tensors, by what a weight's scale covers and by an input's scaling.
_E4M3 = {"type": "float", "num_bits": 8, "symmetric": True}
_WEIGHTS: dict[Scaling | None, dict[str, Any]] = {
    "tensor": {"strategy": "tensor"},
    "row": {"strategy": "channel"},
    "block": {"strategy": "block", "block_structure": [BLOCK, BLOCK]},
}
_INPUTS: dict[Scaling | None, dict[str, Any]] = {
    "tensor": {"strategy": "tensor"},
    "row": {"strategy": "token"},
    "block": {"strategy": "group", "group_size": BLOCK},
}


class Scheme(NamedTuple):
    """How a layer is quantised. `None` leaves the answer to the layer's stored scales."""

    granularity: Scaling | None = None  # of the weight's scale
    scaling: Scaling | None = None  # of the input
    static: bool | None = None
    input_limit: float | None = None
    widened: bool = False  # the file has the real weight, in the layer's own layout


_MODELOPT = {
    "FP8": Scheme("tensor", "tensor"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("row", "row", False),
    "FP8_PB_WO": Scheme("block", "weight_only", False),
}


class Group(NamedTuple):
    """A scheme for the layers that `targets` name: by path, by `re:` and a pattern, or by class."""

    scheme: Scheme
    targets: tuple[str, ...] = ("re:.*",)


def _rank(target: str, names: Iterable[str], classes: Iterable[str]) -> int | None:
    """The format's order of precedence: a layer's name, then patterns, then its class."""
    if target.startswith("re:"):
        return 1 if any(re.match(target[3:], name) for name in names) else None
    return 0 if target in names else 2 if target in classes else None


class Schemes(NamedTuple):
    """What a config says. `exceptions` change the schemes of layers by name."""

    groups: tuple[Group, ...] = (Group(Scheme()),)
    exceptions: dict[str, dict[str, Any]] | None = None

    def _exception(self, names: list[str]) -> dict[str, Any]:
        exceptions = self.exceptions or {}
        return next((exceptions[name] for name in names if name in exceptions), {})

    def is_widened(self, names: list[str]) -> bool:
        return bool(self._exception(names).get("widened"))

    def of(self, names: list[str], classes: list[str]) -> Scheme:
        """The scheme of an FP8 layer that goes by these names, in the model and in the file."""
        if self.is_widened(names):
            return Scheme(**self._exception(names))
        matches = [
            (rank, target, group.scheme)
            for group in self.groups
            for target in group.targets
            if (rank := _rank(target, names, classes)) is not None
        ]
        if not matches:
            targets = [target for group in self.groups for target in group.targets]
            raise ValueError(
                f"{names[0]} is stored in FP8, but matches none of the quantization_config's "
                f"targets, such as {targets[:5]}"
            )
        return min(matches, key=lambda match: match[:2])[2]._replace(**self._exception(names))

    def check_targets(self, names: set[str], classes: set[str]) -> None:
        """A group that reaches nothing was meant for layers that would now get another scheme."""
        for group in self.groups:
            if all(_rank(target, names, classes) is None for target in group.targets):
                raise ValueError(
                    f"the quantization_config's targets {list(group.targets[:5])} match no layer"
                )


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise ValueError(f"{name} must be {' or '.join(map(repr, supported))}, but is {value!r}")


def _limit(name: str, limit: object) -> float | None:
    if limit is not None and not (isinstance(limit, int | float) and limit > 0):
        raise ValueError(f"{name} must be a positive number, but is {limit!r}")
    return limit


def _fp8(config: dict[str, Any]) -> Schemes:
    """Plain FP8, Mistral's, and the blocks of DeepSeek-V3 and Qwen3."""
    inputs, block = config.get("activation_scheme", "dynamic"), config.get("weight_block_size")
    _require("activation_scheme", inputs, "dynamic", "static")
    _require("weight_block_size", block, None, [BLOCK, BLOCK])
    # Beside one scale for the weight, vLLM gives each token its own.
    scheme = Scheme("tensor", "row", False) if block is None else Scheme("block", "block", False)
    static = scheme._replace(scaling="tensor", static=True)
    return Schemes((Group(static if inputs == "static" else scheme),))


def _fbgemm(config: dict[str, Any]) -> Schemes:
    limit = config.get("activation_scale_ub", 1200.0)  # transformers' default
    return Schemes((Group(Scheme("row", "row", False, _limit("activation_scale_ub", limit))),))


def _modelopt(config: dict[str, Any]) -> Schemes:
    algorithm = config.get("quantization", config).get("quant_algo", "FP8")
    _require("quant_algo", algorithm, *_MODELOPT)
    return Schemes((Group(_MODELOPT[algorithm]),))


def _strategy(
    role: str, arguments: dict[str, Any], table: dict[Scaling | None, dict[str, Any]]
) -> Scaling | None:
    _require(f"{role}.type", arguments.get("type"), _E4M3["type"])
    for key in ("num_bits", "symmetric"):
        _require(f"{role}.{key}", arguments.get(key, _E4M3[key]), _E4M3[key])
    ours = {row["strategy"]: name for name, row in table.items()}
    arguments = arguments | {"strategy": arguments.get("strategy") or "tensor"}
    _require(f"{role}.strategy", arguments["strategy"], *ours)
    for key, value in table[ours[arguments["strategy"]]].items():
        older = ["x".join(map(str, value))] if isinstance(value, list) else []
        _require(f"{role}.{key}", arguments.get(key), value, *older)
    return ours[arguments["strategy"]]


def _group(group: dict[str, Any]) -> Group:
    _require("output_activations", group.get("output_activations"), None)
    targets = tuple(group["targets"])
    for target in targets:
        re.compile(target[3:] if target.startswith("re:") else "")
    granularity = _strategy("weights", group["weights"], _WEIGHTS)
    inputs = group.get("input_activations")
    if inputs is None:
        return Group(Scheme(granularity, "weight_only", False), targets)
    scaling = _strategy("input_activations", inputs, _INPUTS)
    return Group(Scheme(granularity, scaling, not inputs.get("dynamic", False)), targets)


def _compressed_tensors(config: dict[str, Any]) -> Schemes:
    if config.get("transform_config"):
        raise ValueError("transform_config must be empty: rotated layers are not supported")
    exceptions = config.get(OURS, {})
    for name, fields in exceptions.items():
        scheme = Scheme(**fields)
        _require(f"{OURS}.{name}.granularity", scheme.granularity, None, *_WEIGHTS)
        _require(f"{OURS}.{name}.scaling", scheme.scaling, None, *SCALINGS)
        _limit(f"{OURS}.{name}.input_limit", scheme.input_limit)
    groups = config["config_groups"].values()
    return Schemes(tuple(_group(g) for g in groups if g.get("weights") is not None), exceptions)


_METHODS: dict[object, Callable[[dict[str, Any]], Schemes]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm,
    "modelopt": _modelopt,
}

# Where a model's config may hold it. Early releases of compressed-tensors wrote the second name.
CONFIG_KEYS = ("quantization_config", "compression_config")


def read_schemes(folder: Path, model_config: dict[str, Any] | None = None) -> Schemes:
    """The schemes that a model's config gives, by default the one in `folder`."""
    path = folder / "config.json"
    model_config = read_json(path) if model_config is None else model_config
    levels = [
        each for each in (model_config, model_config.get("text_config")) if type(each) is dict
    ]
    config = next((each[key] for each in levels for key in CONFIG_KEYS if each.get(key)), None)
    if config is None:
        path = folder / "hf_quant_config.json"
        if not (side_file := read_json(path)):
            return Schemes()
        config = side_file | {"quant_method": "modelopt"}
    try:
        method = config.get("quant_method") or config.get("quant_library")
        _require("quant_method", method, *_METHODS)
        return _METHODS[method](config)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{path} has a malformed quantization_config: {error!r}") from error


def _nearest(scheme: Scheme, in_features: int) -> Scheme:
    """The closest scheme that compressed-tensors can state and run."""
    is_ragged = scheme.scaling == "block" and in_features % BLOCK != 0
    scaling = "tensor" if scheme.static else "row" if is_ragged else scheme.scaling
    return Scheme(scheme.granularity, scaling, scheme.static)


def _written_group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    inputs = _INPUTS.get(scheme.scaling)
    return {
        "targets": targets,
        "weights": _E4M3 | _WEIGHTS[scheme.granularity] | {"dynamic": False},
        "input_activations": inputs and _E4M3 | inputs | {"dynamic": not scheme.static},
        "format": "float-quantized" if inputs else "naive-quantized",
    }


def written_config(
    layers: dict[str, tuple[Scheme, int]],
    others: list[str],
    aliases: Callable[[str], list[str]],
    experts: Mapping[str, Scaling],
) -> dict[str, Any]:
    """The `quantization_config` of frozen layers, given with their input widths.

    Args:
        others: The model's other linear layers.
        aliases: All the names that a layer may have in a model that loads the checkpoint.
        experts: The targets of experts that are stored one by one, with their granularity.
    """
    members: dict[Scheme, list[str]] = defaultdict(list)
    exceptions = {}
    for name, (scheme, in_features) in layers.items():
        stated = Scheme() if scheme.widened else _nearest(scheme, in_features)
        if not scheme.widened:
            members[stated] += aliases(name)
        if stated != scheme:
            fields = zip(Scheme._fields, scheme, stated, strict=True)
            exceptions[name] = {field: value for field, value, said in fields if value != said}
    by_size = sorted(members, key=lambda scheme: -len(members[scheme]))
    # transformers 5.17 needs a group, even where every Linear is ignored.
    by_size = by_size or [Scheme("row", "weight_only", False)]
    groups = [_written_group(s, members[s] if i else ["Linear"]) for i, s in enumerate(by_size)]
    for granularity in sorted(set(experts.values())):
        if granularity != by_size[0].granularity or by_size[0].static:
            targets = [target for target, own in experts.items() if own == granularity]
            groups.append(_written_group(Scheme(granularity, "weight_only", False), targets))
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [alias for name in others for alias in aliases(name)],
        **({OURS: exceptions} if exceptions else {}),
    }
