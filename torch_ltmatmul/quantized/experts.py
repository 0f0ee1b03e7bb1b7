"""Experts whose frozen stacks are stored in FP8."""

import warnings
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from .._classes import Method, Override, override_of, replace_class, subclass
from .._libraries import is_copying_to_train, is_placing_adapter
from .._pickled_weight import pickled
from .._stacked import (
    FROZEN_GATE,
    PATCHED,
    Operand,
    Stack,
    binder,
    foreign_choice,
    functions_of,
    gate_of,
    run,
    stack_keys,
)
from .._torch_private import without_subclasses
from .._unscaled import (
    THAW,
    WEIGHT_DTYPE,
    guard,
    holders,
    is_guarded,
    is_stored_form,
    release,
    unwritable,
)
from .layer import checked_weight, keeping_dtypes, misfits
from .stacks import stored_stack, thawed_stack, widened_scale_name
from .weights import FrozenWeight

_NAME = "_lt_name"  # in a frozen module's __dict__: its name in the model


class FrozenExperts(nn.Module):
    """What a class of experts gains while one of its stacks is frozen.

    The stack keeps its name and its shape, and its scale is the buffer of that name with `_scale`.
    """

    compute_dtype: torch.dtype

    def _label(self) -> str:
        return f"the experts {vars(self).get(_NAME) or type(self).__name__}"

    def _frozen(self) -> list[Stack]:
        return [stack for key in stack_keys(self) if (stack := Stack(self, key)).is_frozen]

    def _guard(self) -> None:
        for stack in self._frozen():
            guard(stack.weight, self, stack.key)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        stack = Stack(self, name)
        if stack.is_frozen and isinstance(param, nn.Parameter):
            if not is_stored_form(param):
                raise unwritable(self._label())
            for donor in holders(param)[:1]:  # a tie to other frozen experts takes their scale too
                self._buffers[stack.scale_key] = donor._buffers[stack.scale_key].clone()
            guard(param.requires_grad_(False), self, name)
        super().register_parameter(name, param)

    def __getattr__(self, name: str) -> Any:
        if name.endswith("_proj") and not torch.compiler.is_compiling():
            # FSDP and Accelerate put parameters in place without registering them.
            weight = vars(self).get("_parameters", {}).get(name)
            if weight is not None and Stack(self, name).is_frozen:
                if is_placing_adapter():  # which would be rounded to FP8
                    return torch.empty(0, dtype=self.compute_dtype, device=weight.device)
                if type(weight) is nn.Parameter:
                    guard(weight, self, name)
        return super().__getattr__(name)

    def _operand(self, key: str) -> Operand:
        scale = self._buffers.get(f"{key}_scale")
        if scale is None:
            return getattr(self, key), None
        changes: Any = None
        weight: Any = self._parameters.get(key)
        if weight is None:
            changes = getattr(self, "parametrizations", {})
            changes = changes[key] if key in changes else None  # noqa: SIM401 - a ModuleDict
            # A replica of nn.DataParallel has it as a plain attribute.
            weight = getattr(self, key) if changes is None else changes.original
        weight = checked_weight(self, weight, key)
        if changes is None:
            return weight, scale
        # PEFT adds an adapter to a stack as a parametrization, which must get the real values.
        real = thawed_stack(Stack(self, key), weight, scale, self.compute_dtype)
        for change in changes:
            real = change(real)
        return real.to(self.compute_dtype), None

    def _thaw_in_place(self, stack: Stack) -> None:
        """The parameter stays the same object, since a caller or an optimizer may have it."""
        weight = stack.weight
        if not is_guarded(weight):
            return
        owners, scale = holders(weight), self._buffers[stack.scale_key]
        with without_subclasses():
            values = thawed_stack(stack, weight.detach(), scale, self.compute_dtype)
        release(weight)
        weight.data = values
        for owner in owners:
            thaw_stack(Stack(owner, stack.key), weight)

    def _thaw_to_train(self) -> None:
        warnings.warn(
            "a frozen FP8 stack was asked for a gradient, so its experts are now unquantised "
            "and train. To keep it frozen, leave its requires_grad False",
            stacklevel=5,
        )
        for stack in self._frozen():
            self._thaw_in_place(stack)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FrozenExperts":
        kept = [t for s in self._frozen() for t in (s.weight, self._buffers[s.scale_key])]
        with without_subclasses():
            super()._apply(keeping_dtypes(fn, kept), recurse)  # type: ignore[no-untyped-call]
        self._guard()
        scale = self.get_buffer(self._frozen()[0].scale_key)
        self.compute_dtype = fn(scale.new_empty(0, dtype=self.compute_dtype)).dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        with without_subclasses():  # so that it holds plain tensors
            super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_faults(self, state: dict[str, Any], prefix: str) -> Iterator[str]:
        yield from misfits(self, state, prefix)
        for stack in self._frozen():
            name = prefix + stack.key
            weight, scale = state.get(name), state.get(f"{name}_scale")
            if not isinstance(weight, Tensor) or (
                weight.dtype == WEIGHT_DTYPE and scale is not None
            ):
                continue
            # Copying would round it to FP8, or put it beside another weight's scale.
            is_real = scale is None and weight.is_floating_point() and weight.itemsize > 1
            if not (is_real and is_guarded(stack.weight)):
                yield (
                    f"{name} must be {WEIGHT_DTYPE} with its {stack.scale_key}, or unquantised "
                    f"without one and loaded before sharding, but got {weight.dtype} "
                    f"{'without' if scale is None else 'with'} a scale"
                )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Nothing is copied or thawed unless all of it can be."""
        for stack in self._frozen():  # a saved folder may have real values beside the scale
            name, own = prefix + stack.key, self.get_buffer(stack.scale_key)
            if name in state and widened_scale_name(name) in state:
                state[f"{name}_scale"] = scale = state.pop(widened_scale_name(name))
                if (state[name].shape, scale.shape) == (stack.weight.shape, own.shape):
                    state[name] = stored_stack(stack, state[name], scale.float())
        if faults := [*self._load_faults(state, prefix)]:
            rest[-1].extend(faults)
            return
        for stack in self._frozen():
            weight, scale = state.get(prefix + stack.key), state.get(prefix + stack.scale_key)
            if isinstance(scale, Tensor):  # assign=True would adopt its dtype
                state[prefix + stack.scale_key] = scale.float()
            elif isinstance(weight, Tensor):
                warn_of_wide_state()
                self._thaw_in_place(stack)
                self._load_from_state_dict(state, prefix, *rest)  # perhaps the stock class's now
                return
        super()._load_from_state_dict(state, prefix, *rest)
        self._guard()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        stacks = {stack.key: pickled(stack.weight) for stack in self._frozen()}
        return state | {"_parameters": self._parameters | stacks}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own, buffers = state["_parameters"], state["_buffers"]
        stacks = {key: own[key].weight for key in own if f"{key}_scale" in buffers}
        super().__setstate__(state | {"_parameters": own | stacks})  # type: ignore[no-untyped-call]
        self._guard()
        if is_copying_to_train():
            next(iter(stacks.values())).requires_grad_().requires_grad_(False)


def warn_of_wide_state() -> None:
    warnings.warn(
        "frozen experts were loaded with unquantised weights, so they are unquantised now. Call "
        "quantize_weights to freeze them again",
        stacklevel=1,
    )


def make_forward(stock: type[nn.Module], name: str) -> Method:
    """No other implementation knows of the scales, so there is nothing to fall back on."""
    bind, functions = binder(stock), functions_of(stock)
    own: Any = next(kind for kind in stock.__mro__ if override_of(kind) is None)
    recognised = own.forward

    def forward(self: FrozenExperts, *args: Any, **kwargs: Any) -> Tensor:
        if why := PATCHED if own.forward is not recognised else foreign_choice(functions, self):
            raise RuntimeError(
                f"only our op can run {self._label()}, which are frozen, but {why}. Undo that, "
                f"or {THAW}"
            )
        call = bind(args, kwargs)
        if call is None:
            raise TypeError(
                f"{self._label()} take an input, indices and routing weights, but got "
                f"{len(args)} arguments and {list(kwargs)}"
            )
        first, last = stack_keys(self)
        with without_subclasses():
            operands = self._operand(first), self._operand(last)
            return run(self, self.__dict__[FROZEN_GATE], call, *operands)

    # Dynamo limits the compilations of each code object, so classes must not share one.
    forward.__code__ = forward.__code__.replace(co_name=name)
    return wraps(getattr(stock, name))(forward)


def frozen_stacks(model: nn.Module) -> dict[str, Stack]:
    """By each name that the weight has."""
    return {
        f"{name}.{stack.key}".removeprefix("."): stack
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, FrozenExperts)
        for stack in module._frozen()
    }


def freeze_stack(stack: Stack, frozen: FrozenWeight, name: str) -> None:
    """The module stays the same object, with its hooks."""
    module, state = stack.module, vars(stack.module)
    if not isinstance(module, FrozenExperts):
        state["compute_dtype"], state[FROZEN_GATE] = stack.weight.dtype, gate_of(module)
        override = Override(type(module), "forward", make_forward, True, FrozenExperts)
        replace_class(module, type(module), subclass(override))
    state[_NAME] = name
    module.register_buffer(stack.scale_key, frozen.scales.weight_scale)
    setattr(module, stack.key, frozen.weight)


def thaw_stack(stack: Stack, weight: nn.Parameter) -> None:
    """Undoes `freeze_stack`, given the real weight."""
    module = stack.module
    module._parameters[stack.key] = weight
    del module._buffers[stack.scale_key]
    if not module._frozen():
        for kind in type(module).__mro__:
            if (override := override_of(kind)) and override.mixin is FrozenExperts:
                replace_class(module, kind, override.stock)
        for key in ("compute_dtype", FROZEN_GATE, _NAME):
            del vars(module)[key]
