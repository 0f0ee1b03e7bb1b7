"""A tiny form, with random weights, of every causal language model and every timm family.

LANGUAGE_MODELS and VISION_MODELS are worked out on first use, since importing either library
takes seconds, and are empty without it. LANGUAGE_MODELS includes the types in UNBUILDABLE.

No choice of weights makes the scale of a layer show where a norm or a top-k follows it directly
(as in Gemma's blocks), or where tokens alone never reach it (image towers, cross-attention).
"""

import contextlib
import importlib.util
import sys
from unittest import mock

import torch
from torch import nn

from tests.support import zoo_sizes, zoo_timm

# Model type to the reason why stock transformers cannot build or run it.
UNBUILDABLE = {}


def __getattr__(name):
    if name == "LANGUAGE_MODELS":
        return sorted(_causal_classes()) if importlib.util.find_spec("transformers") else []
    if name == "VISION_MODELS":
        return _vision_names() if importlib.util.find_spec("timm") else []
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def language_model(model_type, *, seed=0, **config_overrides):
    """Overrides go to the outermost config; a dict is merged into the sub-config of its name."""
    import transformers

    def build():
        config = zoo_sizes.tiny_config(model_type, config_overrides)
        if "musicgen" in model_type:  # The auto class takes only the config of the whole.
            return getattr(transformers, _causal_classes()[model_type])(config)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    return _built(build, seed, most_parameters=8e6)


def tokens_for(model, *, batch=2, length=16):
    generator = torch.Generator().manual_seed(0)
    config = model.config
    if config.model_type.endswith("_assistant"):
        return _drafting_inputs(model, batch, length, generator)
    rows = batch * (config.num_codebooks if "musicgen" in config.model_type else 1)
    ids = torch.randint(zoo_sizes.FIRST_PLAIN_TOKEN, 256, (rows, length), generator=generator)
    return {"input_ids": ids.to(model.device), "use_cache": False}


def _drafting_inputs(model, batch, length, generator):
    """Gemma's drafting models read a larger model's states and keys, and no tokens."""

    def drawn(*shape):
        return torch.randn(batch, *shape, generator=generator).to(model.device, model.dtype)

    shape = (zoo_sizes.HEADS // 2, length, zoo_sizes.HEAD)
    kinds = ("full_attention", "sliding_attention")
    return {
        "inputs_embeds": drawn(length, 2 * model.config.backbone_hidden_size),
        "shared_kv_states": {kind: (drawn(*shape), drawn(*shape)) for kind in kinds},
    }


def vision_model(name, *, seed=0, **overrides):
    arguments = {"num_classes": 48} | zoo_timm.ARGUMENTS.get(name, {}) | overrides
    # Some convolutional families have one size only, of up to 85 million parameters.
    model = _built(lambda: _from_timm(name, arguments), seed, most_parameters=9e7)
    stock = model.pretrained_cfg
    side = stock["input_size"][-1] if stock.get("fixed_input_size") else 96
    model.image_side = arguments.get("img_size", side)
    _calibrate(model)
    return model


def images_for(model, *, batch=2):
    """A tensor, to pass by position: timm's models differ in what they call it."""
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(batch, 3, model.image_side, model.image_side, generator=generator)
    return images.to(next(model.parameters()).device)


def _calibrate(model):
    """With stock running statistics, the image fades out of a deep convolutional network."""
    norms = [each for each in model.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    if not norms:
        return
    for norm in norms:
        norm.train().momentum = 1.0
    with torch.no_grad():
        model(images_for(model, batch=4))
    for norm in norms:
        norm.eval().momentum = 0.1
        norm.running_var += 0.1  # A nearly constant channel would magnify rounding errors.


def _from_timm(name, arguments):
    import timm

    try:
        return timm.create_model(name, **arguments)
    except TypeError as error:
        if "multiple values" not in str(error):
            raise
    # This entry point fixes its sizes, though the class behind it takes any.
    family = sys.modules[timm.models.model_entrypoint(name).__module__]
    stock = family.build_model_with_cfg

    def resized(*args, **kwargs):
        return stock(*args, **kwargs | arguments)

    with mock.patch.object(family, "build_model_with_cfg", resized):
        return timm.create_model(name)


def _vision_names():
    import timm

    families = (
        each for each in timm.list_modules() if each not in zoo_timm.FAMILIES_WITHOUT_LINEAR
    )
    members = (timm.list_models(module=family) for family in families)
    return sorted(min(names, key=lambda name: name not in zoo_timm.ARGUMENTS) for names in members)


def _causal_classes():
    from transformers.models.auto import modeling_auto

    return modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES


def _built(build, seed, most_parameters):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        sizes = {}
        # Some constructors read values, which the meta device lacks.
        with torch.device("meta"), contextlib.suppress(NotImplementedError, RuntimeError):
            sizes = {name: each.numel() for name, each in build().named_parameters()}
        if sum(sizes.values()) > most_parameters:
            raise ValueError(
                f"{sum(sizes.values())} parameters, most in {max(sizes, key=sizes.get)}"
            )
        torch.default_generator.manual_seed(seed)
        model = build().eval()
        _redraw(model)
    return model


def _redraw(model):
    """Stock initial weights leave a branch far smaller than the residual, or at exactly zero."""
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point() or not parameter.numel():
            continue
        owner, _, leaf = name.rpartition(".")
        if leaf in ("A_log", "dt_bias") or leaf.startswith("time_"):
            continue  # These keep a recurrence stable.
        if parameter.squeeze().dim() > 1 or (leaf == "weight" and parameter.dim() > 1):
            convolves = isinstance(model.get_submodule(owner), nn.modules.conv._ConvNd)
            fan_in = parameter[0].numel() if convolves else parameter.shape[-1]
            parameter.normal_(std=fan_in**-0.5)
        elif "bias" in leaf:
            parameter.normal_(std=0.1)
        elif parameter.abs().max() < 0.05:
            parameter.uniform_(0.25, 0.75)
        else:
            parameter.mul_(torch.empty_like(parameter).uniform_(0.8, 1.2))
