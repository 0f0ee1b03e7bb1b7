"""Tiny models with PEFT's LoRA, in pairs of a converted and a stock one."""

import copy

import pytest
import torch

import torch_ltmatmul as lt
from tests.support.kinds import counted
from tests.support.stock_models import assert_same_function, llama

peft = pytest.importorskip("peft")


def config(targets="all-linear", **options):
    """Its adapters do not start at zero, and their scale is not 1."""
    defaults = {"r": 4, "lora_alpha": 6, "init_lora_weights": False}
    return peft.LoraConfig(target_modules=targets, **defaults | options)


def with_lora(model, targets="all-linear", **options):
    torch.manual_seed(2)
    return peft.get_peft_model(model, config(targets, **options)).eval()


def pair(make=llama, targets="all-linear", device="cpu", **options):
    stock = with_lora(make().to(device), targets, **options)
    return lt.convert(copy.deepcopy(stock)), stock


def lora_calls(calls):
    return calls["lora_linear"], calls["lora_block"]


def compared(model, stock, input=None):
    """Asserts the same values and gradients, and returns the `lora_calls`."""
    with counted() as calls:
        assert_same_function(model, stock, input)
    return lora_calls(calls)


def layer_of(model, name):
    return next(module for path, module in model.named_modules() if path.endswith(name))
