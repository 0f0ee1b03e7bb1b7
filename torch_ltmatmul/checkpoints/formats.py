"""What the `quantization_config` of a checkpoint's `config.json` says about each layer."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..functional import BLOCK
from .files import read_json


class Scheme(NamedTuple):
    """How a layer is quantised. `None` leaves the answer to the layer's stored scales."""

    granularity: str | None = None  # of the weight's scale
    scaling: str | None = None  # of the input
    static: bool | None = None
    input_limit: float | None = None


Schemes = Callable[[str], Scheme]  # by a layer's name

_WEIGHT_STRATEGIES = {"tensor": "tensor", "channel": "row", "block": "block"}
_INPUT_STRATEGIES = {"tensor": "tensor", "token": "row", "group": "block"}


def _require(name: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise ValueError(f"{name} must be {' or '.join(map(repr, supported))}, but is {value!r}")


def _fp8(config: dict[str, Any]) -> Schemes:
    """Plain FP8, and the blocks of DeepSeek-V3 and Qwen3."""
    inputs, block = config.get("activation_scheme", "dynamic"), config.get("weight_block_size")
    _require("activation_scheme", inputs, "dynamic", "static")
    _require("weight_block_size", block, None, [BLOCK, BLOCK])
    granularity = "tensor" if block is None else "block"
    static = inputs == "static"
    return lambda _: Scheme(granularity, "tensor" if static else granularity, static)


def _fbgemm(config: dict[str, Any]) -> Schemes:
    limit = config.get("activation_scale_ub", 1200.0)  # transformers' default
    if limit is not None and not (isinstance(limit, int | float) and limit > 0):
        raise ValueError(f"activation_scale_ub must be a positive number, but is {limit!r}")
    return lambda _: Scheme("row", "row", False, limit)


def _strategy(role: str, arguments: dict[str, Any], strategies: dict[str, str]) -> str:
    _require(f"{role}.type", arguments.get("type"), "float")
    _require(f"{role}.num_bits", arguments.get("num_bits", 8), 8)
    _require(f"{role}.symmetric", arguments.get("symmetric", True), True)
    strategy = arguments.get("strategy") or "tensor"
    _require(f"{role}.strategy", strategy, *strategies)
    if strategy == "group":
        _require(f"{role}.group_size", arguments.get("group_size"), BLOCK)
    if strategy == "block":
        block = arguments.get("block_structure")
        _require(f"{role}.block_structure", block, [BLOCK, BLOCK], f"{BLOCK}x{BLOCK}")
    return strategies[strategy]


def _group_scheme(group: dict[str, Any]) -> Scheme:
    _require("output_activations", group.get("output_activations"), None)
    granularity = _strategy("weights", group["weights"], _WEIGHT_STRATEGIES)
    inputs = group.get("input_activations")
    if inputs is None:
        return Scheme(granularity, "weight_only", False)
    scaling = _strategy("input_activations", inputs, _INPUT_STRATEGIES)
    return Scheme(granularity, scaling, not inputs.get("dynamic", False))


def _compressed_tensors(config: dict[str, Any]) -> Schemes:
    if config.get("transform_config"):
        raise ValueError("transform_config must be empty: rotated layers are not supported")
    targets = {
        target: _group_scheme(group)
        for group in config["config_groups"].values()
        if group.get("weights") is not None
        for target in group["targets"]
    }
    # The format's order of precedence: a layer's name, then patterns, then its class.
    patterns = [(re.compile(t[3:]), targets[t]) for t in sorted(targets) if t.startswith("re:")]

    def scheme(name: str) -> Scheme:
        matches = (scheme for pattern, scheme in patterns if pattern.match(name))
        return targets.get(name) or next(matches, targets.get("Linear", Scheme()))

    return scheme


_METHODS = {"compressed-tensors": _compressed_tensors, "fp8": _fp8, "fbgemm_fp8": _fbgemm}


def read_schemes(folder: Path) -> Schemes:
    """The schemes that `folder`'s `config.json` gives, if it has one."""
    path = folder / "config.json"
    model_config = read_json(path) if path.exists() else {}
    # Early releases of compressed-tensors wrote the second name.
    config = model_config.get("quantization_config") or model_config.get("compression_config")
    if config is None:
        return lambda _: Scheme()
    try:
        _require("quant_method", config.get("quant_method"), *_METHODS)
        return _METHODS[config["quant_method"]](config)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"{path} has a malformed quantization_config: {error!r}") from error
