"""The loss of transformers' causal language models, which they get from `loss_function`."""

import inspect
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from ..._libraries import is_transformers_model
from ..._library import ops
from ...functional import cross_entropy, linear_cross_entropy
from .patches import names_in
from .pending import Pending, computed
from .probing import DTYPES, drawing

_HOME = "transformers.loss.loss_utils"
_PARAMETERS = {
    "ForCausalLMLoss": "logits labels vocab_size num_items_in_batch ignore_index shift_labels",
    "fixed_cross_entropy": "source target num_items_in_batch ignore_index",
}

# The library's module, and its functions and PyTorch's as they were when they were checked.
_checked: dict[str, Any] = {}


def _is_original(function: Any, module: Any) -> bool:
    return getattr(function, "__globals__", None) is vars(module)


def _is_next_token_loss(function: Any) -> bool:
    with drawing() as draw:
        logits, labels = draw(2, 4, 5), torch.tensor([[1, 4, -100, 0], [2, 2, 3, 1]])
        total = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum")
        losses = torch.stack([function(logits, labels, 5), function(logits, labels, 5, 7)])
        return torch.allclose(losses, total / torch.tensor([5, 7]))


def _check_library() -> None:
    """A release that gives its loss another option or another meaning is left alone."""
    home = sys.modules.get(_HOME)
    if _checked or home is None or not _is_original(F.cross_entropy, F):
        return
    functions: dict[str, Any] = {name: getattr(home, name, None) for name in _PARAMETERS}
    for name, function in functions.items():
        if not _is_original(function, home):
            return
        if list(inspect.signature(function).parameters) != [*_PARAMETERS[name].split(), "kwargs"]:
            return
    if _is_next_token_loss(functions["ForCausalLMLoss"]):
        _checked.update(functions, home=home, cross_entropy=F.cross_entropy)


def _is_stock_loss(function: object) -> bool:
    return (
        len(_checked) > 0
        and function is _checked["ForCausalLMLoss"]
        and _checked["home"].fixed_cross_entropy is _checked["fixed_cross_entropy"]
        and F.cross_entropy is _checked["cross_entropy"]
    )


def has_causal_loss(model: Any) -> bool:
    kind = type(model)
    names = (name for base in kind.__mro__ for name in names_in(vars(base).get("forward")))
    if not is_transformers_model(model) or "loss_function" not in names:
        return False
    _check_library()
    is_property = isinstance(inspect.getattr_static(kind, "loss_function"), property)
    return is_property and _is_stock_loss(model.loss_function)


def _fits(logits: Any, labels: Any, vocab_size: int) -> bool:
    source = logits.input if isinstance(logits, Pending) else logits
    if type(source) is not Tensor or type(labels) is not Tensor or source.dtype not in DTYPES:
        return False
    shape = logits.shape
    is_whole = shape[-1] == vocab_size and labels.numel() == shape[:-1].numel()
    return is_whole and labels.dtype == torch.int64


def loss_of_logits(logits: Tensor, target: Tensor, count: Any, ignore_index: int) -> Tensor:
    """The losses' sum over `count`. Like stock's, it lets its caller overwrite the logits."""
    if count is None:
        count = target.ne(ignore_index).sum()
    elif not isinstance(count, Tensor):
        count = logits.new_full((), count, dtype=torch.float32)
    if logits.requires_grad and not torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        total: Tensor = ops._early_loss(logits, target, count, ignore_index)
    else:
        total = cross_entropy(logits, target, ignore_index=ignore_index, reduction="sum")
    quotient: Tensor = total / count
    return quotient


def causal_loss(
    logits: Any,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **kwargs: Any,
) -> Any:
    """transformers' `ForCausalLMLoss`. A compiler gets that itself for logits that exist."""
    target = labels if shift_labels is None else shift_labels
    is_pending = isinstance(logits, Pending) and logits.is_fusible()
    if not is_pending:
        logits = computed(logits)
    if (is_compiling() and not is_pending) or not _fits(logits, target, vocab_size):
        options = num_items_in_batch, ignore_index, shift_labels
        stock = _checked["ForCausalLMLoss"]
        return stock(computed(logits), labels, vocab_size, *options, **kwargs)
    if shift_labels is None:
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = target.reshape(logits.shape[:-1]).to(logits.device)
    count = num_items_in_batch
    if isinstance(count, Tensor):
        count = count.to(logits.device)
    if not is_pending:
        return loss_of_logits(logits, target, count, ignore_index)
    parameters, cap = logits.head._parameters, logits.cap
    loss = linear_cross_entropy(
        logits.input,
        parameters["weight"],
        target,
        parameters["bias"],
        ignore_index=ignore_index,
        reduction="mean" if count is None else "sum",
        scale=logits.scale if cap is None else logits.scale * cap,
        softcap=cap,
    )
    return loss if count is None else loss / count


def make_property(stock: type[nn.Module], name: str) -> Any:
    """`loss_function`, which is ours whenever it would have been the unpatched causal loss."""
    _check_library()  # for a model that was converted in another process
    inherited: Any = inspect.getattr_static(stock, name)
    get_stock = inherited.fget

    def get(self: nn.Module) -> Any:
        function = get_stock(self)
        return causal_loss if _is_stock_loss(function) else function

    return property(get, inherited.fset, inherited.fdel)
