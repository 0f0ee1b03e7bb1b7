"""Runs in a new process: imports the package with one of PyTorch's names gone, and uses it.

PyTorch would go on working after a rename, so the name is back whenever PyTorch's own code runs.
"""

import contextlib
import copy
import logging
import pkgutil
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch.utils.flop_counter  # PyTorch's own module, which needs the names
from torch import nn

from tests.support.graphs import Recorder, our_ops

resolve_name = pkgutil.resolve_name


@contextlib.contextmanager
def deleted(path):
    module, attributes = path.split(":")
    *parents, name = attributes.split(".")
    with pytest.MonkeyPatch.context() as patch:
        if not name:
            patch.setitem(sys.modules, module, None)
        elif parents == ["Module"]:
            construct = nn.Module.__init__
            patch.setattr(nn.Module, "__init__", lambda it: construct(it) or delattr(it, name))
        elif module == "OpOverload":
            patch.setattr(torch._ops.OpOverload, name, Unreadable(name), raising=False)
        elif parents == ["Tensor"]:  # a built-in type's attribute can only be hidden
            patch.setattr(torch.Tensor, name, Unreadable(name), raising=False)
        else:
            owner = resolve_name(f"{module}:{'.'.join(parents)}")
            patch.delattr(owner if name in vars(owner) else type(owner), name)
        yield


class Unreadable:
    """Hides an attribute of each instance from the package."""

    def __init__(self, name):
        self.name = name

    def __get__(self, instance, owner):
        if instance is None or sys._getframe(1).f_globals["__name__"].startswith("torch_ltmatmul"):
            raise AttributeError(self.name)
        return vars(instance)[self.name]

    def __set__(self, instance, value):
        vars(instance)[self.name] = value


def stock_block():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def eager_and_compiled(lt, *_):
    stock, x = stock_block(), torch.randn(5, 8)
    model = nn.Sequential(lt.convert(copy.deepcopy(stock)), lt.Linear(8, 8))
    expected = F.linear(stock(x), model[1].weight, model[1].bias)
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(torch.compile(model, backend=Recorder())(x), expected)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), expected)


def siblings_run_alone(lt, *_):
    from torch_ltmatmul.nn._siblings import as_siblings

    def twice(x):
        return layer(x), layer(x.mul_(2))

    layer, x = lt.Linear(8, 8).requires_grad_(False), torch.randn(5, 8, requires_grad=True)
    expected = [F.linear(factor * x, layer.weight, layer.bias) for factor in (1, 2)]
    torch.testing.assert_close(as_siblings(twice, x.clone()), expected)


def pending_logits_refuse_no_grad(lt, *_):
    from torch_ltmatmul.conversion.kinds.pending import Pending

    x = torch.randn(5, 8)
    logits = Pending(lt.Linear(8, 8), x, Pending.modes_for(x))
    with torch.no_grad(), pytest.raises(RuntimeError, match="convert it with logits=True"):
        logits.argmax(-1)


def hooks_run(lt, *_):
    x = torch.randn(5, 8)
    for block in (lt.MLP(8, 16), lt.convert(stock_block())):
        assert lt.report(block)[0].status == "unfused"
        first, *_, last = block.children()
        first.register_forward_hook(lambda _, __, out: out * 0)
        torch.testing.assert_close(block(x), last.bias.expand(5, 8))


def nothing_is_rewritten(lt, *_):
    stock, x, recorder = stock_block(), torch.randn(5, 8), Recorder(lt.compile_options())
    torch.testing.assert_close(torch.compile(stock, backend=recorder)(x), stock(x))
    assert our_ops(recorder.forward[0]) == {}
    eager_and_compiled(lt)


def compile_options_refuse(lt, *_):
    with pytest.raises(RuntimeError, match="compile_options cannot work") as raised:
        lt.compile_options()
    return str(raised.value)


def no_dtype_reaches_aotinductor(lt, *_):
    from torch._inductor.virtualized import V

    def widened(a):
        return lt.matmul_epilogue(a, a.T, out_dtype=torch.float32).out

    a, recorder = torch.randn(8, 8).half(), Recorder()
    with V.set_aot_compilation(True):
        torch.testing.assert_close(torch.compile(widened, backend=recorder)(a), widened(a))
    assert our_ops(recorder.forward[0]) == {}


def loading_refuses(lt, folder, path):
    from tests.support.checkpoint_files import write

    write(folder, lt.quantize_weights(stock_block()).state_dict())
    model = stock_block()
    for module in model.modules():
        delattr(module, path.rpartition(".")[2])
    with pytest.raises(RuntimeError, match="checkpoint cannot be matched") as raised:
        lt.load_fp8_checkpoint(model, folder)
    return str(raised.value)


def freezing_refuses(lt, folder, path):
    model = stock_block()
    with pytest.raises(RuntimeError, match="frozen layers cannot be made") as raised:
        lt.quantize_weights(model)
    assert not any(isinstance(module, lt.QuantizedLinear) for module in model.modules())
    return str(raised.value)


def dtensors_work_and_plain_operands_are_refused(lt, folder, path):
    from torch.distributed.tensor import distribute_tensor, experimental, init_device_mesh

    store = torch.distributed.HashStore()
    with mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    x = torch.randn(5, 8)
    spread = distribute_tensor(x, init_device_mesh("cpu", (1,)))
    torch.testing.assert_close(lt.linear(spread, spread).full_tensor(), x @ x.T)
    if "implicit" in path:
        with experimental.implicit_replication(), pytest.raises(RuntimeError, match="DTensor on"):
            lt.linear(spread, x)


HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
CASES = {
    "torch._subclasses.fake_tensor:FakeTensor": nothing_is_rewritten,
    "torch._subclasses.functional_tensor:FunctionalTensor": eager_and_compiled,
    "torch._subclasses.functional_tensor:FunctionalTensorMode": no_dtype_reaches_aotinductor,
    "torch._subclasses.functional_tensor:": eager_and_compiled,
    "torch._C:DisableTorchFunctionSubclass": freezing_refuses,
    "torch:Tensor._version": siblings_run_alone,
    "OpOverload:_op": eager_and_compiled,
    **{f"torch.nn:Module.{name}": hooks_run for name in HOOKS},
    **{f"torch.nn.modules.module:_global{name}": hooks_run for name in HOOKS},
    "torch.nn:Module._non_persistent_buffers_set": loading_refuses,
    "torch._C:_is_fwd_grad_enabled": pending_logits_refuse_no_grad,
    **{
        f"torch._C._dynamo.eval_frame:{name}": eager_and_compiled
        for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction")
    },
    "torch._inductor.virtualized:V.aot_compilation": no_dtype_reaches_aotinductor,
    "torch._inductor:list_mode_options": compile_options_refuse,
    "torch._inductor.custom_graph_pass:CustomGraphPass": compile_options_refuse,
    "torch:_disable_dynamo": dtensors_work_and_plain_operands_are_refused,
    "torch.distributed.tensor:DTensor._op_dispatcher._allow_implicit_replication": (
        dtensors_work_and_plain_operands_are_refused
    ),
}


def run(path, folder):
    def resolve_without(name):
        with deleted(path):
            return resolve_name(name)

    assert "torch_ltmatmul" not in sys.modules
    messages = []
    logging.getLogger("torch_ltmatmul").addFilter(lambda line: messages.append(line.getMessage()))
    with deleted(path):
        import torch_ltmatmul as lt
    pkgutil.resolve_name = resolve_without
    messages.append(CASES[path](lt, folder, path) or "")
    assert f"has no {path.replace(':', '.')}" in "\n".join(messages), messages
