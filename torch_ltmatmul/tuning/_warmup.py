"""Planning ahead of the first batch."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._libraries import unwrapped
from .._library import ops
from .._ops import OPS
from .._switches import switched_on
from .._unscaled import Unscaled, plain
from ..conversion.adapters import LORA_A, Operands, device_of, inside, is_taken, run_layer
from ..conversion.kinds import lora
from ..conversion.layers import ORIGIN, operands, scaling_of
from ..conversion.recipe import RECIPE, FusedOp, Modules, Residual, resolve
from ..functional import LoraLayer
from ..nn import Float8Linear, Linear, LinearActivation
from ..nn._blocks import Block, can_bypass
from ..quantized import QuantizedLinear

_FEWEST_TOKENS_TO_FUSE = 128  # in our own GEMM, as in routes/rules.cpp


def _alignment(tensor: Tensor) -> int:
    """In bytes, up to the 256 that cuBLASLt can use. A storage starts at such a boundary."""
    return math.gcd(int(tensor.storage_offset()) * tensor.element_size(), 256)


class _Call(NamedTuple):
    """What a module's forward comes to. The first of `tensors` is the weight the input meets."""

    function: Callable[..., Tensor]
    tensors: dict[str, Tensor]
    options: dict[str, Any]
    backward: bool
    input_dtype: torch.dtype
    adds_input: bool = False

    def configuration(self) -> Hashable:
        """Equal for two calls that need the same plans."""
        layouts = tuple(
            (name, t.device, t.dtype, t.shape, t.stride(), _alignment(t), t.requires_grad)
            for name, t in self.tensors.items()
        )
        options = tuple(self.options.items())
        return self.function, layouts, options, self.backward, self.input_dtype, self.adds_input

    def may_run_own_gemm(self) -> bool:
        in_fp8 = self.options.get("fp8") or self.options.get("scaling")
        return self.options.get("activation", "none") != "none" and not in_fp8


def _call(
    module: nn.Module,
    op: str,
    options: dict[str, Any],
    **operands: Tensor | None,
) -> _Call:
    tensors = {name: t for name, t in operands.items() if t is not None}
    absent = dict.fromkeys(name for name in operands if name not in tensors)
    if isinstance(module, QuantizedLinear):
        # It trains no weight, but the adapters before it need its input's gradient.
        trainable, input_dtype = True, module.compute_dtype
    else:
        trainable = any(t.requires_grad for t in tensors.values())
        input_dtype = next(iter(tensors.values())).dtype
    backward = module.training and trainable and torch.is_grad_enabled()
    return _Call(OPS[op].function, tensors, options | absent, backward, input_dtype)


def _options(module: nn.Module, *names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names}


def _fused_call(
    module: nn.Module,
    op: str,
    layers: list[nn.Module],
    activation: str,
    fp8: str | None,
    **options: Any,
) -> _Call:
    if op != "linear":
        options["fp8"] = fp8
    elif fp8 is not None:
        op, options["scaling"] = "linear_fp8", fp8
    tensors = OPS[op].operands(map(operands, layers))
    return _call(module, op, options | {"activation": activation}, **tensors)


def _run_adapted(
    input: Tensor, fused: FusedOp | None, residual: Any = None, **given: Any
) -> Tensor:
    paths = fused.layers if fused else ("",)
    layers = {path: tuple(given[path + key] for key in LoraLayer._fields) for path in paths}
    # Dropout draws its masks from the generator of the input's device.
    with torch.random.fork_rng([input.device] * input.is_cuda):
        return fused.run(layers, input, input, residual) if fused else run_layer(input, layers[""])


def _adapted_call(first: Any, fused: FusedOp | None, layers: Sequence[Operands]) -> _Call:
    """Of a block with adapters whose `first` layer is given, or without `fused`, of that alone."""
    tensors: dict[str, Tensor] = {}
    options: dict[str, Any] = {"fused": fused}
    for path, layer in zip(fused.layers if fused else ("",), layers, strict=True):
        for key, value in zip(LoraLayer._fields, layer, strict=True):
            if isinstance(value, Tensor):
                tensors[path + key] = plain(value) if type(value) is Unscaled else value
            else:
                options[path + key] = value
    trains = first.training and any(t.requires_grad for t in tensors.values())
    dtype = getattr(unwrapped(first), "compute_dtype", None) or layers[0][0].dtype
    return _Call(_run_adapted, tensors, options, trains and torch.is_grad_enabled(), dtype)


def _recipe_calls(block: nn.Module, modules: Modules) -> Iterator[_Call]:
    for step in vars(block)[RECIPE].steps:
        fused = step.fused if isinstance(step, Residual) else step
        if isinstance(fused, FusedOp):
            layers = [modules[path] for path in fused.layers]
            order = {} if fused.gate_first else {"gate_first": False}
            if isinstance(layers[0], tuple):
                call = _adapted_call(block.get_submodule(fused.layers[0]), fused, layers)
            else:
                call = _fused_call(block, fused.op, layers, fused.activation, fused.fp8, **order)
            yield call._replace(adds_input=isinstance(step, Residual) and step.adds_in_op(modules))


