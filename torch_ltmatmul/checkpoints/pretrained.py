"""transformers' `from_pretrained`, ending on our frozen layers."""

import copy
import os
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .._choices import check_choice
from ..functional import SCALINGS, Scaling
from .files import check_folder
from .methods import strip_config

# Reading the config uses these up, and reading the weights needs them again.
_SHARED = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    *("token", "trust_remote_code", "code_revision"),
)
_NOT_FOR_THE_CONFIG = ("dtype", "torch_dtype", "attn_implementation", "experts_implementation")


def _config(model_class: Any, name_or_path: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The model's config, and the arguments that it leaves for the model."""
    import transformers

    kwargs = dict(kwargs)
    given = kwargs.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), kwargs
    kept = {key: kwargs.pop(key) for key in _NOT_FOR_THE_CONFIG if key in kwargs}
    kept |= {key: kwargs[key] for key in _SHARED if key in kwargs}
    reader = getattr(model_class, "config_class", None) or transformers.AutoConfig
    config, rest = reader.from_pretrained(
        given or name_or_path, return_unused_kwargs=True, **kwargs
    )
    return config, {key: value for key, value in rest.items() if key in kwargs} | kept


def from_pretrained(
    model_class: Any,
    name_or_path: str | os.PathLike[str],
    *,
    scaling: Scaling | None = None,
    **kwargs: Any,
) -> Any:
    """Loads a transformers model with frozen FP8 layers, and never holds all of it in 16 bits.

    An FP8 checkpoint loads as it is. Any other is quantised tensor by tensor as it loads, in the
    layers that `quantize_weights` would take.

    Args:
        model_class: A class of transformers, such as `AutoModelForCausalLM`.
        name_or_path: An id on the Hugging Face Hub, or a folder.
        scaling: How to quantise a checkpoint that is not FP8; by default `"row"`.
        **kwargs: For `model_class.from_pretrained`, such as `device_map` and `dtype`.

    Example:
        >>> import tempfile, transformers
        >>> config = transformers.LlamaConfig(
        ...     vocab_size=8, hidden_size=64, intermediate_size=16, num_hidden_layers=1
        ... )
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     transformers.LlamaForCausalLM(config).save_pretrained(folder)
        ...     model = lt.from_pretrained(transformers.AutoModelForCausalLM, folder)
        >>> model.model.layers[0].mlp.up_proj.weight.dtype
        torch.float8_e4m3fn
    """
    if not (isinstance(model_class, type) and hasattr(model_class, "from_pretrained")):
        raise TypeError(f"model_class must be a class of transformers, but got {model_class!r}")
    check_choice("scaling", scaling, (None, *SCALINGS))
    if kwargs.pop("quantization_config", None) is not None:
        raise ValueError("from_pretrained takes no quantization_config: give it a scaling")
    from .quantizer import Request  # here, because it imports transformers

    folder = Path(name_or_path, kwargs.get("subfolder") or "")
    if folder.is_dir():
        check_folder(folder)
    config, kwargs = _config(model_class, name_or_path, kwargs)
    request = Request(scaling, config.to_dict(), kwargs.get("key_mapping"))
    strip_config(SimpleNamespace(config=config), ExitStack())
    config.quantization_config = request
    try:
        return model_class.from_pretrained(name_or_path, config=config, **kwargs)
    except RuntimeError:
        if request.errors:  # transformers logs what quantising raised, and raises its own later
            raise request.errors[0] from None
        raise
