"""Describes what a program can call: op schemas, import paths, signatures and option names."""

import importlib
import inspect
import pkgutil

import torch

import torch_ltmatmul as lt

UNLISTED = {"flops": ["GEMM_OPS"], "testing": ["poisoned_memory", "unmeasured_gpu"]}


def schemas():
    names = torch._C._dispatch_get_all_op_names()
    ours = sorted(name.split("::")[1] for name in names if name.startswith("torch_ltmatmul::lt_"))
    return {name: str(getattr(torch.ops.torch_ltmatmul, name).default._schema) for name in ours}


def parameters(function):
    """Each parameter as `[name, kind, default]`, where a required one has no third entry."""
    return [
        [each.name, each.kind.name, *([] if each.default is each.empty else [repr(each.default)])]
        for each in inspect.signature(function).parameters.values()
    ]


def _is_ours(value):
    return getattr(value, "__module__", "").startswith(lt.__name__)


def _public_modules():
    yield lt
    for module in pkgutil.iter_modules(lt.__path__):
        if not module.name.startswith("_"):
            yield importlib.import_module(f"{lt.__name__}.{module.name}")


def _exports(module):
    """A module's `__all__`, or else the package's public names that it defines."""
    values = {name: vars(module).get(name) for name in lt.__all__}
    own = [name for name in values if getattr(values[name], "__module__", 0) == module.__name__]
    return getattr(module, "__all__", own + UNLISTED.get(module.__name__.rpartition(".")[2], []))


def callables():
    """The parameters of each public function, class and method, by `module:qualified.name`."""
    found = {}
    for module in _public_modules():
        for name in _exports(module):
            value, path = getattr(module, name), f"{module.__name__}:{name}"
            is_class = inspect.isclass(value)
            is_plain = not callable(value) or (is_class and issubclass(value, list | Exception))
            found[path] = None if is_plain else parameters(value)
            for key, member in vars(value).items() if is_class else ():
                if _is_ours(member) and (key == "__call__" or not key.startswith("_")):
                    found[f"{path}.{key}"] = parameters(member)
                elif isinstance(member, property) and not key.startswith("_"):
                    found[f"{path}.{key}"] = None
    return found


def options():
    return {
        "routes": list(importlib.import_module("torch_ltmatmul.routes").ROUTES),
        "activations": list(lt.activations.STOCK),
        "scalings": list(lt.functional.SCALINGS),
    }
