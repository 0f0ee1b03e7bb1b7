"""`logits=False`: a `forward` during which the model's head returns pending logits."""

import inspect
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._classes import Method
from ..._libraries import is_hooked, moves_input
from ..._torch_private import has_global_hooks, is_intercepted
from ...nn import Linear
from .loss import causal_loss
from .patches import names_in, passing_for
from .pending import Pending, computed

HEAD = "_lt_head"  # in a model's __dict__: the name of the child that gives the logits, or ""


def head_name(model: Any) -> str:
    """Pending logits stay in the `forward` that takes the loss, and out of autograd functions."""
    names = names_in(type(model).forward)
    if "loss_function" in names and "apply" not in names:
        with suppress(NotImplementedError, AttributeError):  # models without a head
            head = model.get_output_embeddings()
            return next((key for key, child in model.named_children() if child is head), "")
    return ""


def is_bare(head: Any) -> bool:
    """Whether calling `head` does no more than `F.linear` on its parameters."""
    if type(head) not in (Linear, nn.Linear) or has_global_hooks():
        return False
    if is_intercepted(head) and is_hooked(head):
        return False
    parameters = head._parameters
    return "weight" in parameters and "bias" in parameters


def is_called(model: nn.Module, forward: Method) -> bool:
    """Whether `model.forward` is `forward`, or says that it wraps it, as the trainers' do."""

    def is_it(each: object) -> bool:
        return getattr(each, "__func__", each) is forward

    return is_it(inspect.unwrap(model.forward, stop=is_it))


class _Deferring:
    """Hides `head` from the model for one call. To other threads it is the head itself."""

    def __init__(self, head: nn.Module) -> None:
        self.head, self.thread = head, None if is_compiling() else get_ident()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        head = self.head
        is_own = is_compiling() or self.thread in (None, get_ident())
        if is_own and len(args) == 1 and not kwargs and type(args[0]) is Tensor and is_bare(head):
            is_plain = type(head._parameters["weight"]) in (nn.Parameter, Tensor)
            if is_plain and not args[0].is_meta and not moves_input(head, args[0].device):
                return Pending(head, args[0], Pending.modes_for(args[0]))
        return head(*args, **kwargs)


def _without_logits(output: Any) -> Any:
    if isinstance(output, tuple):
        has_pending = any(isinstance(each, Pending) for each in output)
        # The losses come first, and have no dimensions.
        for index, each in enumerate(output):
            is_real = isinstance(each, Tensor) and each.ndim > 1 and each.is_floating_point()
            if isinstance(each, Pending) or (is_real and not has_pending):
                after = computed(output[index + 1 :])
                return (*output[:index], None, *after) if index else computed(output)
    if isinstance(output, dict):
        drops = output.get("loss") is not None
        kept = {k: computed(v) for k, v in output.items() if not (drops and k == "logits")}
        return type(output)(**kept)
    return computed(output)


def make_forward(stock: type[nn.Module], name: str) -> Method:
    original = getattr(stock, name)
    parameters = list(inspect.signature(original).parameters.values())[1:]
    positional = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    position = positional.index("labels") if "labels" in positional else None

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(getattr(stock, name), self, *args, **kwargs)
        is_positional = position is not None and position < len(args)
        labels = args[position] if is_positional else kwargs.get("labels")  # type: ignore[index]
        key = getattr(self, HEAD, None)  # a trainer's wrapper may call this method after `revert`
        if labels is None or key is None or not self.training:
            return run()
        head = self._modules.get(key)
        if not is_bare(head) or self.loss_function is not causal_loss:
            return _without_logits(run())
        if is_compiling():  # Dynamo cannot follow a change of __dict__, and only traces this one
            self._modules[key] = _Deferring(head)
            try:
                return _without_logits(run())
            finally:
                self._modules[key] = head
        # An entry of __dict__ hides the child from the model's code, and from nothing else.
        self.__dict__[key] = _Deferring(head)
        try:
            return _without_logits(run())
        finally:
            self.__dict__.pop(key, None)

    return passing_for(original, forward)  # type: ignore[no-any-return]