def _own_calls(module: nn.Module) -> Iterator[_Call]:
    if isinstance(module, LinearActivation):
        options = _options(module, "activation")
        yield _call(module, "linear", options, weight=module.weight, bias=module.bias)
    elif isinstance(module, Float8Linear):
        options = _options(module, "scaling", "grad_dtype", "fast_accum")
        yield _call(module, "linear_fp8", options, weight=module.weight, bias=module.bias)
    elif isinstance(module, QuantizedLinear):
        yield _call(
            module,
            "linear_fp8",
            _options(module, "scaling"),
            weight=plain(module.weight).detach(),
            bias=module.bias,
            weight_scale=module.weight_scale,
            input_scale=module.input_scale,
        )
    elif isinstance(module, Linear) or ORIGIN in vars(module):  # the latter for a Conv1D
        yield _fused_call(module, "linear", [module], "none", scaling_of(module))


def _calls(module: nn.Module, bypassed: frozenset[nn.Module] = frozenset()) -> Iterator[_Call]:
    """The calls that running `module` makes. A block that cannot fuse counts as its layers."""
    if isinstance(module, Block):
        layers = [module.get_submodule(name) for name in module.layer_names]
        if can_bypass(*layers, fp8=module.fp8):
            op, activation, recompute = module.op_name, module.activation, module.recompute
            yield _fused_call(module, op, layers, activation, module.fp8, recompute=recompute)
            return
        if lora.has_block_forward(module) and (
            found := lora.block_layers(module, device_of(module))
        ):
            name: Any = module.op_name
            fused = FusedOp(name, module.layer_names, module.activation, None)
            yield _adapted_call(layers[0], fused, found)
            return
    if is_taken(module) and module not in bypassed:
        layer = inside(module, device_of(module))
        if not isinstance(layer, str) and layer[LORA_A] is not None:
            yield _adapted_call(module, None, [layer])
            return
    if module not in bypassed:
        recipe = vars(module).get(RECIPE)
        if recipe is not None and isinstance(modules := resolve(module, recipe), dict):
            yield from _recipe_calls(module, modules)
            bypassed |= {modules[part.path] for part in recipe.parts if part.kind is not None}
            bypassed |= {m for path in recipe.adapted for m in module.get_submodule(path).modules()}
        yield from _own_calls(module)
    for child in module.children():
        yield from _calls(child, bypassed)


def _rehearse(call: _Call, edges: list[int]) -> None:
    # Detached aliases keep the parameters' addresses, and have none of their hooks or gradients.
    frozen = {name: t.detach() for name, t in call.tensors.items()}
    if not edges or any(type(t) is not Tensor or t.is_meta for t in frozen.values()):
        return  # these never reach cuBLASLt
    trained = {
        name: t.detach().requires_grad_()
        for name, t in call.tensors.items()
        if call.backward and t.requires_grad
    }
    weight = next(iter(frozen.values()))
    generator = torch.Generator(weight.device).manual_seed(0)

    # Not zeros: the tuner compares values, and a GPU multiplies zeros faster than real data.
    def noise(like: Tensor, rows: int) -> Tensor:
        return like.new_empty(rows, like.shape[-1]).normal_(generator=generator)

    inputs = noise(weight.new_empty(0, weight.shape[-1], dtype=call.input_dtype), edges[-1])

    def run(input: Tensor, tensors: dict[str, Tensor]) -> Any:
        residual = {"residual": input} if call.adds_input else {}
        return call.function(input, **tensors, **residual, **call.options)

    for tokens in edges:
        run(inputs[:tokens], frozen)
        if call.backward:
            input = inputs[:tokens].requires_grad_()
            out = run(input, frozen | trained)
            torch.autograd.grad(out, [input, *trained.values()], noise(out, tokens))


def warmup(model: nn.Module, max_tokens: int) -> list[int]:
    """Plans the GEMMs of `model`'s `lt` and converted modules for token counts up to `max_tokens`.

    Each distinct module runs on random data at the edge of each bucket, under the caller's
    autocast, and with its backward if it is training, has trainable parameters and grad mode is
    on (a `QuantizedLinear` needs no trainable parameter). Inside `autotune` that tunes them. No
    hook runs, and no gradient or random state changes.

    Args:
        model: on the device and in the dtype that it will run with.
        max_tokens: the most rows, over all leading dimensions, that an input will have.

    Returns:
        The buckets' edges in ascending order. The last is at least `max_tokens`.

    Example:
        >>> lt.warmup(lt.MLP(16, 64), max_tokens=20)
        [1, 8, 16, 24]
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but got {type(model).__name__}")
    if not isinstance(max_tokens, int) or not 1 <= max_tokens < 2**31:
        raise ValueError(f"max_tokens must be from 1 to {2**31 - 1}, but got {max_tokens!r}")
    edges: list[int] = list(ops._bucket_edges(max_tokens))
    for call in {call.configuration(): call for call in _calls(model)}.values():
        _rehearse(call, edges)
        if call.may_run_own_gemm():
            # Our own GEMM may take a bucket's edge, and leave other counts in it to cuBLASLt.
            with switched_on("library_only"):
                _rehearse(call, [edge for edge in edges if edge >= _FEWEST_TOKENS_TO_FUSE])
    return edges
