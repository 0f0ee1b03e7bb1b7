"""Every private PyTorch name that the package uses. tests/package holds the others to that.

Any release may rename one. It is then reported once, and what needs it takes a slower way or
refuses. `nn.Module`'s `_parameters`, `_buffers`, `_modules` and overridable methods are exempt.
"""

import logging
import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import fx, nn
from torch.nn.modules import module as torch_module

_MISSING = object()


def _message(path: str, cost: str) -> str:
    return f"PyTorch {torch.__version__} has no {path.replace(':', '.')}, so {cost}"


@cache
def _report(path: str, cost: str) -> None:
    # Not a warning, which `-W error` would turn into a failed import.
    logging.getLogger("torch_ltmatmul").warning("torch_ltmatmul: %s", _message(path, cost))


def _lookup(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return _MISSING


def _find(path: str, cost: str, default: Any = None) -> Any:
    """The value of `"module:attribute"`, or else `default`."""
    if (found := _lookup(path)) is _MISSING:
        _report(path, cost)
        return default
    return found


def _require(path: str, cost: str) -> Any:
    if (found := _lookup(path)) is _MISSING:
        raise RuntimeError(_message(path, cost))
    return found


# ---- Calls

FakeTensor = _find(
    "torch._subclasses.fake_tensor:FakeTensor",
    "compile_options rewrites nothing, and traces on fake tensors get stock layers and no FP8",
)
FunctionalTensor = _find(
    "torch._subclasses.functional_tensor:FunctionalTensor",
    "traces on functional tensors get stock layers and no FP8",
)


def without_python_frame(overload: Any) -> Any:
    """The builtin that an op's overload forwards its calls to."""
    if not hasattr(overload, "_op"):
        _report("OpOverload:_op", "a call of linear takes a little more host time")
    return getattr(overload, "_op", overload)


_HAS_VERSION = _find("torch:Tensor._version", "q, k and v do not share their input") is not None


def version_of(tensor: torch.Tensor) -> object:
    """It is equal from one call to the next only if nothing has written into the tensor."""
    return tensor._version if _HAS_VERSION else object()


def is_in_autograd_function() -> bool:
    """Where grad mode is off. A function's forward stops forward-mode AD too; no_grad does not."""
    cost = "logits=False refuses a model that reads its logits under no_grad"
    is_on = _find("torch._C:_is_fwd_grad_enabled", cost, default=lambda: False)
    return not is_on() and not torch.is_inference_mode_enabled()


def _no_frozen_layers() -> Any:
    raise RuntimeError(_message(_WITHOUT_SUBCLASSES, "frozen layers cannot be made or run"))


# A context in which tensor subclasses' `__torch_function__` is not called.
_WITHOUT_SUBCLASSES = "torch._C:DisableTorchFunctionSubclass"
without_subclasses = _find(_WITHOUT_SUBCLASSES, "frozen layers are refused", _no_frozen_layers)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    """Makes a tensor of any subclass pass for an `nn.Parameter`."""
    vars(tensor)["_is_param"] = True


# ---- Modules

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _can_see_hooks() -> bool:
    state = vars(nn.Module())
    hidden = [f"torch.nn:Module.{name}" for name in _HOOKS if name not in state]
    global_hooks = (f"torch.nn.modules.module:_global{name}" for name in _HOOKS)
    hidden += [path for path in global_hooks if _lookup(path) is _MISSING]
    for path in hidden:
        _report(path, "every module counts as hooked, and blocks call their layers one by one")
    return not hidden


def has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def has_hooks(module: nn.Module) -> bool:
    return any(vars(module)[name] for name in _HOOKS)


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling `module` runs more than its class's forward."""
    state = module.__dict__  # quicker than attributes, on a class with a __getattr__
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        # Dynamo sets a guard when a method is read, but none for a key that `state` lacks.
        or module.forward is None
        or "forward" in state
    )


if not _can_see_hooks():  # decided here, because two of them run on each call of a block
    _always: Any = lambda *_: True  # noqa: E731
    has_global_hooks = has_hooks = is_intercepted = _always


def is_under_fsdp(module: nn.Module) -> bool:
    """After a rename, a frozen layer refuses the weight that FSDP's mixed precision has widened."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def is_in_state_dict(module: nn.Module, key: str) -> bool:
    """Whether the parameter or buffer `key` is saved with `module`."""
    if not hasattr(module, "_non_persistent_buffers_set"):
        path = "torch.nn:Module._non_persistent_buffers_set"
        raise RuntimeError(_message(path, "a checkpoint cannot be matched to the model"))
    return key not in module._non_persistent_buffers_set


# ---- Compilers and exporters

_HAS_EXPORTING = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """In PyTorch 2.11, Dynamo takes `torch.compiler.is_exporting()` for True in every trace.

    2.16 has mended that, and has no such flag.
    """
    return torch.compiler._is_exporting_flag if _HAS_EXPORTING else torch.compiler.is_exporting()


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, which would import Dynamo at once."""
    disable = _find("torch:_disable_dynamo", "the import is slower", torch.compiler.disable)
    return disable(function)  # type: ignore[no-any-return]


def only_inlined(function: Callable[..., Any]) -> None:
    """Dynamo still traces calls of `function`. One from eager code stays eager throughout."""
    module, cost = "torch._C._dynamo.eval_frame", "adapters on frozen experts cannot be compiled"
    setter = _find(f"{module}:set_code_exec_strategy", cost)
    strategy = _find(f"{module}:_FrameExecStrategy", cost)
    action = _find(f"{module}:_FrameAction", cost)
    if setter and strategy and action:
        setter(function.__code__, strategy(action.SKIP, action.SKIP))


# A dispatch mode that every compiler and exporter runs its graph through.
TracingMode = (
    _find("torch._subclasses.functional_tensor:FunctionalTensorMode", "the import is slower")
    or import_module("torch.fx.experimental.proxy_tensor").ProxyTorchDispatchMode
)


def is_compiling_ahead_of_time() -> bool:
    """Whether AOTInductor may be at work on this thread."""
    cost = "compiled graphs hold stock ops in the place of those of ours that take a dtype"
    return bool(_find("torch._inductor.virtualized:V.aot_compilation", cost, default=True))


def inductor_modes() -> dict[str, dict[str, Any]]:
    """The options behind each `mode` of `torch.compile`."""
    return dict(_require("torch._inductor:list_mode_options", "compile_options cannot work")())


def register_graph_pass(kind: type) -> None:
    """Lets Inductor cache what passes of this class make."""
    path = "torch._inductor.custom_graph_pass:CustomGraphPass"
    _require(path, "compile_options cannot work").register(kind)


def checkpoint_contexts(graph: fx.Graph) -> Any:
    """The `context_fn` of the checkpoint whose body is `graph`, if it has one.

    A renamed key looks like an absent one. The policy then saves none of our GEMMs, and backward
    runs them again.
    """
    module = graph.owning_module
    return None if module is None else module.meta.get("_checkpoint_context_fn")


# ---- DTensor


def replicates_implicitly() -> bool:
    """Whether the caller is inside `implicit_replication()`."""
    path = "torch.distributed.tensor:DTensor._op_dispatcher._allow_implicit_replication"
    return bool(_find(path, "our ops ignore implicit_replication, and refuse plain operands"))
